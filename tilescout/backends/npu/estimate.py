"""Modelled times without compiling or searching, for planning a whole model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilescout.backends.npu.model.costs import cost
from tilescout.backends.npu.model.tasks import GridPass
from tilescout.backends.npu.model.timing import time_program
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs
from tilescout.ops import Workload
from tilescout.schedules.npu.family import NpuFamily
from tilescout.search.build import Choice
from tilescout.search.space import Space


@dataclass(frozen=True)
class Estimate:
    seconds: float
    family: str
    knobs: Knobs
    # How the input is laid out for the unit: "tiles" or "nc1hwc0".
    layout: str
    # The part of `seconds` that goes to passes which only lay data out.
    layout_seconds: float
    report: dict[str, Any]

    @property
    def sharding(self) -> str:
        return self.knobs["sharding"]


def estimate(
    work: Workload, target: Npu, knobs: Mapping[str, Any] | None = None, family: str | None = None
) -> Estimate:
    """The fastest of the built-in families' defaults, among those that allow the given knobs."""
    return _estimate(work, target, tuple(sorted((knobs or {}).items())), family)


def move_seconds(
    target: Npu, size: float, source: str = "dram", destination: str = "dram", operations: float = 0
) -> float:
    """One pass of `size` bytes through the grid, between "dram" and "l1", with so many vector operations in all."""
    empty = {"dram": 0.0, "l1": 0.0}
    read, written = empty | {source: size}, empty | {destination: size}
    move = GridPass(name="move", cores=target.cores, operations=operations, functions=0, read=read, written=written)
    return target.seconds(cost(move, 1, target).cycles)


@functools.lru_cache(maxsize=1024)
def _estimate(work: Workload, target: Npu, held: tuple[tuple[str, Any], ...], only: str | None) -> Estimate:
    space = Space(work, target)
    space.require_any()
    if only is not None:
        space.require_family(only)
    found, reasons = [], []
    for name, family in space.families.items():
        if only not in (None, name) or not isinstance(family, NpuFamily):
            continue
        try:
            knobs = space.exact(name, family.guess(work, target, held)).knobs
            report = time_program(family.write(work, target, knobs).mod, work, target)
        except ScheduleError as reason:
            reasons.append(f"\n  {name}: {reason}")
            continue
        layout = target.seconds(report["stalls"]["layout"])
        found.append(Estimate(report["seconds"], name, knobs, family.layout, layout, report))
    if not found:
        raise ScheduleError(f"No schedule of {work} on {target} has the knobs {dict(held)}.{''.join(reasons)}")
    return min(found, key=lambda each: each.seconds)


def placement(choice: Choice) -> dict[str, Any]:
    """A kernel's time and where its operands lie, from which the moves between kernels are planned."""
    details, knobs = choice.artifact.details, choice.candidate.knobs
    return {
        "seconds": details["seconds"],
        "layout": getattr(choice.space.families[choice.candidate.family], "layout", "tiles"),
        "layout_seconds": details["seconds"] * details["stalls"]["layout"] / details["cycles"],
        "sharding": knobs.get("sharding", "height"),
        **{name: knobs.get(name, "dram") for name in ("input_in", "out_in")},
    }
