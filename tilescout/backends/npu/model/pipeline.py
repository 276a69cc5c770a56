"""The busiest core's readers, compute engine and writer, running side by side through bounded buffers.

A task starts when its engine is free, what it reads is ready, and what it writes has a slot. A long loop reaches
a steady state within a few iterations, so its middle is extrapolated and the time to simulate does not grow with it.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tilescout.backends.npu.model.costs import TaskCost, cost
from tilescout.backends.npu.model.tasks import CircularBuffer, CoreProgram, Task, TaskLoop
from tilescout.backends.npu.target import Npu

_SHARED = ("dram", "noc")
# Iterations that are simulated before the steady state is read, beyond those that use every slot of each buffer once.
_WARM_UP = 1


@dataclass(frozen=True)
class TimelineEvent:
    engine: str
    name: str
    start: float
    cycles: float


class Pipeline:
    """Simulates a program on construction. A loop whose tasks run at most `in_full` times is not extrapolated."""

    def __init__(self, program: CoreProgram, target: Npu, *, in_full: float = 0, record: bool = False) -> None:
        self.costs: dict[Task, TaskCost] = {task: cost(task, runs, target) for task, runs in program.tasks()}
        self.events: list[TimelineEvent] | None = [] if record else None
        self._in_full = in_full
        # Every clock and counter, so that they can be extrapolated together.
        self._state: defaultdict[Any, float] = defaultdict(float)
        self._engines = list(dict.fromkeys(["compute", *(each.engine for each in self.costs.values())]))
        self._filled_by: dict[CircularBuffer, str] = {}
        self.cycles = self._state["spent", "launch"] = target.launch_cycles
        self._note("launch", "launch", 0.0, self.cycles)
        for phase in program.phases:
            self._state.update(dict.fromkeys((*self._engines, *_SHARED), self.cycles))
            self._loop(phase, 1)
            self.cycles = max(self._state[clock] for clock in (*self._engines, *_SHARED))
            self._state["spent", "writer"] += self.cycles - self._state["compute"]

    @property
    def spent(self) -> dict[str, float]:
        """The compute engine's cycles by use. They add up to `cycles`."""
        return {key[1]: value for key, value in self._state.items() if isinstance(key, tuple) and key[0] == "spent"}

    def _loop(self, loop: TaskLoop, runs: int) -> None:
        # A loop that only wraps another is one longer loop.
        count = loop.count
        while not loop.owns and len(loop.body) == 1 and isinstance(loop.body[0], TaskLoop):
            loop = loop.body[0]
            count *= loop.count
        margin = _WARM_UP + loop.period
        skipped = count - 2 * margin - 2
        if skipped <= 0 or runs * count * self._size(loop) <= self._in_full:
            self._iterate(loop, count, runs * count)
            return
        runs *= count - skipped
        self._iterate(loop, margin, runs)
        before = dict(self._state)
        self._iterate(loop, 2, runs)
        for key, now in list(self._state.items()):
            self._state[key] = now + (now - before.get(key, now)) * skipped / 2
            if key in self._engines and self._state[key] > now:
                self._note(key, f"{skipped} more iterations", now, self._state[key] - now)
        # These iterations drain the buffers, so that an engine which had run ahead waits for the slowest again.
        self._iterate(loop, margin, runs)

    def _size(self, loop: TaskLoop) -> int:
        return sum(runs for _, runs in loop.tasks()) // loop.count if self._in_full else 1

    def _iterate(self, loop: TaskLoop, count: int, runs: int) -> None:
        state = self._state
        for _ in range(count):
            for node in loop.body:
                if isinstance(node, TaskLoop):
                    self._loop(node, runs)
                else:
                    self._run(node)
            for buffer in loop.owns:
                # The slot just used goes to the back of the queue.
                for slot in range(buffer.depth - 1):
                    state[buffer, slot] = state[buffer, slot + 1]
                state[buffer, buffer.depth - 1] = state[buffer, "used"]

    def _run(self, task: Task) -> None:
        state, task_cost = self._state, self.costs[task]
        start = idle_from = state[task_cost.engine]
        cause = "writer"
        if task.writes and state[task.writes, 0] > start:
            start = state[task.writes, 0]
        for buffer in task.reads:
            if state[buffer, "ready"] > start:
                start, cause = state[buffer, "ready"], self._filled_by[buffer]
        end = start + task_cost.cycles
        if task_cost.engine == "compute":
            state["spent", cause] += start - idle_from
            for use, cycles in task_cost.spent.items():
                state["spent", use] += cycles
        else:
            for resource in _SHARED:
                if busy := task_cost.busy.get(resource):
                    # Loads queue. A store comes earlier in the program than loads that overtake it, so it only takes
                    # its share of the bandwidth from them.
                    state[resource] = (max(state[resource], start) if task.writes else state[resource]) + busy
                    end = max(end, state[resource] + task_cost.after)
        state[task_cost.engine] = end
        if task.writes:
            state[task.writes, "ready"] = max(end, state[task.writes, "ready"])
            self._filled_by[task.writes] = task_cost.cause
        for buffer in task.reads:
            state[buffer, "used"] = max(end, state[buffer, "used"])
        self._note(task_cost.engine, task.name, start, end - start)

    def _note(self, engine: str, name: str, start: float, cycles: float) -> None:
        if self.events is not None and cycles > 0:
            self.events.append(TimelineEvent(engine, name, start, cycles))
