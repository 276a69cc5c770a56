"""FlashAttention in float32 on the ordinary cores of any GPU, for every type and size of head."""

from collections.abc import Callable
from typing import Any

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics.ptx import transfers
from tilescout.ir.builder import Index, Registers, both, ceil_div, smaller
from tilescout.ops import Attention
from tilescout.schedules.cuda.common.attention_block import Block, rows_of
from tilescout.schedules.cuda.common.attention_family import CudaAttention
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.shared_tile import pitch
from tilescout.schedules.cuda.common.tile_scheduler import sizes_for
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run
from tilescout.schedules.cuda.common.writer import KernelWriter

# The threads that share a row, and the floats in a chunk.
_LANES, _RUN = 16, 4


class _Tile:
    """Rows of floats in shared memory, an odd number of chunks apart so that neighbouring rows use different banks."""

    def __init__(self, writer: KernelWriter, rows: int, width: int) -> None:
        self._writer, self._rows, self._width = writer, rows, width
        self.chunks = ceil_div(width, _RUN)
        self._start = writer.shared(rows * self.row_bytes(width))

    @staticmethod
    def row_bytes(width: int) -> int:
        return pitch(ceil_div(width, _RUN) | 1)

    def address(self, row: Index, column: Index) -> Index:
        return self._start + row * self.row_bytes(self._width) + 4 * column

    def fill(self, name: str, locate: Callable[[Index], tuple[Index, Any]]) -> None:
        writer, run = self._writer, aligned_run(_RUN, self._width)
        count = self._rows * self.chunks
        for step in writer.loop("step", ceil_div(count, writer.threads), unroll=8):
            item = writer.let("item", step * writer.threads + writer.thread)
            with writer.when(count % writer.threads == 0 or item < count):
                row, chunk = writer.unflatten(item, self._rows, self.chunks)
                (start, valid), numbers = locate(row), []
                for column in (_RUN * chunk + each for each in range(0, _RUN, run)):
                    inside = both(valid, run == _RUN or column < self._width)
                    numbers += load_run(writer, writer.array(name), start + column, run, inside)
                writer.evaluate(transfers.store("shared", self.address(row, _RUN * chunk), numbers))

    def read(self, positions: list[tuple[Index, Index]]) -> Registers:
        """The chunk at each of these rows and chunks."""
        values = self._writer.registers("values", _RUN * len(positions))
        for each, (row, chunk) in enumerate(positions):
            address = self.address(row, _RUN * chunk)
            self._writer.evaluate(transfers.load("shared", values.run(_RUN * each, _RUN), address))
        return values


@register
class SimtAttention(CudaAttention):
    """16 threads share `thread_rows` rows. Probabilities pass through shared memory between the two products."""

    name = "simt"

    def tile_knobs(self, work: Attention, target: Cuda) -> Ranges:
        rows = sizes_for(rows_of(work), (8, 16, 32, 64, 128))
        return {"rows": rows, "keys": sizes_for(work.kv_len, (16, 32, 64, 128)), "thread_rows": [1, 2, 4, 8]}

    def starting_points(self, work: Attention) -> list[Knobs]:
        tiles = [(64, 64, 8), (64, 32, 4), (32, 32, 4), (16, 32, 2), (8, 32, 1), (8, 16, 1)]
        wanted = [tile for tile in tiles if tile[0] < max(9, 2 * rows_of(work))]
        return [{"rows": rows, "keys": keys, "thread_rows": own} for rows, keys, own in wanted]

    def footprint(self, work: Attention, knobs: Knobs) -> Footprint:
        rows, keys, own = knobs["rows"], knobs["keys"], knobs["thread_rows"]
        if own > rows:
            raise ScheduleError("a thread's tile is larger than the block's.")
        widths = keys // _LANES, _RUN * ceil_div(work.v_dim, _LANES * _RUN)
        registers = own * (sum(widths) + _RUN + 2) + max(_RUN * widths[0], widths[1]) + 48
        size = _Tile.row_bytes
        shared = (rows + keys) * size(work.dim) + keys * size(work.v_dim) + rows * size(keys)
        return Footprint(rows // own * _LANES, registers, shared)

    def priority(self, work: Attention, target: Cuda) -> float:
        return 1

    def write_block(self, writer: KernelWriter, work: Attention, knobs: Knobs) -> None:
        rows, keys, own = knobs["rows"], knobs["keys"], knobs["thread_rows"]
        block = Block(writer, work, knobs, own, _LANES)
        q, k, v = _Tile(writer, rows, work.dim), _Tile(writer, keys, work.dim), _Tile(writer, keys, work.v_dim)
        probabilities = _Tile(writer, rows, keys)
        row_group, lane = writer.unflatten(writer.thread, rows // own, _LANES)
        own_keys, own_chunks = keys // _LANES, ceil_div(v.chunks, _LANES)
        accumulators = writer.registers("accumulators", own * own_chunks * _RUN, fill=0.0)

        def row_of(own_row: Index) -> Index:
            return own_row * (rows // own) + row_group

        def write_scores(tile: Index) -> Registers:
            k.fill("k", lambda row: block.cached(tile * keys + row, work.dim))
            v.fill("v", lambda row: block.cached(tile * keys + row, work.v_dim))
            writer.synchronise()
            scores = writer.registers("scores", own * own_keys, fill=0.0)
            for chunk in writer.loop("chunk", q.chunks, unroll=2):
                left = q.read([(row_of(each), chunk) for each in range(own)])
                right = k.read([(each * _LANES + lane, chunk) for each in range(own_keys)])
                for term in writer.unrolled("term", _RUN):
                    for index in writer.unrolled("index", len(scores)):
                        product = left[index // own_keys * _RUN + term] * right[index % own_keys * _RUN + term]
                        scores[index] = scores[index] + product
            for score in block.score_masks(tile):
                for index in writer.unrolled("index", len(scores)):
                    key = writer.let("key", tile * keys + index % own_keys * _LANES + lane)
                    scores[index] = score(scores[index], row_of(index // own_keys), key)
            return scores

        def add_values(chunk: Index) -> None:
            left, width = probabilities.read([(row_of(each), chunk) for each in range(own)]), own_chunks * _RUN
            for term in writer.unrolled("term", _RUN):
                key = _RUN * chunk + term
                right = v.read([(key, smaller(each * _LANES + lane, v.chunks - 1)) for each in range(own_chunks)])
                for index in writer.unrolled("index", len(accumulators)):
                    accumulators[index] = (
                        accumulators[index] + left[index // width * _RUN + term] * right[index % width]
                    )

        q.fill("q", lambda row: (block.query(row), True))
        for tile in writer.loop("tile", block.end_tile, block.first_tile):
            scores = write_scores(tile)
            for row in writer.unrolled("row", own):
                factor = block.online_softmax(row, scores, [row * own_keys + each for each in range(own_keys)])
                for each in writer.unrolled("each", own_keys):
                    address = probabilities.address(row_of(row), each * _LANES + lane)
                    writer.evaluate(transfers.store("shared", address, [scores[row * own_keys + each]]))
                for each in writer.unrolled("each", own_chunks * _RUN):
                    index = writer.let("index", row * own_chunks * _RUN + each)
                    accumulators[index] = accumulators[index] * factor
            # A row's probabilities are written and read by one warp.
            writer.evaluate(transfers.synchronise_warp())
            for chunk in writer.loop("chunk", probabilities.chunks, unroll=2):
                add_values(chunk)
            writer.synchronise()
        for row in writer.unrolled("row", own):
            with block.storing(row, row_of(row)) as store:
                for each in writer.unrolled("each", own_chunks):
                    store(_RUN * (each * _LANES + lane), accumulators.run(_RUN * (row * own_chunks + each), _RUN))
