"""FlashAttention-2 on mma: `mma` splits a block's queries among its warps, and `decode` splits its keys."""

from typing import Any

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics.ptx import mma, transfers
from tilescout.intrinsics.ptx.arithmetic import pack
from tilescout.ir.builder import Index, both, ceil_div
from tilescout.ir.vectors import PrimExpr
from tilescout.ops import Attention
from tilescout.schedules.cuda.common.attention_block import Block, rows_of
from tilescout.schedules.cuda.common.attention_family import CudaAttention
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.shared_tile import SharedTile, pitch
from tilescout.schedules.cuda.common.tile_scheduler import sizes_for
from tilescout.schedules.cuda.common.writer import KernelWriter, divide
from tilescout.schedules.cuda.sm80.gemm import require_mma

# Values in a chunk, and in one mma's depth.
_CHUNK, _PIECE = 8, 16
# Up to this many rows, every head of keys is read by one block only, and the time is that of reading it.
_DECODE_ROWS = 32


@register
class MmaAttention(CudaAttention):
    """The scores stay in registers: one mma's accumulators have the layout of the next one's A fragment."""

    name = "mma"

    def tile_knobs(self, work: Attention, target: Cuda) -> Ranges:
        require_mma(work.dtype, work.dtype, target)
        if work.dim % _CHUNK or work.v_dim % _CHUNK:
            raise ScheduleError(f"cp.async copies whole chunks, so dim and v_dim must be multiples of {_CHUNK}.")
        keys = sizes_for(work.kv_len, (16, 32, 64, 128))
        return {"rows": [16, 32, 64, 128, 256], "keys": keys, "warp_rows": [16, 32], "stages": [2, 3]}

    def starting_points(self, work: Attention) -> list[Knobs]:
        tiles = [(128, 64, 32), (128, 32, 32), (64, 64, 16), (64, 32, 16)]
        wanted = [tile for tile in tiles[:-1] if tile[0] < 2 * rows_of(work)] + tiles[-1:]
        return [{"rows": rows, "keys": keys, "warp_rows": own, "stages": 2} for rows, keys, own in wanted]

    def footprint(self, work: Attention, knobs: Knobs) -> Footprint:
        own_rows, key_warps = knobs.get("warp_rows", mma.ROWS), knobs.get("key_warps", 1)
        if own_rows > knobs["rows"] or key_warps * _PIECE > knobs["keys"]:
            raise ScheduleError("a warp's tile is larger than the block's.")
        threads = WARP * knobs["rows"] // own_rows * key_warps
        key_bytes, value_bytes = (pitch(2 * ceil_div(width, _PIECE)) for width in (work.dim, work.v_dim))
        tile_bytes = knobs["keys"] * (key_bytes + value_bytes)
        if tile_bytes > 1024 * threads:
            raise ScheduleError("too few threads would copy too large a tile.")
        registers = own_rows * (work.v_dim + knobs["keys"] // key_warps) // WARP + 60
        return Footprint(threads, registers, knobs["rows"] * key_bytes + knobs["stages"] * tile_bytes + 256)

    def priority(self, work: Attention, target: Cuda) -> float:
        return 2

    def write_block(self, writer: KernelWriter, work: Attention, knobs: Knobs) -> None:
        warp, stages = _Warp(writer, work, knobs), knobs["stages"]
        first, end = warp.block.first_tile, warp.block.end_tile

        def start_copies(step: Index) -> None:
            with writer.when(first + step < end):
                warp.copy(writer.let("tile", first + step), writer.let("stage", divide(step, stages)[1]))
            writer.evaluate(transfers.commit_copies())

        with writer.when(first < end):
            warp.copy_queries()
        for step in writer.loop("step", stages - 1):
            start_copies(step)
        for step in writer.loop("step", end - first):
            writer.evaluate(transfers.wait_for_copies(stages - 2))
            writer.synchronise()
            start_copies(writer.let("ahead", step + stages - 1))
            warp.attend(writer.let("tile", first + step), writer.let("stage", divide(step, stages)[1]))
        warp.store()


@register
class MmaDecode(MmaAttention):
    """Flash-Decoding, for a few queries over a long cache. Deep stages keep the memory's bandwidth in use."""

    name = "decode"

    def tile_knobs(self, work: Attention, target: Cuda) -> Ranges:
        keys = super().tile_knobs(work, target)["keys"]
        if rows_of(work) > 2 * _DECODE_ROWS:
            raise ScheduleError(f"it is for up to {2 * _DECODE_ROWS} queries to a head of keys, not {rows_of(work)}.")
        rows = [mma.ROWS, 2 * mma.ROWS][: ceil_div(rows_of(work), mma.ROWS)]
        return {"rows": rows, "keys": keys, "key_warps": [1, 2, 4, 8], "stages": [2, 3, 4, 6]}

    def starting_points(self, work: Attention) -> list[Knobs]:
        rows = mma.ROWS if rows_of(work) <= mma.ROWS else 2 * mma.ROWS
        tiles = [(64, 4, 4), (64, 4, 3), (32, 2, 3)] if work.kv_len > 128 else [(32, 1, 2), (16, 1, 2)]
        return [{"rows": rows, "keys": keys, "key_warps": warps, "stages": stages} for keys, warps, stages in tiles]

    def priority(self, work: Attention, target: Cuda) -> float:
        return 9 if rows_of(work) <= _DECODE_ROWS else 1.5


class _Warp:
    def __init__(self, writer: KernelWriter, work: Attention, knobs: Knobs) -> None:
        self._writer, self._work, self._tile_keys = writer, work, knobs["keys"]
        own_rows, key_warps = knobs.get("warp_rows", mma.ROWS), knobs.get("key_warps", 1)
        self._down, self._keys = own_rows // mma.ROWS, knobs["keys"] // key_warps
        self.block = Block(writer, work, knobs, 2 * self._down, lanes=4, rounded=True)
        self._pieces, self._value_pieces = ceil_div(work.dim, _PIECE), ceil_div(work.v_dim, _PIECE)
        self._q = SharedTile(writer, 1, knobs["rows"], 2 * self._pieces)
        self._k = SharedTile(writer, knobs["stages"], knobs["keys"], 2 * self._pieces)
        self._v = SharedTile(writer, knobs["stages"], knobs["keys"], 2 * self._value_pieces)
        warp, self._key_warp, self._lane_row, self._lane_pair = writer.unflatten(
            writer.thread, knobs["rows"] // own_rows, key_warps, 8, 4
        )
        self._row, self._key = warp * own_rows, self._key_warp * self._keys
        self._accumulators = writer.registers("accumulators", 8 * self._down * self._value_pieces, fill=0.0)

    def copy_queries(self) -> None:
        self._q.fill(0, lambda row, chunk: self._chunk("q", self._work.dim, chunk, self.block.query(row), True))

    def copy(self, tile: Index, stage: Index) -> None:
        for shared, name, width in ((self._k, "k", self._work.dim), (self._v, "v", self._work.v_dim)):

            def source(row: Index, chunk: Index, name: str = name, width: int = width) -> tuple[PrimExpr, Any]:
                return self._chunk(name, width, chunk, *self.block.cached(tile * self._tile_keys + row, width))

            shared.fill(stage, source)

    def attend(self, tile: Index, stage: Index) -> None:
        writer, pairs = self._writer, self._keys // _PIECE
        # Both arrays are indexed by 16 rows, then 16 columns, then the 8 values that a thread has of those.
        scores = writer.registers("scores", 8 * self._down * pairs, fill=0.0)
        left, right = writer.registers("left", 4 * self._down, "uint32"), writer.registers("right", 4, "uint32")

        def multiply(accumulators: Any, pair: Index) -> None:
            for down in range(self._down):
                for half in (0, 1):
                    fragment = accumulators.run(down * (len(accumulators) // self._down) + 8 * pair + 4 * half, 4)
                    factors = left.run(4 * down, 4), right.run(2 * half, 2)
                    writer.evaluate(mma.multiply(fragment, *factors, self._work.dtype, self._work.dtype))

        for piece in writer.unrolled("piece", self._pieces):
            for down in range(self._down):
                self._q.load_a(left.run(4 * down, 4), 0, self._row + mma.ROWS * down, 2 * piece)
            for pair in writer.unrolled("pair", pairs):
                self._k.load_b(right[:], stage, self._key + _PIECE * pair, 2 * piece)
                multiply(scores, pair)
        for score in self.block.score_masks(tile):
            for own_row in writer.unrolled("own_row", 2 * self._down):
                for each in writer.unrolled("each", 4 * pairs):
                    index = writer.let("index", _register(own_row, each, pairs))
                    key = tile * self._tile_keys + self._key + self._column(each)
                    scores[index] = score(scores[index], self._tile_row(own_row), writer.let("key", key))
        for own_row in writer.unrolled("own_row", 2 * self._down):
            factor = self.block.online_softmax(
                own_row, scores, [_register(own_row, each, pairs) for each in range(4 * pairs)]
            )
            for each in writer.unrolled("each", 4 * self._value_pieces):
                index = writer.let("index", _register(own_row, each, self._value_pieces))
                self._accumulators[index] = self._accumulators[index] * factor
        for pair in writer.unrolled("pair", pairs):
            for word in range(4 * self._down):
                left[word] = pack(scores.run(8 * (word // 4 * pairs + pair) + word % 4 * 2, 2), self._work.dtype)
            for piece in writer.unrolled("piece", self._value_pieces):
                self._v.load_b(right[:], stage, self._key + _PIECE * pair, 2 * piece, transposed=True)
                multiply(self._accumulators, piece)

    def store(self) -> None:
        for own_row in self._writer.unrolled("own_row", 2 * self._down):
            with self.block.storing(own_row, self._tile_row(own_row), self._key_warp) as store:
                for each in self._writer.unrolled("each", 2 * self._value_pieces):
                    store(
                        self._column(2 * each),
                        self._accumulators.run(_register(own_row, 2 * each, self._value_pieces), 2),
                    )

    def _tile_row(self, own_row: Index) -> Index:
        return self._row + 8 * own_row + self._lane_row

    def _column(self, each: Index) -> Index:
        return each // 2 * 8 + 2 * self._lane_pair + each % 2

    def _chunk(self, name: str, width: int, chunk: Index, start: Index, valid: Any) -> tuple[PrimExpr, Any]:
        inside = width % _PIECE == 0 or chunk < width // _CHUNK
        return self._writer.array(name).address(start + chunk * _CHUNK), both(valid, inside)


def _register(own_row: Index, each: Index, pieces: int) -> Index:
    """The register of the value numbered `each` in one of a thread's rows."""
    return own_row // 2 * (8 * pieces) + each // 2 * 4 + own_row % 2 * 2 + each % 2
