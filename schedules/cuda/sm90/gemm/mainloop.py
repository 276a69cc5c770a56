"""A consumer's loop over k tiles: straight into the accumulators, or for float8 promoted to them a k tile at a time."""

from collections.abc import Callable

from tilescout.intrinsics.ptx import wgmma
from tilescout.intrinsics.ptx.arithmetic import from_lane
from tilescout.ir.builder import Index, Registers, ceil_div, equal, smaller
from tilescout.ops.float8 import BLOCK, SCALES
from tilescout.schedules.cuda.common.writer import divide
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig, TmaGemm
from tilescout.schedules.cuda.sm90.gemm.epilogue import Origin
from tilescout.schedules.cuda.sm90.gemm.stream_k import Piece
from tilescout.schedules.cuda.sm90.pipeline import PipelineState, TmaPipeline, TmaTiles

# The lanes that hold one row of accumulators.
_QUAD = 4


class Mainloop:
    def __init__(self, config: GemmConfig, pipeline: TmaPipeline, a: TmaTiles, b: TmaTiles) -> None:
        self._config, self._gemm, self._pipeline, self._a, self._b = config, config.gemm, pipeline, a, b
        self._writer = writer = pipeline.warpgroups.writer
        self.state = PipelineState(pipeline)
        # A slab is one wgmma's 64 rows of accumulators.
        count, dtype = config.rows // wgmma.ROWS, config.gemm.work.sum_dtype
        self.slabs = [writer.registers("accumulators", config.width // 2, dtype) for _ in range(count)]
        self.first_row = 0 if config.readers == 1 else pipeline.warpgroups.group * config.rows

    def start(self, piece: Piece, origins: list[Origin]) -> None:
        """Leaves the last k tile's wgmmas running."""
        writer = self._writer
        self._previous = writer.variable("previous", 0)
        for k_tile in writer.loop("k_tile", piece.k_stop, piece.k_start):
            stage = self.state.wait_and_advance()
            multiply = self._multiplier(stage)
            writer.evaluate(wgmma.fence())
            for k in range(0, self._config.depth, self._gemm.step):
                for number, slab in enumerate(self.slabs):
                    multiply(slab, number, k, 1 if k else k_tile - piece.k_start)
            writer.evaluate(wgmma.commit())
            # The tensor cores always have this stage's wgmmas queued while the one before is released.
            writer.evaluate(wgmma.wait(1))
            self._pipeline.release(self._previous.value, when=k_tile > piece.k_start)
            self._previous.set(stage)

    def finish(self) -> None:
        self._writer.evaluate(wgmma.wait(0, [each for slab in self.slabs for each in slab]))
        self._pipeline.release(self._previous.value)

    def _multiplier(self, stage: Index) -> Callable[[Registers, int, int, Index], None]:
        """A function that starts one wgmma, for a slab's number and a k within the stage."""
        gemm = self._gemm
        a_at, b_at = self._a.descriptors(stage, gemm.m_major_a), self._b.descriptors(stage, gemm.n_major_b)

        def multiply(sums: Registers, slab: int, k: int, add: Index) -> None:
            a, b = a_at(*gemm.in_a(self.first_row + slab * wgmma.ROWS, k)), b_at(*gemm.in_b(k, 0))
            self._writer.evaluate(wgmma.multiply(sums[:], a, b, *gemm.types, add))

        return multiply


class PromotingMainloop(Mainloop):
    """Tensor cores keep only 14 bits of a sum of float8 products, so each k tile's is added up apart, in float32.

    While one consumer adds, the tensor cores work for another.
    """

    def start(self, piece: Piece, origins: list[Origin]) -> None:
        writer = self._writer
        scales = _BlockScales(self._gemm, self._pipeline, piece, origins) if self._gemm.block_scaled else None
        partial = writer.registers("partial", len(self.slabs[0]))
        for slab in self.slabs:
            slab.fill(0)
        for k_tile in writer.loop("k_tile", piece.k_stop, piece.k_start):
            for number, slab in enumerate(self.slabs):
                # Waiting again for a full stage keeps ptxas from moving the sums of the slab before past this one's
                # wgmmas, for which it lacks the registers.
                stage = self.state.wait()
                multiply = self._multiplier(stage)
                writer.evaluate(wgmma.fence(partial[:]))
                for k in range(0, self._config.depth, self._gemm.step):
                    multiply(partial, number, k, int(k > 0))
                writer.evaluate(wgmma.commit())
                if not number:
                    # While the tensor cores work.
                    factors = scales.of_rows(k_tile) if scales else None
                writer.evaluate(wgmma.wait(0, partial[:]))
                self._pipeline.release(stage, when=slab is self.slabs[-1])
                for each in writer.unrolled("each", len(slab)):
                    slab[each] += partial[each] * factors[2 * number + each // 2 % 2] if factors else partial[each]
            self.state.advance(1)

    def finish(self) -> None:
        return None


class _BlockScales:
    """The four lanes of a row each load its scales for one of four k tiles, four k tiles before they are needed."""

    def __init__(self, gemm: TmaGemm, pipeline: TmaPipeline, piece: Piece, origins: list[Origin]) -> None:
        self._gemm, self._piece, self._origins = gemm, piece, origins
        self._writer, self._lane = pipeline.warpgroups.writer, pipeline.warpgroups.lane
        # a's for this lane's rows, and then b's.
        self._loaded = self._writer.registers("loaded_scales", 2 * len(origins) + 1)
        self._products = self._writer.registers("scales", 2 * len(origins))
        self._load(piece.k_start)

    def of_rows(self, k_tile: Index) -> Registers:
        """For this lane's upper and lower row of each slab."""
        writer, turn = self._writer, self._writer.let("turn", k_tile - self._piece.k_start & _QUAD - 1)
        with writer.when(equal(turn, 0)):
            for each in range(len(self._products)):
                self._products[each] = self._loaded[each] * self._loaded[len(self._products)]
            self._load(k_tile + _QUAD)
        factors = writer.registers("factors", len(self._products))
        for each in range(len(factors)):
            factors[each] = from_lane(self._products[each], (self._lane & -_QUAD) + turn)
        return factors

    def _load(self, first: Index) -> None:
        """Past an edge it repeats the last scale, for accumulators or k tiles that are never used."""
        writer, work, (batch, _, column) = self._writer, self._gemm.work, self._origins[0]
        deep, wide = ceil_div(work.k, BLOCK), ceil_div(work.n, BLOCK)
        k_block = writer.let("k_block", smaller(first + (self._lane & _QUAD - 1), deep - 1))
        for each in range(len(self._products)):
            row = smaller(self._origins[each // 2].row + wgmma.position(self._lane, 2 * (each % 2))[0], work.m - 1)
            self._loaded[each] = writer.array(SCALES[0]).load((batch * work.m + row) * deep + k_block)
        block = smaller(divide(column, BLOCK)[0], wide - 1)
        offset = block * deep + k_block if work.trans_b else k_block * wide + block
        self._loaded[len(self._products)] = writer.array(SCALES[1]).load(batch * wide * deep + offset)
