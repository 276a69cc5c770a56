"""A plain schedule for TensorIR that no family takes."""

from contextlib import suppress
from typing import Any

from tvm import s_tir, tirx

from tilescout.backends.cpu.target import Cpu

# Fewer iterations than this do not repay waking the other threads.
_PARALLEL_ITERATIONS = 8192


def schedule_function(function: Any, target: Cpu) -> Any:
    """Share each block's outer loops among threads. LLVM vectorises the inner one."""
    schedule = s_tir.Schedule(function)
    try:
        blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    except s_tir.ScheduleError:  # one opaque piece of code
        return function
    for block in blocks if target.threads > 1 else ():
        loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
        iterations = 1
        outer: list[Any] = []
        for number, (loop, axis) in enumerate(zip(loops, axes, strict=False)):
            extent = schedule.get(loop).extent
            iterations *= extent.value if isinstance(extent, tirx.IntImm) else 1
            if axis.iter_type == tirx.IterVar.DataPar and len(outer) == number < max(1, len(loops) - 1):
                outer.append(loop)
        if outer and iterations >= _PARALLEL_ITERATIONS:
            with suppress(s_tir.ScheduleError):  # then it stays on one thread
                schedule.parallel(schedule.fuse(*outer))
    return schedule.mod["main"]
