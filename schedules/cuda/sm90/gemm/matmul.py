"""Matmul on Hopper: TMA reads A and B as they lie, unless their rows are not aligned."""

import math

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import register
from tilescout.ir.operand import Operand
from tilescout.ops import Matmul
from tilescout.schedules.cuda.common.relayout import dense, relayout
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.gemm.config import TmaGemm, padded
from tilescout.schedules.cuda.sm90.gemm.family import TmaGemmFamily
from tilescout.schedules.cuda.sm90.pipeline import ROW_MULTIPLE, Matrices


class _MatmulGemm(TmaGemm):
    def __init__(self, work: Matmul, target: Cuda) -> None:
        super().__init__(work, target)
        if work.block_float != "none":
            raise ScheduleError("block floating point is for NPUs.")
        self.k, self.n_major_b = work.k, not work.trans_b
        self.pitch = math.gcd(*map(self._pitch, work.inputs[:2]))

    def operands(self, call: Call) -> list[Matrices]:
        return [self._readable(call, operand) for operand in self.work.inputs[:2]]

    def _pitch(self, operand: Operand) -> int:
        """The length of its rows as TMA reads them: longer than they are, if they need copying to be aligned."""
        *_, rows, columns = operand.shape
        return padded(self.batches * rows, columns) if columns % ROW_MULTIPLE else columns

    def _readable(self, call: Call, operand: Operand) -> Matrices:
        memory, (*_, rows, columns), pitch = operand.name, operand.shape, self._pitch(operand)
        if pitch > columns:
            memory = relayout(call, dense(memory, rows, columns), (1, self.batches * rows, columns), pitch).memory
        return Matrices(memory, operand.dtype, self.batches, rows, pitch)


@register
class MatmulWgmma(TmaGemmFamily):
    op = "matmul"
    gemm = _MatmulGemm
