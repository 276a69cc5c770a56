"""A program's modelled time, and the figures that explain it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tilescout.backends.npu.model.costs import moved_bytes
from tilescout.backends.npu.model.pipeline import Pipeline
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.model.tasks import CoreProgram, UnitCalls
from tilescout.backends.npu.target import Npu
from tilescout.ops import Workload

LEVELS = ("dram", "noc", "l1", "accumulator")
CAUSES = ("launch", "dram", "noc", "writer", "l1", "accumulator", "fill", "vector", "layout")
# A timeline has about this many slices before the middles of loops are summarised.
_SLICES = 4000


def time_program(module: Any, work: Workload, target: Npu) -> dict[str, Any]:
    """Raises ScheduleError if the program overflows a memory."""
    program = read(module["main"], work, target)
    for memory, needed in program.memory().items():
        target.require_room(memory, needed)
    return figures(program, work, target)


def figures(program: CoreProgram, work: Workload, target: Npu) -> dict[str, Any]:
    """JSON. docs/npu.md describes each key."""
    pipeline, memory = Pipeline(program, target), program.memory()
    spent, cycles = pipeline.spent, max(1, math.ceil(round(pipeline.cycles, 3)))
    calls = [task for task, _ in program.tasks() if isinstance(task, UnitCalls)]
    issued = sum(2 * task.total * task.unit.m * task.unit.n * task.unit.k for task in calls)
    useful = min(1.0, work.flops / issued) if issued else 0.0
    # SCALE-Sim reports the number of a systolic array's last cycle, counting from 0.
    unit_cycles = round(spent.get("compute", 0) + spent.get("fill", 0)) - any(task.folds for task in calls)

    moved: dict[str, float] = defaultdict(float)
    busy: dict[str, float] = defaultdict(float, launch=target.launch_cycles)
    for task, runs in program.tasks():
        for level, size in moved_bytes(task).items():
            moved[level] += size
        for resource, each in pipeline.costs[task].busy.items():
            busy[resource] += runs * each
    # An engine that is always transferring is limited by whatever its transfers mostly wait for.
    busiest = {name.rpartition(": ")[2]: round(each) for name, each in sorted(busy.items(), key=lambda item: item[1])}
    return {
        "cycles": cycles,
        "seconds": target.seconds(cycles),
        "unit_calls": sum(task.total for task in calls),
        "unit_cycles": unit_cycles,
        "utilisation": useful * sum(task.total * task.unit.call_cycles for task in calls) / (cycles * target.cores),
        "padding_waste": 1 - useful if issued else 0.0,
        "cores": max((task.cores for task, _ in program.tasks() if task in calls or not calls), default=0),
        "waves": max((task.waves for task in calls), default=0),
        "k_blocks": max((task.k_blocks for task in calls), default=0),
        "bytes_moved": {level: round(moved[level]) for level in LEVELS},
        "peak_local_bytes": sum(memory.values()),
        "memory": {
            name: {"needed": size, "available": getattr(target, f"{name}_bytes")} for name, size in memory.items()
        },
        "stalls": {cause: round(spent.get(cause, 0)) for cause in CAUSES},
        "busy": busiest,
        "bottleneck": max(busiest, key=lambda name: (busiest[name], name == "compute")),
    }


def in_sequence(parts: list[dict[str, Any]], target: Npu) -> dict[str, Any]:
    """The figures of programs that run one after another. What does not add up is that of the longest."""
    whole = dict(max(parts, key=lambda each: each["cycles"]))
    whole |= {name: sum(each[name] for each in parts) for name in ("cycles", "unit_calls", "unit_cycles")}
    for name in ("bytes_moved", "stalls", "busy"):
        keys = dict.fromkeys(key for each in parts for key in each[name])
        whole[name] = {key: sum(each[name].get(key, 0) for each in parts) for key in keys}
    return whole | {
        "seconds": target.seconds(whole["cycles"]),
        "utilisation": sum(each["utilisation"] * each["cycles"] for each in parts) / whole["cycles"],
        "peak_local_bytes": max(each["peak_local_bytes"] for each in parts),
    }


def timeline(program: CoreProgram, target: Npu) -> dict[str, Any]:
    """The busiest core."""
    events = Pipeline(program, target, in_full=_SLICES, record=True).events or []
    slices = [(each.engine, each.name, target.seconds(each.start), target.seconds(each.cycles)) for each in events]
    tracks = ("reader 0", "reader 1", "compute", "writer", "launch")
    return chrome_trace(f"{target.device}, busiest core (modelled)", tracks, slices, target)


def chrome_trace(
    title: str, tracks: Sequence[str], slices: Iterable[tuple[str, str, float, float]], target: Npu
) -> dict[str, Any]:
    """Chrome's format, which Perfetto opens. A slice is a track, a name, a start and a length, in seconds."""
    numbers = {name: number for number, name in enumerate(tracks, 1)}
    labels = [{"name": "process_name", "tid": 0, "args": {"name": title}}]
    labels += [{"name": "thread_name", "tid": number, "args": {"name": name}} for name, number in numbers.items()]
    # In whole nanoseconds, or Perfetto's own rounding makes neighbours overlap.
    events = [
        {
            "name": name,
            "ph": "X",
            "pid": 1,
            "tid": numbers[track],
            "ts": round(start * 1e9) / 1000,
            "dur": (round((start + seconds) * 1e9) - round(start * 1e9)) / 1000,
            "args": {"cycles": round(seconds / target.seconds(1))},
        }
        for track, name, start, seconds in slices
        if seconds
    ]
    return {"traceEvents": [*(label | {"ph": "M", "pid": 1} for label in labels), *events], "displayTimeUnit": "ns"}
