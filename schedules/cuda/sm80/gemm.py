"""GEMM on the tensor cores of sm_80 and later: a multistage mainloop of cp.async, ldmatrix and mma."""

from typing import Any

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics.ptx import mma, transfers
from tilescout.intrinsics.ptx.transfers import CHUNK
from tilescout.ir.builder import Index, ceil_div, select
from tilescout.ir.vectors import PrimExpr
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.common.gemm_block import ThreadBlock
from tilescout.schedules.cuda.common.gemm_chunked import ChunkedGemm
from tilescout.schedules.cuda.common.gemm_family import ChunkedGemmFamily, variants
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.shared_tile import SharedTile, repeated
from tilescout.schedules.cuda.common.tile_scheduler import sizes_for


def require_mma(a_type: str, b_type: str, target: Cuda) -> None:
    if target.capability < 80:
        raise ScheduleError(f"mma with cp.async needs sm_80 or later, not {target.architecture}.")
    if a_type == "float32":
        raise ScheduleError("tensor cores would round float32 operands to TF32.")
    if (a_type, b_type) not in mma.FACTORS:
        raise ScheduleError(f"no mma multiplies {a_type} by {b_type}.")


class Mma(ChunkedGemmFamily):
    """Each warp holds `warp_rows` by `warp_columns` accumulators, while `stages` - 1 k tiles are in flight."""

    name = "mma"
    widened = False
    half_speed_reuse = 64

    def tile_knobs(self, gemm: ChunkedGemm, target: Cuda) -> Ranges:
        require_mma(*gemm.types, target)
        return {
            "rows": sizes_for(gemm.m, (16, 32, 64, 128, 256)),
            "columns": sizes_for(gemm.n * gemm.products, (16, 32, 64, 128, 256)),
            "depth": sizes_for(gemm.k, [chunks * gemm.chunk for chunks in (4, 8, 16, 32)]),
            "warp_rows": sizes_for(gemm.m, (16, 32, 64)),
            "warp_columns": sizes_for(gemm.n * gemm.products, (16, 32, 64)),
            "stages": [2, 3, 4, 6],
        }

    def starting_points(self, gemm: ChunkedGemm) -> list[Knobs]:
        names = ("rows", "columns", "warp_rows", "warp_columns", "stages")
        # The last of each is the depth in chunks.
        tiles = [(128, 128, 64, 64, 3, 8), (128, 64, 64, 32, 3, 8), (64, 64, 32, 32, 3, 8)]
        tiles += [(128, 16, 32, 16, 3, 4), (32, 32, 16, 16, 3, 8)]
        if gemm.m <= mma.ROWS:
            # B streams through once, so what counts is the bytes in flight.
            tiles = [(16, 32, 16, 16, stages, 32 if gemm.k >= 128 * gemm.chunk else 8) for stages in (4, 3)]
        return [dict(zip(names, tile, strict=True)) | {"depth": chunks * gemm.chunk} for *tile, chunks in tiles]

    def footprint(self, gemm: ChunkedGemm, knobs: Knobs) -> Footprint:
        rows, columns = knobs["rows"], knobs["columns"]
        warp_rows, warp_columns = knobs["warp_rows"], knobs["warp_columns"]
        if warp_rows > rows or warp_columns > columns:
            raise ScheduleError("a warp's tile is larger than the block's.")
        threads = WARP * (rows // warp_rows) * (columns // warp_columns)
        chunks = (rows + columns) * knobs["depth"] // gemm.chunk
        if chunks > 24 * threads:
            raise ScheduleError("too few threads would copy too large a tile.")
        accumulators = (warp_rows + mma.ROWS * bool(gemm.work.zero_point)) * warp_columns // WARP
        registers = accumulators + (warp_rows + warp_columns) // 2 + 2 * ceil_div(chunks, threads) + 24
        return Footprint(threads, min(registers, 255), knobs["stages"] * chunks * CHUNK)

    def priority(self, work: Contraction, target: Cuda) -> float:
        return 2

    def write_block(self, block: ThreadBlock) -> None:
        writer, stages = block.writer, block.knobs["stages"]
        warp = _WarpTile(block)

        def start_copies(k_tile: Index, stage: Index) -> None:
            with writer.when(k_tile < block.k_tiles):
                warp.copy(k_tile, stage)
            writer.evaluate(transfers.commit_copies())

        def enter(stage: Index) -> None:
            writer.evaluate(transfers.wait_for_copies(stages - 2))
            writer.synchronise()
            warp.load_fragments(stage, 0, 0)

        for k_tile in writer.loop("k_tile", stages - 1):
            start_copies(k_tile, k_tile)
        enter(0)
        read_stage, write_stage = writer.variable("read_stage", 0), writer.variable("write_stage", stages - 1)
        for k_tile in writer.loop("k_tile", block.k_tiles):
            stage = writer.let("stage", read_stage.value)
            # Every warp finished reading the write stage before the barrier in `enter`.
            start_copies(writer.let("ahead", k_tile + stages - 1), writer.let("empty", write_stage.value))
            for k_block in writer.unrolled("k_block", warp.k_blocks - 1):
                warp.load_fragments(stage, k_block + 1, (k_block + 1) % 2)
                warp.multiply(k_block % 2)
            write_stage.set(stage)
            read_stage.set(select(stage < stages - 1, stage + 1, 0))
            enter(writer.let("following", read_stage.value))
            warp.multiply(1)
        warp.store()


class _WarpTile:
    """A warp's accumulators, and its double-buffered fragments: one set is multiplied while the next is loaded."""

    def __init__(self, block: ThreadBlock) -> None:
        writer, knobs, work = block.writer, block.knobs, block.gemm.work
        self._block, self._writer, self._work, self._chunk = block, writer, work, block.gemm.chunk
        self._down, self._across = knobs["warp_rows"] // mma.ROWS, knobs["warp_columns"] // mma.COLUMNS
        self._transposed = not block.operands[1].row_major
        chunks, stages = knobs["depth"] // self._chunk, knobs["stages"]
        # A k block is one mma's depth.
        self.k_blocks = chunks // 2
        b_shape = (knobs["depth"], knobs["columns"] // self._chunk) if self._transposed else (knobs["columns"], chunks)
        self._tiles = SharedTile(writer, stages, knobs["rows"], chunks), SharedTile(writer, stages, *b_shape)
        warps = knobs["rows"] // knobs["warp_rows"], knobs["columns"] // knobs["warp_columns"]
        row, column, self._lane_row, self._lane_pair = writer.unflatten(writer.thread, *warps, 8, 4)
        self._row, self._column = row * knobs["warp_rows"], column * knobs["warp_columns"]
        # This many mmas interleave their columns, so that a thread's accumulators are neighbours and share one store.
        self._interleave = 1 if self._transposed else min(4, self._across // block.gemm.products)
        block.interleave = mma.COLUMNS * self._interleave
        # One more row of mmas accumulates the zero point times B, which is taken off the others at the end.
        count = 4 * (self._down + bool(work.zero_point)) * self._across
        self._accumulators = writer.registers("accumulators", count, work.sum_dtype, fill=0)
        self._a = writer.registers("a_fragments", 2 * 4 * self._down, "uint32")
        self._b = writer.registers("b_fragments", 2 * 2 * self._across, "uint32")

    def copy(self, k_tile: Index, stage: Index) -> None:
        block, size, ways = self._block, self._chunk, self._interleave

        def in_b(row: Index, chunk: Index) -> tuple[PrimExpr, Any]:
            if self._transposed:
                return block.chunk(1, chunk * size, k_tile, row)
            column = row // (8 * ways) * (8 * ways) + row % 8 // 2 * (2 * ways) + row // 8 % ways * 2 + row % 2
            return block.chunk(1, column, k_tile, chunk * size)

        self._tiles[0].fill(stage, lambda row, chunk: block.chunk(0, row, k_tile, chunk * size), self._work.zero_point)
        self._tiles[1].fill(stage, in_b)

    def load_fragments(self, stage: Index, k_block: Index, buffer: Index) -> None:
        for down in self._writer.unrolled("down", self._down):
            words = self._a.run(4 * (buffer * self._down + down), 4)
            self._tiles[0].load_a(words, stage, self._row + mma.ROWS * down, 2 * k_block)
        for pair in self._writer.unrolled("pair", self._across // 2):
            words, column = self._b.run(2 * buffer * self._across + 4 * pair, 4), self._column + 16 * pair
            corner = (16 * k_block, column // 8) if self._transposed else (column, 2 * k_block)
            self._tiles[1].load_b(words, stage, *corner, self._transposed)

    def multiply(self, buffer: Index) -> None:
        writer, types = self._writer, (self._work.dtype, self._work.weight_dtype)
        for across in writer.unrolled("across", self._across):
            b = self._b.run(2 * (buffer * self._across + across), 2)
            for down in writer.unrolled("down", self._down):
                a = self._a.run(4 * (buffer * self._down + down), 4)
                writer.evaluate(mma.multiply(self._fragment(down, across), a, b, *types))
            if zero := self._work.zero_point:
                writer.evaluate(mma.multiply(self._fragment(self._down, across), [repeated(zero)] * 4, b, *types))

    def store(self) -> None:
        writer, ways, products = self._writer, self._interleave, self._block.gemm.products
        for down in writer.unrolled("down", self._down):
            for group in writer.unrolled("group", self._across // ways // products):
                for lower in writer.unrolled("lower", 2):
                    runs = [self._run(down, group * products + each, lower) for each in range(products)]
                    row = self._row + mma.ROWS * down + 8 * lower + self._lane_row
                    self._block.store(row, self._column + (4 * products * group + self._lane_pair) * (2 * ways), *runs)

    def _run(self, down: Index, group: Index, lower: Index) -> list[PrimExpr]:
        """This thread's neighbouring accumulators in a group of interleaved mmas."""
        ways = self._interleave
        indices = [4 * (group * ways + each // 2) + 2 * lower + each % 2 for each in range(2 * ways)]
        run = [self._accumulators[4 * down * self._across + index] for index in indices]
        if not self._work.zero_point:
            return run
        corrections = (self._accumulators[4 * self._down * self._across + index] for index in indices)
        return [each - correction for each, correction in zip(run, corrections, strict=True)]

    def _fragment(self, down: Index, across: Index) -> mma.Fragment:
        return self._accumulators.run(4 * (down * self._across + across), 4)


for _family in variants(Mma):
    register(_family)
