"""CPU kernels as object files of TVM's packed functions, for another program to link."""

from collections.abc import Mapping
from pathlib import Path

import tvm

from tilescout.backends.cpu import toolchain
from tilescout.backends.cpu.target import Cpu
from tilescout.family import Program
from tilescout.ops import Workload


def objects(programs: Mapping[str, tuple[Workload, Program]], target: Cpu) -> list[bytes]:
    """See `Backend.objects`. Each function is a stub in pooled_entry.c, which calls the kernel on our thread pool."""
    built, exports = [], []
    for name, (work, program) in programs.items():
        symbols = {"main": name} | {
            f"prepare_{each.name}": f"{name}_prepare{at}" for at, each in enumerate(work.inputs)
        }
        functions = {symbols[key.name_hint]: each for key, each in program.module.functions.items()}
        renamed = {f"{key}_body": each.with_attr("global_symbol", f"{key}_body") for key, each in functions.items()}
        built.append(toolchain.object_code(toolchain.build_for_cpu(tvm.IRModule(renamed), target.tvm_target())))
        exports += [f"EXPORT({symbol})" for symbol in functions]
    sources = [Path(__file__).with_name(each).read_text() for each in ("thread_pool.c", "pooled_entry.c")]
    source = "\n".join([f"#define THREADS {target.threads}", *sources, *exports])
    return [*built, toolchain.compile_object(source, target.instructions.architecture)]
