"""How attention's scores are scaled and masked, in TensorIR. The definition and the CPU's and CUDA's kernels use it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilescout.ir.builder import Index, select
from tilescout.ir.dtypes import is_float
from tilescout.ir.emitter import Emitter, Value
from tilescout.ir.expression import Apply, Constant, Expression, Load, apply, rewrite
from tilescout.ir.sizes import highest, is_extent
from tilescout.ir.vectors import Let, constant, constant_like, convert, splat
from tilescout.ops.attention.key_range import clamp
from tilescout.ops.attention.scoring import (
    HEAD,
    KEY,
    LENGTH,
    PRODUCT,
    QUERY,
    SEQUENCE,
    Affine,
    Lookup,
    affine,
    operands_of,
    split_factor,
)
from tilescout.ops.attention.workload import FILL, LARGEST_SCORE, Attention

# A tile may reach this far past the last query or key.
_OVERHANG = 512


def in_base_two(work: Attention) -> bool:
    """Whether a kernel may fold log2(e) into the scale. The lowest float in an additive mask would overflow."""
    floats = [each for each in work.score.nodes if is_float(each.dtype)]
    filled = any(isinstance(each, Constant) and LARGEST_SCORE < abs(each.value) < math.inf for each in floats)
    loaded = work.scoring.positions(*(each for each in floats if isinstance(each, Load))) & {QUERY, KEY}
    return not (work.adds_mask or filled or loaded)


def score_scale(work: Attention) -> float:
    """What q @ k is multiplied by, in a kernel that follows `in_base_two` and leaves the rest to `final_score`."""
    return 1.0 if work.score != PRODUCT else work.scale * _unit(work)


def final_score(work: Attention) -> Expression:
    """The score in such a kernel, of the product times `score_scale`."""
    if work.score == PRODUCT:
        return PRODUCT
    score, factor = unscaled_score(work)
    return score if factor * _unit(work) == 1 else score * (factor * _unit(work))


def _unit(work: Attention) -> float:
    return math.log2(math.e) if in_base_two(work) else 1.0


@functools.lru_cache(maxsize=64)
def unscaled_score(work: Attention) -> tuple[Expression, float]:
    """The score as an expression of q @ k itself, and the constant that it is then multiplied by."""

    def fold(node: Expression) -> Expression:
        if node == PRODUCT:
            return node * work.scale
        rest, factor = split_factor(node) if is_float(node.dtype) else (node, 1.0)
        return rest * factor if rest != node and 1e-30 < abs(factor) < 1e30 else node

    return split_factor(rewrite(work.score, fold))


def mask_offset(work: Attention, sequence: Index, head: Index, query: Index, key: Index) -> Index:
    plane = sequence * work.heads + head if work.mask_heads else sequence
    return (plane * work.q_len + query) * work.kv_len + key


def add_mask(work: Attention, score: Value, term: Value, let: Let = lambda _, value: value) -> Value:
    """A scaled score under its entry in an additive mask."""
    if work.mask != "fill":
        return score + term
    term = let("term", term)
    return select(term <= constant_like(FILL, term), term, score + term)


@dataclass(frozen=True)
class ScoreSite:
    """Lowers a score or a mask at `origin` plus `steps`. Each maps positions to values.

    A sum of positions becomes its value at the origin, which a tile's scores share, plus that of the steps, which the
    compiler knows. So a distance such as ALiBi's takes one addition and no conversion.
    """

    work: Attention
    emitter: Emitter
    # An element of an operand, by its name and offset, in its working type.
    element: Callable[[str, Index], Value]
    origin: Mapping[Load, Index]
    steps: Mapping[Load, Value] = field(default_factory=dict)
    lanes: int = 1
    # Whether every position is one of the workload's own, and none is in a tile's overhang.
    inside: bool = False

    def lower(self, expression: Expression, product: Value = None) -> Value:
        expression, sums = _with_sums(self.work, expression)

        def load(name: str) -> Value:
            if name in sums:
                return self._sum(*sums[name])
            return product if name == PRODUCT.name else self.look_up(self.work.scoring.named[name])

        return self.emitter.lower(expression, load, self.lanes)

    def hide(self, score: Value) -> Value:
        """Minus infinity where `work.shown` does not hold."""
        assert self.work.shown is not None
        return self.lower(apply("where", self.work.shown, PRODUCT, -math.inf), score)

    def look_up(self, lookup: Lookup) -> Value:
        """For one lane."""
        offset, safe = self.lower(lookup.offset), self.inside and _stays_inside(self.work, lookup)
        return self.element(lookup.operand.name, offset if safe else clamp(offset, lookup.operand.size - 1))

    def _sum(self, terms: Affine, dtype: str) -> Value:
        moving = [(term, factor) for term, factor in terms.items() if term and factor]
        start = terms.get(None, 0) + sum(_int32(self.origin[term]) * factor for term, factor in moving)
        value = splat(convert(constant(start), dtype), self.lanes)
        steps = [(constant(self.steps[term]), factor) for term, factor in moving if term in self.steps]
        scaled = [step * constant_like(factor, step) for step, factor in steps]
        return value + convert(sum(scaled[1:], scaled[0]), dtype) if scaled else value


def origin_of(sequence: Index, head: Index, query: Index, key: Index, length: Index) -> dict[Load, Index]:
    return {SEQUENCE: sequence, HEAD: head, QUERY: query, KEY: key, LENGTH: length}


def _stays_inside(work: Attention, lookup: Lookup) -> bool:
    """Whether its offset is in its operand at each of the workload's positions."""
    if not (terms := affine(lookup.offset)):
        return False
    last = origin_of(work.batch - 1, work.heads - 1, work.q_len - 1, work.kv_len - 1, work.kv_len)
    reaches = [factor * last[term] for term, factor in terms.items() if term]
    least, most = (terms.get(None, 0) + sum(end(each, 0) for each in reaches) for end in (min, max))
    return least >= 0 and most < lookup.operand.size


def _int32(index: Index) -> Index:
    return index if is_extent(index) else convert(index, "int32")


@functools.lru_cache(maxsize=256)
def _with_sums(work: Attention, expression: Expression) -> tuple[Expression, dict[str, tuple[Affine, str]]]:
    """The expression with a load in place of each sum of positions that its type holds exactly, and those sums."""
    extents = origin_of(work.batch, work.heads, work.q_len + _OVERHANG, work.kv_len + _OVERHANG, work.kv_len)
    sums: dict[str, tuple[Affine, str]] = {}

    def exact_sum(node: Expression, dtype: str) -> Load | None:
        terms = None if isinstance(node, Constant) else affine(node)
        reach = highest(sum(abs(factor) * (extents[term] if term else 1) for term, factor in (terms or {}).items()))
        if not terms or (reach >= (2**24 if is_float(dtype) else 2**31) and not isinstance(node, Load)):
            return None
        name = f"sum {len(sums)}"
        sums[name] = terms, dtype
        return Load(name, dtype)

    @functools.cache
    def replaced(node: Expression) -> Expression:
        for whole in operands_of(node, "cast") if node.dtype == "float32" else ():
            for signed in operands_of(whole, "abs"):
                if found := exact_sum(signed, node.dtype):
                    return apply("abs", found)
            if found := exact_sum(whole, node.dtype):
                return found
        if found := exact_sum(node, node.dtype):
            return found
        return Apply(node.op, tuple(map(replaced, node.operands)), node.dtype) if isinstance(node, Apply) else node

    return replaced(expression), sums
