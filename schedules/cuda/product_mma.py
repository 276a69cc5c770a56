"""Tensor cores through mma, on sm_80 and later, fed by cp.async through several stages of swizzled shared memory."""

from typing import Any

from tilescout.errors import ScheduleError
from tilescout.intrinsics import mma, ptx_memory
from tilescout.intrinsics.ptx import Expression
from tilescout.intrinsics.ptx_memory import CHUNK
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.product import Product
from tilescout.schedules.cuda.product_family import Tiled, variants
from tilescout.schedules.cuda.resources import Footprint
from tilescout.schedules.cuda.shared_tile import SharedTile, repeated
from tilescout.schedules.cuda.tiling import Block, sizes_for
from tilescout.schedules.cuda.writer import coordinates, select
from tilescout.schedules.writer import Index, ceil_div
from tilescout.space import Knobs, Ranges, register
from tilescout.targets.cuda import WARP, Cuda


def require_mma(dtype: str, target: Cuda) -> None:
    if target.capability < 80:
        raise ScheduleError(f"mma with cp.async needs sm_80 or later, not {target.architecture}.")
    if dtype not in mma.TYPES:
        raise ScheduleError(f"tensor cores would round {dtype} factors to TF32.")


class Mma(Tiled):
    """Each warp holds `warp_rows` by `warp_columns` sums, while the next `stages` - 1 steps are being copied."""

    name = "mma"
    widened = False
    half_speed_reuse = 64

    def tile_knobs(self, product: Product, target: Cuda) -> Ranges:
        require_mma(product.work.dtype, target)
        _, rows, columns, terms = product.sizes
        return {
            "rows": sizes_for(rows, (16, 32, 64, 128, 256)),
            "columns": sizes_for(columns, (16, 32, 64, 128, 256)),
            "depth": sizes_for(terms, [chunks * product.chunk for chunks in (4, 8, 16, 32)]),
            "warp_rows": sizes_for(rows, (16, 32, 64)),
            "warp_columns": sizes_for(columns, (16, 32, 64)),
            "stages": [2, 3, 4, 6],
        }

    def starting_points(self, product: Product) -> list[Knobs]:
        names = ("rows", "columns", "warp_rows", "warp_columns", "stages")
        # The last of each is the depth in chunks.
        tiles = [(128, 128, 64, 64, 3, 8), (128, 64, 64, 32, 3, 8), (64, 64, 32, 32, 3, 8)]
        tiles += [(128, 16, 32, 16, 3, 4), (32, 32, 16, 16, 3, 8)]
        if product.sizes[1] <= mma.ROWS:
            # The right factor streams through once, so what counts is the bytes in flight.
            tiles = [
                (16, 32, 16, 16, stages, 32 if product.sizes[3] >= 128 * product.chunk else 8) for stages in (4, 3)
            ]
        return [dict(zip(names, tile, strict=True)) | {"depth": chunks * product.chunk} for *tile, chunks in tiles]

    def footprint(self, product: Product, knobs: Knobs) -> Footprint:
        rows, columns = knobs["rows"], knobs["columns"]
        own_rows, own_columns = knobs["warp_rows"], knobs["warp_columns"]
        if own_rows > rows or own_columns > columns:
            raise ScheduleError("a warp's tile is larger than the block's.")
        threads = WARP * (rows // own_rows) * (columns // own_columns)
        chunks = (rows + columns) * knobs["depth"] // product.chunk
        if chunks > 24 * threads:
            raise ScheduleError("too few threads would copy too large a tile.")
        sums = (own_rows + mma.ROWS * bool(product.work.zero_point)) * own_columns // WARP
        registers = sums + (own_rows + own_columns) // 2 + 2 * ceil_div(chunks, threads) + 24
        return Footprint(threads, min(registers, 255), knobs["stages"] * chunks * CHUNK)

    def priority(self, work: Contraction, target: Cuda) -> float:
        return 2

    def write_block(self, block: Block) -> None:
        writer, steps, stages = block.writer, block.tiling.steps, block.tiling.knobs["stages"]
        warp = _Warp(block)

        def start_copies(step: Index, stage: Index) -> None:
            for _ in writer.when(step < steps):
                warp.copy(step, stage)
            writer.evaluate(ptx_memory.commit_copies())

        def enter(stage: Index) -> None:
            writer.evaluate(ptx_memory.wait_for_copies(stages - 2))
            writer.synchronise()
            warp.read(stage, 0, 0)

        for step in writer.loop("step", stages - 1):
            start_copies(step, step)
        enter(0)
        current, free = writer.variable("current", 0), writer.variable("free", stages - 1)
        for step in writer.loop("step", steps):
            stage = writer.let("stage", current.value)
            # Every warp read the last of the free stage before the barrier in `enter`.
            start_copies(writer.let("ahead", step + stages - 1), writer.let("empty", free.value))
            for piece in writer.unrolled("piece", warp.pieces - 1):
                warp.read(stage, piece + 1, (piece + 1) % 2)
                warp.multiply(piece % 2)
            free.set(stage)
            current.set(select(stage < stages - 1, stage + 1, 0))
            enter(writer.let("following", current.value))
            warp.multiply(1)
        warp.store()


class _Warp:
    """A warp's sums, and two sets of fragments: one being multiplied while the next is read."""

    def __init__(self, block: Block) -> None:
        writer, knobs, work = block.writer, block.tiling.knobs, block.product.work
        self._block, self._writer, self._work = block, writer, work
        self._down, self._across = knobs["warp_rows"] // mma.ROWS, knobs["warp_columns"] // mma.COLUMNS
        self._transposed = not block.sides[1].along_terms
        self._chunk = block.product.chunk
        chunks, stages = knobs["depth"] // self._chunk, knobs["stages"]
        # A piece is one mma's depth.
        self.pieces = chunks // 2
        right = (knobs["depth"], knobs["columns"] // self._chunk) if self._transposed else (knobs["columns"], chunks)
        self._tiles = SharedTile(writer, stages, knobs["rows"], chunks), SharedTile(writer, stages, *right)
        warps = knobs["rows"] // knobs["warp_rows"], knobs["columns"] // knobs["warp_columns"]
        row, column, self._lane_row, self._lane_pair = coordinates(writer, writer.thread, *warps, 8, 4)
        self._row, self._column = row * knobs["warp_rows"], column * knobs["warp_columns"]
        # Columns are dealt to this many mmas so that a thread's sums are neighbours, and are stored in one access.
        self._dealt = 1 if self._transposed else min(4, self._across)
        # A zero point gets a row of sums of its own, which is taken off the others at the end.
        count = 4 * (self._down + bool(work.zero_point)) * self._across
        self._sums = writer.registers("sums", count, work.sum_dtype, fill=0)
        self._left = writer.registers("left", 2 * 4 * self._down, "uint32")
        self._right = writer.registers("right", 2 * 2 * self._across, "uint32")

    def copy(self, step: Index, stage: Index) -> None:
        block, size, dealt = self._block, self._chunk, self._dealt

        def right(row: Index, chunk: Index) -> tuple[Expression, Any]:
            if self._transposed:
                return block.chunk(1, chunk * size, step, row)
            column = row // (8 * dealt) * (8 * dealt) + row % 8 // 2 * (2 * dealt) + row // 8 % dealt * 2 + row % 2
            return block.chunk(1, column, step, chunk * size)

        self._tiles[0].fill(stage, lambda row, chunk: block.chunk(0, row, step, chunk * size), self._work.zero_point)
        self._tiles[1].fill(stage, right)

    def read(self, stage: Index, piece: Index, half: Index) -> None:
        for down in self._writer.unrolled("down", self._down):
            words = self._left.run(4 * (half * self._down + down), 4)
            self._tiles[0].load_left(words, stage, self._row + mma.ROWS * down, 2 * piece)
        for pair in self._writer.unrolled("pair", self._across // 2):
            words, column = self._right.run(2 * half * self._across + 4 * pair, 4), self._column + 16 * pair
            corner = (16 * piece, column // 8) if self._transposed else (column, 2 * piece)
            self._tiles[1].load_right(words, stage, *corner, self._transposed)

    def multiply(self, half: Index) -> None:
        writer, dtype = self._writer, self._work.dtype
        for across in writer.unrolled("across", self._across):
            right = self._right.run(2 * (half * self._across + across), 2)
            for down in writer.unrolled("down", self._down):
                left = self._left.run(4 * (half * self._down + down), 4)
                writer.evaluate(mma.multiply(self._fragment(down, across), left, right, dtype))
            if zero := self._work.zero_point:
                writer.evaluate(mma.multiply(self._fragment(self._down, across), [repeated(zero)] * 4, right, dtype))

    def store(self) -> None:
        writer, dealt = self._writer, self._dealt
        for down in writer.unrolled("down", self._down):
            for deal in writer.unrolled("deal", self._across // dealt):
                for lower in writer.unrolled("lower", 2):
                    places = [4 * (deal * dealt + each // 2) + 2 * lower + each % 2 for each in range(2 * dealt)]
                    sums = [self._sums[4 * down * self._across + place] for place in places]
                    if self._work.zero_point:
                        offsets = (self._sums[4 * self._down * self._across + place] for place in places)
                        sums = [total - offset for total, offset in zip(sums, offsets, strict=True)]
                    row = self._row + mma.ROWS * down + 8 * lower + self._lane_row
                    self._block.store(row, self._column + (4 * deal + self._lane_pair) * (2 * dealt), sums)

    def _fragment(self, down: Index, across: Index) -> mma.Fragment:
        return self._sums.run(4 * (down * self._across + across), 4)


for _family in variants(Mma):
    register(_family)
