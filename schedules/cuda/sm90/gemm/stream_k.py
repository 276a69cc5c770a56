"""Stream-K: the tiles that are left after the whole waves are cut along k, so that every block has an equal share.

Cutting all their k tiles into one run for each block would leave every block at another k, and none would find its
A or B in L2. So each such tile is cut at the same places: into parts, which run side by side, and a short tail. The
blocks that have no part take several tails each.

    blocks:  | tails ...  | part 0 of each tile | ... | last part of each tile |

The block with a tile's last part owns it. The others leave their accumulators in global memory, and the owner adds
them in a fixed order. It waits only for blocks with lower numbers, which start before it and wait for nobody.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilescout.backends.cuda.target import WARP
from tilescout.intrinsics.ptx import counter, transfers
from tilescout.ir.builder import Index, Registers, both, ceil_div, equal, select
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, moved
from tilescout.schedules.cuda.sm90.pipeline import WARPS, Warpgroups

_MOST_PARTS = 32


class Piece(NamedTuple):
    """Some k tiles of one tile."""

    tile: Index
    k_start: Index
    k_stop: Index
    # Its number among the pieces of a tile that is cut. The owner's is the last.
    slot: Index = 0


@dataclass(frozen=True)
class StreamK:
    """Lengths are in k tiles. A worker is a block, or a cluster that shares its operands."""

    workers: int
    k_tiles: int
    # The waves of whole tiles, and the tiles that are left.
    waves: int
    cut_tiles: int
    parts: int
    # Of each part but the last, and of the tail, which may be 0.
    part_length: int
    tail_length: int
    tails_per_worker: int

    @property
    def tail_workers(self) -> int:
        return ceil_div(self.cut_tiles, self.tails_per_worker) if self.tail_length else 0

    @property
    def busy_workers(self) -> int:
        return self.workers if self.waves else self.tail_workers + self.parts * self.cut_tiles

    @property
    def contributions(self) -> int:
        """The partial results that an owner adds to its own."""
        return self.parts - 1 + bool(self.tail_length)

    @property
    def owner_length(self) -> int:
        return self.k_tiles - self.tail_length - (self.parts - 1) * self.part_length

    def pieces(self, writer: KernelWriter, worker: Index) -> Iterator[Piece]:
        """A worker's, in order."""
        let, tails, first_cut = writer.let, self.tail_workers, self.waves * self.workers
        steps = self.waves + (self.tails_per_worker if tails else 1)
        has_tails = worker < tails if tails else False
        part, own = let("part", (worker - tails) // self.cut_tiles), let("own", (worker - tails) % self.cut_tiles)
        start = let("k_start", select(has_tails, self.k_tiles - self.tail_length, part * self.part_length))
        stop = select(part < self.parts - 1, start + self.part_length, self.k_tiles - self.tail_length)
        stop, slot = let("k_stop", select(has_tails, self.k_tiles, stop)), select(has_tails, 0, part + bool(tails))
        for step in writer.loop("step", steps):
            whole = step < self.waves if self.waves else False
            cut = let("cut", select(has_tails, worker + (step - self.waves) * tails, own))
            busy = select(has_tails, cut < self.cut_tiles, both(part < self.parts, equal(step, steps - 1)))
            with writer.when(busy if whole is False else whole | busy):
                tile = let("tile", select(whole, step * self.workers + worker, first_cut + cut))
                ends = let("k", select(whole, 0, start)), let("k", select(whole, self.k_tiles, stop))
                yield Piece(tile, *ends, let("slot", select(whole, self.contributions, slot)))


@functools.lru_cache(maxsize=1024)
def plan(tiles: int, k_tiles: int, workers: int, exchange: int) -> StreamK | None:
    """The cut that ends soonest, if writing or reading a partial result takes as long as `exchange` k tiles."""
    waves, cut_tiles = divmod(tiles, workers)
    cuts = []
    for parts in range(1, min(workers // cut_tiles, _MOST_PARTS) + 1) if cut_tiles else ():
        spare = workers - parts * cut_tiles
        tails = ceil_div(cut_tiles, spare) if spare else 0

        def lengths(time: int, tails: int = tails) -> tuple[int, int]:
            """Of a part and a tail that are written by this time."""
            return max(1, time - exchange), max(0, time // tails - exchange) if tails else 0

        def covered(time: int, parts: int = parts) -> int:
            return time + (parts - 1) * lengths(time)[0] + lengths(time)[1]

        time = bisect.bisect_left(range(k_tiles), k_tiles, key=covered)
        cut = StreamK(workers, k_tiles, waves, cut_tiles, parts, *lengths(time), tails)
        if cut.contributions and cut.owner_length > 0:
            cuts.append((time + cut.contributions * exchange, cut))
    return min(cuts, key=lambda each: each[0])[1] if cuts else None


class PartialResults:
    """Each warp hands its accumulators to the same warp of the owner, which resets their counter for the next call."""

    def __init__(self, call: Call, warpgroups: Warpgroups, cut: StreamK, size: int, dtype: str) -> None:
        """A warp has `size` accumulators."""
        self._warpgroups, self._cut = warpgroups, cut
        self._warps = warpgroups.cluster_size * warpgroups.consumers * WARPS
        self._size = size
        count, array = cut.cut_tiles * self._warps, warpgroups.writer.array
        self._sums = array(call.workspace("partial", count * cut.contributions * self._size, dtype))
        self._counters = array(call.workspace("counters", count, "int32"))

    @contextmanager
    def reduce(self, piece: Piece, slabs: Sequence[Registers], wanted: Sequence[Any]) -> Iterator[None]:
        """The body runs in the owner, on the whole sums. A slab is left out unless it is `wanted`."""
        warpgroups, writer, cut = self._warpgroups, self._warpgroups.writer, self._cut
        tile = piece.tile - cut.waves * cut.workers
        own = writer.let("own", tile * self._warps + warpgroups.rank * warpgroups.consumers * WARPS + warpgroups.warp)

        def quads(slot: Index) -> Iterator[tuple[Registers, Index, Any]]:
            first = writer.let("first", (own * cut.contributions + slot) * self._size + warpgroups.lane * 4)
            start = writer.let("start", self._sums.address(first))
            for number, (slab, condition) in enumerate(zip(slabs, wanted, strict=True)):
                with writer.when(condition):
                    for quad in writer.unrolled("quad", len(slab) // 4):
                        yield slab, quad * 4, moved(start, (number * len(slab) + quad * 4) * WARP * 4)

        with writer.when(piece.slot < cut.contributions):
            for slab, first, address in quads(piece.slot):
                writer.evaluate(transfers.store("global.cg", address, slab.run(first, 4)))
            warpgroups.sync_warp()
            with writer.when(warpgroups.lane == 0):
                writer.evaluate(counter.arrive(self._counters.address(own)))
        with writer.otherwise():
            with writer.when(tile >= 0 if cut.waves else True):
                writer.evaluate(counter.wait(self._counters.address(own), cut.contributions))
                warpgroups.sync_warp()
                with writer.when(warpgroups.lane == 0):
                    writer.evaluate(transfers.store("global", self._counters.address(own), [0]))
                for slot in writer.loop("slot", cut.contributions, unroll=max(1, 64 // (self._size // WARP))):
                    for slab, first, address in quads(slot):
                        add_quad(writer, slab, first, "global.cg", address)
            yield


def add_quad(writer: KernelWriter, slab: Registers, first: Index, space: str, address: Any) -> None:
    """Add four partial results to a lane's accumulators."""
    partial = writer.registers("partial", 4, slab.dtype)
    writer.evaluate(transfers.load(space, partial[:], address))
    for each in range(4):
        slab[first + each] += partial[each]
