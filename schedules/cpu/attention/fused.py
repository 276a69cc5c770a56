"""FlashAttention on a CPU: an online softmax, which holds the scores of one block of keys at a time.

Vectors run along the queries, so the softmax needs no sum across lanes, and keys and values are read where they lie.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.elementary import exp2
from tilescout.intrinsics.cpu.multiply_add import FMA, MultiplyAdd
from tilescout.intrinsics.cpu.vector import narrow, reduce_lanes, transpose
from tilescout.ir.builder import Condition, Index, Registers, both, ceil_div, larger, round_up, smaller
from tilescout.ir.sizes import Extent, Size
from tilescout.ir.vectors import PrimExpr, splat
from tilescout.ops.attention.key_range import KeyRange
from tilescout.ops.attention.scores import final_score, in_base_two, score_scale
from tilescout.ops.attention.scoring import PRODUCT, QUERY
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.attention.heads import HIDDEN, Heads
from tilescout.schedules.cpu.attention.panel_test import PanelTest
from tilescout.schedules.cpu.attention.score_vector import ScoreVector
from tilescout.schedules.cpu.attention.softmax import INITIAL_MAX, normaliser, probability
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.micro_kernel import micro_kernel
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, TileSpace
from tilescout.schedules.cpu.matrix import Matrix, copy_rows, fill_with, pack_transposed
from tilescout.schedules.cpu.tasks import each_task_with, useful_threads
from tilescout.schedules.cpu.writer import Writer, index


def _tiles(work: Attention, target: Cpu) -> TileSpace:
    return TileSpace(target, work.v_dim, work.q_len)


@register
class Fused(Family[Attention, Cpu]):
    name = "fused"
    op = "attention"
    target = "cpu"
    takes_ranges = True

    @property
    def panel(self) -> "type[Panel]":
        return Panel

    def knobs(self, work: Attention, target: Cpu) -> Ranges:
        return _tiles(work, target).ranges() | {"key_block": sizes_up_to(work.kv_len, 32, 512), "unroll": [1, 2, 4]}

    def default(self, work: Attention, target: Cpu) -> Knobs:
        """The scores take about half of L1. A narrow panel wastes less on the causal diagonal."""
        tiles = _tiles(work, target)
        rows, vectors = next(shape for shape in tiles.shapes() if shape[1] <= 4)
        return {
            "rows": rows,
            "vectors": vectors,
            "key_block": target.l1_bytes // 8 // (vectors * target.lanes),
            "unroll": 2,
        }

    def check(self, work: Attention, target: Cpu, knobs: Knobs) -> None:
        _tiles(work, target).check(knobs)

    def features(self, work: Attention, target: Cpu, knobs: Knobs) -> dict[str, float]:
        width = knobs["vectors"] * target.lanes
        return _tiles(work, target).features(knobs) | {
            "l1_share": 4 * (knobs["key_block"] + work.dim) * width / target.l1_bytes,
            "padding_waste": work.causal * width / work.kv_len
            + -knobs["key_block"] % knobs["rows"] / knobs["key_block"],
            "tasks_per_thread": work.batch * work.heads * ceil_div(work.q_len, width) / target.threads,
        }

    def priority(self, work: Attention, target: Cpu) -> float:
        return 2

    def schedule(self, work: Attention, target: Cpu, knobs: Knobs) -> Program:
        heads, width = Heads(work), knobs["vectors"] * target.lanes
        writer, panels = heads.writer, ceil_div(work.q_len, width)
        tasks, threads = work.batch * work.heads * panels, useful_threads(target.threads, work.flops)
        for task, state in each_task_with(
            writer, tasks, threads, lambda: _State.allocate(heads, knobs, width, self.panel.unit)
        ):
            # Neighbouring tasks share their transposed mask if there is one, and else their keys.
            if work.mask and not work.mask_heads:
                sequence, panel, head = writer.unflatten(task, sequence=work.batch, panel=panels, head=work.heads)
            else:
                sequence, head, panel = writer.unflatten(task, sequence=work.batch, head=work.heads, panel=panels)
            for queries, live in _each_width(writer, panel, work.q_len, width, target.lanes):
                self.panel(heads, state, knobs, target.lanes, sequence, head, panel * width, queries, live).attend()
        return heads.program()


def _each_width(writer: Writer, panel: Index, q_len: Extent, width: int, lanes: int) -> Iterator[tuple[int, Index]]:
    """The columns of a panel's code, and how many are queries. Ranged sizes take whole vectors, to have few cases."""
    if not isinstance(q_len, Size):
        yield from ((queries, queries) for queries in writer.lengths(panel, q_len, width))
        return
    live = writer.let("live", writer.opaque(smaller(width, q_len - panel * width)))
    for vectors in writer.lengths(panel, ceil_div(q_len, lanes), width // lanes):
        yield vectors * lanes, live


@dataclass(frozen=True)
class _State:
    """A thread's memory. Each matrix has a column for each query."""

    queries: Matrix
    scores: Matrix
    # The scores themselves, unless the unit multiplies another type.
    probabilities: Matrix
    accumulator: Matrix
    # Its rows are the row max, the row sum, the row max with this block, and the accumulator's rescale factor.
    softmax: Matrix
    mask: Matrix | None
    mask_start: Registers
    # A block of keys or values in the unit's type, where they are stored otherwise.
    block: Matrix | None

    @staticmethod
    def allocate(heads: Heads, knobs: Knobs, width: int, unit: MultiplyAdd) -> "_State":
        work, writer = heads.work, heads.writer

        def matrix(name: str, rows: int, columns: int = width, dtype: str = "float32") -> Matrix:
            return Matrix(writer.scratch(name, rows * columns, dtype), 0, columns)

        def in_words(name: str, length: int) -> Matrix:
            return matrix(name, ceil_div(length, unit.depth), width * unit.depth, unit.right_dtype)

        values = work.v_dim if unit.depth == 1 else round_up(work.v_dim, width // knobs["vectors"])
        copied = work.page or work.dtype != "float32"
        return _State(
            in_words("queries", work.dim),
            scores := matrix("scores", knobs["key_block"] + knobs["rows"]),
            scores if unit.depth == 1 else in_words("probabilities", knobs["key_block"]),
            matrix("accumulator", work.v_dim),
            matrix("softmax", 4),
            matrix("mask", work.kv_len) if work.mask else None,
            writer.variable("mask_start", -1),
            matrix("block", knobs["key_block"], max(work.dim, values), unit.left_dtype) if copied else None,
        )


_ROW_MAX, _ROW_SUM, _NEXT_MAX, _FACTOR = range(4)


@dataclass(frozen=True)
class Panel:
    """One task: some queries of one head against all their keys."""

    heads: Heads
    state: _State
    knobs: Knobs
    lanes: int
    sequence: Index
    head: Index
    first: Index
    queries: int
    # The columns past so many repeat the last query, and are not stored.
    live: Index
    unit: ClassVar[MultiplyAdd] = FMA

    def attend(self) -> None:
        writer, block = self.heads.writer, self.knobs["key_block"]
        self._start()
        length = self.heads.length(self.sequence)
        # Blocks that no query of the panel sees are never visited.
        seen, last = KeyRange(self.heads.work, length), self.first + (self.live - 1)
        oldest = writer.let("oldest", seen.first_seen(self.first))
        end = writer.let("end", larger(seen.end_seen(last, self.heads.key_end(length, last)), oldest))
        count = end - oldest
        test = PanelTest.of(self.heads, self.lanes, (self.sequence, self.head, self.first), self.queries, length)
        for number in writer.loop("block", ceil_div(count, block)):
            start = writer.let("start", oldest + number * block)
            even = isinstance(count, int) and count % block == 0
            keys = block if even else writer.let("keys", smaller(block, end - start))
            some, every = test.of_keys(start, keys) if test else (True, None)
            with writer.when(both(some, self._mask_shows_any(start, keys))):
                self._score(self._cached("k", start, keys), start, keys, length)
                if self._rescored:
                    self._rescore(start, keys, length, every)
                self._softmax(keys)
                self._accumulate(self._cached("v", start, keys), keys)
        self._finish()

    def _mask_shows_any(self, start: Index, keys: Index) -> Condition:
        """Only a boolean mask hides keys, since a NaN outlives any term that is added to it."""
        writer, mask = self.heads.writer, self.state.mask
        if mask is None or self.heads.work.adds_mask:
            return True
        ceilings = [writer.variable("ceiling", splat(HIDDEN, self.lanes)) for _ in self._columns]
        for key in writer.loop("key", keys):
            for column, ceiling in zip(self._columns, ceilings, strict=True):
                ceiling.set(tirx.max(ceiling.value, mask.floats(start + key, column, self.lanes)))
        highest = functools.reduce(tirx.max, (each.value for each in ceilings))
        return reduce_lanes(writer.let, highest, tirx.max) > 0

    def _start(self) -> None:
        heads, state, writer, work = self.heads, self.state, self.heads.writer, self.heads.work
        self._pack_queries(heads.queries(self.sequence, self.head).at(self.first, 0))
        if state.mask:
            plane = self.sequence * work.heads + self.head if work.mask_heads else self.sequence
            start = index(plane * work.q_len + self.first)
            with writer.when(tirx.NE(state.mask_start.value, start)):
                state.mask_start.set(start)

                def mask(query: Index, key: Index, count: int) -> PrimExpr:
                    return heads.mask(self.sequence, self.head, self.first + self._clamped(query), key, count)

                keys = heads.length(self.sequence) if work.symbols else work.kv_len
                pack_transposed(writer, mask, state.mask, keys, self.queries, self.lanes)
        fill_with(
            writer, state.accumulator.array, 0, work.v_dim * state.accumulator.row_stride, splat(0.0, 1), self.lanes
        )
        for column in self._columns:
            for row, value in ((_ROW_MAX, INITIAL_MAX), (_ROW_SUM, 0.0), (_NEXT_MAX, INITIAL_MAX)):
                state.softmax.store(row, column, splat(value, self.lanes))

    def _pack_queries(self, source: Matrix) -> None:
        def scaled(query: Index, feature: Index, count: int) -> PrimExpr:
            return source.floats(self._clamped(query), feature, count) * splat(score_scale(self.heads.work), count)

        pack_transposed(self.heads.writer, scaled, self.state.queries, self.heads.work.dim, self.queries, self.lanes)

    def _cached(self, name: str, start: Index, keys: Index) -> Matrix:
        work, writer, block = self.heads.work, self.heads.writer, self.state.block
        if block is None:
            return self.heads.cached(name, self.sequence, self.head // work.group, start)
        for key in writer.loop("key", keys):
            source = self.heads.cached(name, self.sequence, self.head // work.group, start + key)
            copy_rows(writer, source, block.at(key, 0), 1, work.dim if name == "k" else work.v_dim, self.lanes)
        return block

    def _products(self, keys: list[Matrix]) -> RegisterTile:
        """The scaled products of these keys and the queries."""
        writer, steps = self.heads.writer, self.heads.work.dim // self.unit.depth
        tile = RegisterTile(writer, self.lanes, len(keys), self.queries, self.unit)
        micro_kernel(writer, tile, keys, self.state.queries, steps, self.knobs)
        return tile

    def _score(self, source: Matrix, start: Index, keys: Index, length: Index) -> None:
        state, writer = self.state, self.heads.writer
        lanes, rows = self.lanes, self.knobs["rows"]
        for strip in writer.loop("strip", ceil_div(keys, rows)):
            # A strip that passes the last key repeats it, which changes no row max.
            own = [writer.let("key", smaller(strip * rows + row, keys - 1)) for row in range(rows)]
            tile = self._products([source.at(key, 0) for key in own])
            if self._rescored:
                for row, vector in tile.indices():
                    state.scores.store(strip * rows + row, vector * lanes, tile[row, vector])
                continue
            self._mask(tile, start, own, length)
            for vector, column in enumerate(self._columns):
                row_max = state.softmax.floats(_NEXT_MAX, column, lanes)
                for row in range(rows):
                    state.scores.store(strip * rows + row, column, tile[row, vector])
                    row_max = writer.let("row_max", tirx.max(tile[row, vector], row_max))
                state.softmax.store(_NEXT_MAX, column, row_max)

    def _mask(self, scores: RegisterTile, start: Index, keys: list[Index], length: Index) -> None:
        """Apply the mask and the causal diagonal to a tile whose rows are these keys, counted from `start`."""
        heads, lanes = self.heads, self.lanes
        if mask := self.state.mask:
            for row, vector in scores.indices():
                entries = mask.floats(start + keys[row], vector * lanes, lanes)
                scores[row, vector] = heads.masked(scores[row, vector], entries)
        if heads.work.shown:
            for whole in heads.writer.cases(self._all_shown(start + keys[0], start + keys[-1] + 1, length)):
                for row, vector in () if whole else scores.indices():
                    site = self._vector(vector * lanes, start + keys[row], length)
                    scores[row, vector] = site.hide(scores[row, vector])
        if not heads.work.causal:
            return
        seen_by_all = heads.key_end(length, self.first) - start
        with heads.writer.when(keys[-1] >= seen_by_all):
            for row, vector in scores.indices():
                scores[row, vector] = self._hide_lanes(scores[row, vector], keys[row] - seen_by_all - vector * lanes)

    def _hide_lanes(self, score: PrimExpr, last: Index) -> PrimExpr:
        visible = tirx.Ramp(0, 1, self.lanes) > splat(index(last).astype("int32"), self.lanes)
        return tirx.Select(visible, score, splat(HIDDEN, self.lanes))

    def _rescore(self, start: Index, keys: Index, length: Index, shown: Condition | None) -> None:
        """The score and the masks, in a pass of their own: beside a register tile they would spill it."""
        heads, state, writer, work, lanes = self.heads, self.state, self.heads.writer, self.heads.work, self.lanes
        seen_by_all = writer.let("seen_by_all", heads.key_end(length, self.first) - start)
        shown = self._all_shown(start, start + keys, length) if shown is None else shown
        inside = both(not work.causal or keys <= seen_by_all, shown)
        for whole in writer.cases(inside):
            for vector in writer.loop("vector", len(self._columns)):
                column = vector * lanes
                row_max = writer.variable("row_max", state.softmax.floats(_NEXT_MAX, column, lanes))
                for key in writer.loop("key", keys):
                    site = self._vector(column, start + key, length)
                    score = site.lower(final_score(work), state.scores.floats(key, column, lanes))
                    if state.mask:
                        score = heads.masked(score, state.mask.floats(start + key, column, lanes))
                    if work.shown and not whole:
                        score = site.hide(score)
                    if work.causal and not whole:
                        score = self._hide_lanes(score, key - seen_by_all - column)
                    score = writer.let("score", score)
                    state.scores.store(key, column, score)
                    row_max.set(tirx.max(score, row_max.value))
                state.softmax.store(_NEXT_MAX, column, row_max.value)

    def _all_shown(self, start: Index, stop: Index, length: Index) -> Condition:
        """Whether the mask of positions shows these keys to the whole panel."""
        if not self.heads.work.shown:
            return True
        first, end = KeyRange(self.heads.work, length).shown(self.first, self.first + (self.live - 1))
        return both(start >= first, stop <= end)

    def _vector(self, column: Index, key: Index, length: Index) -> ScoreVector:
        return self.heads.vector(QUERY, self.lanes, self.sequence, self.head, self.first + column, key, length)

    @property
    def _rescored(self) -> bool:
        return self.heads.work.score != PRODUCT or self.heads.work.scoring.loaded_mask is not None

    def _softmax(self, keys: Index) -> None:
        writer, softmax, scores, lanes = self.heads.writer, self.state.softmax, self.state.scores, self.lanes
        row_maxes = [writer.let("row_max", softmax.floats(_NEXT_MAX, column, lanes)) for column in self._columns]
        row_sums = []
        for column, row_max in zip(self._columns, row_maxes, strict=True):
            factor = self._probability(softmax.floats(_ROW_MAX, column, lanes), row_max)
            softmax.store(_FACTOR, column, factor)
            softmax.store(_ROW_MAX, column, row_max)
            row_sums.append(writer.variable("row_sum", softmax.floats(_ROW_SUM, column, lanes) * factor))
        for key in writer.loop("key", keys):
            for column, row_max, row_sum in zip(self._columns, row_maxes, row_sums, strict=True):
                probabilities = self._probability(scores.floats(key, column, lanes), row_max)
                scores.store(key, column, probabilities)
                row_sum.set(row_sum.value + probabilities)
        for column, row_sum in zip(self._columns, row_sums, strict=True):
            softmax.store(_ROW_SUM, column, row_sum.value)

    def _accumulate(self, values: Matrix, keys: Index) -> None:
        state, writer, lanes = self.state, self.heads.writer, self.lanes
        for feature, rows in writer.pieces("feature", self.heads.work.v_dim, self.knobs["rows"]):
            tile = RegisterTile(writer, lanes, rows, self.queries, self.unit)
            for row, vector in tile.indices():
                factor = state.softmax.floats(_FACTOR, vector * lanes, lanes)
                tile[row, vector] = state.accumulator.floats(feature + row, vector * lanes, lanes) * factor
            self._add_values(tile, values, feature, keys)
            for row, vector in tile.indices():
                state.accumulator.store(feature + row, vector * lanes, tile[row, vector])

    def _add_values(self, tile: RegisterTile, values: Matrix, feature: Index, keys: Index) -> None:
        features = values.transposed.at(feature, 0).rows(self.heads.writer, tile.rows)
        micro_kernel(self.heads.writer, tile, features, self.state.probabilities, keys, self.knobs)

    def _finish(self) -> None:
        state, writer, lanes = self.state, self.heads.writer, self.lanes
        out = self.heads.results(self.sequence, self.head).at(self.first, 0)
        for column, queries in writer.pieces("column", self.queries, lanes):
            factor = writer.let("factor", normaliser(self.heads.work, state.softmax.floats(_ROW_SUM, column, lanes)))
            for feature, features in writer.pieces("feature", self.heads.work.v_dim, lanes):
                square = [state.accumulator.floats(feature + lane, column, lanes) * factor for lane in range(features)]
                for lane, result in enumerate(
                    transpose(writer.let, square + square[:1] * (lanes - features))[:queries]
                ):
                    with writer.when(self.live is self.queries or column + lane < self.live):
                        value = narrow(writer.let, result, out.array.dtype)
                        out.array.store(out.offset(column + lane, feature), value, features)

    def _clamped(self, query: Index) -> Index:
        return query if self.live is self.queries else smaller(query, self.live - 1)

    def _probability(self, score: PrimExpr, row_max: PrimExpr) -> PrimExpr:
        let = self.heads.writer.let
        return let(
            "probability",
            exp2(let, score - row_max) if in_base_two(self.heads.work) else probability(let, score, row_max),
        )

    @property
    def _columns(self) -> range:
        return range(0, self.queries, self.lanes)
