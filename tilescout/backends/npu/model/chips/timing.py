"""When each task of several chips runs, and the figures that explain it."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tilescout.backends.npu.model.chips.tasks import Engine, Kernel, Task, TaskList
from tilescout.backends.npu.model.timing import CAUSES, LEVELS, chrome_trace

_KINDS = ("compute", "workers", "link")
# Past this many slices, a timeline joins those that follow each other closely.
_SLICES = 4000


def start_times(work: TaskList) -> dict[Task, float]:
    """An engine takes its tasks in the order in which they become ready. So transfers queue for a link."""
    followers: dict[Task, list[int]] = defaultdict(list)
    waiting, ready = [], [0.0] * len(work.tasks)
    for number, task in enumerate(work.tasks):
        before = [*(each.task for each in task.inputs), *task.after]
        waiting.append(len(before))
        for each in before:
            followers[each].append(number)
    queue = [(0.0, number) for number, count in enumerate(waiting) if not count]
    free: dict[Engine, float] = defaultdict(float)
    starts = {}
    while queue:
        time, number = heapq.heappop(queue)
        task = work.tasks[number]
        if task.engine:
            time = max(time, free[task.engine])
            free[task.engine] = time + task.seconds
        starts[task] = time
        for later in followers.get(task, ()):
            ready[later], waiting[later] = max(ready[later], time + task.seconds + task.latency), waiting[later] - 1
            if not waiting[later]:
                heapq.heappush(queue, (ready[later], later))
    return starts


def seconds(work: TaskList) -> float:
    return _end(start_times(work))


def _end(starts: Mapping[Task, float]) -> float:
    return max((start + task.seconds + task.latency for task, start in starts.items()), default=0.0)


def _idle_seconds(starts: Mapping[Task, float]) -> float:
    """When no engine works. While one link waits for another, the limit is still bandwidth."""
    idle, reached = 0.0, 0.0
    for start, length in sorted((start, task.seconds) for task, start in starts.items() if task.engine):
        idle, reached = idle + max(0.0, start - reached), max(reached, start + length)
    return idle + _end(starts) - reached


def figures(work: TaskList, kernels: Mapping[Kernel, dict[str, Any]]) -> dict[str, Any]:
    """JSON, from the figures of the kernels that run on one chip. Those that do not add up are the longest one's."""
    box, starts, cycle = work.box, start_times(work), work.box.seconds(1)
    total = _end(starts)
    cycles = max(1, math.ceil(round(total / cycle, 3)))
    held: dict[Engine, float] = defaultdict(float)
    for task in work.tasks:
        if task.engine:
            held[task.engine] += task.seconds
    busy = {kind: max((time for each, time in held.items() if each.kind == kind), default=0.0) for kind in _KINDS}
    busy["latency"] = _idle_seconds(starts)
    sends = [task.size for task in work.tasks if task.engine and task.engine.kind == "link"]
    runs = Counter(task.kernel for task in work.tasks if task.kernel in kernels)
    counted = [(kernels[kernel], count) for kernel, count in runs.items() if kernel]
    calls = sum(count * each["unit_calls"] for each, count in counted)
    padded = sum(count * each["unit_calls"] * each["padding_waste"] for each, count in counted)
    used = sum(count * each["cycles"] * each["utilisation"] for each, count in counted)
    moved = {level: sum(count * each["bytes_moved"][level] for each, count in counted) for level in LEVELS}
    longest = max(kernels.values(), key=lambda each: each["cycles"], default={})
    return {
        "cycles": cycles,
        "seconds": total or cycle,
        "chips": box.chips,
        "transfers": len(sends),
        "exposed_seconds": total - busy["compute"],
        "unit_calls": calls,
        "utilisation": used / (cycles * box.chips),
        "padding_waste": padded / calls if calls else 0.0,
        "bytes_moved": moved | {"links": sum(sends)},
        "memory": longest.get("memory", {}),
        "peak_local_bytes": longest.get("peak_local_bytes", 0),
        "stalls": longest.get("stalls", dict.fromkeys(CAUSES, 0)),
        "busy": {kind: round(time / cycle) for kind, time in busy.items()},
        "bottleneck": max(busy, key=busy.__getitem__),
    }


def timeline(work: TaskList) -> dict[str, Any]:
    """A track for each chip's grid, for its workers and for each link."""
    starts = start_times(work)
    gap = _end(starts) / 200 if sum(bool(task.engine) for task in starts) > _SLICES else -math.inf
    tracks: dict[Engine, list[tuple[str, float, float]]] = defaultdict(list)
    for task, start in starts.items():
        if task.engine:
            tracks[task.engine].append((task.name, start, start + task.seconds))
    names = {engine: _track(engine) for engine in sorted(tracks)}
    slices = [(names[engine], *each) for engine, spans in tracks.items() for each in _joined(spans, gap)]
    return chrome_trace(f"{work.box.chips} x {work.box.device} (modelled)", list(names.values()), slices, work.box)


def _track(engine: Engine) -> str:
    if engine.kind == "link":
        return f"link {engine.chip} to {engine.side}"
    return f"chip {engine.chip} {engine.kind}" + f" {engine.side}" * (engine.kind == "workers")


def _joined(spans: list[tuple[str, float, float]], gap: float) -> Iterator[tuple[str, float, float]]:
    """Each slice's name, start and length."""
    name, start, end = spans[0]
    for following in spans[1:]:
        if following[0] == name and following[1] - end <= gap:
            end = following[2]
        else:
            yield name, start, end - start
            name, start, end = following
    yield name, start, end - start
