"""Matmul in blocks of tiles."""

from typing import Any

from tvm.s_tir import Schedule

from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Ranges, register
from tilescout.intrinsics.npu import unit_type
from tilescout.ops import Matmul
from tilescout.ops.einsum import Einsum
from tilescout.schedules.npu.contraction import ContractionFamily
from tilescout.schedules.npu.family import beyond_one_block
from tilescout.schedules.npu.stages import GemmShape, GemmView


@register
class Blocked(ContractionFamily[Matmul]):
    name = "blocked"
    op = "matmul"
    other_ops = ("einsum",)

    def view(self, work: Matmul, target: Npu) -> GemmView:
        shape = GemmShape(work.batches, work.m, work.n, work.k)
        return GemmView(shape, lambda batch, row, column, k: (*work.output_index(batch, row, column), k))

    def sample(self, work: Matmul, target: Npu, knobs: Knobs) -> Matmul:
        unit = target.unit(unit_type(work))
        sizes = {
            side: beyond_one_block(getattr(work, side), knobs[f"{side}_block"] * getattr(unit, side)) for side in "mnk"
        }
        sizes["k"] = min(work.k, sizes["k"] * knobs["k_split"])
        if isinstance(work, Einsum):
            # Its layouts and its epilogue have no smaller form, so a plain product stands for it.
            work = Matmul(batch=work.batch, m=work.m, n=work.n, k=work.k, dtype=work.dtype)
        return work.replace(batch=work.batch and min(work.batch, 2), **sizes)


@register
class Empty(Family[Matmul, Npu]):
    """With an axis of length 0 the unit has nothing to do, and the vector units write the epilogue of zeros."""

    name = "empty"
    op = "matmul"
    target = "npu"

    def knobs(self, work: Matmul, target: Npu) -> Ranges:
        target.unit(unit_type(work))
        if work.flops:
            raise ScheduleError("it is for matmuls with an axis of length 0.")
        return {}

    def schedule(self, work: Matmul, target: Npu, knobs: Knobs) -> Any:
        schedule = Schedule(work.definition())
        block = schedule.get_sblock("matmul")
        # Otherwise the accumulators are zeroed only inside the loop over k, which never runs.
        schedule.decompose_reduction(block, schedule.get_loops(block)[-1])
        return schedule
