"""The table's activations. Each entry is also a value of `act=`. All of them keep a NaN."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from tilescout.ir.operation import Operation
from tilescout.ir.polynomials import chebyshev_fit

if TYPE_CHECKING:
    from tilescout.ir.emitter import Emitter, Value

LOG2_E = math.log2(math.e)
# Past this, x times the normal distribution's tail is under 1e-7.
_GELU_REACH = 5.6
# GELU's approximation takes the tanh of _SLOPE * (x + _CUBIC * x**3).
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _relu(emit: Emitter, x: Value) -> Value:
    if not emit.is_float(x):
        return emit.node("max", 0, x)
    x = emit.let("x", x)
    return emit.select(emit.less(x, 0), 0, x)


def _numpy_gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr  # slow to import

    wide = np.maximum(x.astype(np.float64), -40)
    return wide * ndtr(wide)


def _gelu(emit: Emitter, x: Value) -> Value:
    # The bound keeps -inf from meeting a factor of zero.
    x = emit.let("x", emit.apply("maximum", emit.let("x", x), -40))
    return x * emit.constant(0.5, x) * emit.library("erfc", x * emit.constant(-math.sqrt(0.5), x))


def _gelu_cpu(emit: Emitter, x: Value) -> Value:
    """relu(x) - |x| * tail(|x|), which is exact at 0 and far from it.

    The tail is the fourth power of a polynomial, which keeps it within 4e-5 of itself where it is small.
    """
    x = emit.let("x", x)
    size = emit.let("size", emit.minimum_number(emit.node("abs", x), _GELU_REACH))
    centred = emit.let("centred", emit.multiply_add(size, 2 / _GELU_REACH, -1.0))
    root = emit.let("root", emit.polynomial(chebyshev_fit(_tail_fourth_root, 11, 1.0), centred))
    square = emit.let("square", root * root)
    return emit.multiply_add(size * square, square * emit.constant(-1.0, x), emit.apply("relu", x))


def _tail_fourth_root(centred: float) -> float:
    return (math.erfc((centred + 1) / 2 * _GELU_REACH / math.sqrt(2)) / 2) ** 0.25


def _gelu_cuda(emit: Emitter, x: Value) -> Value:
    """relu(x) - |x| * tail(|x|), to 1e-6. The tail's logarithm is nearly a parabola."""
    x = emit.let("x", x)
    size = emit.let("size", emit.minimum_number(emit.node("abs", x), _GELU_REACH))
    return emit.apply("relu", x) - size * emit.exp2(emit.polynomial(_log_tail(), size))


@functools.cache
def _log_tail() -> tuple[float, ...]:
    """Coefficients, lowest first, weighted by how much an error there would change the result."""
    sizes = np.linspace(0, _GELU_REACH, 1000)
    tails = np.array([math.erfc(size / math.sqrt(2)) / 2 for size in sizes])
    fitted = np.polyfit(sizes, np.log2(tails), 5, w=tails * (sizes + 0.05))
    # Few enough digits that every machine's fit gives the same program.
    return tuple(float(f"{each:.7g}") for each in reversed(fitted))


def _numpy_sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def _sigmoid(emit: Emitter, x: Value) -> Value:
    one = emit.constant(1, x)
    return one / (one + emit.node("exp", emit.node("Sub", 0, x)))


def _decay(emit: Emitter, x: Value, rate: float) -> Value:
    """exp(-rate * |x|), which cannot overflow."""
    return emit.let("decay", emit.exp2(emit.node("abs", x) * emit.constant(-rate * LOG2_E, x)))


def _sigmoid_cpu(emit: Emitter, x: Value) -> Value:
    decay = _decay(emit, x, 1)
    return emit.select(emit.less(x, 0), decay, 1) / (emit.constant(1, x) + decay)


def _tanh_by_exp2(emit: Emitter, x: Value) -> Value:
    decay, one, square = _decay(emit, x, 2), emit.constant(1, x), emit.let("square", x * x)
    size = emit.let("size", emit.quotient(one - decay, one + decay))
    # Near zero the difference cancels, and the series is exact to float32.
    series = emit.polynomial((1, -1 / 3, 2 / 15, -17 / 315), square)
    signed = emit.select(emit.less(x, 0), emit.node("Sub", 0, size), size)
    return emit.select(emit.less(square, 0.04), x * series, signed)


def _numpy_gelu_tanh(x: np.ndarray) -> np.ndarray:
    wide = x.astype(np.float64)
    return wide * _numpy_sigmoid(2 * _SLOPE * (wide + _CUBIC * wide**3))


def _gelu_tanh(emit: Emitter, x: Value) -> Value:
    """(1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel in the tail."""
    doubled = x * emit.multiply_add(x * x, 2 * _SLOPE * _CUBIC, 2 * _SLOPE)
    return x * emit.apply("sigmoid", emit.let("doubled", doubled))


def _clip(emit: Emitter, x: Value, highest: float) -> Value:
    positive = emit.let("positive", emit.apply("relu", x))
    return emit.select(emit.less(highest, positive), highest, positive)


ENTRIES = (
    Operation(
        "relu",
        lambda x: np.maximum(x, 0),
        _relu,
        # With the operands in this order, a CPU's maximum keeps a NaN.
        forms={"cpu": lambda emit, x: emit.node("max", 0, x)},
        inline=True,
        spellings=(lambda f, x: f.maximum(x, 0.0),),
        libraries={
            "onnx": ("Relu", {}),
            "torch": ("relu", {"inplace": True}),
            "numpy": ("clip", {"a_min": 0, "a_max": None}),
            "cublas": ("_addmm_activation", {"use_gelu": False}),
        },
        exact=True,
    ),
    Operation(
        "gelu",
        _numpy_gelu,
        _gelu,
        cost=19,
        forms={
            "cpu": _gelu_cpu,
            "cuda": _gelu_cuda,
            "te": lambda emit, x: x * 0.5 * (1 + emit.node("erf", x * math.sqrt(0.5))),
        },
        inline=True,
        spellings=(lambda f, x: 0.5 * x * (1.0 + f.erf(x * math.sqrt(0.5))),),
        libraries={"onnx": ("Gelu", {}), "torch": ("gelu", {})},
    ),
    Operation(
        "sigmoid",
        _numpy_sigmoid,
        _sigmoid,
        cost=20,
        forms={"cpu": _sigmoid_cpu, "cuda": lambda emit, x: emit.reciprocal(1.0 + emit.exp2(x * -LOG2_E))},
        spellings=(lambda f, x: 1.0 / (1.0 + f.exp(-x)),),
        libraries={"onnx": ("Sigmoid", {}), "torch": ("sigmoid", {}), "triton": ("sigmoid", {})},
    ),
    Operation(
        "tanh",
        np.tanh,
        lambda emit, x: emit.library("tanh", x),
        cost=28,
        forms=dict.fromkeys(("cpu", "cuda"), _tanh_by_exp2),
        spellings=(lambda f, x: 2.0 * f.sigmoid(2.0 * x) - 1.0,),
        libraries={"onnx": ("Tanh", {}), "torch": ("tanh", {}), "numpy": ("tanh", {})},
    ),
    Operation(
        "silu",
        lambda x: x * _numpy_sigmoid(x),
        lambda emit, x: x * emit.apply("sigmoid", x),
        cost=21,
        spellings=(lambda f, x: x * f.sigmoid(x), lambda f, x: x / (1.0 + f.exp(-x))),
        libraries={"torch": ("silu", {"inplace": True})},
    ),
    Operation(
        "gelu_tanh",
        _numpy_gelu_tanh,
        _gelu_tanh,
        cost=24,
        spellings=(
            lambda f, x: 0.5 * x * (1.0 + f.tanh(_SLOPE * (x + _CUBIC * x * x * x))),
            lambda f, x: x * f.sigmoid(2 * _SLOPE * (x + _CUBIC * x * x * x)),
        ),
        libraries={
            "onnx": ("Gelu", {"approximate": "tanh"}),
            "torch": ("gelu", {"approximate": "tanh"}),
            "cublas": ("_addmm_activation", {"use_gelu": True}),
        },
    ),
    Operation(
        "hardswish",
        lambda x: x.astype(np.float64) * np.clip((x.astype(np.float64) + 3) / 6, 0, 1),
        lambda emit, x: x * _clip(emit, (x + emit.constant(3, x)) * emit.constant(1 / 6, x), 1),
        cost=5,
        spellings=(
            lambda f, x: x * f.minimum(f.relu(x / 6.0 + 0.5), 1.0),
            lambda f, x: x * f.relu6(x + 3.0) / 6.0,
        ),
        libraries={"onnx": ("HardSwish", {}), "torch": ("hardswish", {"inplace": True})},
    ),
    Operation(
        "relu6",
        lambda x: np.minimum(np.maximum(x, 0), 6),
        lambda emit, x: _clip(emit, x, 6),
        cost=2,
        inline=True,
        spellings=(lambda f, x: f.minimum(f.relu(x), 6.0), lambda f, x: f.relu(f.minimum(x, 6.0))),
        libraries={
            "onnx": ("Clip", {"min": 0, "max": 6}),
            "torch": ("relu6", {"inplace": True}),
            "numpy": ("clip", {"a_min": 0, "a_max": 6}),
        },
    ),
)
