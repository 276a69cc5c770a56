"""Write wgmma accumulators to the output."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilescout.deploy.cuda.launch_plan import TensorMap
from tilescout.intrinsics.ptx import tma, transfers, wgmma
from tilescout.intrinsics.ptx.arithmetic import pack, same_bits
from tilescout.ir.builder import Index, Registers, both, ceil_div, round_up, select
from tilescout.ir.dtypes import TYPES
from tilescout.ir.vectors import PrimExpr
from tilescout.schedules.cuda.common.vectors import store_run
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, PANEL, WARPS, Matrices, Warpgroups, itemsize, panel_of


@dataclass(frozen=True)
class OutputMatrices(Matrices):
    """The output as matrices. Unless they are row-major, `scattered` gives the offset of a batch, row and column."""

    scattered: Callable[[Index, Index, Index], Index] | None = None

    @property
    def row_major(self) -> bool:
        return not self.scattered

    @property
    def stageable(self) -> bool:
        return self.row_major and self.columns * itemsize(self.dtype) % tma.ALIGNMENT == 0

    def piece(self, columns: int) -> int:
        """Of a tile's columns, those that pass through shared memory at a time."""
        return math.gcd(columns, panel_of(self.dtype))

    def staging_bytes(self, consumers: int, columns: int) -> int:
        """For one buffer in each warp."""
        return consumers * wgmma.ROWS * self.piece(columns) * itemsize(self.dtype)

    def staging_buffers(self, room: int, consumers: int, columns: int, slabs: int = 1) -> int:
        """As many as fit in `room` bytes, up to a whole tile's: the more there are, the less a warp waits."""
        return max(
            1, min(room // self.staging_bytes(consumers, columns), slabs * ceil_div(columns, self.piece(columns)))
        )

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        return (self.scattered or super().offset)(batch, row, column)

    def contains(self, row: Index, column: Index) -> Any:
        return both(row < self.rows, column < self.columns)


@dataclass(frozen=True)
class TransposedOutput(OutputMatrices):
    """Column-major matrices."""

    @property
    def row_major(self) -> bool:
        return False

    @property
    def stored(self) -> OutputMatrices:
        return OutputMatrices(self.memory, self.dtype, self.batches, self.columns, self.rows)

    @property
    def stageable(self) -> bool:
        """stmatrix transposes only halves."""
        return self.stored.stageable and itemsize(self.dtype) == HALF_BYTES

    def piece(self, columns: int) -> int:
        return min(round_up(columns, 16), PANEL)

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        return self.stored.offset(batch, column, row)


class TileStore:
    """With `buffers`, each warp passes its 16 rows through a ring of its own in shared memory, and TMA writes them out
    while the warp goes on. With none, lanes store from their registers, which suits any type, width and layout.
    """

    def __init__(self, warpgroups: Warpgroups, output: OutputMatrices, columns: int, buffers: int) -> None:
        self._warpgroups, self._writer, self._output, self._buffers = warpgroups, warpgroups.writer, output, buffers
        self._columns, self._width = columns, output.piece(columns)
        self._size = wgmma.WARP_ROWS * self._width * itemsize(output.dtype)
        if buffers:
            views = self._views()
            size = buffers * output.staging_bytes(warpgroups.consumers, columns)
            self._pool = warpgroups.writer.shared(size, 8 * views[0].swizzle)
            self._maps = list(map(warpgroups.writer.tensor_map, views))
            self._buffer = warpgroups.writer.variable("buffer", 0)
            warpgroups.maps += self._maps

    def write(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        """`row` is the first of this warp's."""
        (self._staged if self._buffers else self._direct)(accumulators, batch, row, column)

    def drain(self) -> None:
        """Before the block ends, since that frees its shared memory."""
        if self._buffers:
            self._writer.evaluate(tma.wait_for_stores(0))

    def _results(self, accumulators: Registers, first: Index, count: int = 2) -> list[PrimExpr]:
        """An epilogue leaves floats in the registers of integer sums, or the reverse."""
        return [same_bits(each, TYPES[self._output.dtype].accumulator) for each in accumulators.run(first, count)]

    def _views(self) -> list[TensorMap]:
        return [self._output.tensor_map(wgmma.WARP_ROWS, self._width)]

    def _staged(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        warpgroups, writer = self._warpgroups, self._writer
        with writer.when(row < self._output.rows):
            own = writer.let("own", self._own_place())
            for piece in writer.unrolled("piece", self._columns // self._width):
                with self._next_buffer(warpgroups.warp, self._size, warpgroups.sync_warp) as buffer:
                    self._fill(buffer, own, accumulators, piece * (self._width // 2))
                with writer.when(warpgroups.lane == 0):
                    corner, _ = self._output.locate(batch, row, column + piece * self._width)
                    writer.evaluate(tma.store(self._maps[0], corner, buffer))

    @contextmanager
    def _next_buffer(self, ring: Index, size: int, synchronise: Callable[[], None]) -> Iterator[Index]:
        """The body fills it, once TMA has read what was there. TMA may then be asked to read it again."""
        writer = self._writer
        buffer = writer.let("staging", self._pool + (ring * self._buffers + self._buffer.value) * size)
        writer.evaluate(tma.wait_for_stores(self._buffers - 1))
        synchronise()
        yield buffer
        writer.evaluate(tma.fence_stores())
        synchronise()
        self._buffer.set(select(self._buffer.value == self._buffers - 1, 0, self._buffer.value + 1))

    def _own_place(self) -> Index:
        """Where in a buffer this lane's first store goes."""
        lane, size = self._warpgroups.lane, itemsize(self._output.dtype)
        row, column = (lane & 15, (lane & 16) >> 1) if size == HALF_BYTES else wgmma.position(lane, 0)
        return tma.swizzled((row * self._width + column) * size, self._width * size)

    def _fill(self, buffer: Index, own: Index, accumulators: Registers, start: Index) -> None:
        writer, dtype, size = self._writer, self._output.dtype, itemsize(self._output.dtype)
        for square in writer.unrolled("square", self._width // 16):
            pairs = [self._results(accumulators, start + square * 8 + pair) for pair in range(0, 8, 2)]
            if size == HALF_BYTES:
                words = [pack(pair, dtype) for pair in pairs]
                writer.evaluate(wgmma.store_matrices(buffer + (own ^ square * 16 * size), words))
                continue
            for number, pair in enumerate(pairs):
                address = buffer + (own ^ (square * 16 + number // 2 * 8) * size) + number % 2 * (self._size // 2)
                if size == 1:
                    writer.evaluate(transfers.store_bytes(address, pack(pair * 2, dtype)))
                else:
                    writer.evaluate(transfers.store("shared", address, pair))

    def _direct(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        writer, output = self._writer, self._output
        out, count = writer.array(output.memory), 2 if output.row_major and output.columns % 2 == 0 else 1
        with writer.when(row < output.rows):
            for run in writer.unrolled("run", self._columns // 2 // count):
                down, across = wgmma.position(self._warpgroups.lane, run * count)
                offset = output.offset(batch, row + down, column + across)
                with writer.when(output.contains(row + down, column + across)):
                    store_run(writer, out, offset, self._results(accumulators, run * count, count))


class TransposedStore(TileStore):
    """A warp's 16 rows would be only 32 bytes of a line of memory, so each warpgroup has one ring."""

    _output: TransposedOutput

    def _views(self) -> list[TensorMap]:
        """For the whole pieces, and for the last."""
        widths = min(self._width, self._columns), (self._columns - 1) % self._width + 1
        return [self._output.stored.tensor_map(width) for width in dict.fromkeys(widths)]

    def _staged(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        warpgroups, writer, lane = self._warpgroups, self._writer, self._warpgroups.lane
        below = writer.let("below", warpgroups.warp % WARPS * wgmma.WARP_ROWS)
        line, place = (lane & 7) + ((lane & 16) >> 1), (below + (lane & 8)) * HALF_BYTES
        own = writer.let("own", tma.swizzled(line * wgmma.ROW_BYTES + place, wgmma.ROW_BYTES))
        with writer.when(row - below < self._output.rows):
            for start in range(0, self._columns, self._width):
                stop = min(start + self._width, self._columns)
                with self._next_buffer(warpgroups.group, WARPS * self._size, warpgroups.sync_group) as buffer:
                    for first in range(start, stop, 16):
                        # The last square may run past the accumulators, into a part that TMA does not read.
                        pairs = [
                            self._results(accumulators, (first // 2 + at) % len(accumulators)) for at in (0, 2, 4, 6)
                        ]
                        address = buffer + own + (first - start) * wgmma.ROW_BYTES
                        words = [pack(pair, self._output.dtype) for pair in pairs]
                        writer.evaluate(wgmma.store_matrices(address, words, transposed=True))
                with writer.when(writer.thread % wgmma.THREADS == 0):
                    corner, _ = self._output.stored.locate(batch, column + start, row)
                    writer.evaluate(tma.store(self._maps[-(stop == self._columns)], corner, buffer))
