"""GEMM on the ordinary cores of any GPU, with a double-buffered mainloop: true float32, and other types widened."""

from collections.abc import Iterator

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics.ptx import transfers
from tilescout.ir.builder import Index, ceil_div
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.common.gemm_block import ThreadBlock
from tilescout.schedules.cuda.common.gemm_chunked import ChunkedGemm
from tilescout.schedules.cuda.common.gemm_family import ChunkedGemmFamily, variants
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.tile_scheduler import sizes_for

# Values in a chunk. A thread's tile is made of squares of this size.
_RUN = 4
_NAMES = ("rows", "columns")


class Simt(ChunkedGemmFamily):
    """Each thread holds `thread_rows` by `thread_columns` accumulators, and adds an outer product for each k."""

    name = "simt"
    widened = True
    half_speed_reuse = 16

    def tile_knobs(self, gemm: ChunkedGemm, target: Cuda) -> Ranges:
        return {
            "rows": sizes_for(gemm.m, (16, 32, 64, 128, 256)),
            "columns": sizes_for(gemm.n * gemm.products, (32, 64, 128, 256)),
            "depth": [8, 16, 32],
            "thread_rows": [4, 8, 16],
            "thread_columns": [4, 8, 16][gemm.products - 1 :],
            # How many of a warp's lanes lie along the rows.
            "lane_rows": [4, 8],
            # Which way the multiply-adds run, which decides the registers that the hardware can reuse.
            "order": ["columns", "rows"],
        }

    def starting_points(self, gemm: ChunkedGemm) -> list[Knobs]:
        names = ("rows", "columns", "depth", "thread_rows", "thread_columns", "lane_rows")
        tiles = [(128, 128, 8, 16, 8, 4), (128, 64, 8, 8, 8, 4), (64, 64, 16, 8, 4, 4), (128, 32, 16, 8, 4, 4)]
        tiles += [(32, 32, 16, 4, 4, 4), (16, 128, 32, 4, 4, 4)]
        if gemm.products > 1:
            tiles = [*tiles[:2], (64, 64, 16, 4, 8, 4), (32, 64, 16, 4, 8, 4), (16, 128, 32, 4, 8, 4)]
        return [dict(zip(names, tile, strict=True)) for tile in tiles]

    def footprint(self, gemm: ChunkedGemm, knobs: Knobs) -> Footprint:
        rows, columns, depth = knobs["rows"], knobs["columns"], knobs["depth"]
        thread_rows, thread_columns = knobs["thread_rows"], knobs["thread_columns"]
        if rows < knobs["lane_rows"] * thread_rows or columns < WARP // knobs["lane_rows"] * thread_columns:
            raise ScheduleError("a warp's tile is larger than the block's.")
        if thread_rows * thread_columns * depth > 2048:
            raise ScheduleError("the unrolled loop would overflow the instruction cache.")
        threads = rows * columns // (thread_rows * thread_columns)
        staged = sum(ceil_div(size * depth, _RUN * threads) for size in (rows, columns))
        registers = thread_rows * thread_columns + 2 * (thread_rows + thread_columns) + 6 * staged + 20
        return Footprint(threads, registers, 2 * 4 * depth * (rows + columns + 2 * _RUN))

    def priority(self, work: Contraction, target: Cuda) -> float:
        return 1

    def write_block(self, block: ThreadBlock) -> None:
        writer, knobs, products = block.writer, block.knobs, block.gemm.products
        block.interleave = WARP // knobs["lane_rows"] * _RUN
        a, b = loaders = [_OperandLoader(block, number) for number in (0, 1)]
        accumulators = writer.registers("accumulators", a.size * b.size, block.gemm.work.sum_dtype, fill=0)
        outer, inner = (a, b) if knobs["order"] == "rows" else (b, a)
        # A ragged k tile goes first, so that the loop's loads need no masks.
        ragged = block.ends_ragged

        def multiply(buffer: Index) -> None:
            for first in writer.unrolled("first", outer.size):
                for each in writer.unrolled("each", inner.size):
                    # Serpentine, so that each multiply-add shares an operand with the last.
                    second = writer.let("second", each + first % 2 * (inner.size - 1 - 2 * each))
                    row, column = (first, second) if outer is a else (second, first)
                    index = writer.let("index", row * b.size + column)
                    accumulators[index] += a.fragments[buffer * a.size + row] * b.fragments[buffer * b.size + column]

        def next_k_tile(ahead: Index) -> None:
            for loader in loaders:
                loader.store_shared()
            # A whole k tile lies between these loads and their use. At the top of the loop, ptxas would sink them.
            with writer.when(ahead < block.k_tiles):
                for loader in loaders:
                    loader.load_global(ahead - 1 if ragged else ahead, inside=ragged)
            writer.synchronise()
            for loader in loaders:
                loader.load_fragment(0, 0)

        for loader in loaders:
            loader.load_global(block.k_tiles - 1 if ragged else 0)
        next_k_tile(1)
        for k_tile in writer.loop("k_tile", block.k_tiles):
            for k in writer.unrolled("k", knobs["depth"] - 1):
                for loader in loaders:
                    loader.load_fragment(k + 1, (k + 1) % 2)
                multiply(k % 2)
            next_k_tile(k_tile + 2)
            multiply(1)
        for row in writer.unrolled("row", a.size):
            for square in writer.unrolled("square", b.size // _RUN // products):
                squares = [square * products + each for each in range(products)]
                runs = [accumulators.run(row * b.size + each * _RUN, _RUN) for each in squares]
                block.store(a.start(row // _RUN) + row % _RUN, b.start(squares[0]), *runs)


class _OperandLoader:
    """Moves A (0) or B (1) from global memory through registers to a shared tile of k by rows, then to fragments."""

    def __init__(self, block: ThreadBlock, number: int) -> None:
        writer, knobs, dtype = block.writer, block.knobs, block.gemm.types[number]
        self._block, self._writer, self._number = block, writer, number
        self._rows, self._depth, self.size = knobs[_NAMES[number]], knobs["depth"], knobs[f"thread_{_NAMES[number]}"]
        # The padding puts the two chunks of a sector in different banks when they are transposed.
        self._pitch = 4 * (self._rows + _RUN)
        shared = writer.shared(2 * self._depth * self._pitch)
        self._chunks = self._rows * self._depth // _RUN
        self._staged = writer.registers("staged", _RUN * ceil_div(self._chunks, writer.threads), dtype)
        # For two values of k: one is multiplied while the next is loaded.
        self.fragments = writer.registers(_NAMES[number], 2 * self.size, dtype)
        lanes = (knobs["lane_rows"], WARP // knobs["lane_rows"])
        warps = [knobs[name] // (count * knobs[f"thread_{name}"]) for name, count in zip(_NAMES, lanes, strict=True)]
        # Pairs of lanes lie along the rows, so that shared memory can broadcast to each quarter of the warp.
        *warp, upper, column, lower = writer.unflatten(writer.thread, *warps, lanes[0] // 2, lanes[1], 2)
        self._lanes = lanes[number]
        lane = (2 * upper + lower, column)[number]
        self._first = writer.let("first", warp[number] * (self._lanes * self.size) + lane * _RUN)
        # Addresses are carried between k tiles, since the mainloop has no issue slots to spare for them.
        self._first_row, self._first_k = row, k = self._corner(writer.thread)
        self._shift = writer.variable("shift", -self._depth * self._pitch)
        self._to = writer.variable("to", shared + (self._depth + k) * self._pitch + 4 * row)
        self._from = writer.variable("source", shared + self._depth * self._pitch + 4 * self._first)

    def start(self, square: Index) -> Index:
        """The row of the tile at which one of this thread's squares starts."""
        return self._first + square * (self._lanes * _RUN)

    def load_global(self, k_tile: Index, inside: bool = False) -> None:
        for words, row, k in self._own_chunks():
            address, valid = self._block.chunk(self._number, self._first_row + row, k_tile, self._first_k + k, inside)
            for each in range(0 if valid is True else _RUN):
                self._staged[words + each] = 0
            with self._writer.when(valid):
                self._writer.evaluate(transfers.load("global.nc.L2::128B", self._staged.run(words, _RUN), address))

    def store_shared(self) -> None:
        """Write what was loaded to the other shared tile, which `load_fragment` then reads."""
        for address in (self._to, self._from):
            address.set(address.value + self._shift.value)
        self._shift.set(-self._shift.value)
        for words, row, k in self._own_chunks():
            run = self._staged.run(words, _RUN)
            pieces = [[each] for each in run] if self._block.operands[self._number].row_major else [run]
            for number, piece in enumerate(pieces):
                address = self._to.value + ((k + number) * self._pitch + 4 * row)
                self._writer.evaluate(transfers.store("shared", address, piece))

    def load_fragment(self, k: Index, buffer: Index) -> None:
        for square in range(self.size // _RUN):
            address = self._from.value + (k * self._pitch + 4 * _RUN * self._lanes * square)
            words = self.fragments.run(buffer * self.size + square * _RUN, _RUN)
            self._writer.evaluate(transfers.load("shared", words, address))

    def _own_chunks(self) -> Iterator[tuple[int, int, int]]:
        """Each chunk that this thread carries: its first register, and its row and k counted from the first's."""
        writer = self._writer
        with writer.when(self._chunks >= writer.threads or writer.thread < self._chunks):
            for each in range(len(self._staged) // _RUN):
                yield each * _RUN, *self._corner(each * writer.threads)

    def _corner(self, chunk: Index) -> tuple[Index, Index]:
        """A chunk's row and k. Every size is a power of two, so those of two chunk numbers simply add."""
        if self._block.operands[self._number].row_major:
            sector, row, half = self._writer.unflatten(chunk, self._depth // (2 * _RUN), self._rows, 2)
            return row, (2 * sector + half) * _RUN
        k, piece = self._writer.unflatten(chunk, self._depth, self._rows // _RUN)
        return piece * _RUN, k


for _family in variants(Simt):
    register(_family)
