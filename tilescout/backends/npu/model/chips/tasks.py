"""What each chip does, and what it sends. The model times this list, and the host runs the same one.

A task's result lies on one chip, and a task reads only what lies on its own, so data reaches a chip only by transfers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilescout.backends.npu.model.chips import costs
from tilescout.backends.npu.model.chips.topology import route
from tilescout.backends.npu.target import Npu
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand

# A range along each axis of an array.
Region = tuple[range, ...]
# Gives an IRModule whose `main` takes a task's inputs and then its result. Equal ones give the same module.
Kernel = Callable[[], Any]


class Engine(NamedTuple):
    """It does one task at a time."""

    chip: int
    # "compute", "workers" or "link".
    kind: str
    # The neighbour that a link leads to, or the direction that workers serve.
    side: int = 0


class Data(NamedTuple):
    """Bytes of a task's result."""

    task: "Task"
    start: int
    size: int

    @property
    def chip(self) -> int:
        return self.task.chip

    def part(self, span: range) -> "Data":
        return Data(self.task, self.start + span.start, len(span))


@dataclass(eq=False, slots=True)
class Task:
    """Its result is its kernel's, or a region of an array, or else its inputs end to end."""

    name: str
    chip: int
    size: int
    inputs: Sequence[Data] = ()
    # What it waits for beside its inputs.
    after: Sequence["Task"] = ()
    engine: Engine | None = None
    # How long it holds its engine, and how much later its result can be used.
    seconds: float = 0.0
    latency: float = 0.0
    kernel: Kernel | None = None
    # The array is its one input, or without one the workload's operand of that name.
    array: Operand | None = None
    region: Region = ()


class TaskList:
    """In an order in which each task follows those that it waits for."""

    def __init__(self, box: Npu, output: Operand) -> None:
        self.box, self.output = box, output
        self.tasks: list[Task] = []
        # The data that the caller gets, each with its region of the output. The rest of the output is zero.
        self.results: list[tuple[Data, Region]] = []

    def load(self, chip: int, operand: Operand, region: Region) -> Data:
        """The part of an operand that lies on a chip from the start."""
        return self._add(Task("load", chip, region_bytes(operand, region), array=operand, region=region))

    def cut(self, data: Data, array: Operand, region: Region) -> Data:
        """A region of data that has this array's shape. Transfers address it where it lies, so this takes no time."""
        return self._add(Task("cut", data.chip, region_bytes(array, region), [data], array=array, region=region))

    def join(self, parts: Sequence[Data]) -> Data:
        """Chunks that have arrived side by side."""
        if len(parts) == 1:
            return parts[0]
        return self._add(Task("join", _chip_of(parts), sum(each.size for each in parts), parts))

    def start(self, after: Sequence[Task]) -> Task:
        """A collective's launch and barrier."""
        return self._add(Task("launch", 0, 0, after=after, latency=costs.start_seconds(self.box))).task

    def copy(self, data: Data, side: int, after: Sequence[Task]) -> Data:
        engine, seconds = Engine(data.chip, "workers", side), costs.copy_seconds(self.box, data.size)
        return self._add(Task("copy", data.chip, data.size, [data], after, engine, seconds))

    def send(self, data: Data, destination: int, looped: bool, after: Sequence[Task] = ()) -> Data:
        """A transfer over each link of the route."""
        seconds, hop = costs.link_seconds(self.box, data.size, looped), self.box.hop_seconds
        for chip in route(self.box, data.chip, destination):
            data = self._add(
                Task("send", chip, data.size, [data], after, Engine(data.chip, "link", chip), seconds, hop)
            )
        return data

    def run(
        self,
        name: str,
        kernel: Kernel,
        inputs: Sequence[Data],
        size: int,
        seconds: float,
        side: int | None = None,
        after: Sequence[Task] = (),
    ) -> Data:
        """On the chip's grid, or with a `side` on the few cores that serve the links in that direction."""
        chip = _chip_of(inputs)
        engine = Engine(chip, "compute") if side is None else Engine(chip, "workers", side)
        return self._add(Task(name, chip, size, inputs, after, engine, seconds, kernel=kernel))

    def _add(self, task: Task) -> Data:
        self.tasks.append(task)
        return Data(task, 0, task.size)


def region_bytes(array: Operand, region: Region) -> int:
    return math.prod(map(len, region)) * numpy_type(array.dtype).itemsize


def _chip_of(inputs: Sequence[Data]) -> int:
    [chip] = {each.chip for each in inputs}
    return chip
