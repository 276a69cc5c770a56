"""Matmul on Hopper: TMA feeds wgmma through a ring of stages."""

import math

from tilescout.deploy.artifact import Operand
from tilescout.errors import ScheduleError
from tilescout.ops import Matmul
from tilescout.schedules.cuda.hopper_blocking import Blocking, Product
from tilescout.schedules.cuda.hopper_estimate import ProductFamily
from tilescout.schedules.cuda.hopper_pipeline import ROW_MULTIPLE, Matrices, require_hopper
from tilescout.schedules.cuda.hopper_product import ProductKernel
from tilescout.schedules.cuda.hopper_relayout import padded, relayout
from tilescout.schedules.cuda.hopper_store import Result
from tilescout.schedules.cuda.writer import Call
from tilescout.space import Knobs, Program, register
from tilescout.targets.cuda import Cuda


@register
class MatmulWgmma(ProductFamily[Matmul]):
    name = "wgmma"
    op = "matmul"

    def product(self, work: Matmul, target: Cuda) -> Product:
        require_hopper(work, target)
        if work.block_float != "none":
            raise ScheduleError("block floating point is for NPUs.")
        pitch = math.gcd(*(_pitch(work, operand) for operand in work.inputs[:2]))
        return Product(
            work, target, work.batches, work.m, work.n, work.k, not work.trans_b, _result(work).stageable, pitch
        )

    def schedule(self, work: Matmul, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        left, right = (_readable(call, work, operand) for operand in work.inputs[:2])
        ProductKernel(call, Blocking(self.product(work, target), **knobs), left, right, _result(work)).write()
        return call.program()


def _result(work: Matmul) -> Result:
    return Result("out", work.out_dtype, work.batches, work.m, work.n)


def _pitch(work: Matmul, operand: Operand) -> int:
    """The length of its rows as TMA reads them: longer than they are, if they need copying to be aligned."""
    *_, rows, columns = operand.shape
    return padded(work.batches * rows, columns) if columns % ROW_MULTIPLE else columns


def _readable(call: Call, work: Matmul, operand: Operand) -> Matrices:
    memory, (*_, rows, columns), pitch = operand.name, operand.shape, _pitch(work, operand)
    if pitch > columns:
        memory = relayout(call, memory, work.batches * rows, columns, pitch, lambda row, at: (row * columns + at, True))
    return Matrices(memory, work.dtype, work.batches, rows, pitch)
