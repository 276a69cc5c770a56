"""The warp-specialised GEMM kernel of Hopper: the producer's loads, the consumers' mainloop, and cluster split-K."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilescout.backends.cuda.target import WARP
from tilescout.intrinsics.ptx import cluster, transfers, wgmma
from tilescout.ir.builder import Index, Registers, both
from tilescout.schedules.cuda.common.relayout import has_copy_launch
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig
from tilescout.schedules.cuda.sm90.gemm.epilogue import Origin, WarpEpilogue
from tilescout.schedules.cuda.sm90.pipeline import WARPS, PipelineState, TmaPipeline, TmaTiles, Warpgroups
from tilescout.schedules.cuda.sm90.store import TileStore


class GemmKernel:
    def __init__(self, call: Call, config: GemmConfig) -> None:
        self.gemm, self.config, self.scheduler = config.gemm, config, config.scheduler
        a, *weights = self.gemm.operands(call)
        # Programmatic dependent launch: this kernel sets itself up while the one that copies an operand ends.
        self.overlaps = has_copy_launch(call)
        blocks = config.clusters * config.cluster
        self.writer = call.kernel("wgmma", blocks, config.threads, config.resident, config.cluster, self.overlaps)
        self.warpgroups = warpgroups = Warpgroups(self.writer, config.consumers, config.cluster)
        down, across = config.cluster_shape
        self.a = TmaTiles(warpgroups, a, config.stages, *self._in_a(config.loaded_rows, config.depth), sharers=across)
        self.b = TmaTiles(
            warpgroups, weights, config.stages, *self._in_b(config.depth, config.width), down, self.gemm.n_major_b
        )
        self.store = TileStore(warpgroups, self.gemm.output, config.columns, config.buffers)
        self.pipeline = TmaPipeline(warpgroups, config.stages, config.stage_bytes, config.readers, down * across)
        split = warpgroups.rank if config.splits > 1 else 0
        self.k_start, self.k_stop = (self.writer.let("k", self.scheduler.first_k_tile(split + end)) for end in (0, 1))
        self.first_tile = self.writer.block[0] // config.cluster

    def write(self) -> None:
        self.warpgroups.run(self._produce, self._consume, (self.config.cluster > 1) + (self.config.splits > 1))

    def _in_a(self, row: Index, k: Index) -> tuple[Index, Index]:
        """As a row and a column of A as it is stored."""
        return (k, row) if self.gemm.m_major_a else (row, k)

    def _in_b(self, k: Index, column: Index) -> tuple[Index, Index]:
        """As a row and a column of B as it is stored."""
        return (k, column) if self.gemm.n_major_b else (column, k)

    def _tiles(self, first: Index, stride: int) -> Iterator[Index]:
        if self.config.clusters == self.scheduler.tiles:
            yield self.writer.let("tile", first)
        else:
            yield from self.writer.loop("tile", self.scheduler.tiles, first, stride * self.config.clusters)

    def _origin(self, tile: Index) -> Origin:
        """Of this block's part of a cluster's tile."""
        config, scheduler, let = self.config, self.scheduler, self.writer.let
        batch, tile = self.writer.unflatten(tile, self.gemm.batches, scheduler.down * scheduler.across)
        row, column = scheduler.rasterise(self.writer, tile, serpentine=True)
        row = row * 2 + self.warpgroups.rank if config.multicast == "b" else row
        column = column * 2 + self.warpgroups.rank if config.multicast == "a" else column
        return Origin(let("batch", batch), let("row", row * config.block_rows), let("column", column * config.columns))

    def _produce(self) -> None:
        state = PipelineState(self.pipeline)
        if self.overlaps:
            self.writer.evaluate(transfers.wait_for_last_launch())
        for tile in self._tiles(self.first_tile, 1):
            batch, row, column = self._origin(tile)
            for k_tile in self.writer.loop("k_tile", self.k_stop, self.k_start):
                k = k_tile * self.config.depth
                with state.acquire() as stage:
                    self.a.load(stage, batch, *self._in_a(row, k))
                    self.b.load(stage, batch, *self._in_b(k, column))

    def _consume(self) -> None:
        writer, warpgroups, config, ping_pong = self.writer, self.warpgroups, self.config, self.config.ping_pong
        state = PipelineState(self.pipeline)
        # A slab is one wgmma's 64 rows of accumulators.
        slabs = [writer.registers("accumulators", config.width // 2) for _ in range(config.rows // wgmma.ROWS)]
        first_row = 0 if config.readers == 1 else warpgroups.group * config.rows
        first_tile = self.first_tile + warpgroups.group * config.clusters if ping_pong else self.first_tile
        for _ in writer.loop("earlier", warpgroups.group if ping_pong else 0):
            state.advance(self.scheduler.k_tiles)
        # This warp's first row in the tile, for each slab.
        tops = [first_row + warpgroups.warp % WARPS * wgmma.WARP_ROWS + slab * wgmma.ROWS for slab in range(len(slabs))]
        for tile in self._tiles(first_tile, config.consumers if ping_pong else 1):
            origin = self._origin(tile)
            origins = [origin._replace(row=writer.let("top", origin.row + top)) for top in tops]
            epilogue = WarpEpilogue(warpgroups, self.gemm, config.columns, origins)
            with writer.when(both(ping_pong, tile >= config.clusters)):
                warpgroups.ping_pong_wait()
            last_stage = self._mainloop(state, slabs, first_row)
            if ping_pong:
                with writer.when(tile + config.clusters < self.scheduler.tiles):
                    warpgroups.ping_pong_arrive()
                state.advance((config.consumers - 1) * self.scheduler.k_tiles)
            writer.evaluate(wgmma.wait(0, [each for slab in slabs for each in slab]))
            self.pipeline.release(last_stage)
            with self._reduce_splits(slabs, tops, origin.row):
                for slab, each in zip(slabs, origins, strict=True):
                    epilogue.apply(slab, each)
                    self.store.write(slab, *each)
        if config.cluster > 1:
            # The others may still signal this block's barriers, or read its partial results.
            warpgroups.sync_cluster()
        self.store.drain()

    def _mainloop(self, state: PipelineState, slabs: list[Registers], first_row: Index) -> Index:
        """Leaves the last k tile's wgmmas running, and gives their stage."""
        writer, work, previous = self.writer, self.gemm.work, self.writer.variable("previous", 0)
        for k_tile in writer.loop("k_tile", self.k_stop, self.k_start):
            stage = state.wait_and_advance()
            a_at = self.a.descriptors(stage, self.gemm.m_major_a)
            b_at = self.b.descriptors(stage, self.gemm.n_major_b)
            writer.evaluate(wgmma.fence())
            for k in range(0, self.config.depth, wgmma.DEPTH):
                b, add = b_at(*self._in_b(k, 0)), 1 if k else k_tile - self.k_start
                for number, slab in enumerate(slabs):
                    a = a_at(*self._in_a(first_row + number * wgmma.ROWS, k))
                    writer.evaluate(wgmma.multiply(slab[:], a, b, work.dtype, work.weight_dtype, add))
            writer.evaluate(wgmma.commit())
            # The tensor cores always have this stage's wgmmas queued while the one before is released.
            writer.evaluate(wgmma.wait(1))
            self.pipeline.release(previous.value, when=k_tile > self.k_start)
            previous.set(stage)
        return previous.value

    @contextmanager
    def _reduce_splits(self, slabs: list[Registers], tops: list[Index], row: Index) -> Iterator[None]:
        """Split-K through distributed shared memory. Each warp's rows go to one block, where the body then runs."""
        writer, warpgroups, splits = self.writer, self.warpgroups, self.config.splits
        if splits == 1:
            yield
            return

        def quads() -> Iterator[tuple[Registers, Index, Any]]:
            for slab, top in zip(slabs, tops, strict=True):
                with writer.when(row + top < self.gemm.m):
                    for quad in writer.unrolled("quad", len(slab) // 4):
                        offset = top * self.config.width + (quad * WARP + warpgroups.lane) * 4
                        yield slab, quad * 4, self.a.address + offset * 4

        owner = writer.let("owner", warpgroups.warp % splits)
        # The partial results go where the stages were, once nobody reads those.
        warpgroups.sync_consumers()
        with writer.when(owner != warpgroups.rank):
            for slab, first, address in quads():
                writer.evaluate(transfers.store("shared", address, slab.run(first, 4)))
        warpgroups.sync_cluster(release=True)
        with writer.when(owner == warpgroups.rank):
            for other in writer.loop("other", splits, 1):
                for slab, first, address in quads():
                    partial = writer.registers("partial", 4)
                    remote = cluster.address_in((owner + other) % splits, address)
                    writer.evaluate(transfers.load("shared::cluster", partial[:], remote))
                    for each in range(4):
                        slab[first + each] += partial[each]
            yield
