"""Time a program with the NPU's model, and compile it for the host, which simulates it."""

import functools
import math
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle

from tilescout.backends.cpu.target import resolve
from tilescout.backends.npu.target import Npu
from tilescout.deploy.artifact import Artifact
from tilescout.errors import BuildError
from tilescout.family import Program
from tilescout.ir.operand import Operand
from tilescout.ir.routine import laid_out
from tilescout.ops import Workload
from tilescout.ops.fields import MOST_ELEMENTS


class NpuArtifact(Artifact):
    """Most candidates are only timed, so the library is compiled when something first asks for it."""

    # A pickle of the module, or of the routines to link, which is opened only to compile it.
    code: bytes
    # The family's name, and the family with its knobs as a pickle, if they can be applied to a smaller workload.
    origin: tuple[str, bytes] | None
    # For a user's function, each part by itself.
    parts: tuple[tuple[Workload, "NpuArtifact"], ...]

    @functools.cached_property
    def library(self) -> bytes:
        return _compile(cloudpickle.loads(self.code))


def compile_program(program: Program, work: Workload, target: Npu) -> NpuArtifact:
    # Imported here because the runner needs this module, and often does not need the compiler.
    from tilescout.backends.npu.chips_host import HostProgram
    from tilescout.backends.npu.model.timing import in_sequence, time_program
    from tilescout.schedules.npu.chips.family import ChipsProgram
    from tilescout.schedules.npu.family import NpuProgram
    from tilescout.schedules.parts import LinkedProgram

    code: Any
    origin = None
    if isinstance(program, LinkedProgram):
        parts = tuple((part, compile_program(own, part, target)) for part, own in program.parts)
        figures = in_sequence([artifact.details for _, artifact in parts], target)
        forms = (each.parameters for name, each in program.routines.items() if name != "main")
        prepared = tuple(Operand(given.name, form.shape, form.dtype, True) for given, form in forms)
        code, origin = program.routines, (program.family, b"")
    elif isinstance(program, ChipsProgram):
        parts, prepared, figures = (), (), program_figures(program, work, target)
        code = HostProgram(program.tasks, program.modules, (*work.inputs, work.output))
    else:
        parts, figures, code = (), time_program(program.module, work, target), program.module
        prepared = tuple(laid_out(program.module, work.inputs).values())
    if isinstance(program, NpuProgram):
        origin = program.family.name, cloudpickle.dumps((program.family, program.knobs))
    host, details = resolve("", 1).instructions, program.details | figures
    artifact = NpuArtifact(
        b"", work.inputs, work.output, prepared, "cpu", host.architecture, host.features, 1, details, work.outputs[1:]
    )
    del vars(artifact)["library"]
    vars(artifact).update(code=cloudpickle.dumps(code), origin=origin, parts=parts)
    return artifact


def program_figures(program: Program, work: Workload, target: Npu) -> dict[str, Any]:
    """What the model says of a program. A user's function takes the time of its parts in turn."""
    from tilescout.backends.npu.model.chips.timing import figures
    from tilescout.backends.npu.model.timing import in_sequence, time_program
    from tilescout.schedules.npu.chips.family import ChipsProgram
    from tilescout.schedules.npu.chips.kernels import Local
    from tilescout.schedules.parts import LinkedProgram

    if isinstance(program, ChipsProgram):
        shards = (each for each in program.modules if isinstance(each, Local))
        return figures(
            program.tasks, {each: time_program(program.modules[each], each.work, each.chip) for each in shards}
        )
    if isinstance(program, LinkedProgram):
        return in_sequence([program_figures(own, part, target) for part, own in program.parts], target)
    return time_program(program.module, work, target)


def _compile(code: Any) -> bytes:
    """The host runs the tensorized program itself: its loops and copies through LLVM, its unit through a C model."""
    import tvm

    from tilescout.backends.cpu import linking, toolchain
    from tilescout.backends.npu.chips_host import HostProgram
    from tilescout.backends.npu.model.statements import unit_source

    host, source = resolve("", 1), ""
    if isinstance(code, HostProgram):
        modules = list(code.modules.values())
    else:
        modules = [step.module for each in code.values() for step in each.steps] if isinstance(code, dict) else [code]
    functions = [each["main"] for each in modules]
    for function in functions:
        _require_room(function)
    # That pass lets buffers of different types share an allocation, and the unit's pointers then fail to lower.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        if isinstance(code, HostProgram):
            code, source = code.write(host)
        built = toolchain.build_for_cpu(linking.link(code, host) if isinstance(code, dict) else code, host.tvm_target())
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        unit = Path(folder, "unit.c")
        unit.write_text(unit_source(*functions) + source)
        return toolchain.link(built, host.instructions.architecture, [unit])


def _require_room(function: Any) -> None:
    for buffer in getattr(getattr(function.body, "block", None), "alloc_buffers", ()):
        if buffer.ty.storage_scope == "global" and (size := math.prod(map(int, buffer.ty.shape))) > MOST_ELEMENTS:
            raise BuildError(
                f"The host cannot run this schedule: its buffer {buffer.name} has {size:,} elements, and the limit is "
                f"{MOST_ELEMENTS:,}. `explain` and `tune` can still time it. To run it, split the workload."
            )
