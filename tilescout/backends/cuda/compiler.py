"""Compile a program into a GPU's code and its launch plan, and report the resources that it takes."""

import dataclasses
from typing import Any

from tilescout.backends.cuda import toolchain
from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda import launch_plan
from tilescout.errors import BuildError, TargetError
from tilescout.family import Program
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import evaluate
from tilescout.ops import Workload


def compile_program(program: Program, work: Workload, target: Cuda) -> Artifact:
    """Without a compiler, a target that cannot run here still gets its source, and an artifact with no code."""
    source, plan = toolchain.generate(program.module, work, target)
    image, details = b"", {}
    if compiler := toolchain.find_compiler():
        image, usage = toolchain.compile_source(compiler, source, target)
        details = _resources(plan, {each.name: each.highest for each in work.symbols}, usage, target)
    elif target.runnable:
        raise TargetError(
            'Building for a GPU needs NVRTC or nvcc. Run pip install "tilescout[cuda]", '
            "or put the CUDA toolkit on PATH or in CUDA_HOME."
        )
    prepared = tuple(Operand(name, shape, dtype, True) for name, (shape, dtype) in plan.prepared.items())
    # Only some CPUs need narrow weights, and checking them would mean reading them back from the GPU.
    inputs = tuple(dataclasses.replace(each, bounds=None) if each.dtype == "int8" else each for each in work.inputs)
    library = launch_plan.pack(plan, image)
    details = program.details | details | {"architecture": target.architecture}
    return Artifact(
        library, inputs, work.output, prepared, "cuda", host.architecture(), (), 1, details, work.outputs[1:]
    )


def _resources(
    plan: launch_plan.LaunchPlan, largest: dict[str, int], usage: dict[str, dict[str, int]], target: Cuda
) -> dict[str, Any]:
    """The figures of the call's heaviest launch, which is the one that does the arithmetic, at the largest sizes."""
    launches = []
    for launch in plan.stages["main"]:
        used = usage[launch.kernel]
        threads, shared = launch.block[0] * launch.block[1] * launch.block[2], launch.shared_bytes + used["static"]
        resident = target.resident_blocks(threads, used["registers"], shared)
        if not resident:
            raise BuildError(
                f"{threads} threads of {used['registers']} registers with {shared:,} bytes of shared memory "
                f"do not fit a multiprocessor of {target}."
            )
        launches.append(
            {
                "registers": used["registers"],
                "spill_bytes": used["spill_bytes"],
                "shared_bytes": shared,
                "occupancy": round(resident * -(-threads // WARP) * WARP / target.threads_per_multiprocessor, 3),
                "blocks": evaluate(launch.grid[0], largest) * launch.grid[1] * launch.grid[2],
                "block_threads": threads,
                "resident_blocks": resident,
            }
            | ({"serialised": True} if used["serialised"] else {})
        )
    launches = [each for each in launches if each["blocks"]]
    heaviest = max(launches, key=lambda each: (each["shared_bytes"], each["registers"]), default={})
    return heaviest | {"launches": len(launches)}
