"""Matmul on Hopper: TMA reads A and B as they lie, unless their rows are not aligned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tilescout.backends.cuda.target import Cuda
from tilescout.deploy.cuda.launch_plan import TensorMap
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, register
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import Index
from tilescout.ir.dtypes import BYTES, FLOAT8S, HALVES
from tilescout.ops import Matmul
from tilescout.ops.contraction import Contraction
from tilescout.ops.epilogue import EpilogueOperand
from tilescout.ops.matrix_layout import MatrixLayout
from tilescout.schedules.cuda.common.relayout import dense, relayout, strided
from tilescout.schedules.cuda.common.writer import Call, divide
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig, TmaGemm, in_lines, padded
from tilescout.schedules.cuda.sm90.gemm.estimate import Estimate
from tilescout.schedules.cuda.sm90.gemm.family import TmaGemmFamily
from tilescout.schedules.cuda.sm90.gemm.strided import StridedMatrices
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, Matrices, TmaSource, panel_of
from tilescout.schedules.cuda.sm90.store import OutputMatrices, TransposedOutput


class _MatmulGemm(TmaGemm):
    dtypes = (*HALVES, *FLOAT8S, *BYTES)

    def __init__(self, work: Matmul, target: Cuda) -> None:
        super().__init__(work, target)
        if work.block_float != "none":
            raise ScheduleError("block floating point is for NPUs.")
        if work.zero_point:
            raise ScheduleError("it takes no zero_point.")
        self.k, self.promoted, self.block_scaled = work.k, work.promoted, work.has_block_scales
        # wgmma transposes only halves. Other operands are copied if k is not their inner axis.
        (a, *weights), transposes = work.layouts, self.itemsize == HALF_BYTES
        self.m_major_a, self.n_major_b = transposes and not a.is_row_major, transposes and not work.trans_b
        stored = [each if self.n_major_b else each.transposed for each in weights]
        self._sources = [
            StridedMatrices(operand.name, operand.dtype, layout)
            for operand, layout in zip(work.inputs, [a.transposed if self.m_major_a else a, *stored], strict=False)
        ]
        self._constant_sizes = {each.name: each.size for each in work.inputs if each.constant}
        self.pitches = self._pitch(self._sources[0]), self._pitch(self._sources[1])
        factors = zip(work.inputs, self._sources, strict=False)
        self.copied_bytes = sum(each.bytes for each, source in factors if not (each.constant or self._in_place(source)))
        if not work.out_layout.is_dense:
            self.output = _StridedOutput("out", work.out_dtype, *work.out_layout.shape, layout=work.out_layout)

    def operands(self, call: Call) -> list[TmaSource]:
        return [self._readable(call, each) for each in self._sources]

    def _in_place(self, source: StridedMatrices) -> bool:
        """A constant is copied only once, so it pays to pad its rows even where TMA could read them.

        A slice of one has other readers, and a constant has one layout, so a slice would be copied in each call.
        """
        batches, rows, columns = source.layout.distinct.shape
        whole = (
            source.memory in self._constant_sizes and self._constant_sizes[source.memory] == batches * rows * columns
        )
        if whole and in_lines(batches * rows, columns, source.dtype) not in (None, columns):
            return False
        return source.layout.is_strided and source.takes_boxes(1, 1)

    def _pitch(self, source: StridedMatrices) -> int:
        """The length of its rows as TMA reads them: longer than they are, if they need copying to be aligned."""
        batches, rows, columns = source.layout.distinct.shape
        shape = batches * rows, columns, source.dtype
        return columns if self._in_place(source) else in_lines(*shape) or padded(*shape)

    def _readable(self, call: Call, source: StridedMatrices) -> TmaSource:
        memory, layout, pitch = source.memory, source.layout.distinct, self._pitch(source)
        batches, rows, columns = layout.shape
        matrices = Matrices(memory, source.dtype, batches, rows, pitch)
        if self._in_place(source):
            return matrices if source.layout.is_dense else source
        if layout.is_dense:
            copy = relayout(call, dense(memory, rows, columns), (1, batches * rows, columns), pitch, overlaps=True)
        else:
            chunks = 2 // self.itemsize
            copy = relayout(call, strided(memory, layout), layout.shape, pitch, gathered_chunks=chunks, overlaps=True)
        return _Broadcast(replace(matrices, memory=copy.memory), source.layout)


class _SwappedGemm(_MatmulGemm):
    """The transpose of the result is b's transpose times a's. Tiles then cut m in steps of 8, and not of 64."""

    swapped = True

    def __init__(self, work: Matmul, target: Cuda) -> None:
        super().__init__(work, target)
        if work.products > 1 or self.block_scaled or not work.out_layout.is_dense:
            raise ScheduleError("it takes one product with a dense result, and no block scales.")
        self.m, self.n, self.m_major_a, self.n_major_b = self.n, self.m, self.n_major_b, self.m_major_a
        self._sources, self.types, self.pitches = self._sources[::-1], self.types[::-1], self.pitches[::-1]
        self.output = TransposedOutput("out", work.out_dtype, self.batches, self.m, self.n)
        if self.late_operands:
            raise ScheduleError(f"it would read {self.late_operands[0].name} an element at a time.")

    def operand_offset(self, operand: EpilogueOperand, batch: Index, row: Index, column: Index) -> Index:
        return super().operand_offset(operand, batch, column, row)


@dataclass(frozen=True, kw_only=True)
class _StridedOutput(OutputMatrices):
    layout: MatrixLayout

    @property
    def stageable(self) -> bool:
        return super().stageable and self._boxes.takes_boxes(wgmma.WARP_ROWS, panel_of(self.dtype))

    def tensor_map(self, rows: int, columns: int | None = None) -> TensorMap:
        return self._boxes.tensor_map(rows, columns)

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        return self._boxes.locate(batch, row, column)

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        return self.layout.offset(batch, row, column, divide)

    @property
    def _boxes(self) -> StridedMatrices:
        return StridedMatrices(self.memory, self.dtype, self.layout)


@dataclass(frozen=True)
class _Broadcast:
    """A copy that has each of a layout's matrices once."""

    copy: Matrices
    layout: MatrixLayout

    def tensor_map(self, rows: int) -> TensorMap:
        return self.copy.tensor_map(rows)

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        return self.copy.locate(self.layout.distinct_batch(batch, divide), row, column)


@register
class MatmulWgmma(TmaGemmFamily):
    op = "matmul"
    other_ops = ("einsum",)
    gemm: ClassVar[type[TmaGemm]] = _MatmulGemm
    takes_block_scales = True

    def priority(self, work: Contraction, target: Cuda) -> float:
        """Of the two ways round, the faster."""
        return (
            super().priority(work, target)
            + self.features(work, target, self.default(work, target))["estimated_efficiency"]
        )

    def estimate(self, work: Contraction, target: Cuda, knobs: Knobs) -> float:
        return Estimate(GemmConfig(self.gemm(work, target), **knobs)).clocks / target.hertz


@register
class MatmulWgmmaSwapped(MatmulWgmma):
    name = "wgmma_swapped"
    gemm = _SwappedGemm
