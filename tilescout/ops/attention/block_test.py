"""Whether a mask hides a block of scores whole, or shows it whole, from bounds on its terms over the block.

`documents[query] == documents[key]` holds nowhere if the two sides' ranges are apart, and everywhere if both are one
value. That takes a look at each query and at each key, and not at each pair.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilescout.ir.emitter import Emitter, Value
from tilescout.ir.expression import Apply, Constant, Expression, Load, apply
from tilescout.ops.attention.scoring import KEY, QUERY, Scoring
from tilescout.ops.attention.workload import Attention

# A mask of positions is worth testing if it hides this many keys between a query's first and last, in the mean.
_LEAST_HOLE = 64
# The type in which each integer is bounded.
_BOUNDED_AS = dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), "int32") | {
    "uint32": "int64",
    "int64": "int64",
}
_Bounds = tuple[Expression, Expression]


@dataclass(frozen=True)
class BlockTest:
    # Integers, of which a kernel finds the least and the greatest over the block. Wider bounds are safe.
    terms: tuple[Expression, ...]
    # Of those bounds. Unless the first holds, no key is shown. If the second holds, every key is.
    some: Expression
    every: Expression

    def lower(self, emitter: Emitter, bounds: Sequence[tuple[Value, Value]]) -> tuple[Value, Value]:
        """`some` and `every`, from the least and the greatest of each term."""
        values = {
            load.name: value
            for number, (term, pair) in enumerate(zip(self.terms, bounds, strict=True))
            for load, value in zip(_loads(number, term), pair, strict=True)
        }
        return emitter.lower(self.some, values.__getitem__), emitter.lower(self.every, values.__getitem__)


@functools.lru_cache(maxsize=64)
def block_test(work: Attention) -> BlockTest | None:
    """The test of `work.shown`, unless a range of keys for each query says nearly as much."""
    if work.shown is None or (work.scoring.loaded_mask is None and not _has_holes(work)):
        return None
    writer = _Bounder(work.scoring)
    every, some = writer.truth(work.shown)
    return BlockTest(tuple(writer.terms), some, every)


def _has_holes(work: Attention) -> bool:
    if work.scoring.mask is None:
        return False
    seen = work.visibility(work.scoring.mask)
    return bool(((seen.end - seen.first).clip(0) - seen.least).mean() >= _LEAST_HOLE)


def _loads(number: int, term: Expression) -> tuple[Load, Load]:
    return Load(f"least {number}", term.dtype), Load(f"greatest {number}", term.dtype)


class _Bounder:
    """Interval arithmetic on what depends on both the query and the key. Anything else becomes a term."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring = scoring
        self.terms: dict[Expression, int] = {}

    def truth(self, node: Expression) -> _Bounds:
        """Whether it must hold all over the block, and whether it may hold anywhere."""
        match node if self._of_pairs(node) else None:
            case Apply("and" | "or" as op, (left, right)):
                first, second = self.truth(left), self.truth(right)
                return apply(op, first[0], second[0]), apply(op, first[1], second[1])
            case Apply("not", (inner,)):
                every, some = self.truth(inner)
                return apply("not", some), apply("not", every)
            case Apply("less" | "less_equal" | "equal" as op, (left, right)) if left.dtype in _BOUNDED_AS:
                (low, high), (other_low, other_high) = self._number(left), self._number(right)
                if op == "equal":
                    return (high <= other_low) & (other_high <= low), (low <= other_high) & (other_low <= high)
                return apply(op, high, other_low), apply(op, low, other_high)
        low, high = self._term(apply("where", node, Constant(1, "int32"), Constant(0, "int32")))
        return low > 0, high > 0

    def _number(self, node: Expression) -> _Bounds:
        # Arithmetic on an operand's values may wrap around, which would break its bounds.
        of_positions = not any(each.name in self._scoring.named for each in node.loads)
        match node if of_positions and self._of_pairs(node) and node.dtype == "int32" else None:
            case Apply("add", (left, right)):
                (low, high), (other_low, other_high) = self._number(left), self._number(right)
                return low + other_low, high + other_high
            case Apply("subtract", (left, right)):
                (low, high), (other_low, other_high) = self._number(left), self._number(right)
                return low - other_high, high - other_low
            case Apply("abs", (inner,)):
                low, high = self._number(inner)
                return apply("larger", apply("larger", low, -high), 0), apply("larger", high, -low)
        wide = _BOUNDED_AS[node.dtype]
        return (Constant(node.value, wide),) * 2 if isinstance(node, Constant) else self._term(node.astype(wide))

    def _term(self, node: Expression) -> _Bounds:
        return _loads(self.terms.setdefault(node, len(self.terms)), node)

    def _of_pairs(self, node: Expression) -> bool:
        return {QUERY, KEY} <= self._scoring.positions(node)
