"""Codes stream from memory and are decoded in registers: for few rows, and for int8 activations with any number."""

import itertools
from collections.abc import Iterator
from functools import partial

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.codes import as_floats, as_integers, float_origins
from tilescout.intrinsics.cpu.vector import multiply_add, prefetch
from tilescout.ir.builder import Index, ceil_div, round_up, select, smaller
from tilescout.ir.vectors import PrimExpr, convert, splat
from tilescout.ops import Matmul
from tilescout.schedules.cpu.coded.activations import PackedActivations
from tilescout.schedules.cpu.coded.layout import CodedLayout
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.tasks import each_task_with, share, useful_threads
from tilescout.schedules.cpu.writer import index

_MOST_ROWS, _MOST_VECTORS = 14, 4
_LINE_BYTES = 64
# By the number of vector registers. With more rows of floats, it pays to decode a panel once for all of them.
_FEW_ROWS = {16: 8, 32: 32}


def _registers(layout: CodedLayout, rows: int, vectors: int) -> int:
    """The accumulators, each vector's word and its decoded step, an activation and a mask."""
    return (rows + 2) * vectors + 2 + layout.product.unit.temporaries


@register
class CodedStream(Family[Matmul, Cpu]):
    name = "coded_stream"
    op = "matmul"
    target = "cpu"
    takes_ranges = True
    decodes_weights = True

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        return {
            "rows": range(1, min(max(work.m, 1), _MOST_ROWS) + 1),
            "vectors": range(1, min(max(CodedLayout(work, target).vectors, 1), _MOST_VECTORS) + 1),
            "m_block": sizes_up_to(work.m, 16, 2048),
            "unroll": [1, 2, 4],
            # In bytes of each vector's stream.
            "prefetch": [0, 256, 512, 1024, 2048, 4096],
            "tasks_per_thread": [1, 2, 4, 16],
        }

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        layout, m = CodedLayout(work, target), max(work.m, 1)
        # Floats are decoded with several constants.
        room = min(target.registers, 24) if work.activations == "float" else target.registers
        tallest = max(rows for rows in range(1, 13) if _registers(layout, rows, 2) <= room)
        rows = min(m, tallest, round_up(ceil_div(m, ceil_div(m, tallest)), 2))
        # Four vectors are four streams from memory, and hide the multiply-add's latency.
        vectors = 4 if _registers(layout, rows, 4) <= room or rows == 1 else 2
        row_bytes = max(work.k, 1) * 4 // layout.product.unit.depth
        blocks = {"m_block": target.l2_bytes // 2 // row_bytes, "tasks_per_thread": 4}
        return {"rows": rows, "vectors": vectors, "unroll": 1, "prefetch": 1024} | blocks

    def check(self, work: Matmul, target: Cpu, knobs: Knobs) -> None:
        if (needed := _registers(CodedLayout(work, target), knobs["rows"], knobs["vectors"])) > target.registers + 2:
            raise ScheduleError(f"This tile needs {needed} vector registers, and there are {target.registers}.")

    def features(self, work: Matmul, target: Cpu, knobs: Knobs) -> dict[str, float]:
        rows, vectors = knobs["rows"], knobs["vectors"]
        return {
            "register_share": _registers(CodedLayout(work, target), rows, vectors) / target.registers,
            "loads_per_multiply": (rows + vectors) / (rows * vectors),
        }

    def priority(self, work: Matmul, target: Cpu) -> float:
        return 2 if work.m <= _FEW_ROWS[target.registers] else 0.5

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        return _Kernel(CodedLayout(work, target), knobs).write()


class _Kernel:
    """Tasks over blocks of rows and of columns. A register tile sums one run, which is scaled into totals in L1."""

    def __init__(self, layout: CodedLayout, knobs: Knobs) -> None:
        self.layout, self.knobs, self.work, self.lanes = layout, knobs, layout.work, layout.target.lanes
        self.frame = layout.frame()
        self.writer = self.frame.writer
        self.activations = PackedActivations(self.frame, layout, knobs["rows"])

    def write(self) -> Program:
        writer, work, knobs = self.writer, self.work, self.knobs
        height, width = knobs["rows"], knobs["vectors"] * self.lanes
        strips, panels, block = ceil_div(work.m, height), ceil_div(work.n, width), ceil_div(knobs["m_block"], height)
        threads = useful_threads(self.layout.target.threads, (work.m + 3) * work.n * work.k)
        down, across = ceil_div(strips, block), max(1, min(panels, threads * knobs["tasks_per_thread"]))
        self.activations.pack()
        for task, totals in each_task_with(
            writer, down * across, threads, lambda: writer.scratch("totals", height * width)
        ):
            first_strip = writer.let("first_strip", task // across * block)
            start, stop = share(panels, across, task % across)
            for panel in writer.loop("panel", stop, start):
                for strip in writer.loop("strip", smaller(first_strip + block, strips), first_strip):
                    for columns in writer.lengths(panel, work.n, width):
                        for rows in self.activations.each_height(strip):
                            self._tile(Matrix(totals, 0, width), strip, panel, rows, columns)
                        self._store(Matrix(totals, 0, width), strip * height, panel * width, columns)
        return self.frame.program()

    def _tile(self, totals: Matrix, strip: Index, panel: Index, rows: int, columns: int) -> None:
        writer, layout, lanes = self.writer, self.layout, self.lanes
        vectors = [panel * self.knobs["vectors"] + each for each in range(ceil_div(columns, lanes))]
        for row, column in itertools.product(range(rows), range(0, columns, lanes)):
            totals.store(row, column, splat(0.0, lanes))
        for first, words in writer.pieces("run", layout.words, layout.run_words):
            tile = RegisterTile(writer, lanes, rows, columns, layout.product.unit)
            self._run(tile, totals, self.activations.records(strip, first // layout.run_words), vectors, first, words)

    def _store(self, totals: Matrix, top: Index, left: Index, columns: int) -> None:
        for row in self.writer.loop("row", smaller(self.knobs["rows"], self.work.m - top)):
            for column in range(0, columns, self.lanes):
                sums, channel = self.writer.let("sums", totals.floats(row, column, self.lanes)), left + column
                self.frame.epilogue.store_channels(sums, (top + row) * self.work.n + channel, channel, columns - column)

    def _run(
        self, tile: RegisterTile, totals: Matrix, records: Matrix, vectors: list[Index], first: Index, words: int
    ) -> None:
        writer, layout, activations, lanes = self.writer, self.layout, self.activations, self.lanes
        group, total = writer.let("group", first // layout.group_words), layout.product.total
        self._prefetch_groups(vectors, group)
        zeros = [layout.zero_points(self.frame, each, group) for each in vectors]

        def compensation(row: int, vector: int) -> PrimExpr:
            return activations.compensation(records, row, zeros[vector])

        if activations.quantised and not total:
            for key in tile.indices():
                tile[key] = compensation(*key)
        origins = [[] if activations.quantised else float_origins(writer.let, each, layout.bits) for each in zeros]
        for word in self._each_word(vectors, first, words):
            decoded = [
                self._decoded(layout.word(self.frame, each, first + word), own)
                for each, own in zip(vectors, origins, strict=True)
            ]
            for step, weights in enumerate(zip(*decoded, strict=True)):
                place = word * activations.steps + step
                tile.accumulate(partial(activations.step, records, step=place), weights.__getitem__)
        scales = [layout.scales(self.frame, each, group) for each in vectors]
        for row, vector in tile.indices():
            sums = total(tile[row, vector]) + compensation(row, vector) if total else tile[row, vector]
            if activations.quantised:
                sums = convert(sums, "float32") * splat(activations.scale(records, row), lanes)
            before = totals.floats(row, vector * lanes, lanes)
            totals.store(row, vector * lanes, multiply_add(sums, scales[vector], before))

    def _decoded(self, word: PrimExpr, origins: list[PrimExpr]) -> Iterator[PrimExpr]:
        if self.activations.quantised:
            return as_integers(word, self.layout.bits, self.layout.product.unit.depth)
        return as_floats(self.writer.let, word, self.layout.bits, origins)

    def _each_word(self, vectors: list[Index], first: Index, words: int) -> Iterator[Index]:
        """The words of a run, in whole cache lines, with the prefetches of the lines ahead."""
        layout, line = self.layout, _LINE_BYTES // (4 * self.lanes)
        ahead = self._ahead(first, self.knobs["prefetch"] // (4 * self.lanes), layout.words)
        for start, count in self.writer.pieces("word", words, self.knobs["unroll"] * line):
            for word in range(count):
                if word % line == 0:
                    self._prefetch("b", vectors, ahead + start + word)
                yield start + word

    def _prefetch_groups(self, vectors: list[Index], group: Index) -> None:
        layout = self.layout
        distance = ceil_div(self.knobs["prefetch"], 4 * self.lanes * layout.group_words)
        for each in layout.coded.operands[1:]:
            self._prefetch(each.name, vectors, self._ahead(group, distance, layout.coded.groups))

    def _ahead(self, row: Index, distance: int, rows: int) -> Index:
        """A later row of a stream. Past its end, it is one of the stream that takes its place in the next panel."""
        later = row + min(distance, rows)
        return self.writer.let("ahead", later + select(later < rows, index(0), (self.knobs["vectors"] - 1) * rows))

    def _prefetch(self, name: str, vectors: list[Index], row: Index) -> None:
        for vector in vectors if self.knobs["prefetch"] else ():
            stream = self.layout.stream(self.frame, name, vector)
            self.writer.evaluate(prefetch(stream.array.address(stream.offset(row, 0))))
