"""The schedule of TVM's dlight, for TensorIR that no family takes."""

from typing import Any

import tvm

from tilescout.backends.cuda.target import Cuda
from tilescout.family import Family, Knobs, Program, Ranges
from tilescout.ops import Workload


def schedule_function(function: Any, target: Cuda) -> Any:
    from tvm.s_tir import dlight

    rules = dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target.tvm_target():
        return rules(tvm.IRModule({"main": function}))["main"]


class Dlight(Family[Workload, Cuda]):
    name = "dlight"
    target = "cuda"

    def knobs(self, work: Workload, target: Cuda) -> Ranges:
        return {}

    def schedule(self, work: Workload, target: Cuda, knobs: Knobs) -> Program:
        return Program(tvm.IRModule({"main": schedule_function(work.definition(), target)}))
