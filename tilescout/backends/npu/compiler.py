"""Time a program with the NPU's model, and compile it for the host, which simulates it."""

import functools
import math
import tempfile
from pathlib import Path

import cloudpickle

from tilescout.backends.cpu.target import resolve
from tilescout.backends.npu.target import Npu
from tilescout.deploy.artifact import Artifact
from tilescout.errors import BuildError
from tilescout.family import Program
from tilescout.ops import Workload
from tilescout.ops.fields import MOST_ELEMENTS


class NpuArtifact(Artifact):
    """Most candidates are only timed, so the library is compiled when something first asks for it."""

    module_json: str
    # The family's name, and the family with its knobs as a pickle, if they can be applied to a smaller workload.
    origin: tuple[str, bytes] | None

    @functools.cached_property
    def library(self) -> bytes:
        return _compile(self.module_json)


def compile_program(program: Program, work: Workload, target: Npu) -> Artifact:
    # Imported here because the runner needs this module, and often does not need the compiler.
    import tvm

    from tilescout.backends.cpu.toolchain import prepared_operands
    from tilescout.backends.npu.model.timing import time_program
    from tilescout.schedules.npu.family import NpuProgram

    host = resolve("", 1).instructions
    details = program.details | time_program(program.module, work, target)
    prepared = prepared_operands(program.module, work)
    artifact = NpuArtifact(b"", work.inputs, work.output, prepared, "cpu", host.architecture, host.features, 1, details)
    own = isinstance(program, NpuProgram) and (program.family.name, cloudpickle.dumps((program.family, program.knobs)))
    del vars(artifact)["library"]
    vars(artifact).update(module_json=tvm.ir.save_json(program.module), origin=own or None)
    return artifact


def _compile(module_json: str) -> bytes:
    """The host runs the tensorized program itself: its loops and copies through LLVM, its unit through a C model."""
    import tvm

    from tilescout.backends.cpu import toolchain
    from tilescout.backends.npu.model.statements import unit_source

    module, host = tvm.ir.load_json(module_json), resolve("", 1)
    for buffer in getattr(getattr(module["main"].body, "block", None), "alloc_buffers", ()):
        if buffer.ty.storage_scope == "global" and (size := math.prod(map(int, buffer.ty.shape))) > MOST_ELEMENTS:
            raise BuildError(
                f"The host cannot run this schedule: its buffer {buffer.name} has {size:,} elements, and the limit is "
                f"{MOST_ELEMENTS:,}. `explain` and `tune` can still time it. To run it, split the workload."
            )
    # That pass lets buffers of different types share an allocation, and the unit's pointers then fail to lower.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        built = toolchain.build_for_cpu(module, host.tvm_target())
    with tempfile.TemporaryDirectory(prefix="tilescout-") as folder:
        unit = Path(folder, "unit.c")
        unit.write_text(unit_source(module["main"]))
        return toolchain.link(built, host.instructions.architecture, [unit])
