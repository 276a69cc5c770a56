"""Fold what follows a matmul, a convolution or a normalisation into it."""

import dataclasses
from collections import Counter

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.kernels import operands_of, revised
from tilescout.graph.passes import normalisations
from tilescout.graph.tensor import Tensor, constant, filled, is_ranged
from tilescout.ir.dtypes import BYTES, FLOAT8S, FLOATS, HALVES, TYPES
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ops import Conv2d, Matmul
from tilescout.ops.contraction import Contraction
from tilescout.ops.normalisations import Normalisation

# A float bias this near to a whole number of the sum's own steps was one, before it was dequantised.
_WHOLE_ENOUGH = 0.05
# Rounding it may move the result by this share of the result's step.
_HARMLESS_SHIFT = 1e-3
# Adding a larger constant rounds away digits that count, which a model may do on purpose. So it keeps its place.
_LARGEST_MOVED_BIAS = 1024
# The same holds for a bias that the next one cancels to this share of its size.
_CANCELLED = 2.0**-8
# Weights that are all smaller than this are about to underflow.
_SMALLEST_SCALED = 2.0**-100
_SMALLEST_HALF_SCALED = 2.0**-10


def absorbed(tensor: Tensor, side: int) -> Tensor | None:
    """A tensor as a changed form of one of its inputs."""
    producer = tensor.inputs[side]
    others = (*tensor.inputs[:side], *tensor.inputs[side + 1 :])
    if side and tensor.op not in ("add", "multiply"):
        return None
    work = producer.attributes.get("work")
    if isinstance(work, Normalisation) and producer.shape == tensor.shape:
        return normalisations.absorbed(producer, tensor, next(iter(others), None))
    if not isinstance(work, Contraction) or work.act != "none" or work.out_dtype in BYTES:
        return None
    if tensor.op == "reshape" and tensor.shape[-1:] == producer.shape[-1:]:
        return dataclasses.replace(producer, shape=tensor.shape)
    if tensor.shape != producer.shape:
        return None
    if tensor.op in ACTIVATIONS and (ACTIVATIONS[tensor.op].exact or work.out_dtype in FLOATS):
        return revised(producer, {"act": tensor.op})
    if tensor.op == "cast" and (work.out_dtype, tensor.dtype) == ("int32", "float32"):
        bias = {"bias": cast(operands_of(producer)["bias"], "float32")} if work.bias else {}
        return revised(producer, {"out_dtype": "float32"}, scale=filled(tensor.shape[-1:], 1, "float32"), **bias)
    if tensor.op in ("add", "subtract", "multiply") and (vector := _by_channel(others[0], producer)):
        return _scaled(producer, vector) if tensor.op == "multiply" else _biased(producer, tensor.op, vector)
    if tensor.op == "add" and others[0].shape == tensor.shape and work.out_dtype in FLOATS and not work.residual:
        return revised(producer, {"residual": True}, residual=others[0])
    return None


def folded_batch_norm(uses: Counter[Tensor], tensor: Tensor) -> Tensor | None:
    """A convolution of halves that is scaled and shifted in float32 has its weights scaled, and rounded once."""
    if tensor.op != "cast" or tensor.dtype not in HALVES:
        return None
    steps: list[Tensor] = []
    x = tensor.inputs[0]
    while x.op in ("add", "multiply", "cast") and uses[x] == 1 and all(each.known for each in x.inputs[1:]):
        steps.insert(0, x)
        x = x.inputs[0]
    work = x.attributes.get("work")
    if not isinstance(work, Conv2d) or work.bias or uses[x] != 1 or not x.inputs[1].known or x.shape != tensor.shape:
        return None
    if work.dtype != tensor.dtype or any(each.dtype not in (tensor.dtype, "float32") for each in steps):
        return None
    affine = {"scale": filled((work.oc,), 1, "float32"), "bias": filled((work.oc,), 0, "float32")}
    for step in (each for each in steps if each.op != "cast"):
        if (vector := _by_channel(step.inputs[1], x)) is None:
            return None
        for name in affine if step.op == "multiply" else ("bias",):
            affine[name] = apply(step.op, affine[name], cast(vector, "float32"))
    scaled = apply("multiply", cast(x.inputs[1], "float32"), algebra.along(affine["scale"], 0, x.inputs[1].rank))
    weight, bias = cast(scaled, work.dtype), cast(affine["bias"], work.dtype)
    # Below its normal numbers a half has fewer digits.
    usable = _finite(weight) and _finite(bias) and _largest(weight) > _SMALLEST_HALF_SCALED
    return revised(x, {"bias": True}, weight=weight, bias=bias) if usable else None


def requantised(tensor: Tensor, side: int) -> Tensor | None:
    """Quantising the floats of an integer kernel is the kernel's own requantisation."""
    producer = tensor.inputs[0]
    work = producer.attributes.get("work")
    if side or tensor.op != "quantise" or tensor.dtype not in BYTES or not isinstance(work, Contraction):
        return None
    operands = operands_of(producer)
    step, zero = _by_channel(tensor.inputs[1], producer), tensor.inputs[2].scalar
    if not work.scaled or work.out_dtype != "float32" or work.residual or zero is None:
        return None
    # The activation moves before the scale.
    if work.act != "none" and not ACTIVATIONS[work.act].exact:
        return None
    bias = operands.get("bias", constant(0.0))
    if step is None or not (step.known and operands["scale"].known and bias.known):
        return None
    scale = operands["scale"].data.astype(np.float64)
    if not ((scale > 0).all() and (step.data > 0).all()):
        return None
    steps, ratio = bias.data / scale, scale / step.data
    if not (np.abs(steps).max() < 2**24 and ratio.max() < np.finfo(np.float32).max):
        return None
    fraction = np.abs(steps - np.rint(steps))
    if fraction.max() >= _WHOLE_ENOUGH or (fraction * ratio).max() >= _HARMLESS_SHIFT:
        return None
    fields = {"out_dtype": tensor.dtype, "out_zero_point": zero}
    return revised(producer, fields, scale=constant(ratio, "float32"), bias=constant(steps.round(), "int32"))


def _by_channel(tensor: Tensor, producer: Tensor) -> Tensor | None:
    """A vector with a value for each channel, if the tensor varies along nothing else."""
    if tensor.size not in (1, *tensor.shape[-1:]) or is_ranged(tensor.shape):
        return None
    # With one row, what looks like a bias and changes with every call is a residual.
    if tensor.shape == producer.shape and not tensor.known and producer.dtype in FLOATS:
        return None
    return algebra.broadcast(reshape(tensor, (tensor.size,)), producer.shape[-1:])


def _biased(producer: Tensor, op: str, vector: Tensor) -> Tensor | None:
    work = producer["work"]
    bias = operands_of(producer).get("bias", filled(vector.shape, 0, vector.dtype))
    total = vector if op == "add" and not work.bias else apply(op, bias, vector)
    if vector.dtype in FLOATS and (work.bias or work.residual):
        # The additions would change their order.
        limit = min(_LARGEST_MOVED_BIAS, 1 / (8 * TYPES[vector.dtype].epsilon))
        if any(each.known and _largest(each) > limit for each in (bias, vector)):
            return None
        if _largest(total) < _CANCELLED * _largest(bias) if total.known else op == "subtract" and not bias.known:
            return None
    return revised(producer, {"bias": True}, bias=total)


def _scaled(producer: Tensor, vector: Tensor) -> Tensor | None:
    work, operands = producer["work"], operands_of(producer)
    if work.residual or work.out_dtype != "float32":
        return None
    name = "scale" if work.scaled else "scales" if work.has_coded_weights else work.factors[1]
    factor = vector
    if not work.scaled:
        weight = operands[name]
        if (
            not (weight.known and vector.known)
            or weight.dtype in FLOAT8S
            or (work.has_coded_weights and weight.dtype != vector.dtype)
        ):
            return None
        if isinstance(work, Conv2d):
            factor = algebra.along(vector, 0, weight.rank)
        elif isinstance(work, Matmul):
            factor = algebra.along(vector, weight.rank - 1 - work.trans_b, weight.rank)
        else:
            operands[name] = reshape(weight, (work.groups, work.group_ic, work.group_oc, *work.kernel))
            factor = reshape(vector, (work.groups, 1, work.group_oc, 1, 1))
    changed = {name: apply("multiply", operands[name], factor)}
    if changed[name].known and _largest(changed[name]) < _SMALLEST_SCALED:
        return None
    if work.bias:
        changed["bias"] = apply("multiply", operands["bias"], vector)
    return revised(producer, {}, **changed) if all(map(_finite, changed.values())) else None


def _largest(tensor: Tensor) -> float:
    return max(float(tensor.data.max(initial=0)), -float(tensor.data.min(initial=0)))


def _finite(tensor: Tensor) -> bool:
    """A factor distributes over a sum only while the terms stay finite: inf - inf is NaN."""
    return not tensor.known or bool(np.isfinite(tensor.data).all())
