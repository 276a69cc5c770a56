"""The schedule of TVM's dlight, for TensorIR that no family takes."""

from typing import Any

import tvm
from tvm import tirx

from tilescout.backends.cuda.target import Cuda
from tilescout.family import Family, Knobs, Program, Ranges
from tilescout.ops import Workload

_THREADS = 128


def schedule_function(function: Any, target: Cuda) -> Any:
    from tvm.s_tir import dlight

    rules = dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
    with target.tvm_target():
        return _with_nests_bound(rules(tvm.IRModule({"main": function}))["main"])


def _with_nests_bound(function: Any) -> Any:
    """dlight passes over a block that has blocks inside, such as adaptive pooling's. Each element gets a thread."""
    if not isinstance(function.body, tvm.s_tir.SBlockRealize):
        return function
    schedule = tvm.s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock(function.body.block.name_hint)):
        loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
        serial = all(schedule.get(each).kind == tirx.ForKind.SERIAL for each in loops)
        if loops and serial and all(each.iter_type == tirx.IterVar.DataPar for each in axes):
            blocks, thread = schedule.split(schedule.fuse(*loops), [None, _THREADS])
            schedule.bind(blocks, "blockIdx.x")
            schedule.bind(thread, "threadIdx.x")
    return schedule.mod["main"]


class Dlight(Family[Workload, Cuda]):
    name = "dlight"
    target = "cuda"

    def knobs(self, work: Workload, target: Cuda) -> Ranges:
        return {}

    def schedule(self, work: Workload, target: Cuda, knobs: Knobs) -> Program:
        return Program(tvm.IRModule({"main": schedule_function(work.definition(), target)}))
