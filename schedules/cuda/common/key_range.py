"""The keys that attention's queries may see, before any mask: what `lengths` and `causal` leave."""

from dataclasses import dataclass

from tilescout.ir.builder import Index, larger, smaller
from tilescout.ops import Attention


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
        """The first key that this query does not see. It may be negative."""
        return query + self.length - (self.work.q_len - 1) if self.work.causal else self.length

    def tile_end(self, first_query: Index, queries: int) -> Index:
        """The first key that none of a tile of causal queries sees. The tile may run past the last query."""
        return larger(0, self.length - larger(0, self.work.q_len - queries - first_query))
