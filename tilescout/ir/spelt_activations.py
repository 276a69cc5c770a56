"""Recognise an activation that is spelt out in small operations.

The operations and each spelling in the table are multiplied out into sums of terms, coefficient * x**power * call(...),
and then compared. So neither the order of the factors matters, nor where the constants stand.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tilescout.ir.dtypes import TYPES, numpy_type
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.expression import Apply, Constant, Expression, apply, rewrite
from tilescout.ir.spellings import spellings

# No spelling puts more operations between x and its activation.
DEEPEST = 10
# Constants such as 0.797885 are written with six digits.
_SIX_DIGITS = 4e-6


class Term(NamedTuple):
    coefficient: float
    power: int = 0
    # A function that is a factor too, if any, and its arguments.
    function: str = ""
    arguments: tuple[tuple[Any, ...], ...] = ()


Sum = tuple[Term, ...]
X: Sum = (Term(1.0, 1),)


class NotAnActivation(Exception):
    pass


def activation_named(expand: Callable[[], Sum], dtype: str) -> str | None:
    """The activation that the sum spells, with constants that were rounded to `dtype`."""
    try:
        found = expand()
    except NotAnActivation:
        return None
    # Two rounded constants may meet in one coefficient.
    tolerance = max(_SIX_DIGITS, 1.5 * TYPES[dtype].epsilon)
    return next((name for name, wanted in _known_sums() if _near(found, wanted, tolerance)), None)


def with_activations(expression: Expression, dtype: str = "float32") -> Expression:
    """Each spelt activation of float32 becomes the table's entry. Its constants may have been rounded to `dtype`."""

    def named(node: Expression) -> Expression:
        if not isinstance(node, Apply) or node.dtype != "float32" or node.op in ACTIVATIONS:
            return node
        for x in reversed(node.nodes[:-1]):
            # Every spelling is a function of x alone.
            alone = x.dtype == "float32" and 0 < len(x.loads) == len(node.loads)
            if alone and (name := activation_named(functools.partial(_of_expression, node, x), rounded_to(node, x))):
                return apply(name, x)
        return node

    def rounded_to(node: Expression, x: Expression) -> str:
        constants = np.array([each.value for each in {*node.nodes} - {*x.nodes} if isinstance(each, Constant)])
        with np.errstate(all="ignore"):
            return dtype if np.array_equal(constants.astype(numpy_type(dtype)), constants) else "float32"

    return rewrite(expression, named)


def _of_expression(node: Expression, x: Expression, depth: int = 0) -> Sum:
    if node == x:
        return X
    if isinstance(node, Constant):
        return (Term(node.value),)
    if not isinstance(node, Apply) or node.dtype != x.dtype or depth == DEEPEST:
        raise NotAnActivation
    return combined(node.op, *(_of_expression(each, x, depth + 1) for each in node.operands))


@functools.cache
def _known_sums() -> list[tuple[str, Sum]]:
    return [(name, _of_expression(each, each.loads[0])) for name in ACTIVATIONS for each in spellings(name)]


def combined(op: str, *operands: Sum) -> Sum:
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*operands)
    if op in ("maximum", "minimum"):
        operands = tuple(sorted(operands, key=_is_number))
    return (Term(1.0, 0, op, operands),)


def _is_number(terms: Sum) -> bool:
    return len(terms) == 1 and not terms[0].power and not terms[0].function


def _sum(terms: Iterable[Term]) -> Sum:
    """Like terms and factors of zero are refused: in floats, x + 1e9 - 1e9 is not x, and 0 * x is not always 0."""
    ordered = tuple(sorted(terms, key=lambda term: (term.power, term.function)))
    distinct = len({(term.power, term.function) for term in ordered}) == len(ordered)
    if not distinct or not all(term.coefficient and math.isfinite(term.coefficient) for term in ordered):
        raise NotAnActivation
    return ordered


def _product(first: Sum, second: Sum) -> Sum:
    if any(term.function for term in first) and any(term.function for term in second):
        raise NotAnActivation
    return _sum(
        Term(a.coefficient * b.coefficient, a.power + b.power, a.function or b.function, a.arguments or b.arguments)
        for a in first
        for b in second
    )


def _reciprocal(terms: Sum) -> Sum:
    if _is_number(terms) and terms[0].coefficient:
        return (Term(1 / terms[0].coefficient),)
    return (Term(1.0, 0, "reciprocal", (terms,)),)


_ARITHMETIC: dict[str, Callable[[Sum, Sum], Sum]] = {
    "add": lambda first, second: _sum(first + second),
    "subtract": lambda first, second: _sum(first + _product(second, (Term(-1.0),))),
    "multiply": _product,
    "divide": lambda first, second: _product(first, _reciprocal(second)),
}


def _near(found: Sum, wanted: Sum, tolerance: float) -> bool:
    def same(term: Term, other: Term) -> bool:
        # A constant that even a half holds, such as 6 or 0.5, has no rounding to allow for.
        exact = float(np.float16(other.coefficient)) == other.coefficient
        return (
            (term.power, term.function) == (other.power, other.function)
            and math.isclose(term.coefficient, other.coefficient, rel_tol=0 if exact else tolerance)
            and all(_near(*pair, tolerance) for pair in zip(term.arguments, other.arguments, strict=True))
        )

    return len(found) == len(wanted) and all(map(same, found, wanted))
