"""What the fused attention families share: a block's rows and keys, the online softmax, and merging split keys.

A block treats the query heads that share a head of keys as one matrix of rows, and so reads those keys once.
 `split` blocks, and `key_warps` groups of warps in each, may share the keys of the same rows.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tilescout.family import Knobs
from tilescout.intrinsics.ptx.arithmetic import LOG2_E, across_lanes, exp2, maximum, widen
from tilescout.ir.builder import Index, both, ceil_div, larger, select, smaller
from tilescout.ir.dtypes import LOWEST_FLOAT32
from tilescout.ir.vectors import Expression, constant
from tilescout.ops.attention import FILL, Attention
from tilescout.schedules.cuda.common.epilogue import each_item
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, store_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide

# A running maximum starts here and not at minus infinity, so that a row with no key yet gives no NaN.
_LOWEST = LOWEST_FLOAT32


def rows_of(work: Attention) -> int:
    return work.group * work.q_len


def parts_of(knobs: Knobs) -> int:
    return knobs["split"] * knobs.get("key_warps", 1)


def with_term(work: Attention, score: Expression, term: Expression) -> Expression:
    """A score and its entry in a mask of floats."""
    return select(term <= FILL, term, score + term) if work.mask == "fill" else score + term


def _weight(work: Attention, difference: Expression) -> Expression:
    """Scores are in powers of two, unless a mask is added: the lowest float there would overflow on conversion."""
    return exp2(difference * LOG2_E if work.adds_mask else difference)


class Block:
    """The code of one block, in which each thread keeps the running maximum and sum of `own_rows` rows."""

    def __init__(self, writer: KernelWriter, work: Attention, knobs: Knobs, own_rows: int, lanes: int) -> None:
        """`lanes` neighbouring threads share each row."""
        self.writer, self.work, self.knobs, self._lanes = writer, work, knobs, lanes
        size, keys, tiles = knobs["rows"], knobs["keys"], ceil_div(rows_of(work), knobs["rows"])
        self._sequence, self._head, tile, self._split = writer.unflatten(
            writer.block[0], work.batch, work.kv_heads, tiles, knobs["split"]
        )
        # The last rows see the most keys, so they start first.
        self._first_row = writer.let("first_row", (tiles - 1 - tile) * size)
        self._length: Index = work.kv_len
        if work.lengths:
            self._length = writer.let("length", _clamp(writer.array("lengths").load(self._sequence), work.kv_len))
        # Every row of the block sees the keys before `_common`, and none sees those from `seen` on.
        self._common = seen = self._length
        if work.causal:
            lowest = divide(self._first_row, work.q_len)[1]
            highest = smaller(lowest + size, work.q_len) - 1
            lowest = select(lowest + size <= work.q_len, lowest, 0)
            self._common, seen = (writer.let("seen", self._horizon(query)) for query in (lowest, highest))
        count = writer.let("count", ceil_div(larger(seen, 0), keys))
        share = writer.let("share", ceil_div(count, knobs["split"]))
        self.first_tile = writer.let("first_tile", self._split * share)
        self.end_tile = (
            count if knobs["split"] == 1 else writer.let("end_tile", smaller(self.first_tile + share, count))
        )
        self._peaks = writer.registers("peaks", own_rows, fill=_LOWEST)
        self._totals = writer.registers("totals", own_rows, fill=0.0)

    def query(self, row: Index) -> Index:
        """Where a row of the tile starts in q. Rows past the end repeat the last."""
        return self._global_row(self._clamped(row)) * self.work.dim

    def cached(self, key: Index, width: int) -> tuple[Index, Any]:
        """Where a key starts in k or v, and whether it exists. What lies past a sequence's end is never read."""
        work, writer = self.work, self.writer
        key = writer.let("key", key)
        valid = (not work.lengths and work.kv_len % self.knobs["keys"] == 0) or key < self._length
        if not work.page:
            return self._token(self._sequence, self._head, work.kv_heads, key, work.kv_len) * width, valid
        entry, slot = divide(key, work.page)
        listed = writer.let("listed", writer.array("table").load(self._sequence * work.table_width + entry, valid))
        return self._token(_clamp(listed, work.pages - 1), self._head, work.kv_heads, slot, work.page) * width, valid

    def hiding(self, tile: Index) -> Iterator[Callable[[Expression, Index, Index], Expression]]:
        """A function from a raw score, its row and its key to the scaled score, in a branch for each kind of tile."""
        work, keys = self.work, self.knobs["keys"]
        plain = not (work.causal or work.lengths or work.kv_len % keys)
        for whole in self.writer.cases(plain or (tile + 1) * keys <= self._common):
            yield functools.partial(self._score, whole)

    def soften(self, own_row: Index, scores: Any, places: Sequence[Index]) -> Expression:
        """Turn a row's scores, at `places` in those registers, into weights. Gives the factor for its earlier sums."""
        let, before = self.writer.let, self.writer.let("before", self._peaks[own_row])
        own = functools.reduce(maximum, (scores[place] for place in places), before)
        self._peaks[own_row] = peak = across_lanes(let, own, maximum, self._lanes)
        for place in places:
            scores[place] = _weight(self.work, scores[place] - peak)
        factor = let("factor", _weight(self.work, before - peak))
        self._totals[own_row] = sum((scores[place] for place in places), self._totals[own_row] * factor)
        return factor

    @contextmanager
    def storing(self, own_row: Index, row: Index, key_warp: Index = 0) -> Iterator[Callable[[Index, list[Any]], None]]:
        """A function that stores neighbouring sums of one row from a feature on, if the row exists."""
        writer, work, parts = self.writer, self.work, parts_of(self.knobs)
        total = across_lanes(writer.let, self._totals[own_row], operator.add, self._lanes)
        # The peak's own weight is 1, so only a row that saw no key has less.
        factor = 1.0 if parts > 1 else writer.let("factor", 1.0 / maximum(total, constant(1.0)))
        row = writer.let("row", self._first_row + row)
        part = self._split * self.knobs.get("key_warps", 1) + key_warp
        place = writer.let("place", self._global_row(row) * parts + part)

        def store(feature: Index, sums: list[Any]) -> None:
            run, array = aligned_run(len(sums), work.v_dim), writer.array("partial" if parts > 1 else "out")
            for first in range(0, len(sums), run):
                with writer.when(feature + first < work.v_dim):
                    scaled = [each * factor for each in sums[first : first + run]]
                    store_run(writer, array, place * work.v_dim + feature + first, scaled)

        with writer.when(rows_of(work) % self.knobs["rows"] == 0 or row < rows_of(work)):
            if parts > 1:
                with writer.when(writer.thread % self._lanes < 1):
                    store_run(writer, writer.array("softmax"), 2 * place, [self._peaks[own_row], total])
            yield store

    def _score(self, whole: bool, raw: Expression, row: Index, key: Index) -> Expression:
        work, writer = self.work, self.writer
        score = raw * (work.scale if work.adds_mask else work.scale * LOG2_E)
        query = divide(self._clamped(row), work.q_len)[1]
        visible = whole or key < (self._horizon(query) if work.causal else self._length)
        if work.mask:
            place = (self._sequence * work.q_len + query) * work.kv_len + key
            entry = writer.let("entry", writer.array("mask").load(place, visible))
            if work.adds_mask:
                score = with_term(work, score, widen(entry, work.dtype))
            else:
                visible = both(visible, tirx.Cast("int32", entry) > 0)
        return select(visible, score, -math.inf)

    def _horizon(self, query: Index) -> Index:
        return query + self._length - (self.work.q_len - 1)

    def _clamped(self, row: Index) -> Index:
        row, count = self._first_row + row, rows_of(self.work)
        return smaller(row, count - 1) if count % self.knobs["rows"] else row

    def _global_row(self, row: Index) -> Index:
        work = self.work
        if work.layout == "bhld":
            return (self._sequence * work.kv_heads + self._head) * rows_of(work) + row
        member, query = divide(row, work.q_len)
        return self._token(self._sequence, self._head * work.group + member, work.heads, query, work.q_len)

    def _token(self, outer: Index, head: Index, heads: int, token: Index, tokens: int) -> Index:
        if self.work.layout == "bhld":
            return (outer * heads + head) * tokens + token
        return (outer * tokens + token) * heads + head


def _clamp(index: Expression, highest: int) -> Expression:
    """Indices that are already on the GPU cannot be checked without waiting for it, so they are kept in range."""
    return smaller(larger(index, 0), highest)


def write_merge(call: Call, work: Attention, parts: int, overlaps: bool) -> None:
    """Weigh each part's sums by how far its maximum is below the row's."""
    run = aligned_run(4, work.v_dim)
    with each_item(call, "merge", work.output.size // run, overlaps=overlaps) as (writer, item):
        row, piece = writer.unflatten(item, work.output.size, work.v_dim // run)
        peak, total = writer.variable("peak", _LOWEST), writer.variable("total", 0.0)
        sums = writer.registers("sums", run, fill=0.0)
        for part in writer.loop("part", parts, unroll=min(parts, 8)):
            place = writer.let("place", row * parts + part)
            own_peak, own_total = load_run(writer, writer.array("softmax"), 2 * place, 2)
            own_sums = load_run(writer, writer.array("partial"), place * work.v_dim + piece * run, run)
            higher = writer.let("higher", maximum(peak.value, own_peak))
            old, new = (writer.let("weight", _weight(work, each - higher)) for each in (peak.value, own_peak))
            peak.set(higher)
            total.set(total.value * old + own_total * new)
            for each in range(run):
                sums[each] = sums[each] * old + own_sums[each] * new
        divisor = writer.let("divisor", maximum(total.value, constant(1.0)))
        store_run(writer, writer.array("out"), item * run, [each / divisor for each in sums])
