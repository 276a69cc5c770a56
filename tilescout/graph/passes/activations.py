"""Recognise the activations that exporters spell out in small operators."""

import functools

from tilescout.graph.algebra import apply
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.elementwise import ACTIVATIONS, OPERATIONS
from tilescout.ir.spelt_activations import DEEPEST, NotAnActivation, Sum, Term, X, activation_named, combined


def spelt_activation(tensor: Tensor) -> Tensor | None:
    if tensor.dtype not in FLOATS or tensor.op not in OPERATIONS:
        return None
    if tensor.op == "cast":
        return _without_widening(tensor)
    for x in _candidates(tensor):
        if name := activation_named(functools.partial(_of_tensor, tensor, x), tensor.dtype):
            return apply(name, x)
    return None


def _without_widening(tensor: Tensor) -> Tensor | None:
    """An activation of halves is computed in float32 anyway, so casts around it add nothing."""
    inner = tensor.inputs[0]
    if inner.op not in ACTIVATIONS or inner.dtype != "float32" or inner.inputs[0].op != "cast":
        return None
    x = inner.inputs[0].inputs[0]
    return apply(inner.op, x) if x.dtype == tensor.dtype else None


def _candidates(root: Tensor) -> list[Tensor]:
    """The tensors that it may be a function of, nearest first."""
    found: dict[Tensor, None] = {}
    level = [root]
    for _ in range(DEEPEST):
        inputs = (each for tensor in level if tensor.op in OPERATIONS for each in tensor.inputs)
        level = [each for each in dict.fromkeys(inputs) if _alike(each, root) and not each.known and each not in found]
        found |= dict.fromkeys(level)
    return list(found)


def _alike(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def _of_tensor(root: Tensor, x: Tensor) -> Sum:
    @functools.cache
    def expand(tensor: Tensor, depth: int) -> Sum:
        if tensor is x:
            return X
        if tensor.scalar is not None:
            return (Term(float(tensor.scalar)),)
        if tensor.op not in OPERATIONS or not _alike(tensor, x) or depth == DEEPEST:
            raise NotAnActivation
        return combined(tensor.op, *(expand(each, depth + 1) for each in tensor.inputs))

    return expand(root, 0)
