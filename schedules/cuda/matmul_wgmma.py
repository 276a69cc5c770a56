"""Matmul on Hopper: TMA feeds wgmma through a ring of stages."""

from tilescout.deploy.artifact import Operand
from tilescout.errors import ScheduleError
from tilescout.ops import Matmul
from tilescout.schedules.cuda.hopper_blocking import Blocking, Product, ProductFamily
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
        for operand in _unaligned(work):
            padded(work.batches * operand.shape[-2], operand.shape[-1])
        stageable, gelu = _result(work).stageable, work.act == "gelu"
        return Product(target, work.batches, work.m, work.n, work.k, not work.trans_b, stageable, work.bias, gelu)

    def priority(self, work: Matmul, target: Cuda) -> float:
        # Copying an operand costs a launch and a pass over it, which only a large product repays.
        copies = any(not operand.constant for operand in _unaligned(work))
        return 1.5 if copies and min(work.m, work.n, work.k) < 256 else 5

    def schedule(self, work: Matmul, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        left, right = (_readable(call, work, operand) for operand in work.inputs[:2])
        ProductKernel(call, work, Blocking(self.product(work, target), **knobs), left, right, _result(work)).write()
        return call.program()


def _result(work: Matmul) -> Result:
    return Result("out", work.out_dtype, work.batches, work.m, work.n)


def _unaligned(work: Matmul) -> list[Operand]:
    return [operand for operand in work.inputs[:2] if operand.shape[-1] % ROW_MULTIPLE]


def _readable(call: Call, work: Matmul, operand: Operand) -> Matrices:
    *_, rows, columns = operand.shape
    if operand not in _unaligned(work):
        return Matrices(operand.name, work.dtype, work.batches, rows, columns)
    stacked = work.batches * rows
    pitch = padded(stacked, columns)
    copy = relayout(call, operand.name, stacked, columns, pitch, lambda row, column: row * columns + column, False)
    return Matrices(copy, work.dtype, work.batches, rows, pitch)
