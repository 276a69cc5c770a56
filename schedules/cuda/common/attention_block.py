"""What the FlashAttention families on mma and the ordinary cores share: the online softmax, and split-KV.

A block treats the query heads that share a head of keys as one matrix of rows, and so reads those keys once.
`split` blocks, and `key_warps` groups of warps in each, may share the keys of the same rows. As in Flash-Decoding, a
second launch then merges their partial results.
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
from tilescout.ir.vectors import PrimExpr, constant
from tilescout.ops.attention.key_range import KeyRange, clamp
from tilescout.ops.attention.scores import add_mask, final_score, in_base_two, mask_offset, origin_of, score_scale
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cuda.common.epilogue import each_item
from tilescout.schedules.cuda.common.score_site import score_site
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, store_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide


def rows_of(work: Attention) -> int:
    return work.group * work.q_len


def parts_of(knobs: Knobs) -> int:
    return knobs["split"] * knobs.get("key_warps", 1)


def _probability(work: Attention, difference: PrimExpr) -> PrimExpr:
    """The exponential of a score minus the row max."""
    return exp2(difference if in_base_two(work) else difference * LOG2_E)


class Block:
    """The code of one block, in which each thread keeps the row max and the row sum of `own_rows` rows."""

    def __init__(
        self, writer: KernelWriter, work: Attention, knobs: Knobs, own_rows: int, lanes: int, rounded: bool = False
    ) -> None:
        """`lanes` neighbouring threads share each row. `rounded` probabilities go to the tensor cores."""
        self._rounded = rounded
        self.writer, self.work, self.knobs, self._lanes = writer, work, knobs, lanes
        size, keys, tiles = knobs["rows"], knobs["keys"], ceil_div(rows_of(work), knobs["rows"])
        self._sequence, self._head, tile, self._split = writer.unflatten(
            writer.block[0], work.batch, work.kv_heads, tiles, knobs["split"]
        )
        # The last rows see the most keys, so they start first.
        self._first_row = writer.let("first_row", (tiles - 1 - tile) * size)
        length: Index = work.kv_len
        if work.lengths:
            length = writer.let("length", clamp(writer.array("lengths").load(self._sequence), work.kv_len))
        self._keys = KeyRange(work, length)
        # Every row of the block sees the keys before `_common`, and none sees those from `seen` on.
        self._common = seen = length
        oldest_tile: Index = 0
        if work.causal or work.shown:
            lowest = divide(self._first_row, work.q_len)[1]
            highest = smaller(lowest + size, work.q_len) - 1
            lowest = select(lowest + size <= work.q_len, lowest, 0)
            self._common, seen = (writer.let("seen", self._keys.end(query)) for query in (lowest, highest))
        if work.shown:
            self._shown = [writer.let("shown", each) for each in self._keys.shown(lowest, highest)]
            seen = self._keys.end_seen(highest, seen)
            oldest_tile = writer.let("oldest_tile", divide(self._keys.first_seen(lowest), keys)[0])
        count = writer.let("count", ceil_div(larger(seen, 0), keys))
        count = writer.let("count", larger(count, oldest_tile)) if work.shown else count
        share = writer.let("share", ceil_div(count - oldest_tile, knobs["split"]))
        self.first_tile = writer.let("first_tile", oldest_tile + self._split * share)
        self.end_tile = (
            count if knobs["split"] == 1 else writer.let("end_tile", smaller(self.first_tile + share, count))
        )
        # Not minus infinity, so that a row with no key yet gives no NaN.
        self._row_maxes = writer.registers("row_maxes", own_rows, fill=LOWEST_FLOAT32)
        self._row_sums = writer.registers("row_sums", own_rows, fill=0.0)

    def query(self, row: Index) -> Index:
        """Where a row of the tile starts in q. Rows past the end repeat the last."""
        return self._global_row(self._clamped(row)) * self.work.dim

    def cached(self, key: Index, width: int) -> tuple[Index, Any]:
        """Where a key starts in k or v, and whether it exists. What lies past a sequence's end is never read."""
        work, writer = self.work, self.writer
        key = writer.let("key", key)
        valid = (not work.lengths and work.kv_len % self.knobs["keys"] == 0) or key < self._keys.length
        if not work.page:
            return self._token(self._sequence, self._head, work.kv_heads, key, work.kv_len) * width, valid
        entry, slot = divide(key, work.page)
        listed = writer.let("listed", writer.array("table").load(self._sequence * work.table_width + entry, valid))
        return self._token(clamp(listed, work.pages - 1), self._head, work.kv_heads, slot, work.page) * width, valid

    def score_masks(self, tile: Index) -> Iterator[Callable[[PrimExpr, Index, Index], PrimExpr]]:
        """A function that scales and masks a score of a row and a key. Tiles that all rows see get a faster one."""
        work, keys = self.work, self.knobs["keys"]
        plain = not (work.causal or work.lengths or work.kv_len % keys)
        shown = not work.shown or both(tile * keys >= self._shown[0], (tile + 1) * keys <= self._shown[1])
        for whole in self.writer.cases(both(plain or (tile + 1) * keys <= self._common, shown)):
            yield functools.partial(self._score, whole)

    def online_softmax(self, own_row: Index, scores: Any, indices: Sequence[Index]) -> PrimExpr:
        """Turn a row's scores, at these indices, into probabilities. Gives the factor that rescales its accumulator."""
        let, old_max = self.writer.let, self.writer.let("old_max", self._row_maxes[own_row])
        own = functools.reduce(maximum, (scores[index] for index in indices), old_max)
        self._row_maxes[own_row] = row_max = across_lanes(let, own, maximum, self._lanes)
        for index in indices:
            scores[index] = _probability(self.work, scores[index] - row_max)
        factor = let("factor", _probability(self.work, old_max - row_max))
        self._row_sums[own_row] = sum((scores[index] for index in indices), self._row_sums[own_row] * factor)
        return factor

    @contextmanager
    def storing(self, own_row: Index, row: Index, key_warp: Index = 0) -> Iterator[Callable[[Index, list[Any]], None]]:
        """A function that stores neighbouring accumulators of one row from a feature on, if the row exists."""
        writer, work, parts = self.writer, self.work, parts_of(self.knobs)
        row_sum = across_lanes(writer.let, self._row_sums[own_row], operator.add, self._lanes)
        factor = 1.0 if parts > 1 else writer.let("factor", 1.0 / maximum(row_sum, constant(work.least_row_sum)))
        row = writer.let("row", self._first_row + row)
        part = self._split * self.knobs.get("key_warps", 1) + key_warp
        offset = writer.let("offset", self._global_row(row) * parts + part)

        def store(feature: Index, accumulators: list[Any]) -> None:
            run, array = aligned_run(len(accumulators), work.v_dim), writer.array("partial" if parts > 1 else "out")
            for first in range(0, len(accumulators), run):
                with writer.when(feature + first < work.v_dim):
                    scaled = [each * factor for each in accumulators[first : first + run]]
                    store_run(writer, array, offset * work.v_dim + feature + first, scaled)

        with writer.when(rows_of(work) % self.knobs["rows"] == 0 or row < rows_of(work)):
            if parts > 1:
                with writer.when(writer.thread % self._lanes < 1):
                    store_run(writer, writer.array("softmax"), 2 * offset, [self._row_maxes[own_row], row_sum])
            yield store

    def _score(self, whole: bool, raw: PrimExpr, row: Index, key: Index) -> PrimExpr:
        work, writer = self.work, self.writer
        member, query = divide(self._clamped(row), work.q_len)
        head = self._head * work.group + member
        origin = origin_of(self._sequence, head, query, key, self._keys.length)
        site = score_site(writer, work, origin, {}, self._rounded)
        score = site.lower(final_score(work), raw * score_scale(work))
        visible = whole or key < self._keys.end(query)
        if work.mask:
            offset = mask_offset(work, self._sequence, head, query, key)
            entry = writer.let("entry", writer.array("mask").load(offset, visible))
            if work.adds_mask:
                score = add_mask(work, score, widen(entry, work.dtype))
            else:
                visible = both(visible, tirx.Cast("int32", entry) > 0)
        return select(visible, site.hide(score) if work.shown and not whole else score, -math.inf)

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


def write_merge(call: Call, work: Attention, parts: int, overlaps: bool) -> None:
    """Rescale each split's accumulator to the common row max, add them, and divide by the row sum."""
    run = aligned_run(4, work.v_dim)
    with each_item(call, "merge", work.output.size // run, overlaps=overlaps) as (writer, item):
        row, piece = writer.unflatten(item, work.output.size, work.v_dim // run)
        row_max, row_sum = writer.variable("row_max", LOWEST_FLOAT32), writer.variable("row_sum", 0.0)
        accumulators = writer.registers("accumulators", run, fill=0.0)
        for part in writer.loop("part", parts, unroll=min(parts, 8)):
            offset = writer.let("offset", row * parts + part)
            split_max, split_sum = load_run(writer, writer.array("softmax"), 2 * offset, 2)
            partial = load_run(writer, writer.array("partial"), offset * work.v_dim + piece * run, run)
            new_max = writer.let("new_max", maximum(row_max.value, split_max))
            old, new = (writer.let("factor", _probability(work, each - new_max)) for each in (row_max.value, split_max))
            row_max.set(new_max)
            row_sum.set(row_sum.value * old + split_sum * new)
            for each in range(run):
                accumulators[each] = accumulators[each] * old + partial[each] * new
        divisor = writer.let("divisor", maximum(row_sum.value, constant(work.least_row_sum)))
        store_run(writer, writer.array("out"), item * run, [each / divisor for each in accumulators])
