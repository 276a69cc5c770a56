"""Compile a program into a shared library for a CPU."""

from tilescout.backends.cpu import toolchain
from tilescout.backends.cpu.target import Cpu
from tilescout.deploy.artifact import Artifact
from tilescout.family import Program
from tilescout.ir.routine import laid_out
from tilescout.ops import Workload


def compile_program(program: Program, work: Workload, target: Cpu) -> Artifact:
    instructions = target.instructions
    built = toolchain.build_for_cpu(program.module, target.tvm_target())
    code = toolchain.object_code(built)
    library = toolchain.link(code, instructions.architecture)
    return Artifact(
        library,
        work.inputs,
        work.output,
        tuple(laid_out(program.module, work.inputs).values()),
        "cpu",
        instructions.architecture,
        target.features_of(built),
        target.threads,
        program.details,
        work.outputs[1:],
        object_code=code,
    )
