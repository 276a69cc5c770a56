"""Fold what a QDQ model does between two quantisations, a residual add or a BatchNorm, into the kernel before it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tilescout.graph.kernels import revised
from tilescout.graph.passes.patterns import operand_orders
from tilescout.graph.tensor import Tensor, constant
from tilescout.ir.dtypes import BYTES
from tilescout.ops.contraction import Contraction


class _Term(NamedTuple):
    """bytes * gain + shift, with a gain and a shift for each channel."""

    bytes: Tensor
    gain: np.ndarray
    shift: np.ndarray
    # Whether nothing else reads the bytes, or any step after them.
    private: bool


def rescaled(tensor: Tensor, uses: Counter[Tensor]) -> tuple[Tensor, Tensor] | None:
    """The kernel behind a quantisation, and a form of it that gives the quantisation's result."""
    if tensor.op != "quantise" or tensor.dtype not in BYTES:
        return None
    total, step, zero = tensor.inputs[0], tensor.inputs[1].scalar, tensor.inputs[2].scalar
    if step is None or zero is None or not step > 0 or uses[total] > 1:
        return None
    act, total = ("relu", total.inputs[0]) if total.op == "relu" else ("none", total)
    terms = _terms(total, uses)
    own = next((each for each in reversed(terms) if each.private and _requantises(each.bytes)), None)
    if own is None or len(terms) > 2 or any((x.shape, x.dtype) != (tensor.shape, tensor.dtype) for x, *_ in terms):
        return None
    vectors, operands = {"gain": own.gain, "shift": sum(each.shift for each in terms)}, {}
    for other in (each for each in terms if each is not own):
        vectors["residual_gain"], operands["residual"] = other.gain, other.bytes
    fields = {"rescaled": True, "residual": bool(operands), "act": act, "out_zero_point": zero}
    fields["sum_zero_point"] = own.bytes["work"].out_zero_point
    for name, vector in vectors.items():
        operands[name] = constant(np.broadcast_to(vector / step, tensor.shape[-1:]), "float32")
    finite = all(np.isfinite(operands[name].data).all() for name in vectors)
    return (own.bytes, revised(own.bytes, fields, **operands)) if finite else None


def _requantises(tensor: Tensor) -> bool:
    work = tensor.attributes.get("work")
    return isinstance(work, Contraction) and work.act == "none" and not work.rescaled


def _terms(tensor: Tensor, uses: Counter[Tensor]) -> list[_Term]:
    """Those that it is the sum of, or none if it is anything else."""
    terms = []
    if tensor.op == "dequantise":
        x, (scale, zero) = tensor.inputs[0], map(_by_channel, tensor.inputs[1:])
        terms = [] if scale is None or zero is None else [_Term(x, scale, -zero * scale, uses[x] == 1)]
    elif tensor.op in ("add", "multiply"):
        terms = _of_operands(tensor, uses)
    return [each._replace(private=each.private and uses[tensor] == 1) for each in terms]


def _of_operands(tensor: Tensor, uses: Counter[Tensor]) -> list[_Term]:
    for x, other in operand_orders(tensor, tensor.op):
        if (vector := _by_channel(other)) is not None:
            terms = _terms(x, uses)
            if tensor.op == "multiply":
                return [each._replace(gain=each.gain * vector, shift=each.shift * vector) for each in terms]
            return [each._replace(shift=each.shift + vector) for each in terms[:1]] + terms[1:]
    # A stream of residuals in floats would be followed back to the model's start.
    if tensor.op == "multiply" or any(each.op == "add" and uses[each] > 1 for each in tensor.inputs):
        return []
    first, second = (_terms(each, uses) for each in tensor.inputs)
    return first + second if first and second else []


def _by_channel(tensor: Tensor) -> np.ndarray | None:
    return tensor.data.reshape(-1).astype(float) if tensor.known and tensor.size in (1, *tensor.shape[-1:]) else None
