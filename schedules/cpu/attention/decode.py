"""Flash-Decoding on a CPU: attention for a few queries, where reading the cache is the limit.

Threads take splits of the keys (split-KV), all the queries that share a head of keys read it together, and a last pass
merges the splits' accumulators, row maxima and row sums.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.vector import multiply_add, narrow, prefetch, sum_each
from tilescout.ir.builder import Index, ceil_div, larger, round_up, smaller
from tilescout.ir.sizes import Extent, highest
from tilescout.ir.vectors import shuffle, splat
from tilescout.ops.attention.key_range import KeyRange
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.attention.heads import Heads
from tilescout.schedules.cpu.attention.softmax import INITIAL_MAX, normaliser, probability, softmax_row
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, TileSpace
from tilescout.schedules.cpu.matrix import Matrix, fill_with, padded_stride
from tilescout.schedules.cpu.tasks import each_item, each_task_with, useful_threads

_MOST_ROWS = 128
_LINE_BYTES = 64


def _tiles(work: Attention, target: Cpu) -> TileSpace:
    return TileSpace(target, work.group * work.q_len, work.v_dim)


@register
class Decode(Family[Attention, Cpu]):
    name = "decode"
    op = "attention"
    target = "cpu"
    takes_ranges = True

    def knobs(self, work: Attention, target: Cpu) -> Ranges:
        if work.group * work.q_len > _MOST_ROWS:
            raise ScheduleError(f"it is for up to {_MOST_ROWS} queries on one head of keys.")
        return _tiles(work, target).ranges() | {
            "key_block": sizes_up_to(work.kv_len, 32, 512),
            "splits": [1, *sizes_up_to(work.kv_len // 64, 2, 4 * target.threads)],
            "prefetch": [0, 4, 8, 16, 32],
        }

    def default(self, work: Attention, target: Cpu) -> Knobs:
        heads, threads = highest(work.batch) * work.kv_heads, target.threads
        splits = ceil_div(4 * threads, heads) if threads > 1 else 1
        # With few tasks, each thread must get as many.
        splits = round_up(splits, threads // math.gcd(threads, heads)) if splits > 1 else 1
        return _tiles(work, target).default() | {"key_block": 64, "splits": splits, "prefetch": 32}

    def check(self, work: Attention, target: Cpu, knobs: Knobs) -> None:
        _tiles(work, target).check(knobs)

    def features(self, work: Attention, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return _tiles(work, target).features(knobs) | {
            "l1_share": 4 * knobs["key_block"] * work.v_dim / target.l1_bytes,
            "tasks_per_thread": work.batch * work.kv_heads * knobs["splits"] / target.threads,
        }

    def priority(self, work: Attention, target: Cpu) -> float:
        return 3 if work.q_len <= target.lanes // 2 else 0.5

    def schedule(self, work: Attention, target: Cpu, knobs: Knobs) -> Program:
        heads, lanes, block = Heads(work), target.lanes, knobs["key_block"]
        # Of a range of batches, the smaller ones take more splits, to keep the threads busy.
        splits = larger(knobs["splits"], smaller(knobs["splits"] * highest(work.batch) // work.batch, target.threads))
        writer, rows, tasks = heads.writer, work.group * work.q_len, work.batch * work.kv_heads * splits
        # A row of a split's state: the accumulator, then the row max, then the row sum.
        stride = padded_stride(round_up(work.v_dim, lanes) + 2)
        states = Matrix(writer.scratch("states", tasks * rows * stride), 0, stride)

        def allocate() -> list[Matrix]:
            strides = {"queries": round_up(work.dim, lanes), "scores": padded_stride(block)}
            return [Matrix(writer.scratch(name, rows * size), 0, size) for name, size in strides.items()]

        threads = useful_threads(target.threads, larger(work.flops, 2 * work.bytes))
        for task, (queries, scores) in each_task_with(writer, tasks, threads, allocate):
            sequence, kv_head, split = writer.unflatten(task, sequence=work.batch, kv_head=work.kv_heads, split=splits)
            length = heads.length(sequence)
            part = _Split(heads, knobs, lanes, sequence, kv_head, length, queries, scores, states.at(task * rows, 0))
            part.start()
            seen = KeyRange(work, length)
            oldest = writer.let("oldest", seen.first_seen(0))
            count = larger(seen.end_seen(work.q_len - 1, length) - oldest, 0) if work.shown else length
            first, end = (writer.let("key", oldest + count * each // splits) for each in (split, split + 1))
            for number in writer.loop("block", ceil_div(end - first, block)):
                start = writer.let("start", first + number * block)
                keys = writer.let("keys", smaller(block, end - start))
                part.score(start, keys)
                part.softmax(start, keys)
                part.accumulate(start, keys)

        extents = {"sequence": work.batch, "kv_head": work.kv_heads, "row": rows}
        for sequence, kv_head, row in each_item(writer, threads, 4 * splits * work.output.size, **extents):
            parts = Matrix(
                states.array,
                states.offset((sequence * work.kv_heads + kv_head) * splits * rows + row, 0),
                rows * stride,
            )
            out = heads.results(sequence, kv_head * work.group + row // work.q_len).at(row % work.q_len, 0)
            _merge(heads, parts, splits, out, lanes)
        return heads.program()


@dataclass(frozen=True)
class _Split:
    """One task: the queries of one head of keys, a row each, against some of those keys."""

    heads: Heads
    knobs: Knobs
    lanes: int
    sequence: Index
    kv_head: Index
    length: Index
    queries: Matrix
    scores: Matrix
    state: Matrix

    @property
    def rows(self) -> Extent:
        return self.heads.work.group * self.heads.work.q_len

    @property
    def max_column(self) -> int:
        return round_up(self.heads.work.v_dim, self.lanes)

    def start(self) -> None:
        work, writer, lanes = self.heads.work, self.heads.writer, self.lanes
        for row in writer.loop("row", self.rows):
            source = self.heads.queries(self.sequence, self.kv_head * work.group + row // work.q_len)
            for feature, valid in writer.pieces("feature", work.dim, lanes):
                value = source.floats(row % work.q_len, feature, lanes, valid)
                self.queries.store(row, feature, value * splat(work.scale, lanes))
            fill_with(writer, self.state.array, self.state.offset(row, 0), self.max_column + 2, splat(0.0, 1), lanes)
            self.state.store(row, self.max_column, splat(INITIAL_MAX, 1))

    def score(self, start: Index, keys: Index) -> None:
        """Dot products along the features: `lanes` of them at a time, so that one tree of sums gives a vector."""
        work, writer, lanes = self.heads.work, self.heads.writer, self.lanes
        rows = max(size for size in (1, 2, 4) if self.rows % size == 0)
        count = lanes // rows
        for group in writer.loop("group", ceil_div(keys, count)):
            # A group that passes the last key repeats it.
            own = [start + smaller(group * count + key, keys - 1) for key in range(count)]
            sources = [self._cached("k", key) for key in own]
            for key in own:
                self._prefetch("k", key, work.dim)
                # Two streams keep more loads in flight than one.
                self._prefetch("v", key, work.v_dim)
            for top, _ in writer.pieces("row", self.rows, rows):
                dots = [writer.variable("dot", splat(0.0, lanes)) for _ in range(lanes)]
                for feature, valid in writer.pieces("feature", work.dim, lanes):
                    for lane, dot in enumerate(dots):
                        query = self.queries.floats(top + lane // count, feature, lanes)
                        key = sources[lane % count].floats(0, feature, lanes, valid)
                        dot.set(multiply_add(query, key, dot.value))
                scores = writer.let("scores", sum_each(writer.let, [dot.value for dot in dots]))
                for row in range(rows):
                    self.scores.store(
                        top + row, group * count, shuffle([scores], range(row * count, (row + 1) * count))
                    )

    def softmax(self, start: Index, keys: Index) -> None:
        heads, writer, lanes, state = self.heads, self.heads.writer, self.lanes, self.state
        for row in writer.loop("row", self.rows):
            query, scores = row % heads.work.q_len, self.scores.at(row, 0)
            head = self.kv_head * heads.work.group + row // heads.work.q_len
            heads.finish_row(scores, (self.sequence, head, query), start, keys, self.length, lanes)
            old_max = writer.let("old_max", state.floats(row, self.max_column))
            visible = smaller(keys, heads.key_end(self.length, query) - start)
            row_max, row_sum = softmax_row(writer, scores, keys, visible, old_max, lanes)
            factor = writer.let("factor", probability(writer.let, old_max, row_max))
            for feature, _ in writer.pieces("feature", self.max_column, lanes):
                state.store(row, feature, state.floats(row, feature, lanes) * splat(factor, lanes))
            state.store(row, self.max_column, row_max)
            state.store(row, self.max_column + 1, state.floats(row, self.max_column + 1) * factor + row_sum)

    def accumulate(self, start: Index, keys: Index) -> None:
        writer, lanes = self.heads.writer, self.lanes
        for feature, columns in writer.pieces("feature", self.heads.work.v_dim, self.knobs["vectors"] * lanes):
            for top, rows in writer.pieces("row", self.rows, self.knobs["rows"]):
                tile = RegisterTile(writer, lanes, rows, columns)
                for key in writer.loop("key", keys):
                    values = self._cached("v", start + key).at(0, feature)
                    self._prefetch("v", start + key, columns, feature)
                    tile.accumulate(
                        lambda row: self.scores.floats(top + row, key),  # noqa: B023
                        lambda vector: values.floats(0, vector * lanes, lanes, tile.widths[vector]),  # noqa: B023
                    )
                for row, vector in tile.indices():
                    position = (top + row, feature + vector * lanes)
                    self.state.store(*position, self.state.floats(*position, lanes) + tile[row, vector])

    def _cached(self, name: str, key: Index) -> Matrix:
        return self.heads.cached(name, self.sequence, self.kv_head, self.heads.writer.let("key", key))

    def _prefetch(self, name: str, key: Index, features: int, first: Index = 0) -> None:
        """A hardware prefetcher stops at the end of each 4 KiB page, which holds only a few keys."""
        if self.knobs["prefetch"]:
            row = self._cached(name, smaller(key + self.knobs["prefetch"], self.length - 1))
            for feature in range(0, features, _LINE_BYTES // row.array.itemsize):
                self.heads.writer.evaluate(prefetch(row.array.address(row.offset(0, first + feature))))


def _merge(heads: Heads, parts: Matrix, splits: Extent, out: Matrix, lanes: int) -> None:
    """Rescale one query's splits to their common row max, add them, and divide by the row sum."""
    writer, max_column = heads.writer, round_up(heads.work.v_dim, lanes)
    row_max, row_sum = writer.variable("row_max", splat(INITIAL_MAX, 1)), writer.variable("row_sum", splat(0.0, 1))
    for part in writer.loop("part", splits):
        row_max.set(tirx.max(parts.floats(part, max_column), row_max.value))
    for part in writer.loop("part", splits):
        # The split's factor overwrites its row max.
        parts.store(part, max_column, probability(writer.let, parts.floats(part, max_column), row_max.value))
        row_sum.set(row_sum.value + parts.floats(part, max_column) * parts.floats(part, max_column + 1))
    for feature, valid in writer.pieces("feature", heads.work.v_dim, lanes):
        result = writer.variable("result", splat(0.0, lanes))
        for part in writer.loop("part", splits):
            factor = splat(parts.floats(part, max_column), lanes)
            result.set(multiply_add(factor, parts.floats(part, feature, lanes), result.value))
        value = result.value * splat(normaliser(heads.work, row_sum.value), lanes)
        out.array.store(out.offset(0, feature), narrow(writer.let, value, out.array.dtype), valid)
