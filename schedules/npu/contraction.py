"""One GEMM and its epilogue: what matmul and convolution have in common."""

from abc import abstractmethod
from typing import Any, Generic, TypeVar

from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs, Ranges
from tilescout.intrinsics import npu
from tilescout.ir.dtypes import BLOCK_FLOATS, TYPES
from tilescout.ops.contraction import Contraction
from tilescout.schedules.npu.blocking import NpuBlocking
from tilescout.schedules.npu.family import NpuFamily
from tilescout.schedules.npu.stages import GemmShape, GemmView, Stages
from tilescout.schedules.npu.tiling import map_to_cores, tile

ContractionT = TypeVar("ContractionT", bound=Contraction)


class ContractionFamily(NpuFamily[ContractionT], Generic[ContractionT]):
    @abstractmethod
    def view(self, work: ContractionT, target: Npu) -> GemmView: ...

    def stages(self, work: ContractionT, target: Npu) -> Stages:
        return Stages(work)

    def shapes(self, work: ContractionT, target: Npu) -> list[GemmShape]:
        return [self.view(work, target).shape] * work.products

    def knobs(self, work: ContractionT, target: Npu) -> Ranges:
        return super().knobs(work, target) | {
            "epilogue": ["fused"] if work.stores_accumulator else ["fused", "separate"]
        }

    def resident(self, work: ContractionT, target: Npu, knobs: Knobs) -> dict[str, float]:
        width = TYPES[npu.unit_type(work)].bytes
        activations, weights = work.inputs[:2]
        sizes = {
            "input_in": (activations.name, activations.size * width),
            "weight_in": (weights.name, weights.size * width),
            "out_in": ("out", work.output.bytes),
        }
        return dict(entry for knob, entry in sizes.items() if knobs[knob] == "l1")

    def write(self, work: ContractionT, target: Npu, knobs: Knobs) -> Any:
        plan = self.plans(work, target, knobs)[0]
        return self.write_plan(work, plan, list(self.resident(work, target, knobs)), knobs["epilogue"] == "fused")

    def write_plan(
        self, work: ContractionT, plan: NpuBlocking, resident: list[str], fused: bool = True, bfp_out: bool = False
    ) -> Any:
        stages, types = self.stages(work, plan.target), npu.instruction_for(work, plan.target).types
        # A gate's products are two GEMMs, and the epilogue follows the second.
        for name in work.sum_stages:
            stages.as_gemm(name, self.view(work, plan.target), plan.padded, types, work.zero_point)
        if fused and "epilogue" in stages:
            stages.fuse_consumer(f"{work.sum_stages[-1]}_out", "epilogue")
        schedule = stages.schedule(**{npu.RESIDENT: resident})
        for name in work.sum_stages:
            tiled = tile(schedule, name, plan, work)
            map_to_cores(schedule, tiled.outer[:3])
        if bfp_out and plan.unit.dtype in BLOCK_FLOATS:
            schedule.annotate(tiled.store, npu.FORMAT, plan.unit.dtype)
        return schedule
