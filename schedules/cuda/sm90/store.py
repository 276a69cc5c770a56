"""Write a warp's 16 rows of wgmma accumulators to the output."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilescout.intrinsics.ptx import tma, wgmma
from tilescout.intrinsics.ptx.arithmetic import pack
from tilescout.ir.builder import Index, Registers, both, select
from tilescout.schedules.cuda.common.vectors import store_run
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, PANEL, ROW_MULTIPLE, WARPS, Matrices, Warpgroups


@dataclass(frozen=True)
class OutputMatrices(Matrices):
    """The output as matrices. Unless they are row-major, `scattered` gives the offset of a batch, row and column."""

    scattered: Callable[[Index, Index, Index], Index] | None = None

    @property
    def stageable(self) -> bool:
        return not self.scattered and self.dtype != "float32" and self.columns % ROW_MULTIPLE == 0

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        return (self.scattered or super().offset)(batch, row, column)

    def contains(self, row: Index, column: Index) -> Any:
        return both(row < self.rows, column < self.columns)


def staging_bytes(consumers: int, columns: int) -> int:
    """For one buffer in each warp."""
    return consumers * wgmma.ROWS * math.gcd(columns, PANEL) * HALF_BYTES


def staging_buffers(room: int, consumers: int, columns: int, slabs: int = 1) -> int:
    """As many as fit in `room` bytes, up to a whole tile's: the more there are, the less a warp waits for memory."""
    return max(1, min(room // staging_bytes(consumers, columns), slabs * columns // math.gcd(columns, PANEL)))


class TileStore:
    """With `buffers`, each warp passes its rows through a ring of its own in shared memory, and TMA writes them out
    while the warp goes on. With none, lanes store from their registers, which suits any type, width and layout.
    """

    def __init__(self, warpgroups: Warpgroups, output: OutputMatrices, columns: int, buffers: int) -> None:
        self._warpgroups, self._writer, self._output, self._buffers = warpgroups, warpgroups.writer, output, buffers
        self._columns, self._width = columns, math.gcd(columns, PANEL)
        self._size = wgmma.WARP_ROWS * self._width * HALF_BYTES
        if buffers:
            self._pool = warpgroups.writer.shared(warpgroups.consumers * WARPS * buffers * self._size, self._size // 2)
            self._map = warpgroups.writer.tensor_map(output.tensor_map(wgmma.WARP_ROWS, self._width))
            self._buffer = warpgroups.writer.variable("buffer", 0)
            warpgroups.maps.append(self._map)

    def write(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        """`row` is the first of this warp's."""
        with self._writer.when(row < self._output.rows):
            (self._staged if self._buffers else self._direct)(accumulators, batch, row, column)

    def drain(self) -> None:
        """Before the block ends, since that frees its shared memory."""
        if self._buffers:
            self._writer.evaluate(tma.wait_for_stores(0))

    def _staged(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        warpgroups, writer, pitch = self._warpgroups, self._writer, self._width * HALF_BYTES
        own = writer.let("own", tma.swizzled((warpgroups.lane & 15) * pitch + (warpgroups.lane & 16), pitch))
        for piece in writer.unrolled("piece", self._columns // self._width):
            slot = warpgroups.warp * self._buffers + self._buffer.value
            buffer = writer.let("staging", self._pool + slot * self._size)
            writer.evaluate(tma.wait_for_stores(self._buffers - 1))
            warpgroups.sync_warp()
            for square in writer.unrolled("square", self._width // 16):
                first = piece * (self._width // 2) + square * 8
                words = [pack(accumulators.run(first + pair, 2), self._output.dtype) for pair in range(0, 8, 2)]
                writer.evaluate(wgmma.store_matrices(buffer + (own ^ square * 16 * HALF_BYTES), words))
            writer.evaluate(tma.fence_stores())
            warpgroups.sync_warp()
            with writer.when(warpgroups.lane == 0):
                corner, _ = self._output.locate(batch, row, column + piece * self._width)
                writer.evaluate(tma.store(self._map, corner, buffer))
            self._buffer.set(select(self._buffer.value == self._buffers - 1, 0, self._buffer.value + 1))

    def _direct(self, accumulators: Registers, batch: Index, row: Index, column: Index) -> None:
        writer, output = self._writer, self._output
        out, count = writer.array(output.memory), 1 if output.scattered or output.columns % 2 else 2
        for run in writer.unrolled("run", self._columns // 2 // count):
            down, across = wgmma.position(self._warpgroups.lane, run * count)
            offset, numbers = output.offset(batch, row + down, column + across), accumulators.run(run * count, count)
            with writer.when(output.contains(row + down, column + across)):
                store_run(writer, out, offset, numbers)
