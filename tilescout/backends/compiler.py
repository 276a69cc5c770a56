"""From a family's knobs to a program, its hash and its machine code, on any backend."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi

from tilescout.backends import Target, backend_of
from tilescout.deploy.artifact import Artifact
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program
from tilescout.faults import require_sound_machine
from tilescout.ir.builder import Condition
from tilescout.ops import Workload
from tilescout.schedules import layouts, stock_trace


def write_program(family: Family[Any, Any], work: Workload, target: Target, knobs: Knobs) -> Program:
    """Whatever the family returns, as a Program."""
    program = schedule(family, work, target, knobs)
    return join_bands(work, target, [(True, program)]) if work.symbols else program


def join_bands(work: Workload, target: Target, bands: Sequence[tuple[Condition, Program]]) -> Program:
    """One program for a range of sizes, which runs the first whose condition holds. It has the last one's details."""
    module = backend_of(target).join_bands(work, [(condition, each.module) for condition, each in bands])
    scratch = max(each.details.get("scratch_bytes") or 0 for _, each in bands)
    return Program(module, bands[-1][1].details | {"scratch_bytes": scratch})


def schedule(family: Family[Any, Any], work: Workload, target: Target, knobs: Knobs) -> Program:
    """For ranged sizes, this is a band that `join_bands` must complete."""
    result = family.schedule(work, target, dict(knobs))
    if isinstance(result, tvm.s_tir.Schedule):
        return Program(layouts.hoist(result.mod, work), trace=_replayable_trace(result, work))
    if isinstance(result, tvm.IRModule):
        return Program(result)
    if isinstance(result, tvm.tirx.PrimFunc):
        return Program(tvm.IRModule({"main": result.with_attr("global_symbol", "main")}))
    if not isinstance(result, Program):
        raise ScheduleError(f"{family.name}.schedule returned {type(result).__name__}, not a Schedule or a PrimFunc.")
    return result


def program_hash(program: Program) -> str:
    """The same for programs that differ only in their variables' names."""
    return f"{tvm_ffi.structural_hash(program.module) % 2**64:016x}"


def compile_program(program: Program, work: Workload, target: Target) -> Artifact:
    artifact = backend_of(target).compiler()(program, work, target)
    sizes = {each.name: each.size for each in work.symbols}
    # A copy would compile an NPU's library, which is left until it is needed, and drop what that needs.
    return dataclasses.replace(artifact, sizes=sizes) if sizes else artifact


def _replayable_trace(schedule: Any, work: Workload) -> Any:
    """None for a schedule that did not start from the definition, or has a step that a log may not hold."""
    try:
        trace = stock_trace.to_json(schedule.trace)
        return trace if tvm_ffi.structural_equal(stock_trace.replay(trace, work).mod, schedule.mod) else None
    except Exception as error:  # TVM cannot write every step as JSON, and a record is whole without its trace
        require_sound_machine(error)
        return None
