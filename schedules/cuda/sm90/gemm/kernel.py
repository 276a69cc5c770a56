"""The warp-specialised GEMM kernel of Hopper: the producer's loads, the consumers' tiles, and cluster split-K."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tilescout.backends.cuda.target import WARP
from tilescout.intrinsics.ptx import cluster, tma, transfers, wgmma
from tilescout.ir.builder import Index, Registers, both, select
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig
from tilescout.schedules.cuda.sm90.gemm.epilogue import Origin, WarpEpilogue
from tilescout.schedules.cuda.sm90.gemm.mainloop import Mainloop, PromotingMainloop
from tilescout.schedules.cuda.sm90.gemm.stream_k import PartialResults, Piece, add_quad
from tilescout.schedules.cuda.sm90.pipeline import WARPS, PipelineState, TmaPipeline, TmaTiles, Warpgroups
from tilescout.schedules.cuda.sm90.store import TileStore, TransposedStore


class GemmKernel:
    def __init__(self, call: Call, config: GemmConfig) -> None:
        self.gemm, self.config, self.scheduler = config.gemm, config, config.scheduler
        a, *weights = self.gemm.operands(call)
        blocks = config.clusters * config.cluster
        # Programmatic dependent launch: this kernel sets itself up while the one before it ends.
        self.writer = call.kernel("wgmma", blocks, config.threads, config.resident, config.cluster, overlaps=True)
        self.warpgroups = warpgroups = Warpgroups(self.writer, config.consumers, config.cluster)
        down, across = config.cluster_shape
        gemm, stages = self.gemm, config.stages
        self.a = TmaTiles(warpgroups, a, stages, *gemm.in_a(config.loaded_rows, config.depth), sharers=across)
        self.b = TmaTiles(warpgroups, weights, stages, *gemm.in_b(config.depth, config.width), down, gemm.n_major_b)
        in_a, in_b = config.edges
        self.edges = [
            self.a.cropped(*gemm.in_a(in_a, config.depth)) if in_a else self.a,
            self.b.cropped(*gemm.in_b(config.depth, in_b)) if in_b else self.b,
        ]
        store = TransposedStore if gemm.swapped else TileStore
        self.store = store(warpgroups, gemm.output, config.columns, config.buffers)
        if config.stream:
            size = config.rows * config.width // WARPS
            self.partial = PartialResults(call, warpgroups, config.stream, size, gemm.work.sum_dtype)
        self.pipeline = TmaPipeline(warpgroups, config.stages, config.stage_bytes, config.readers, down * across)
        split = warpgroups.rank if config.splits > 1 else 0
        self.k_start, self.k_stop = (self.writer.let("k", self.scheduler.first_k_tile(split + end)) for end in (0, 1))
        self.first_tile = self.writer.block[0] // config.cluster

    def write(self) -> None:
        self.warpgroups.run(self._produce, self._consume, cluster_waits=2 * (self.config.splits > 1), overlaps=True)

    def _pieces(self, first: Index, stride: int) -> Iterator[Piece]:
        config = self.config
        if config.stream:
            yield from config.stream.pieces(self.writer, first)
        elif config.clusters == self.scheduler.tiles:
            yield Piece(self.writer.let("tile", first), self.k_start, self.k_stop)
        else:
            for tile in self.writer.loop("tile", self.scheduler.tiles, first, stride * config.clusters):
                yield Piece(tile, self.k_start, self.k_stop)

    def _origin(self, tile: Index) -> Origin:
        """Of this block's part of a cluster's tile."""
        config, scheduler, let = self.config, self.scheduler, self.writer.let
        batch, tile = self.writer.unflatten(tile, self.gemm.batches, scheduler.down * scheduler.across)
        row, column = scheduler.rasterise(self.writer, tile, serpentine=True)
        row = row * 2 + self.warpgroups.rank if config.multicast == "b" else row
        column = column * 2 + self.warpgroups.rank if config.multicast == "a" else column
        return Origin(let("batch", batch), let("row", row * config.block_rows), let("column", column * config.columns))

    def _produce(self) -> None:
        writer, state = self.writer, PipelineState(self.pipeline)
        for piece in self._pieces(self.first_tile, 1):
            batch, row, column = self._origin(piece.tile)
            (a_bytes, load_a), (b_bytes, load_b) = self._loader(0, batch, row), self._loader(1, batch, column)
            for k_tile in writer.loop("k_tile", piece.k_stop, piece.k_start):
                with state.acquire(a_bytes + b_bytes) as stage:
                    load_a(stage, k_tile * self.config.depth)
                    load_b(stage, k_tile * self.config.depth)
        if self.pipeline.blocks > 1:
            state.drain()

    def _loader(self, side: int, batch: Index, start: Index) -> tuple[Index, Callable[[PipelineState, Index], None]]:
        """The bytes that a stage gets of A (0) or B (1), and a function that loads them from a k."""
        writer, gemm, whole, edge = self.writer, self.gemm, (self.a, self.b)[side], self.edges[side]
        policy = writer.let("policy", tma.evict_first()) if self.config.read_once[side] else None
        last = (gemm.m, gemm.n)[side] - self.config.edges[side]
        # A block of a cluster may lie wholly past the edge. It loads the last tile too.
        inside = edge is whole or (last != 0 and start < last)

        def load(stage: PipelineState, k: Index) -> None:
            for case in writer.cases(inside):
                tiles, first = (whole, start) if case else (edge, last)
                tiles.load(stage, batch, *(gemm.in_b(k, first) if side else gemm.in_a(first, k)), policy)

        return writer.let("size", select(inside, whole.loaded_bytes, edge.loaded_bytes)), load

    def _consume(self) -> None:
        writer, warpgroups, config, ping_pong = self.writer, self.warpgroups, self.config, self.config.ping_pong
        mainloop = (PromotingMainloop if self.gemm.promoted else Mainloop)(config, self.pipeline, self.a, self.b)
        state, slabs, first_row = mainloop.state, mainloop.slabs, mainloop.first_row
        first_tile = self.first_tile + warpgroups.group * config.clusters if ping_pong else self.first_tile
        for _ in writer.loop("earlier", warpgroups.group if ping_pong else 0):
            state.advance(self.scheduler.k_tiles)
        # This warp's first row in the tile, for each slab.
        tops = [first_row + warpgroups.warp % WARPS * wgmma.WARP_ROWS + slab * wgmma.ROWS for slab in range(len(slabs))]
        for piece in self._pieces(first_tile, config.consumers if ping_pong else 1):
            origin = self._origin(piece.tile)
            origins = [origin._replace(row=writer.let("top", origin.row + top)) for top in tops]
            epilogue = WarpEpilogue(warpgroups, self.gemm, config.columns, origins)
            with writer.when(both(ping_pong, piece.tile >= config.clusters)):
                warpgroups.ping_pong_wait()
            mainloop.start(piece, origins)
            if ping_pong:
                with writer.when(piece.tile + config.clusters < self.scheduler.tiles):
                    warpgroups.ping_pong_arrive()
                state.advance((config.consumers - 1) * self.scheduler.k_tiles)
            mainloop.finish()
            with self._whole_sums(piece, slabs, tops, origin.row):
                for number, (slab, each) in enumerate(zip(slabs, origins, strict=True)):
                    epilogue.apply(slab, number)
                    self.store.write(slab, *each)
        if config.splits > 1:
            # The others may still read this block's partial results.
            warpgroups.sync_cluster()
        # Any earlier, and the blocks that wait for this kernel slow a model down.
        writer.evaluate(transfers.start_next_launch())
        self.store.drain()

    def _whole_sums(
        self, piece: Piece, slabs: list[Registers], tops: list[Index], row: Index
    ) -> AbstractContextManager[None]:
        """If several blocks share a tile, the body runs only where their accumulators have been added up."""
        if self.config.stream:
            return self.partial.reduce(piece, slabs, [row + top < self.gemm.m for top in tops])
        return self._reduce_splits(slabs, tops, row) if self.config.splits > 1 else nullcontext()

    @contextmanager
    def _reduce_splits(self, slabs: list[Registers], tops: list[Index], row: Index) -> Iterator[None]:
        """Split-K through distributed shared memory. Each warp's rows go to one block, where the body then runs."""
        writer, warpgroups, splits = self.writer, self.warpgroups, self.config.splits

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
                    remote = cluster.address_in((owner + other) % splits, address)
                    add_quad(writer, slab, first, "shared::cluster", remote)
            yield
