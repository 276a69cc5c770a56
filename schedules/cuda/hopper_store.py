"""Write a warp's 16 rows of wgmma sums to the output."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilescout.intrinsics import tma, wgmma
from tilescout.intrinsics.ptx_math import pack
from tilescout.schedules.cuda.hopper_pipeline import HALF_BYTES, PANEL, ROW_MULTIPLE, WARPS, Matrices, Team
from tilescout.schedules.cuda.vectors import store_run
from tilescout.schedules.cuda.writer import Registers, both, select
from tilescout.schedules.writer import Index


@dataclass(frozen=True)
class Result(Matrices):
    """The output as matrices. Unless they are row-major, `scattered` maps a row and a column to their place."""

    scattered: Callable[[Index, Index], Index] | None = None

    @property
    def stageable(self) -> bool:
        return not self.scattered and self.dtype != "float32" and self.columns % ROW_MULTIPLE == 0

    def place(self, batch: Index, row: Index, column: Index) -> Index:
        return self.scattered(row, column) if self.scattered else super().place(batch, row, column)

    def holds(self, row: Index, column: Index) -> Any:
        return both(row < self.rows, column < self.columns)


def staging_bytes(consumers: int, columns: int) -> int:
    """For one buffer in each warp."""
    return consumers * wgmma.ROWS * math.gcd(columns, PANEL) * HALF_BYTES


def staging_buffers(room: int, consumers: int, columns: int, slabs: int = 1) -> int:
    """As many as fit in `room` bytes, up to a whole tile's: the more there are, the less a warp waits for memory."""
    return max(1, min(room // staging_bytes(consumers, columns), slabs * columns // math.gcd(columns, PANEL)))


class Store:
    """With `buffers`, each warp passes its rows through a ring of its own in shared memory, and TMA writes them out
    while the warp goes on. With none, lanes store their sums themselves, which suits any type, width and layout.
    """

    def __init__(self, team: Team, result: Result, columns: int, buffers: int) -> None:
        self._team, self._writer, self._result, self._buffers = team, team.writer, result, buffers
        self._width = math.gcd(columns, PANEL)
        self._size = wgmma.WARP_ROWS * self._width * HALF_BYTES
        if buffers:
            self._pool = team.writer.shared(team.consumers * WARPS * buffers * self._size, self._size // 2)
            self._map = team.writer.tensor_map(result.view(wgmma.WARP_ROWS, self._width))
            self._buffer = team.writer.variable("buffer", 0)
            team.maps.append(self._map)

    def write(self, sums: Registers, batch: Index, row: Index, column: Index) -> None:
        """`row` is the first of this warp's."""
        for _ in self._writer.when(row < self._result.rows):
            (self._staged if self._buffers else self._direct)(sums, batch, row, column)

    def drain(self) -> None:
        """Before the block ends, since that frees its shared memory."""
        if self._buffers:
            self._writer.evaluate(tma.wait_for_stores(0))

    def _staged(self, sums: Registers, batch: Index, row: Index, column: Index) -> None:
        team, writer, pitch = self._team, self._writer, self._width * HALF_BYTES
        own = writer.let("own", tma.swizzled((team.lane & 15) * pitch + (team.lane & 16), pitch))
        for piece in writer.unrolled("piece", 2 * len(sums) // self._width):
            buffer = writer.let("staging", self._pool + (team.warp * self._buffers + self._buffer.value) * self._size)
            writer.evaluate(tma.wait_for_stores(self._buffers - 1))
            team.meet_warp()
            for square in writer.unrolled("square", self._width // 16):
                first = piece * (self._width // 2) + square * 8
                words = [pack(sums.run(first + pair, 2), self._result.dtype) for pair in range(0, 8, 2)]
                writer.evaluate(wgmma.store_matrices(buffer + (own ^ square * 16 * HALF_BYTES), words))
            writer.evaluate(tma.publish_stores())
            team.meet_warp()
            for _ in writer.when(team.lane == 0):
                corner, _ = self._result.locate(batch, row, column + piece * self._width)
                writer.evaluate(tma.store(self._map, corner, buffer))
            self._buffer.set(select(self._buffer.value == self._buffers - 1, 0, self._buffer.value + 1))

    def _direct(self, sums: Registers, batch: Index, row: Index, column: Index) -> None:
        writer, result = self._writer, self._result
        out, count = writer.array(result.memory), 1 if result.scattered or result.columns % 2 else 2
        for run in writer.unrolled("run", len(sums) // count):
            down, across = wgmma.position(self._team.lane, run * count)
            place, numbers = result.place(batch, row + down, column + across), sums.run(run * count, count)
            for _ in writer.when(result.holds(row + down, column + across)):
                store_run(writer, out, place, numbers)
