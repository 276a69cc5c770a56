"""Machine code for each computed tensor of a graph."""

import functools
import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tilescout.backends import Target, backend_of, host_of
from tilescout.backends.compiler import compile_program
from tilescout.backends.cpu import toolchain
from tilescout.deploy.artifact import Artifact
from tilescout.errors import BuildError, Error, TuningError
from tilescout.family import Program
from tilescout.graph.passes.partition import has_family
from tilescout.graph.tensor import Tensor
from tilescout.ir.operand import Operand
from tilescout.logs.store import Store
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.ops.layers import Layer, Signature
from tilescout.search.build import choose


@dataclass(frozen=True)
class Code:
    library: bytes
    function: str
    # The inputs, then the outputs.
    operands: tuple[Operand, ...]
    about: dict[str, Any]
    # For a workload, the kernel whose `prepare_` functions lay its weights out.
    artifact: Artifact | None = None


def code_for(tensors: Iterable[Tensor], target: Target, store: Store, require: str | None) -> dict[Tensor, Code]:
    """Equal workloads and equal layers are compiled once."""
    keys = {tensor: _key(tensor) for tensor in tensors}
    host = host_of(target)
    light = [key for key in dict.fromkeys(keys.values()) if isinstance(key, Layer)]
    codes: dict[Any, Code] = dict(_layer_code(light, host)) if light else {}
    for tensor, key in keys.items():
        if key in codes:
            continue
        if isinstance(key, Workload):
            codes[key] = _kernel_code(
                key, target if tensor.attributes.get("npu") else host, store, require, tensor.source
            )
        else:
            codes[key] = _plain_code(tensor["function"], host, tensor.source, _about(tensor["name"], "from Relax"))
    return {tensor: codes[key] for tensor, key in keys.items()}


@functools.cache
def runner_library(target: Any) -> bytes:
    """The loop that calls a plan's steps on a CPU."""
    nothing = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    built = toolchain.build_for_cpu(tvm.IRModule({"nothing": nothing}), target.tvm_target())
    return toolchain.link(built, target.instructions.architecture, [Path(__file__).with_name("run_steps.c")])


def _key(tensor: Tensor) -> Any:
    if tensor.op == "relax":
        return tvm_ffi.structural_hash(tensor["function"])
    return tensor["work" if tensor.op == "kernel" else "layer"]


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


def _schedules(target: Target) -> Any:
    return importlib.import_module(
        "tilescout.schedules." + {"cpu": "cpu.rows", "cuda": "cuda.simt"}[target.kind] + ".layers"
    )


def _kernel_code(work: Workload, target: Target, store: Store, require: str | None, node: str) -> Code:
    if not has_family(work, target):
        if require not in (None, "default"):
            raise TuningError(
                f"The layer {node} cannot be {require}: no schedule family takes {work} on {target}. "
                "Without `require` it runs as plain loops."
            )
        return _plain_code(work.definition(), target, node, _about(work.op, "plain loops", work))
    choice = choose(work, target, store, require)
    artifact = choice.artifact
    about = _about(work.op, str(choice.candidate), work) | {"origin": choice.origin, "checked": choice.checked}
    about |= backend_of(target).layer_details(choice)
    about["scratch_bytes"] = artifact.details.get("scratch_bytes", 0)
    return Code(artifact.library, "main", (*work.inputs, work.output), about, artifact)


def _layer_code(layers: list[Layer], target: Target) -> dict[Layer, Code]:
    """They share one library, since starting the linker or nvcc costs more than compiling one."""
    # Every program has a `main`.
    named = {f"layer_{number}" if number else "main": layer for number, layer in enumerate(layers)}
    signature: Any = Signature(layers[0].operands)
    library = compile_program(_schedules(target).layer_program(named, target), signature, target).library
    return {
        layer: Code(library, name, layer.operands, _about(layer.label, "built in")) for name, layer in named.items()
    }


def _plain_code(function: Any, target: Target, node: str, about: dict[str, Any]) -> Code:
    operands = tuple(
        Operand(
            "out" if number == len(function.params) else f"x{number}",
            tuple(map(int, each.ty.shape)),
            str(each.ty.dtype.dtype),
        )
        for number, each in enumerate(function.params, 1)
    )
    signature: Any = Signature(operands)
    try:
        scheduled = backend_of(target).schedule_function(function.with_attr("global_symbol", "main"), target)
        artifact = compile_program(Program(tvm.IRModule({"main": scheduled})), signature, target)
    except Error:
        raise
    except Exception as error:
        raise BuildError(f"TVM cannot compile the node {node} for {target}: {describe(error)}") from error
    return Code(artifact.library, "main", operands, about)
