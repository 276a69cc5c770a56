"""Recognise the activations that exporters spell out in small operators.

A subgraph and each spelling in the table are multiplied out into sums of terms, coefficient * x**power * call(...),
and then compared. So neither the order of the factors matters, nor where the constants stand.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tilescout.graph.algebra import apply
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOATS, TYPES
from tilescout.ir.elementwise import ACTIVATIONS, OPERATIONS
from tilescout.ir.expression import Apply, Constant, Expression
from tilescout.ir.spellings import spellings

# No exporter puts more operations between x and its activation.
_DEEPEST = 10
# Exporters write constants such as 0.797885 with six digits.
_SIX_DIGITS = 4e-6


class _Term(NamedTuple):
    coefficient: float
    power: int = 0
    # A function that is a factor too, if any, and its arguments.
    function: str = ""
    arguments: tuple[tuple[Any, ...], ...] = ()


_Sum = tuple[_Term, ...]
_X: _Sum = (_Term(1.0, 1),)


class _NotAnActivation(Exception):
    pass


def spelt_activation(tensor: Tensor) -> Tensor | None:
    if tensor.dtype not in FLOATS or tensor.op not in OPERATIONS:
        return None
    if tensor.op == "cast":
        return _without_widening(tensor)
    # Two rounded constants may meet in one coefficient.
    tolerance = max(_SIX_DIGITS, 1.5 * TYPES[tensor.dtype].epsilon)
    for x in _candidates(tensor):
        try:
            found = _of_tensor(tensor, x)
        except _NotAnActivation:
            continue
        for name, wanted in _known_sums():
            if _near(found, wanted, tolerance):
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
    for _ in range(_DEEPEST):
        inputs = (each for tensor in level if tensor.op in OPERATIONS for each in tensor.inputs)
        level = [each for each in dict.fromkeys(inputs) if _alike(each, root) and not each.known and each not in found]
        found |= dict.fromkeys(level)
    return list(found)


def _alike(tensor: Tensor, other: Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def _of_tensor(root: Tensor, x: Tensor) -> _Sum:
    @functools.cache
    def expand(tensor: Tensor, depth: int) -> _Sum:
        if tensor is x:
            return _X
        if tensor.scalar is not None:
            return (_Term(float(tensor.scalar)),)
        if tensor.op not in OPERATIONS or not _alike(tensor, x) or depth == _DEEPEST:
            raise _NotAnActivation
        return _combined(tensor.op, *(expand(each, depth + 1) for each in tensor.inputs))

    return expand(root, 0)


def _of_expression(node: Expression) -> _Sum:
    if isinstance(node, Apply):
        return _combined(node.op, *map(_of_expression, node.operands))
    return (_Term(node.value),) if isinstance(node, Constant) else _X


@functools.cache
def _known_sums() -> list[tuple[str, _Sum]]:
    return [(name, _of_expression(spelling)) for name in ACTIVATIONS for spelling in spellings(name)]


def _combined(op: str, *operands: _Sum) -> _Sum:
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*operands)
    if op in ("maximum", "minimum"):
        operands = tuple(sorted(operands, key=_is_number))
    return (_Term(1.0, 0, op, operands),)


def _is_number(terms: _Sum) -> bool:
    return len(terms) == 1 and not terms[0].power and not terms[0].function


def _sum(terms: Iterable[_Term]) -> _Sum:
    """Like terms and factors of zero are refused: in floats, x + 1e9 - 1e9 is not x, and 0 * x is not always 0."""
    ordered = tuple(sorted(terms, key=lambda term: (term.power, term.function)))
    distinct = len({(term.power, term.function) for term in ordered}) == len(ordered)
    if not distinct or not all(term.coefficient and math.isfinite(term.coefficient) for term in ordered):
        raise _NotAnActivation
    return ordered


def _product(first: _Sum, second: _Sum) -> _Sum:
    if any(term.function for term in first) and any(term.function for term in second):
        raise _NotAnActivation
    return _sum(
        _Term(a.coefficient * b.coefficient, a.power + b.power, a.function or b.function, a.arguments or b.arguments)
        for a in first
        for b in second
    )


def _reciprocal(terms: _Sum) -> _Sum:
    if _is_number(terms) and terms[0].coefficient:
        return (_Term(1 / terms[0].coefficient),)
    return (_Term(1.0, 0, "reciprocal", (terms,)),)


_ARITHMETIC: dict[str, Callable[[_Sum, _Sum], _Sum]] = {
    "add": lambda first, second: _sum(first + second),
    "subtract": lambda first, second: _sum(first + _product(second, (_Term(-1.0),))),
    "multiply": _product,
    "divide": lambda first, second: _product(first, _reciprocal(second)),
}


def _near(found: _Sum, wanted: _Sum, tolerance: float) -> bool:
    def same(term: _Term, other: _Term) -> bool:
        # A constant that even a half holds, such as 6 or 0.5, has no rounding to allow for.
        exact = float(np.float16(other.coefficient)) == other.coefficient
        return (
            (term.power, term.function) == (other.power, other.function)
            and math.isclose(term.coefficient, other.coefficient, rel_tol=0 if exact else tolerance)
            and all(_near(*pair, tolerance) for pair in zip(term.arguments, other.arguments, strict=True))
        )

    return len(found) == len(wanted) and all(map(same, found, wanted))
