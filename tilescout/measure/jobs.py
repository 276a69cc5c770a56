"""The functions that run inside workers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target, backend_of
from tilescout.deploy.artifact import Artifact
from tilescout.family import Family, Knobs
from tilescout.measure import user_code
from tilescout.measure.imports import hide_from_tvm
from tilescout.measure.runner import Leader, Measurement, Runner
from tilescout.ops import Workload


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    program: str
    trace: Any


_runner: Runner | None = None


def load_compiler(target: Target, overlapping: bool) -> None:
    if overlapping:
        # Builders fill every core, and the runner must not wait for one between its launches.
        os.nice(5)
    # It takes up to a second, and TVM wants it only for arrays, which a builder never has.
    hide_from_tvm("ml_dtypes")
    import tilescout.backends.compiler  # noqa: F401

    backend_of(target).compiler()
    backend_of(target).load_families()


def build(family: Family[Any, Any], work: Workload, target: Target, knobs: Knobs, intrinsics: dict[str, str]) -> Built:
    from tilescout.backends.compiler import compile_program, program_hash, write_program

    user_code.register(intrinsics)
    program = write_program(family, work, target, knobs)
    return Built(compile_program(program, work, target), program_hash(program), program.trace)


def set_up(
    make_runner: Callable[[Workload, Any], Runner] | None, work: Workload, target: Target, footprint: int = 0
) -> None:
    global _runner
    _runner = None  # frees the last workload's arrays before the next one's are made
    # It is most of a runner's start, and arrays of its types reach the runtime as their bits.
    hide_from_tvm("ml_dtypes", ("tvm_ffi",))
    _runner = (make_runner or backend_of(target).runner_class())(work, target)
    _runner.footprint = footprint
    _runner.warm_up()


def measure(artifact: Artifact, error_growth: float, leader: Leader | None) -> Measurement:
    assert _runner is not None
    return _runner.measure(artifact, error_growth, leader)
