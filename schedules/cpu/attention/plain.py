"""Attention as it is defined: a matmul, a softmax and a matmul, with the whole matrix of scores between them."""

from collections.abc import Callable

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.vector import narrow
from tilescout.ir.builder import Index
from tilescout.ir.vectors import splat
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.attention.heads import Heads
from tilescout.schedules.cpu.attention.softmax import INITIAL_MAX, normaliser, softmax_row
from tilescout.schedules.cpu.gemm.blocking import CpuGemm
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, PackedOperand, TileStore, write_gemm
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix, pack_panel, padded_stride
from tilescout.schedules.cpu.tasks import each_item

# Past this the scores leave any cache, and the search has nothing to gain for the memory.
_MOST_SCORE_BYTES = 256 << 20


def _products(work: Attention, target: Cpu) -> tuple[CpuGemm, CpuGemm]:
    batches = work.batch * work.heads
    return CpuGemm(target, batches, work.q_len, work.kv_len, work.dim), CpuGemm(
        target, batches, work.q_len, work.v_dim, work.kv_len
    )


@register
class Plain(Family[Attention, Cpu]):
    """The knobs are the first product's. The second has its own default tile, and takes the rest."""

    name = "plain"
    op = "attention"
    target = "cpu"

    def knobs(self, work: Attention, target: Cpu) -> Ranges:
        if work.lengths or work.page:
            raise ScheduleError("it is for a dense cache of a fixed length.")
        if (needed := 4 * work.batch * work.heads * work.q_len * work.kv_len) > _MOST_SCORE_BYTES:
            raise ScheduleError(f"its scores would take {needed:,} bytes, and the limit is {_MOST_SCORE_BYTES:,}.")
        return _products(work, target)[0].ranges()

    def default(self, work: Attention, target: Cpu) -> Knobs:
        return _products(work, target)[0].default(packs_b=True)

    def check(self, work: Attention, target: Cpu, knobs: Knobs) -> None:
        _products(work, target)[0].check(knobs)

    def features(self, work: Attention, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return _products(work, target)[0].features(knobs)

    def priority(self, work: Attention, target: Cpu) -> float:
        return 1

    def schedule(self, work: Attention, target: Cpu, knobs: Knobs) -> Program:
        heads, lanes, (first, second) = Heads(work), target.lanes, _products(work, target)
        writer, stride = heads.writer, padded_stride(work.kv_len)
        scores = Matrix(writer.scratch("scores", first.batches * work.q_len * stride), 0, stride)
        normalisers = writer.scratch("normalisers", first.batches * work.q_len)

        def multiply(
            product: CpuGemm, knobs: Knobs, left: Callable[[Index], Matrix], name: str, sink: TileStore
        ) -> None:
            width = knobs["vectors"] * lanes

            def copy_panel(piece: MicroPanel, copy: Matrix) -> None:
                source = heads.cached(name, piece.batch // work.heads, piece.batch % work.heads // work.group, 0)
                source = (source.transposed if name == "k" else source).at(piece.k_start, piece.number * width)
                for columns in writer.lengths(piece.number, product.n, width):
                    pack_panel(writer, source, copy, piece.k_steps, columns, lanes)

            strips = InPlaceOperand(lambda piece: left(piece.batch).at(piece.number * knobs["rows"], piece.k_start))
            write_gemm(writer, product, knobs, strips, PackedOperand(copy_panel), sink)

        def store_scores(tile: RegisterTile, batch: Index, query: Index, key: Index) -> None:
            for row, vector in tile.indices():
                scaled = tile[row, vector] * splat(work.scale, lanes)
                scores.store(batch * work.q_len + query + row, key + vector * lanes, scaled)

        def store_results(tile: RegisterTile, batch: Index, query: Index, feature: Index) -> None:
            out = heads.results(batch // work.heads, batch % work.heads).at(query, feature)
            for row, vector in tile.indices():
                result = tile[row, vector] * splat(normalisers.load(batch * work.q_len + query + row), lanes)
                out.array.store(
                    out.offset(row, vector * lanes), narrow(writer.let, result, work.out_dtype), tile.widths[vector]
                )

        multiply(first, knobs, lambda batch: heads.queries(batch // work.heads, batch % work.heads), "k", store_scores)
        for batch, query in each_item(writer, target.threads, work.flops // 4, batch=first.batches, query=work.q_len):
            row = scores.at(batch * work.q_len + query, 0)
            heads.finish_row(row, (batch // work.heads, batch % work.heads, query), 0, work.kv_len, work.kv_len, lanes)
            _, row_sum = softmax_row(
                writer, row, work.kv_len, heads.key_end(work.kv_len, query), splat(INITIAL_MAX, 1), lanes
            )
            normalisers.store(batch * work.q_len + query, normaliser(work, row_sum))
        own = second.default(packs_b=True) | {name: knobs[name] for name in ("m_block", "order", "unroll")}
        multiply(second, own, lambda batch: scores.at(batch * work.q_len, 0), "v", store_results)
        return heads.program()
