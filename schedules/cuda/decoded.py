"""For many rows, or where no kernel reads the codes: decode the weights to a workspace, then run a plain GEMM."""

import dataclasses
from typing import Any, ClassVar

import tvm

from tilescout.backends.cuda.target import Cuda
from tilescout.deploy.cuda.launch_plan import LaunchPlan, renamed
from tilescout.family import Family, Knobs, Program, Ranges, families, register
from tilescout.ops import Matmul
from tilescout.schedules.cuda.common.coded_weights import PackedWeights, coded_weights
from tilescout.schedules.cuda.common.writer import PLAN, Call


class Decoded(Family[Matmul, Cuda]):
    """It has the knobs of the family `plain`."""

    op = "matmul"
    target = "cuda"
    decodes_weights = takes_ranges = True
    plain: ClassVar[str]

    def knobs(self, work: Matmul, target: Cuda) -> Ranges:
        return self._ask("knobs", work, target)

    def default(self, work: Matmul, target: Cuda) -> Knobs:
        return self._ask("default", work, target)

    def check(self, work: Matmul, target: Cuda, knobs: Knobs) -> None:
        self._ask("check", work, target, knobs)

    def features(self, work: Matmul, target: Cuda, knobs: Knobs) -> dict[str, float]:
        return self._ask("features", work, target, knobs)

    def priority(self, work: Matmul, target: Cuda) -> float:
        return self._ask("priority", work, target)

    def schedule(self, work: Matmul, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        if work.n and work.k:
            PackedWeights(call, coded_weights(work)).decode(call.workspace("decoded", work.n * work.k, work.dtype))
        else:
            call.workspace("decoded", 1, work.dtype)
        modules = call.program().module, self._ask("schedule", work, target, knobs).module
        plan, gemm = (LaunchPlan.from_text(each.attrs[PLAN]) for each in modules)
        plan.stages["main"] += tuple(renamed(each, each.kernel, {"b": "decoded"}) for each in gemm.stages["main"])
        plan = dataclasses.replace(gemm, stages=plan.stages, prepared=plan.prepared, workspaces=plan.workspaces)
        plan.workspaces.update(gemm.workspaces)
        functions = {name.name_hint: function for each in modules for name, function in each.functions.items()}
        module = tvm.IRModule(functions, attrs={PLAN: plan.to_text()})
        return Program(module, {"scratch_bytes": sum(plan.workspaces.values())})

    def _ask(self, method: str, work: Matmul, target: Cuda, *knobs: Knobs) -> Any:
        coded_weights(work)
        floats = work.replace(weights="none", group=0, weight_zeros=False, const_b=False, trans_b=True)
        return getattr(families(floats, target)[self.plain], method)(floats, target, *knobs)


for _plain in ("simt", "mma", "wgmma"):
    register(type("Decoded", (Decoded,), {"name": f"decoded_{_plain}", "plain": _plain, "__module__": __name__}))
