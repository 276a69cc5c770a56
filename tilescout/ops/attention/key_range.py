"""The keys that attention's queries may see, in TensorIR: what `lengths`, `causal`, `window` and a mask leave."""

import functools
from dataclasses import dataclass

from tilescout.ir.builder import Index, larger, smaller
from tilescout.ops.attention.visibility import Staircase
from tilescout.ops.attention.workload import Attention


def clamp(index: Index, highest: int) -> Index:
    """Indices that are already on the GPU cannot be checked without waiting for it, so they are kept in range."""
    return smaller(larger(index, 0), highest)


@dataclass(frozen=True)
class KeyRange:
    """Of one sequence with `length` keys. The causal diagonal ends at its last query and its last key."""

    work: Attention
    length: Index

    @property
    def diagonal(self) -> Index:
        """Causal query i sees the keys up to i + diagonal."""
        return self.length - self.work.q_len

    def end(self, query: Index) -> Index:
        """The first key past this query's diagonal, or past the sequence. It may be negative."""
        return query + self.length - (self.work.q_len - 1) if self.work.causal else self.length

    def tile_end(self, first_query: Index, queries: int) -> Index:
        """The first key that none of a tile of causal queries sees. The tile may run past the last query."""
        return larger(0, self.length - larger(0, self.work.q_len - queries - first_query))

    def first_seen(self, query: Index) -> Index:
        """Neither this query nor a later one sees an earlier key."""
        first = larger(self.end(query) - self.work.window, 0) if self.work.window else 0
        return self._bounded(first, larger, "first", query)

    def end_seen(self, query: Index, end: Index) -> Index:
        """`end`, less the keys that the mask hides from this query and from all earlier ones."""
        return self._bounded(end, smaller, "end", query)

    def shown(self, lowest: Index, highest: Index) -> tuple[Index, Index]:
        """A range of keys in which `work.shown` holds for all the queries from one to the other."""
        if self.work.scoring.loaded_mask is not None:
            return self.work.kv_len, 0
        first = self.end(highest) - self.work.window if self.work.window else 0
        end = self._bounded(self.work.kv_len, smaller, "shown_end", lowest)
        return self._bounded(first, larger, "shown_first", highest), end

    def _bounded(self, bound: Index, tighter: Index, name: str, query: Index) -> Index:
        if self.work.scoring.mask is None:
            return bound
        stairs = _staircase(self.work, name)
        if stairs.lowest == stairs.highest:
            return tighter(bound, stairs.lowest)
        return tighter(bound, smaller(larger(stairs.unclamped(query), stairs.lowest), stairs.highest))


@functools.lru_cache(maxsize=256)
def _staircase(work: Attention, name: str) -> Staircase:
    fit = Staircase.above if name in ("end", "shown_first") else Staircase.below
    return fit(getattr(work.visibility(work.scoring.mask), name))
