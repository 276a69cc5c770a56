"""The CPU's way to compile and measure."""

from tilescout.backends.cpu.target import Cpu
from tilescout.deploy.artifact import Artifact
from tilescout.measure.rig import Rig
from tilescout.ops import Workload
from tilescout.space import Program

__all__ = ["Rig", "compile_program"]


def compile_program(program: Program, work: Workload, target: Cpu) -> Artifact:
    # Imported here because the worker that times kernels needs this module, and should not load the compiler.
    from tilescout.backends.cpu import toolchain

    instructions = target.instructions
    library = toolchain.link(toolchain.build_for_cpu(program.module, target.tvm_target()), instructions.architecture)
    return Artifact(
        library,
        work.inputs,
        work.output,
        toolchain.prepared_operands(program.module, work),
        "cpu",
        instructions.architecture,
        instructions.features,
        target.threads,
        program.details,
    )
