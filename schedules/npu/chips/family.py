"""What the families for several chips share: a collective's knobs, defaults by the model, and results in pieces."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import tvm

from tilescout.backends.npu.model.chips import estimate, timing
from tilescout.backends.npu.model.chips.estimate import Method
from tilescout.backends.npu.model.chips.tasks import Data, Kernel, Region, Task, TaskList
from tilescout.backends.npu.model.chips.topology import loads
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, WorkloadT
from tilescout.ir.operand import Operand
from tilescout.schedules.npu.chips.exchange import Exchange
from tilescout.schedules.npu.family import NpuProgram

# About 4 s to list and to time.
_MOST_TRANSFERS = 2**17
# A default takes fewer chunks or pieces unless more gain this share.
_WORTHWHILE = 0.01


@dataclass(frozen=True, kw_only=True)
class ChipsProgram(NpuProgram):
    """Its module has the kernels side by side."""

    tasks: TaskList
    modules: dict[Kernel, Any]


class ChipsFamily(Family[WorkloadT, Npu], Generic[WorkloadT]):
    target = "npu"

    @abstractmethod
    def write(self, work: WorkloadT, exchange: Exchange, knobs: Knobs) -> None:
        """Add every chip's tasks."""

    @abstractmethod
    def exchanged(self, work: WorkloadT, knobs: Knobs) -> list[tuple[str, float]]:
        """Each collective of one piece, with its bytes."""

    @abstractmethod
    def dram_bytes(self, work: WorkloadT, target: Npu, knobs: Knobs) -> float:
        """What a chip holds of the operands, and its buffers."""

    @abstractmethod
    def sample(self, work: WorkloadT, target: Npu, knobs: Knobs) -> WorkloadT:
        """A small workload of the same kind, which the chips do not divide."""

    def knobs(self, work: WorkloadT, target: Npu) -> Ranges:
        return {"algorithm": estimate.ALGORITHMS, "chunks": estimate.chunk_counts(target), "directions": [2, 1]}

    def check(self, work: WorkloadT, target: Npu, knobs: Knobs) -> None:
        if knobs["algorithm"] == "direct" and knobs["directions"] == 1:
            raise ScheduleError("algorithm=direct takes the shortest route to each chip, so it needs directions=2.")
        hops = loads(target).longest / 2 if knobs["algorithm"] == "direct" else 1
        if target.chips**2 * knobs["chunks"] * knobs.get("pieces", 1) * hops > _MOST_TRANSFERS:
            raise ScheduleError("There are too many transfers to list. Use fewer chunks or pieces, or algorithm=ring.")
        if (needed := round(self.dram_bytes(work, target, knobs))) > target.dram_bytes:
            raise ScheduleError(
                f"The schedule overflows DRAM: it needs {needed} bytes on each chip, and {target.dram_bytes} are "
                "available. Use more pieces, fewer buffers or more chips."
            )

    def default(self, work: WorkloadT, target: Npu) -> Knobs:
        return dict(self.guess(work, target))

    def complete(self, work: WorkloadT, target: Npu, given: Knobs) -> Knobs | None:
        return dict(self.guess(work, target, tuple(sorted(given.items())))) if given else None

    @functools.lru_cache(maxsize=256)  # noqa: B019  (families live as long as the process)
    def guess(self, work: WorkloadT, target: Npu, held: tuple[tuple[str, Any], ...] = ()) -> Knobs:
        """The fastest of the options, with `held` knobs fixed. If none fits, the first, which `check` refuses."""
        ranges = self.knobs(work, target)
        ranges |= {"out_in": ["dram"]} if "out_in" in ranges else {}
        ranges |= {name: [value] for name, value in held}
        best, least = {name: values[0] for name, values in ranges.items()}, float("inf")
        for knobs in self._options(work, target, ranges):
            if (seconds := self.estimate(work, target, knobs)) < least * (1 - _WORTHWHILE):
                best, least = knobs, seconds
        return best

    def estimate(self, work: WorkloadT, target: Npu, knobs: Knobs) -> float:
        return _seconds(self, work, target, tuple(sorted(knobs.items())))

    def priority(self, work: WorkloadT, target: Npu) -> float:
        return 2.5

    def tasks(self, work: WorkloadT, target: Npu, knobs: Knobs) -> TaskList:
        tasks = TaskList(target, work.output)
        self.write(work, Exchange(tasks, _method(knobs)), knobs)
        return tasks

    def schedule(self, work: WorkloadT, target: Npu, knobs: Knobs) -> Program:
        tasks = self.tasks(work, target, knobs)
        names = {task.kernel: task.name for task in tasks.tasks if task.kernel}
        modules = {kernel: kernel() for kernel in names}
        functions = {f"{names[kernel]}_{number}": modules[kernel]["main"] for number, kernel in enumerate(names)}
        module = tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})
        # The kernels alone do not tell one list of transfers from another.
        module = module.with_attr("tilescout.transfers", f"{self.name} {work} {sorted(knobs.items())}")
        return ChipsProgram(module, schedule=None, family=self, knobs=knobs, tasks=tasks, modules=modules)

    def _options(self, work: WorkloadT, target: Npu, ranges: Ranges) -> Iterator[Knobs]:
        """Each choice of the family's own knobs, at the greatest depth that fits, with the collective that suits it."""
        own = {name: values for name, values in ranges.items() if name not in (*Method._fields, "depth")}
        inner: Ranges = {x: ranges[x] for x in ("depth", "directions", "chunks", "algorithm") if x in ranges}
        for outer in _points(own):
            legal = [each for chosen in _points(inner) if self._fits(work, target, each := outer | chosen)]
            legal = [each for each in legal if each.get("depth") == legal[-1].get("depth")]
            legal = [each for each in legal if each["directions"] == legal[0]["directions"]]
            sizes = self.exchanged(work, legal[0]) if legal else []
            times = [sum(estimate.seconds(target, *size, _method(each)) for size in sizes) for each in legal]
            yield from [
                each for each, time in zip(legal, times, strict=True) if time <= min(times) * (1 + _WORTHWHILE)
            ][:1]

    def _fits(self, work: WorkloadT, target: Npu, knobs: Knobs) -> bool:
        try:
            self.check(work, target, knobs)
        except ScheduleError:
            return False
        return True


class ShardedFamily(ChipsFamily[WorkloadT], Generic[WorkloadT]):
    """Operands start on the chips that use them. The result ends on every chip, or with out_in=shards in shards."""

    several_chips = True

    def knobs(self, work: WorkloadT, target: Npu) -> Ranges:
        return super().knobs(work, target) | {"depth": [1, 2, 3], "out_in": ["dram", "shards"]}


def piece_counts(target: Npu, most: int) -> list[int]:
    return [each for each in estimate.chunk_counts(target) if each == 1 or each <= min(most, 8)]


def deliver(exchange: Exchange, shards: Sequence[Data | None], regions: Sequence[Region], knobs: Knobs) -> list[Task]:
    """Make the chips' shards these regions of the result. The tasks that end it are returned."""
    copies = exchange.all_gather(shards) if knobs["out_in"] == "dram" and any(shards) else [list(shards)]
    exchange.tasks.results += [(data, region) for data, region in zip(copies[-1], regions, strict=True) if data]
    return [each.task for held in copies for each in held if each]


def freed(ends: Sequence[Sequence[Task]], depth: int) -> Sequence[Task]:
    """What the next piece waits for: the end of the one whose buffer it takes."""
    return ends[-depth] if len(ends) >= depth else ()


def whole(operand: Operand) -> Region:
    return tuple(map(range, operand.shape))


def _points(ranges: Ranges) -> Iterator[Knobs]:
    return (dict(zip(ranges, values, strict=True)) for values in itertools.product(*ranges.values()))


def _method(knobs: Knobs) -> Method:
    return Method(*(knobs[name] for name in Method._fields))


@functools.lru_cache(maxsize=1024)
def _seconds(family: ChipsFamily[Any], work: Any, target: Npu, knobs: tuple[tuple[str, Any], ...]) -> float:
    return timing.seconds(family.tasks(work, target, dict(knobs)))
