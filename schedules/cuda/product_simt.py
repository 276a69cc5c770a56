"""Shared-memory and register tiles on the ordinary cores of any GPU: true float32, and every other type widened."""

from collections.abc import Iterator

from tilescout.errors import ScheduleError
from tilescout.intrinsics import ptx_memory
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.product import Product
from tilescout.schedules.cuda.product_family import Tiled, variants
from tilescout.schedules.cuda.resources import Footprint
from tilescout.schedules.cuda.tiling import Block, sizes_for
from tilescout.schedules.cuda.writer import coordinates
from tilescout.schedules.writer import Index, ceil_div
from tilescout.space import Knobs, Ranges, register
from tilescout.targets.cuda import WARP, Cuda

# Values in a chunk. A thread's tile is made of squares of this size.
_RUN = 4
_NAMES = ("rows", "columns")


class Simt(Tiled):
    """Each thread adds outer products of `thread_rows` by `thread_columns`, from two shared tiles used in turn."""

    name = "simt"
    widened = True
    half_speed_reuse = 16

    def tile_knobs(self, product: Product, target: Cuda) -> Ranges:
        _, rows, columns, _ = product.sizes
        return {
            "rows": sizes_for(rows, (16, 32, 64, 128, 256)),
            "columns": sizes_for(columns, (32, 64, 128, 256)),
            "depth": [8, 16, 32],
            "thread_rows": [4, 8, 16],
            "thread_columns": [4, 8, 16],
            # How many of a warp's lanes lie along the rows.
            "lane_rows": [4, 8],
            # Which way the multiply-adds run, which decides the registers that the hardware can reuse.
            "order": ["columns", "rows"],
        }

    def starting_points(self, product: Product) -> list[Knobs]:
        names = ("rows", "columns", "depth", "thread_rows", "thread_columns", "lane_rows")
        tiles = [(128, 128, 8, 16, 8, 4), (128, 64, 8, 8, 8, 4), (64, 64, 16, 8, 4, 4), (128, 32, 16, 8, 4, 4)]
        tiles += [(32, 32, 16, 4, 4, 4), (16, 128, 32, 4, 4, 4)]
        return [dict(zip(names, tile, strict=True)) for tile in tiles]

    def footprint(self, product: Product, knobs: Knobs) -> Footprint:
        rows, columns, depth = knobs["rows"], knobs["columns"], knobs["depth"]
        own_rows, own_columns = knobs["thread_rows"], knobs["thread_columns"]
        if rows < knobs["lane_rows"] * own_rows or columns < WARP // knobs["lane_rows"] * own_columns:
            raise ScheduleError("a warp's tile is larger than the block's.")
        if own_rows * own_columns * depth > 2048:
            raise ScheduleError("the unrolled loop would overflow the instruction cache.")
        threads = rows * columns // (own_rows * own_columns)
        staged = sum(ceil_div(size * depth, _RUN * threads) for size in (rows, columns))
        registers = own_rows * own_columns + 2 * (own_rows + own_columns) + 6 * staged + 20
        return Footprint(threads, registers, 2 * 4 * depth * (rows + columns + 2 * _RUN))

    def priority(self, work: Contraction, target: Cuda) -> float:
        return 1

    def write_block(self, block: Block) -> None:
        writer, knobs, steps = block.writer, block.tiling.knobs, block.tiling.steps
        left, right = factors = [_Factor(block, number) for number in (0, 1)]
        sums = writer.registers("sums", left.own * right.own, block.product.work.sum_dtype, fill=0)
        outer, inner = (left, right) if knobs["order"] == "rows" else (right, left)

        def multiply(half: Index) -> None:
            for first in writer.unrolled("first", outer.own):
                for turn in writer.unrolled("turn", inner.own):
                    # Back and forth, so that each multiply-add shares a factor with the last.
                    second = writer.let("second", turn + first % 2 * (inner.own - 1 - 2 * turn))
                    row, column = (first, second) if outer is left else (second, first)
                    place = writer.let("place", row * right.own + column)
                    product = left.values[half * left.own + row] * right.values[half * right.own + column]
                    sums[place] = sums[place] + product

        def change_tiles(ahead: Index) -> None:
            for factor in factors:
                factor.publish()
            # A whole step lies between these loads and their use. At the top of the loop, ptxas would sink them.
            for _ in writer.when(ahead < steps):
                for factor in factors:
                    factor.fetch(ahead)
            writer.synchronise()
            for factor in factors:
                factor.read(0, 0)

        for factor in factors:
            factor.fetch(0)
        change_tiles(1)
        for step in writer.loop("step", steps):
            for term in writer.unrolled("term", knobs["depth"] - 1):
                for factor in factors:
                    factor.read(term + 1, (term + 1) % 2)
                multiply(term % 2)
            change_tiles(step + 2)
            multiply(1)
        for row in writer.unrolled("row", left.own):
            for square in writer.unrolled("square", right.own // _RUN):
                run = sums.run(row * right.own + square * _RUN, _RUN)
                block.store(left.start(row // _RUN) + row % _RUN, right.start(square), run)


class _Factor:
    """One factor's way from global memory, through registers into a shared tile of terms by rows, and out again."""

    def __init__(self, block: Block, number: int) -> None:
        writer, knobs, dtype = block.writer, block.tiling.knobs, block.product.types[number]
        self._block, self._writer, self._number = block, writer, number
        self._rows, self._depth, self.own = knobs[_NAMES[number]], knobs["depth"], knobs[f"thread_{_NAMES[number]}"]
        # The padding puts the two chunks of a sector in different banks when they are transposed.
        self._pitch = 4 * (self._rows + _RUN)
        shared = writer.shared(2 * self._depth * self._pitch)
        self._chunks = self._rows * self._depth // _RUN
        self._staged = writer.registers("staged", _RUN * ceil_div(self._chunks, writer.threads), dtype)
        # Two terms' values: one being multiplied while the next is read.
        self.values = writer.registers(_NAMES[number], 2 * self.own, dtype)
        lanes = (knobs["lane_rows"], WARP // knobs["lane_rows"])
        warps = [knobs[name] // (count * knobs[f"thread_{name}"]) for name, count in zip(_NAMES, lanes, strict=True)]
        # Pairs of lanes lie along the rows, so that shared memory can broadcast to each quarter of the warp.
        *warp, upper, column, lower = coordinates(writer, writer.thread, *warps, lanes[0] // 2, lanes[1], 2)
        self._lanes = lanes[number]
        lane = (2 * upper + lower, column)[number]
        self._first = writer.let("first", warp[number] * (self._lanes * self.own) + lane * _RUN)
        # Addresses are carried from step to step, since the loop has no issue slots to spare for working them out.
        self._own_chunk = row, term = self._corner(writer.thread)
        self._shift = writer.variable("shift", -self._depth * self._pitch)
        self._to = writer.variable("to", shared + (self._depth + term) * self._pitch + 4 * row)
        self._from = writer.variable("source", shared + self._depth * self._pitch + 4 * self._first)

    def start(self, square: Index) -> Index:
        """The row of the tile at which one of this thread's squares starts."""
        return self._first + square * (self._lanes * _RUN)

    def fetch(self, step: Index) -> None:
        for words, row, term in self._turns():
            address, valid = self._block.chunk(self._number, self._own_chunk[0] + row, step, self._own_chunk[1] + term)
            for each in range(0 if valid is True else _RUN):
                self._staged[words + each] = 0
            for _ in self._writer.when(valid):
                self._writer.evaluate(ptx_memory.load("global.nc.L2::128B", self._staged.run(words, _RUN), address))

    def publish(self) -> None:
        """Write what was fetched to the other tile, which `read` then reads."""
        for address in (self._to, self._from):
            address.set(address.value + self._shift.value)
        self._shift.set(-self._shift.value)
        for words, row, term in self._turns():
            run = self._staged.run(words, _RUN)
            pieces = [[each] for each in run] if self._block.sides[self._number].along_terms else [run]
            for number, piece in enumerate(pieces):
                address = self._to.value + ((term + number) * self._pitch + 4 * row)
                self._writer.evaluate(ptx_memory.store("shared", address, piece))

    def read(self, term: Index, half: Index) -> None:
        for square in range(self.own // _RUN):
            address = self._from.value + (term * self._pitch + 4 * _RUN * self._lanes * square)
            self._writer.evaluate(
                ptx_memory.load("shared", self.values.run(half * self.own + square * _RUN, _RUN), address)
            )

    def _turns(self) -> Iterator[tuple[int, int, int]]:
        """Each chunk that this thread carries: its first register, and its row and term counted from the first's."""
        writer = self._writer
        for _ in writer.when(self._chunks >= writer.threads or writer.thread < self._chunks):
            for turn in range(len(self._staged) // _RUN):
                yield turn * _RUN, *self._corner(turn * writer.threads)

    def _corner(self, chunk: Index) -> tuple[Index, Index]:
        """A chunk's row and term. Every size is a power of two, so those of a thread and of a turn simply add."""
        if self._block.sides[self._number].along_terms:
            sector, row, half = coordinates(self._writer, chunk, self._depth // (2 * _RUN), self._rows, 2)
            return row, (2 * sector + half) * _RUN
        term, piece = coordinates(self._writer, chunk, self._depth, self._rows // _RUN)
        return piece * _RUN, term


for _family in variants(Simt):
    register(_family)
