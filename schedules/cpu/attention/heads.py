"""The parameters of an attention program, where each head's rows lie, and which keys a query sees."""

import math
from collections.abc import Iterator

from tilescout.family import Program
from tilescout.intrinsics.cpu.vector import widen
from tilescout.ir.builder import Index, both, ceil_div, select
from tilescout.ir.expression import Load
from tilescout.ir.vectors import PrimExpr, convert, splat
from tilescout.ops.attention.key_range import KeyRange
from tilescout.ops.attention.scores import add_mask, mask_offset, origin_of
from tilescout.ops.attention.scoring import KEY, PRODUCT
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.attention.score_vector import ScoreVector
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.writer import Writer, module

HIDDEN = float("-inf")


class Heads:
    """Starts the function `main`, with the workload's operands as its parameters."""

    def __init__(self, work: Attention) -> None:
        self.work, self.writer = work, Writer()
        self.arrays = {operand.name: self.writer.parameter(operand) for operand in (*work.inputs, work.output)}

    def queries(self, sequence: Index, head: Index) -> Matrix:
        return self._rows("q", sequence, head, self.work.heads, self.work.q_len, self.work.dim)

    def results(self, sequence: Index, head: Index) -> Matrix:
        return self._rows("out", sequence, head, self.work.heads, self.work.q_len, self.work.v_dim)

    def cached(self, name: str, sequence: Index, kv_head: Index, token: Index) -> Matrix:
        """The keys (`k`) or values (`v`) from this token on. In a paged cache, only the first row is valid."""
        work = self.work
        size = work.dim if name == "k" else work.v_dim
        if not work.page:
            return self._rows(name, sequence, kv_head, work.kv_heads, work.kv_len, size).at(token, 0)
        entry = self.arrays["table"].load(sequence * work.table_width + token // work.page)
        page = self.writer.let("page", convert(entry, "int64"))
        return self._rows(name, page, kv_head, work.kv_heads, work.page, size).at(token % work.page, 0)

    def length(self, sequence: Index) -> Index:
        """A sequence's number of keys."""
        if not self.work.lengths:
            return self.work.kv_len
        return self.writer.let("length", convert(self.arrays["lengths"].load(sequence), "int64"))

    def key_end(self, length: Index, query: Index) -> Index:
        """The first key that a query does not see, before any mask. It may be negative."""
        return length + (query + 1 - self.work.q_len) if self.work.causal else length

    def mask(self, sequence: Index, head: Index, query: Index, key: Index, lanes: int) -> PrimExpr:
        """The mask of neighbouring keys, in the form that `masked` takes: a term to add, or an upper bound."""
        work = self.work
        loaded = self.arrays["mask"].load(mask_offset(work, sequence, head, query, key), lanes)
        if work.adds_mask:
            return widen(loaded, work.dtype)
        return select(loaded > splat(0, lanes, "uint8"), splat(math.inf, lanes), splat(HIDDEN, lanes))

    def masked(self, score: PrimExpr, mask: PrimExpr) -> PrimExpr:
        """A boolean mask is a minimum with an infinity. A visible NaN becomes infinity, and NaN again later."""
        if self.work.adds_mask:
            return add_mask(self.work, score, mask, self.writer.let)
        score, ceiling = self.writer.let("score", score), self.writer.let("ceiling", mask)
        # One instruction on x86, as the addition is.
        return select(score < ceiling, score, ceiling)

    def vector(self, axis: Load, lanes: int, *origin: Index) -> ScoreVector:
        """For the scores along an axis from a sequence, head, query and key. The sequence's length comes last."""
        return ScoreVector.along(axis, lanes, origin_of(*origin), self.work, self.writer, self.arrays)

    def finish_row(
        self, scores: Matrix, row: tuple[Index, Index, Index], first: Index, keys: Index, length: Index, lanes: int
    ) -> None:
        """Score and mask the scaled products of a sequence, head and query. They start at the key `first`."""
        work, writer = self.work, self.writer

        def each_vector(wanted: object) -> Iterator[tuple[Index, ScoreVector]]:
            for step in writer.loop("key", ceil_div(keys, lanes)) if wanted else ():
                yield step * lanes, self.vector(KEY, lanes, *row, first + step * lanes, length)

        for key, vector in each_vector(work.score != PRODUCT):
            scores.store(0, key, vector.lower(work.score, scores.floats(0, key, lanes)))
        self._apply_mask(scores, row, first, keys, lanes)
        if work.shown:
            shown_first, shown_end = KeyRange(work, length).shown(row[2], row[2])
            for whole in writer.cases(both(first >= shown_first, first + keys <= shown_end)):
                for key, vector in each_vector(not whole):
                    scores.store(0, key, vector.hide(scores.floats(0, key, lanes)))

    def _apply_mask(
        self, scores: Matrix, row: tuple[Index, Index, Index], first: Index, keys: Index, lanes: int
    ) -> None:
        whole = keys // lanes
        for count, stop, start in ((lanes, whole, 0), (1, keys, whole * lanes)) if self.work.mask else ():
            for step in self.writer.loop("key", stop, start):
                key = step * count
                mask = self.mask(*row, first + key, count)
                scores.store(0, key, self.masked(scores.floats(0, key, count), mask))

    def program(self) -> Program:
        return Program(module(main=self.writer), {"scratch_bytes": self.writer.scratch_bytes})

    def _rows(self, name: str, block: Index, head: Index, heads: int, rows: int, size: int) -> Matrix:
        if self.work.layout == "blhd":
            return Matrix(self.arrays[name], (block * rows * heads + head) * size, heads * size)
        return Matrix(self.arrays[name], (block * heads + head) * (rows * size), size)
