"""Whether the mask hides a block of keys from a panel of queries whole, or shows it whole."""

from tvm import tirx

from tilescout.intrinsics.cpu.vector import reduce_lanes
from tilescout.ir.builder import Condition, Index, ceil_div, smaller
from tilescout.ir.dtypes import TYPES
from tilescout.ir.emitter import Value
from tilescout.ir.expression import Expression
from tilescout.ir.vectors import splat
from tilescout.ops.attention.block_test import BlockTest, block_test
from tilescout.ops.attention.scoring import KEY, QUERY
from tilescout.schedules.cpu.attention.heads import Heads

# A sequence, a head, and the panel's first query.
Corner = tuple[Index, Index, Index]


class PanelTest:
    def __init__(self, test: BlockTest, heads: Heads, lanes: int, corner: Corner, queries: int, length: Index) -> None:
        self._test, self._heads, self._lanes = test, heads, lanes
        self._corner, self._queries, self._length = corner, queries, length
        self._steady = {
            each: self._bounds(each, 0, 1) for each in test.terms if KEY not in heads.work.scoring.positions(each)
        }

    @classmethod
    def of(cls, heads: Heads, lanes: int, corner: Corner, queries: int, length: Index) -> "PanelTest | None":
        """None if the mask needs no test."""
        return cls(test, heads, lanes, corner, queries, length) if (test := block_test(heads.work)) else None

    def of_keys(self, start: Index, keys: Index) -> tuple[Condition, Condition]:
        """Whether any of these keys may be shown, and whether all are."""
        bounds = [self._steady.get(each) or self._bounds(each, start, keys) for each in self._test.terms]
        return self._test.lower(
            self._heads.vector(KEY, self._lanes, *self._corner, start, self._length).emitter, bounds
        )

    def _bounds(self, term: Expression, start: Index, keys: Index) -> tuple[Value, Value]:
        """The least and the greatest. Vectors run along the queries, if it depends on them."""
        writer, lanes, (sequence, head, first) = self._heads.writer, self._lanes, self._corner
        work = self._heads.work
        axis = QUERY if QUERY in work.scoring.positions(term) else KEY
        lowest, highest = TYPES[term.dtype].limits
        least, greatest = (writer.variable("bound", splat(int(each), lanes, term.dtype)) for each in (highest, lowest))
        step, extent = (1, work.q_len) if axis == QUERY else (lanes, work.kv_len)
        # The last vector steps back, since what lies past the end would widen the bounds.
        last = max(0, extent - lanes)
        for vector in writer.loop("vector", ceil_div(self._queries, lanes) if axis == QUERY else 1):
            for key in writer.loop("key", ceil_div(keys, step)):
                query, at = first + vector * lanes, start + key * step
                query, at = (smaller(query, last), at) if axis == QUERY else (query, smaller(at, last))
                origin = sequence, head, query, at, self._length
                value = writer.let("term", self._heads.vector(axis, lanes, *origin).lower(term))
                least.set(tirx.min(least.value, value))
                greatest.set(tirx.max(greatest.value, value))
        low, high = reduce_lanes(writer.let, least.value, tirx.min), reduce_lanes(writer.let, greatest.value, tirx.max)
        return writer.variable("least", low).value, writer.variable("greatest", high).value
