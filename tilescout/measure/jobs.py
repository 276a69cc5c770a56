"""The functions that run inside workers."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target
from tilescout.deploy.artifact import Artifact
from tilescout.measure import backend, user_code
from tilescout.measure.imports import hide_from_tvm
from tilescout.measure.rig import Leader, Measurement, Rig
from tilescout.ops import Workload
from tilescout.space import Family, Knobs


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    program: str
    trace: Any


_rig: Rig | None = None


def load_compiler(target: Target, overlapping: bool) -> None:
    if overlapping:
        # Builders fill every core, and the runner must not wait for one between its launches.
        os.nice(5)
    # It takes up to a second, and TVM wants it only for arrays, which a builder never has.
    hide_from_tvm("ml_dtypes")
    for module in ("measure.program", "backends.cpu.toolchain", f"schedules.{target.kind}"):
        importlib.import_module(f"tilescout.{module}")


def build(family: Family[Any, Any], work: Workload, target: Target, knobs: Knobs, intrinsics: dict[str, str]) -> Built:
    from tilescout.measure.program import compile_program, program_hash, write_program

    user_code.register(intrinsics)
    program = write_program(family, work, target, knobs)
    return Built(compile_program(program, work, target), program_hash(program), program.trace)


def set_up(make_rig: Callable[[Workload, Any], Rig] | None, work: Workload, target: Target) -> None:
    global _rig
    _rig = None  # frees the last workload's arrays before the next one's are made
    _rig = (make_rig or backend(target).Rig)(work, target)
    _rig.warm_up()


def measure(artifact: Artifact, error_growth: float, leader: Leader | None) -> Measurement:
    assert _rig is not None
    return _rig.measure(artifact, error_growth, leader)
