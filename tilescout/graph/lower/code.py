"""Machine code for each computed tensor of a graph."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tilescout.backends import Target, backend_of, host_of
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cpu import toolchain
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.execution_plan import ON_HOST, RECEIVE, RUN
from tilescout.errors import BuildError, Error, ModelError, ScheduleError, TuningError
from tilescout.family import Candidate, Program
from tilescout.graph.passes.partition import has_family
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, highest
from tilescout.logs.store import Store
from tilescout.measure.worker import describe
from tilescout.ops import OPERATORS, Workload
from tilescout.ops.functions.function import function_workload
from tilescout.search.build import Choice, check_requirement, choose
from tilescout.search.ranges import samples
from tilescout.search.space import Space


@dataclass(frozen=True)
class Code:
    library: bytes
    function: str
    # The inputs, then the outputs.
    operands: tuple[Operand, ...]
    about: dict[str, Any]
    # For a workload, the kernel whose `prepare_` functions lay its weights out.
    artifact: Artifact | None = None
    # The sizes that the function takes at call time, in terms of the model's dimensions.
    sizes: dict[str, Extent] = field(default_factory=dict)
    object_code: bytes = b""


def code_for(
    graph: Graph, target: Target, store: Store, require: str | None, compiled: dict[Any, Code] | None = None
) -> dict[Tensor, Code]:
    """Equal workloads are compiled once. `compiled` keeps them for later calls, in which other schedules are raced."""
    check_requirement(require)
    keys = {tensor: _key(tensor) for tensor in graph.computed() if tensor.op not in ON_HOST}
    host, compiled = host_of(target), {} if compiled is None else compiled
    # An ellipsis stands for a workload that no race has decided.
    raced = {key: graph.schedules.get(key.key, ...) if _is_tunable(key) else ... for key in keys.values()}
    codes = {key: compiled[key, pick] for key, pick in raced.items() if (key, pick) in compiled}
    light = (key for key in raced if isinstance(key, Workload) and key.light and key not in codes)
    codes |= _shared_code([work for work in light if not _is_logged(work, store)], host)
    for tensor, key in keys.items():
        if isinstance(key, Workload):
            assert [each.dtype for each in tensor.inputs] == [each.dtype for each in key.inputs], tensor.source
        if key in codes:
            continue
        if isinstance(key, Workload):
            machine = target if tensor.attributes.get("npu") else host
            codes[key] = _kernel_code(key, machine, store, None if key.light else require, tensor.source, raced[key])
        else:
            about = _about(tensor["name"], "from Relax")
            codes[key] = _plain_code(function_workload(tensor["function"]), host, tensor.source, about)
    compiled |= {(key, raced[key]): code for key, code in codes.items()}
    return {x: _for_model(codes[keys[x]], x) if x in keys else _host_code(x) for x in graph.computed()}


def _host_code(tensor: Tensor) -> Code:
    """Its operands are named after the value that it moves. A region's library is its ONNX model."""
    name = tensor.attributes.get("name", "region")
    operands = tuple(Operand(name, each.shape, each.dtype) for each in (*tensor.inputs, tensor))
    if tensor.op == RUN:
        nodes = ", ".join(f"{count} {op}" for op, count in Counter(tensor["nodes"]).items())
        return Code(tensor["model"], RUN, operands, _about(RUN, nodes))
    moved = tensor if tensor.op == RECEIVE else tensor.inputs[0]
    about = _about(tensor.op, f"{name}, {moved.dtype}{list(moved.shape)}") | {"bytes": highest(moved.bytes)}
    return Code(b"", tensor.op, operands, about)


@functools.cache
def runner_library(target: Any) -> bytes:
    """The loop that calls a plan's steps on a CPU."""
    nothing = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    built = toolchain.build_for_cpu(tvm.IRModule({"nothing": nothing}), target.tvm_target())
    return toolchain.link(built, target.instructions.architecture, [Path(__file__).with_name("run_steps.c")])


def _without_argument_checks() -> Any:
    """A plan passes a layer the operands that it was written for, and checking them is up to half of LLVM's work."""
    return tvm.transform.PassContext(config={"tirx.disable_assert": True})


def _key(tensor: Tensor) -> Any:
    if tensor.op == "relax":
        return tvm_ffi.structural_hash(tensor["function"])
    return tensor["work"].with_own_symbols()[0]


def _for_model(code: Code, tensor: Tensor) -> Code:
    """Layers whose sizes have the same ranges share code, and each says what its own sizes are."""
    if tensor.op == "relax" or not (work := tensor["work"]).symbols:
        return code
    own, given = work.with_own_symbols()
    sizes = {each.name: given[each.name] for each in own.symbols}
    return replace(code, operands=(*work.inputs, work.output), sizes=sizes)


def _is_tunable(key: Any) -> bool:
    return isinstance(key, Workload) and key.op in OPERATORS


def _is_logged(work: Workload, store: Store) -> bool:
    return _is_tunable(work) and any(True for _ in store.with_shipped(work.key))


def _about(op: str, schedule: str, work: Workload | None = None) -> dict[str, Any]:
    workload = None if work is None else str(work)
    return {
        "op": op,
        "workload": workload,
        "schedule": schedule,
        "origin": "fixed",
        "checked": None,
        "scratch_bytes": 0,
    }


def _kernel_code(work: Workload, target: Target, store: Store, require: str | None, node: str, raced: Any) -> Code:
    if not has_family(work, target):
        if work.symbols:
            raise ModelError(
                f"Cannot compile the node {node}: no schedule family takes {work} on {target} with sizes that are "
                "read at call time. Give its dimensions one size."
            )
        if require not in (None, "default"):
            raise TuningError(
                f"The layer {node} cannot be {require}: no schedule family takes {work} on {target}. "
                "Without `require` it runs as plain loops."
            )
        return _plain_code(work, target, node, _about(work.op, "plain loops", work))
    with _without_argument_checks():
        choice = choose(work, target, store, require) if raced is ... else _raced(work, target, store, require, raced)
    artifact = choice.artifact
    about = _about(work.op, str(choice.candidate), work) | {"origin": choice.origin, "checked": choice.checked}
    about |= backend_of(target).layer_details(choice)
    about["scratch_bytes"] = artifact.details.get("scratch_bytes", 0)
    return Code(
        artifact.library, "main", (*work.inputs, work.output), about, artifact, object_code=artifact.object_code
    )


def _raced(work: Workload, target: Target, store: Store, require: str | None, winner: Candidate | None) -> Choice:
    """The schedule that won in the model. It counts as tuned if the search gave it rivals."""
    if winner is None:
        searched = all(any(store.records(each.key)) for each in samples(work, target))
        choice = choose(work, target, store.and_shipped()[-1], None if searched else require)
        return replace(choice, origin="tuned") if searched else choice
    try:
        return replace(choose(work, target, store, None, winner.family, winner.knobs), origin="tuned")
    except (ScheduleError, BuildError):
        # Its family has changed or gone since.
        return choose(work, target, store, require)


def _shared_code(works: list[Workload], target: Target) -> Iterator[tuple[Workload, Code]]:
    """Their default schedules in one library, since starting the linker or nvcc costs more than compiling one.

    The check of the whole model covers them.
    """
    if not works:
        return
    # Every program has a `main`.
    names = {work: f"layer_{number}" if number else "main" for number, work in enumerate(works)}
    programs, abouts = {}, {}
    for work, name in names.items():
        space = Space(work, target, work.form or work.op)
        (default,) = space.defaults()
        programs[name] = write_program(space.families[default.family], work, target, default.knobs)
        tunable = _about(work.op, str(default), work) | {"origin": "default"} if work.op in OPERATORS else None
        abouts[name] = (tunable or _about(work.label, "built in")) | programs[name].details
    merged = Program(backend_of(target).merge({name: each.module for name, each in programs.items()}))
    with _without_argument_checks():
        shared = compile_program(merged, works[0], target)
    for work, name in names.items():
        yield (
            work,
            Code(shared.library, name, (*work.inputs, work.output), abouts[name], object_code=shared.object_code),
        )


def _plain_code(work: Workload, target: Target, node: str, about: dict[str, Any]) -> Code:
    try:
        scheduled = backend_of(target).schedule_function(work.definition().with_attr("global_symbol", "main"), target)
        artifact = compile_program(Program(tvm.IRModule({"main": scheduled})), work, target)
    except Error:
        raise
    except Exception as error:
        raise BuildError(f"TVM cannot compile the node {node} for {target}: {describe(error)}") from error
    return Code(artifact.library, "main", (*work.inputs, work.output), about, object_code=artifact.object_code)
