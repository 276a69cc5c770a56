"""What matmul and convolution share: types, quantisation, and the epilogue that follows the sum."""

import hashlib
import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tilescout.ir.dtypes import BYTES, FLOAT8S, FLOATS, TYPES, working_type
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.expression import Apply, Constant, Expression, Load, apply
from tilescout.ir.operand import Bounds, Operand
from tilescout.ops.epilogue import ACCUMULATOR, Epilogue, EpilogueOperand
from tilescout.ops.fields import Flag, TypeName, choice, field, flag, whole, workload_class
from tilescout.ops.workload import Workload

# Two products of such a weight and a byte fit int16, which is where x86's fast product of bytes saturates.
NARROW_WEIGHTS = Bounds(-64, 64)
_RESCALING = ("gain", "shift", "residual_gain")


@workload_class
class Contraction(Workload):
    """A sum of products, and then `epilogue`. The fields spell act(sum + bias + residual), and its scaling."""

    # The names of the activations and the weights.
    factors: ClassVar[tuple[str, str]]
    takes_float8: ClassVar[bool] = False

    dtype: TypeName = field(
        choice(*FLOATS, *FLOAT8S, *BYTES),
        "The type of the inputs. With an 8-bit integer, weights are int8. float8 is for a matmul.",
        default="float32",
    )
    out_dtype: TypeName = field(
        choice(*FLOATS, "int32", *BYTES),
        "The type of the result: by default `dtype`, but int32 for 8-bit integers and bfloat16 for float8.",
        default=None,
    )
    bias: Flag = field(flag, "Adds the operand `bias`, one value for each output channel.", default=False)
    act: str = field(
        choice("none", *ACTIVATIONS), "The activation, applied after the bias and the residual.", default="none"
    )
    residual: Flag = field(flag, "Adds the operand `residual`, in the result's shape and type.", default=False)
    zero_point: int = field(whole(-128, 255), "Subtracted from 8-bit activations.", default=0)
    out_zero_point: int = field(whole(-128, 255), "Added to an 8-bit result.", default=0)
    narrow_weights: Flag = field(
        flag, "Promises int8 weights from -64 to 64, which is faster without VNNI.", default=False
    )
    rescaled: Flag = field(
        flag,
        "Requantises an 8-bit result again, as act(result * `gain` + `shift` + `residual` * `residual_gain`).",
        default=False,
    )
    sum_zero_point: int = field(whole(-128, 255), "With `rescaled`, the zero point of the first result.", default=0)

    @property
    @abstractmethod
    def terms(self) -> int:
        """The number of products in one element's sum."""

    @property
    @abstractmethod
    def channel_axis(self) -> int:
        """The axis of the output along which the bias and the scale vary."""

    @property
    def products(self) -> int:
        """Two for a gate, whose weights follow each other among the inputs."""
        return 1

    @property
    def sum_stages(self) -> tuple[str, ...]:
        """The definition's stage for each product."""
        return (self.op, f"second_{self.op}")[: self.products]

    @property
    def quantised(self) -> bool:
        return self.dtype in BYTES

    @property
    def scaled(self) -> bool:
        """Whether integer sums are multiplied by the operand `scale`, to requantise or to give floats."""
        return self.quantised and self.out_dtype != "int32"

    @property
    def weight_dtype(self) -> str:
        """The weights' own format. Families and references read it here, and assume nothing from `dtype`."""
        return TYPES[self.dtype].weights or self.dtype

    @property
    def sum_dtype(self) -> str:
        return TYPES[self.dtype].accumulator

    @cached_property
    def epilogue(self) -> Epilogue:
        """Families read this, and not the fields that spell it. A subclass may give any other."""
        shape, channels, floats_out = self.output.shape, [self.channel_axis], self.out_dtype in FLOATS
        bias_dtype = self.dtype if not self.quantised else "float32" if floats_out else "int32"
        bias_dtype = self.out_dtype if self.dtype in FLOAT8S else bias_dtype
        bias = EpilogueOperand.along("bias", bias_dtype, shape, channels, constant=True)
        scale = EpilogueOperand.along("scale", "float32", shape, channels, constant=True)
        residual = EpilogueOperand.along("residual", self.out_dtype, shape, range(len(shape)))
        value: Expression = Load(ACCUMULATOR, self.sum_dtype)
        if self.scaled and floats_out:
            value = value.astype("float32") * scale.load
        for each in self._factor_scales:
            value *= each.load
        if self.bias:
            value += bias.load
        gain, shift, residual_gain = (
            EpilogueOperand.along(name, "float32", shape, channels, constant=True) for name in _RESCALING
        )
        if self.rescaled:
            first = apply("requantise", value, scale.load, Constant(self.sum_zero_point, self.out_dtype))
            value = first.astype("float32") * gain.load + shift.load
        if self.residual:
            value += residual.load.astype("float32") * residual_gain.load if self.rescaled else residual.load
        if self.act != "none":
            value = apply(self.act, value)
        if self.rescaled:
            value = apply("quantise", value, Constant(1.0, "float32"), Constant(self.out_zero_point, self.out_dtype))
        elif self.out_dtype in BYTES:
            value = apply("requantise", value, scale.load, Constant(self.out_zero_point, self.out_dtype))
        operands = (*self._factor_scales, bias, scale, residual, gain, shift, residual_gain)
        return Epilogue(value, tuple(each for each in operands if each.load in value.loads))

    @property
    def stores_accumulator(self) -> bool:
        """Whether the output is the accumulator as it is, with no epilogue and no rounding."""
        return self.epilogue.is_identity and self.out_dtype == self.sum_dtype

    @property
    def inputs(self) -> tuple[Operand, ...]:
        activations, *weights = self._factors()
        if self.narrow_weights:
            weights = [replace(each, bounds=NARROW_WEIGHTS) for each in weights]
        return activations, *weights, *(each.operand for each in self.epilogue.operands)

    @property
    def flops(self) -> int:
        return 2 * self.products * self.output.size * self.terms

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return self.epilogue.reference(self._all_reference_sums(arrays), arrays)

    def tolerance(self, expected: np.ndarray, terms: int | None = None) -> np.ndarray | float:
        """`terms` is for inputs that leave only so many products of a sum other than zero."""
        if self.out_dtype not in FLOATS:
            return 0.0
        # Partial sums wander as sqrt(terms) and so do their rounding errors: the product is linear. A dropped
        # product is at least 1/4, so the cap keeps that visible at any length.
        summation = 1e-4 if self.quantised else min(8 * TYPES["float32"].epsilon * ((terms or self.terms) + 4), 0.1)
        return summation + max(TYPES[self.out_dtype].epsilon, 4 * TYPES["float32"].epsilon) * np.abs(expected)

    @property
    def _factor_scales(self) -> tuple[EpilogueOperand, ...]:
        """The scales of float8 factors, if they are the same in every term of a sum."""
        return ()

    @abstractmethod
    def _factors(self) -> tuple[Operand, ...]: ...

    @abstractmethod
    def _reference_sums(self, activations: np.ndarray, weights: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _sums(self, activations: Any, weights: Any, name: str) -> Any:
        """The sums of products as a tensor expression, in the output's shape."""

    def _all_reference_sums(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        activations, weights = (arrays[name] for name in self.factors)
        # float64 holds every integer sum exactly.
        return [self._reference_sums(activations.astype(np.float64) - self.zero_point, weights)]

    def _all_sums(self, tensors: dict[str, Any]) -> list[Any]:
        return [self._sums(tensors[self.factors[0]], tensors[self.factors[1]], self.op)]

    def _product(self, activation: Any, weight: Any) -> Any:
        return (activation.astype(self.sum_dtype) - self.zero_point) * weight.astype(self.sum_dtype)

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        values = super()._sample(operand, generator)
        if operand.name == "scale":
            # Sums of random bytes are near 128 * 128 * sqrt(terms): most outputs then stay in range, and a few clip.
            return np.abs(values) / np.float32(200 * math.sqrt(self.terms + 1))
        if self.rescaled and operand.name in _RESCALING:
            # With so few bits float32 is exact, so every tie rounds as the reference's does.
            return np.rint(np.abs(values) * 16) / 32
        return values // 2 if operand.bounds else values

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te

        sums = self._all_sums(tensors)
        if self.stores_accumulator:
            return sums[0]

        def finish(*index: Any) -> Any:
            return self.epilogue.element([each(*index) for each in sums], tensors, index).astype(self.out_dtype)

        return te.compute(self.output.shape, finish, name="epilogue")

    def _implied(self) -> dict[str, Any]:
        return {"out_dtype": "int32" if self.quantised else "bfloat16" if self.dtype in FLOAT8S else self.dtype}

    def _validate(self) -> None:
        floats_out = self.out_dtype in FLOATS
        self._require(self.takes_float8 or self.dtype not in FLOAT8S, f"dtype={self.dtype} is only for a matmul.")
        self._require(self.quantised or floats_out, f"out_dtype={self.out_dtype} needs dtype=int8 or uint8.")
        self._require(self.quantised or not self.narrow_weights, "narrow_weights=1 needs dtype=int8 or uint8.")
        on_integers = self.act == "none" or ACTIVATIONS[self.act].exact
        self._require(floats_out or on_integers, f"act={self.act} needs a float out_dtype.")
        self._require(floats_out or self.rescaled or not self.residual, "residual=1 needs a float out_dtype.")
        self._require(self.out_dtype in BYTES or not self.rescaled, "rescaled=1 needs an 8-bit out_dtype.")
        self._require(self.rescaled or not self.sum_zero_point, "sum_zero_point needs rescaled=1.")
        for name, owner in (("zero_point", "dtype"), ("out_zero_point", "out_dtype"), ("sum_zero_point", "out_dtype")):
            value, dtype = getattr(self, name), getattr(self, owner)
            fits = value == 0 or (dtype in BYTES and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)
            self._require(fits, f"{name}={value} needs {owner} to be an 8-bit type that can hold it, not {dtype}.")
        given = self.epilogue.expression.dtype
        self._require(
            working_type(given) == working_type(self.out_dtype), f"its epilogue gives {given}, not {self.out_dtype}."
        )
        if self.quantised:
            limits = np.iinfo(self.dtype)
            longest = (2**31 - 1) // (128 * max(limits.max - self.zero_point, self.zero_point - limits.min))
            self._require(
                self.terms <= longest,
                f"a sum of {self.terms} {self.dtype} products can overflow int32. The limit is {longest}: split it.",
            )


@workload_class
class Recognised(Contraction):
    """One from a user's definition. Some of its fields have no text form, so a digest stands for them."""

    tail: Epilogue

    @cached_property
    def epilogue(self) -> Epilogue:
        return self.tail

    def _text(self, fields: dict[str, Any]) -> str:
        spelt = {name: value for name, value in fields.items() if self.__dataclass_fields__[name].metadata}
        # Node by node, since the text of an expression repeats what it shares.
        nodes = self.tail.expression.nodes
        steps = [
            (node.op, node.dtype, *map(nodes.index, node.operands)) if isinstance(node, Apply) else node
            for node in nodes
        ]
        others = [value for name, value in fields.items() if name not in (*spelt, "tail")]
        digest = hashlib.sha256(repr((others, steps, self.tail.operands)).encode()).hexdigest()[:12]
        return super()._text(spelt | {"form": digest})
