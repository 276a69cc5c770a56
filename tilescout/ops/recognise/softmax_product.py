"""Find softmax(score(q @ k)) @ v in a stage, whatever its layouts.

A kernel keeps scores, weights and sums in float32, so a definition's roundings of those to halves are passed over.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NoReturn

from tilescout.ir.dtypes import FLOATS, NARROW_FLOATS
from tilescout.ir.expression import Apply, Constant, Expression, Position, apply, replace, rewrite
from tilescout.ops.attention.scoring import PRODUCT, operands_of, split_factor
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.simplify import as_index, simplified
from tilescout.ops.recognise.stages import Access, Declined, Definition, Stage, accesses, at, axes_of

# A row max that is kept above a floor is the true one for any ordinary score if the floor is this low.
_HIGHEST_FLOOR = -6e4
# Added to a row sum of 1 or more, this changes nothing that float32 would show.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class SoftmaxProduct:
    """Its expressions are over the stage's axes, `key` and `feature`."""

    key: Position
    feature: Position
    q: Expression
    k: Expression
    v: Expression
    # Of PRODUCT, which stands for the sum of q * k.
    score: Expression
    # Where one of these fails, the weight is set to zero.
    conditions: tuple[Expression, ...]
    # What is subtracted from a row of scores that are all lower. Without a row max it is 0.
    floor: float
    # Whether a row of weights that are all zero gives zeros.
    guarded: bool


@dataclass
class _Factors:
    above: list[Expression]
    below: list[Expression]
    constant: float = 1.0

    @classmethod
    def of(cls, *nodes: Expression) -> "_Factors":
        factors = cls([], [])
        for node in nodes:
            factors._add(node, True)
        return factors

    def varying(self, axis: Position, wanted: bool) -> "_Factors":
        """Those that vary along the axis, or else those that do not, without the constant."""
        above, below = (
            [each for each in side if (axis in axes_of(each)) == wanted] for side in (self.above, self.below)
        )
        return _Factors(above, below)

    def _add(self, node: Expression, above: bool) -> None:
        inner = before_rounding(node)
        if isinstance(inner, Constant) and inner.value:
            self.constant *= inner.value if above else 1 / inner.value
        elif operands := operands_of(inner, "multiply", "divide"):
            self._add(operands[0], above)
            self._add(operands[1], above != bool(operands_of(inner, "divide")))
        else:
            (self.above if above else self.below).append(node)


def half_of(node: Expression) -> Expression | None:
    """The half that it widens."""
    return next((each for each in operands_of(node, "cast") if each.dtype in NARROW_FLOATS), None)


def before_rounding(node: Expression) -> Expression:
    half = half_of(node)
    wide = [each for each in operands_of(half, "cast") if each.dtype == node.dtype] if half else []
    return before_rounding(wide[0]) if wide else node


def canonical(expression: Expression) -> Expression:
    """With one spelling for each sum of positions, by whichever reshapes it came."""

    def spelt(node: Expression) -> Expression:
        index = as_index(node) if node.dtype == "int32" else None
        return index.expression if index and max(map(abs, index.bounds)) < 2**31 else simplified(node)

    return rewrite(expression, spelt)


class _Finder:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition

    def reduction(self, node: Expression, kind: str) -> tuple[Stage, Expression] | None:
        """The reduction along one axis that the node reads, and its term there."""
        node = before_rounding(node)
        access = half_of(node) or node
        stage = self.definition.reduction(access) if isinstance(access, Access) and access.dtype in FLOATS else None
        if not isinstance(access, Access) or not stage or stage.reducer != kind or len(stage.reduce_axes) != 1:
            return None
        return stage, stage.element(access.indices)

    def along(self, node: Expression, kind: str, key: Position) -> tuple[Stage, Expression] | None:
        """Likewise, if that axis can be the keys. The term is then over `key`."""
        found = None if key in axes_of(node) else self.reduction(node, kind)
        if not found or found[0].reduce_axes[0].extent != key.extent:
            return None
        return found[0], at(found[1], {found[0].reduce_axes[0]: Index.of(key)})

    def weighted_sum(self, factors: _Factors, key: Position) -> SoftmaxProduct:
        """`factors` are those of the second product's term, and of whatever multiplies that product."""
        for divisor in factors.below:
            row_sum, guarded = _without_guard(divisor)
            if total := self.along(row_sum, "sum", key):
                break
        else:
            raise Declined("it is not divided by a sum over the same keys")
        sums = [each for each in accesses(total[1]) if key in each.offset.axes and self.reduction(each, "sum")]
        if not sums:
            raise Declined("its weights are not made from a product")
        product = max(sums, key=lambda each: each.buffer.size)
        weight = _of_product(total[1], product)
        same = [each for each in factors.above if _of_product(each, product) == weight]
        if not same:
            raise Declined("it is divided by the sum of other weights than its own")
        factors.above.remove(same[0])
        factors.below.remove(divisor)
        score, conditions, floor = self._exponent(weight, product, key)
        if guarded and (conditions or not floor):
            raise Declined("it guards a row sum that may be small")
        stage, term = self.reduction(product, "sum") or _declined("its weights are not made from a product")
        first = _Factors.of(term)
        q, k, v = map(_multiplied, (first.varying(key, False), first.varying(key, True), factors))
        score = replace(score, {PRODUCT: PRODUCT * first.constant})
        return SoftmaxProduct(key, stage.reduce_axes[0], q, k, v, score, conditions, floor, guarded)

    def _exponent(
        self, weight: Expression, product: Access, key: Position
    ) -> tuple[Expression, tuple[Expression, ...], float]:
        """The score, conditions and floor of a weight."""
        match weight:
            case Apply("where", (condition, inner, Constant(0))):
                kept = {condition: Constant(True, "bool")}
            case Apply("where", (hidden, Constant(0), inner)):
                condition, kept = apply("not", hidden), {hidden: Constant(False, "bool")}
            case Apply("exp", (power,)):
                return self._shifted(power, 1.0, product, key)
            case Apply("power", (Constant(base), power)) if base > 1:
                return self._shifted(power, math.log(base), product, key)
            case _:
                raise Declined("its weights are not exponentials")
        score, conditions, floor = self._exponent(inner, product, key)
        return rewrite(replace(score, kept), simplified), (*conditions, condition), floor

    def _shifted(
        self, power: Expression, unit: float, product: Access, key: Position
    ) -> tuple[Expression, tuple[Expression, ...], float]:
        difference, factor = split_factor(power)
        score, shift = operands_of(difference, "subtract") or (power, power)
        if not any(self.reduction(each, "max") for each in accesses(shift)):
            return power * unit, (), 0.0
        shift, outer = split_factor(before_rounding(shift))
        shift, floor = _bounded_below(before_rounding(shift))
        stage, term = self.along(shift, "max", key) or _declined("what it subtracts is not the row max")
        (own, scale), (theirs, inner) = split_factor(score), split_factor(_of_product(term, product))
        floor = max(floor, -math.inf if stage.start is None else stage.start)
        if own != theirs or not math.isclose(scale, inner * outer, rel_tol=1e-6) or min(factor, outer) <= 0:
            raise Declined("what it subtracts is the maximum of other scores")
        if floor > _HIGHEST_FLOOR:
            raise Declined("its row max has a floor")
        return score * (factor * unit), (), floor * outer * factor * unit


def find(stage: Stage, definition: Definition) -> tuple[SoftmaxProduct, Expression | None]:
    """Attention, and the part of an elementwise stage's value that it is. A sum can only be attention as a whole."""
    finder = _Finder(definition)
    if stage.reducer:
        if stage.reducer != "sum" or len(stage.reduce_axes) != 1 or stage.output.dtype not in FLOATS:
            raise Declined("it is not a sum of floats along one axis")
        return finder.weighted_sum(_Factors.of(stage.value), stage.reduce_axes[0]), None
    reason = Declined("it reads no weighted sum")
    # The innermost first, so that what multiplies the result is left to the stage.
    for node in (each for each in stage.value.nodes if each.dtype == "float32"):
        outer = _Factors.of(node)
        for number, mixed in enumerate(outer.above):
            if found := finder.reduction(mixed, "sum"):
                factors = _Factors.of(found[1], *outer.above[:number], *outer.above[number + 1 :])
                factors.below += outer.below
                factors.constant *= outer.constant
                try:
                    return finder.weighted_sum(factors, found[0].reduce_axes[0]), node
                except Declined as problem:
                    reason = problem
    raise reason


def _declined(reason: str) -> NoReturn:
    raise Declined(reason)


def _of_product(expression: Expression, product: Access) -> Expression:
    """With PRODUCT for the first product, and nothing rounded that follows from it."""
    expression = replace(expression, {product.value: PRODUCT})
    return canonical(rewrite(expression, lambda node: before_rounding(node) if PRODUCT in node.loads else node))


def _multiplied(factors: _Factors) -> Expression:
    if not factors.above or any(each.dtype != "float32" for each in (*factors.above, *factors.below)):
        raise Declined("a product does not have two operands of floats")
    value = functools.reduce(operator.truediv, factors.below, functools.reduce(operator.mul, factors.above))
    return value if factors.constant == 1 else value * factors.constant


def _bounded_below(node: Expression) -> tuple[Expression, float]:
    match node:
        case Apply("maximum", (rest, Constant(floor))) | Apply("maximum", (Constant(floor), rest)):
            return rest, floor
    return node, -math.inf


def _without_guard(divisor: Expression) -> tuple[Expression, bool]:
    """A row sum is at least 1 after the row max is subtracted, unless every weight is zero."""
    divisor = before_rounding(divisor)
    match divisor:
        case Apply("add", (rest, Constant(small))) if 0 < small <= _NEGLIGIBLE:
            return rest, True
    rest, floor = _bounded_below(divisor)
    return (rest, floor > 0) if 0 <= floor <= 1 else (divisor, False)
