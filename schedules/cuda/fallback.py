"""The schedule of TVM's dlight, for TensorIR that no family takes."""

from typing import Any

import tvm

from tilescout.backends.cuda.target import Cuda


def schedule_function(function: Any, target: Cuda) -> Any:
    from tvm.s_tir import dlight

    rules = dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target.tvm_target():
        return rules(tvm.IRModule({"main": function}))["main"]
