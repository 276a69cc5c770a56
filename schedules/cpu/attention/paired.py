"""FlashAttention whose two products multiply pairs of bfloat16. The probabilities are rounded to that type."""

from dataclasses import dataclass

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Ranges
from tilescout.intrinsics.cpu.extensions import EXTENDED_UNITS, bfloat16_pair
from tilescout.ir.builder import Index, ceil_div, round_up
from tilescout.ir.vectors import splat
from tilescout.ops.attention.scores import score_scale
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.attention.fused import Fused, Panel
from tilescout.schedules.cpu.gemm.micro_kernel import micro_kernel
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.gemm.words import interleave_rows, transpose_words
from tilescout.schedules.cpu.matrix import Matrix, along_row


@dataclass(frozen=True)
class _PairedPanel(Panel):
    """The queries have a row for each pair of features. The values and the probabilities have one for two keys."""

    unit = EXTENDED_UNITS["x86_64", "bfloat16"]

    def _pack_queries(self, source: Matrix) -> None:
        def query(number: Index) -> Matrix:
            return source.at(self._clamped(number), 0)

        transpose_words(self.heads.writer, query, self.state.queries, self.heads.work.dim, self.queries, self.lanes, 2)

    def _cached(self, name: str, start: Index, keys: Index) -> Matrix:
        work, writer, block = self.heads.work, self.heads.writer, self.state.block
        assert block is not None

        def row(key: Index) -> Matrix:
            return self.heads.cached(name, self.sequence, self.head // work.group, start + key)

        if name == "v":
            paired = Matrix(block.array, 0, 2 * round_up(work.v_dim, self.lanes))
            interleave_rows(writer, row, paired, keys, work.v_dim, self.lanes, 2)
            return paired
        if not work.page:
            return row(0)
        for key in writer.loop("key", keys):
            source = row(key)

            def move(feature: Index, count: int, key: Index = key, source: Matrix = source) -> None:
                block.store(key, feature, source.array.load(source.offset(0, feature), count))

            along_row(writer, work.dim, 2 * self.lanes, move)
        return block

    def _products(self, keys: list[Matrix]) -> RegisterTile:
        tile = super()._products(keys)
        for key in tile.indices():
            tile[key] *= splat(score_scale(self.heads.work), self.lanes)
        return tile

    def _softmax(self, keys: Index) -> None:
        super()._softmax(keys)
        scores, paired, lanes = self.state.scores, self.state.probabilities, self.lanes
        for column in self._columns:
            scores.store(keys, column, splat(0.0, lanes))
        for pair in self.heads.writer.loop("pair", ceil_div(keys, 2)):
            for column in self._columns:
                both = (scores.floats(2 * pair + each, column, lanes) for each in (0, 1))
                paired.store(pair, 2 * column, bfloat16_pair(*both))

    def _add_values(self, tile: RegisterTile, values: Matrix, feature: Index, keys: Index) -> None:
        """A step moves a row of `values` on, and counts two elements."""
        writer, step = self.heads.writer, values.row_stride // 2
        features = Matrix(values.array, 2 * feature, 2, step).rows(writer, tile.rows)
        micro_kernel(writer, tile, features, self.state.probabilities, ceil_div(keys, 2), self.knobs)


class PairedFused(Fused):
    panel = _PairedPanel

    def knobs(self, work: Attention, target: Cpu) -> Ranges:
        if target.instructions.architecture != "x86_64" or work.dim % 2:
            raise ScheduleError("it is for x86, and an even dim.")
        if work.out_dtype != work.dtype:
            raise ScheduleError("it rounds the probabilities, which a wider result would show.")
        return super().knobs(work, target)
