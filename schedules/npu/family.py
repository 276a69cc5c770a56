"""What the NPU's families share: the knobs of a blocked GEMM, their limits, and defaults from an analytic estimate."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from tilescout.backends.npu.model.arrays import larger, rounded_up, smaller
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, WorkloadT
from tilescout.intrinsics.npu import unit_type
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import TYPES
from tilescout.schedules.npu.blocking import NpuBlocking, tiles_of
from tilescout.schedules.npu.stages import GemmShape

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# A default is a coordinate descent, from a short and a long block of k. Knobs that interact move as a group.
_FIRST_K_BLOCKS = (1, 8)
_BLOCKS = ("m_block", "n_block", "sharding", "sums")
_DESCENT = (("depth",), _BLOCKS, ("k_block",), ("order", "out_depth"), _BLOCKS, ("k_block",))
_MEMORIES = ["dram", "l1"]


@dataclass(frozen=True, kw_only=True)
class NpuProgram(Program):
    """Keeps its family and knobs, so that they can be checked on a smaller workload."""

    schedule: Any
    family: Family[Any, Npu]
    knobs: Knobs


class NpuFamily(Family[WorkloadT, Npu], Generic[WorkloadT]):
    target = "npu"
    # How a family's input is laid out for the unit.
    layout = "tiles"

    @abstractmethod
    def shapes(self, work: WorkloadT, target: Npu) -> list[GemmShape]:
        """The batched GEMMs that the workload is lowered to."""

    @abstractmethod
    def write(self, work: WorkloadT, target: Npu, knobs: Knobs) -> Any:
        """The `tvm.s_tir.Schedule`."""

    @abstractmethod
    def sample(self, work: WorkloadT, target: Npu, knobs: Knobs) -> WorkloadT:
        """A small workload of the same kind, with more than one block along each axis that has them."""

    @abstractmethod
    def resident(self, work: WorkloadT, target: Npu, knobs: Knobs) -> dict[str, float]:
        """The buffers that the knobs shard over L1, with their bytes."""

    def plans(self, work: WorkloadT, target: Npu, knobs: Knobs) -> list[NpuBlocking]:
        unit = target.unit(unit_type(work))
        shapes = self.shapes(work, target)
        return [NpuBlocking.of(target, unit, shape, clipped(knobs, tiles_of(shape, unit))) for shape in shapes]

    def l1_bytes(self, work: WorkloadT, plans: list[NpuBlocking]) -> int:
        return larger(*(plan.l1_bytes for plan in plans))

    def knobs(self, work: WorkloadT, target: Npu) -> Ranges:
        unit = target.unit(unit_type(work))
        if work.flops == 0:
            raise ScheduleError("there is nothing to multiply.")
        tiles = [tiles_of(shape, unit) for shape in self.shapes(work, target)]
        return {
            "m_block": _sizes(max(each.m for each in tiles), (target.rows, target.cores)),
            "n_block": _sizes(max(each.n for each in tiles), (target.columns, target.cores)),
            "k_block": _sizes(max(each.k for each in tiles), ()),
            "order": ["output", "weight", "input"],
            "depth": [1, 2, 3, 4],
            "out_depth": [1, 2],
            "sums": ["accumulator", "l1"],
            "sharding": ["block", "height", "width"] if target.cores > 1 else ["block"],
            "multicast": [1, 0] if target.cores > 1 else [1],
            "input_in": _MEMORIES,
            "weight_in": _MEMORIES,
            "out_in": _MEMORIES,
            "edges": ["mask", "pad"],
        }

    def check(self, work: WorkloadT, target: Npu, knobs: Knobs) -> None:
        for memory, needed in self.memory(work, target, knobs).items():
            target.require_room(memory, needed)

    def memory(self, work: WorkloadT, target: Npu, knobs: Knobs) -> dict[str, int]:
        """The bytes that one core needs, without writing the program."""
        plans = self.plans(work, target, knobs)
        shards = sum(rounded_up(size / target.cores) for size in self.resident(work, target, knobs).values())
        others = [{"accumulator": plan.accumulator_bytes} | plan.staged_bytes for plan in plans]
        most = {name: larger(*(each[name] for each in others)) for name in others[0]}
        return {"l1": self.l1_bytes(work, plans) + shards} | most

    def default(self, work: WorkloadT, target: Npu) -> Knobs:
        return dict(self.guess(work, target))

    def complete(self, work: WorkloadT, target: Npu, given: Knobs) -> Knobs | None:
        return dict(self.guess(work, target, tuple(sorted(given.items())))) if given else None

    @functools.lru_cache(maxsize=256)  # noqa: B019  (families live as long as the process)
    def guess(self, work: WorkloadT, target: Npu, held: tuple[tuple[str, Any], ...] = ()) -> Knobs:
        """The knobs that the estimate favours, with `held` ones fixed. If nothing fits, the smallest."""
        ranges = self.knobs(work, target) | {name: [value] for name, value in held}
        rough: Callable[[Any], Any] = functools.cache(
            lambda values: self._rough(work, target, dict(zip(ranges, values, strict=True)))
        )
        found = []
        for first in _FIRST_K_BLOCKS:
            length = max([ranges["k_block"][0], *(size for size in ranges["k_block"] if size <= first)])
            best = {name: values[0] for name, values in ranges.items()} | {"k_block": length}
            for group in _DESCENT:
                choices = [ranges[name] if name in group else [best[name]] for name in ranges]
                best = dict(zip(ranges, min(itertools.product(*choices), key=rough), strict=True))
            found.append(tuple(best.values()))
        return dict(zip(ranges, min(found, key=rough), strict=True))

    def features(self, work: WorkloadT, target: Npu, knobs: Knobs) -> dict[str, float]:
        plans, memory = self.plans(work, target, knobs), self.memory(work, target, knobs)
        ideal = sum(math.prod(vars(plan.tiles).values()) * plan.unit.call_cycles for plan in plans) / target.cores
        busy = [self._busy(plan, knobs) for plan in plans]
        return {f"{name}_over_ideal": sum(each[name] for each in busy) / ideal for name in busy[0]} | {
            "rough_over_ideal": self._rough(work, target, knobs)[1] / ideal,
            "l1_share": memory["l1"] / target.l1_bytes,
            "accumulator_share": memory["accumulator"] / target.accumulator_bytes,
            "core_share": math.prod(plans[0].cores) / target.cores,
            "waves": math.prod(plans[0].waves),
            "k_steps": plans[0].blocks.k,
        }

    def priority(self, work: WorkloadT, target: Npu) -> float:
        return 1

    def schedule(self, work: WorkloadT, target: Npu, knobs: Knobs) -> Program:
        schedule = self.write(work, target, knobs)
        return NpuProgram(schedule.mod, schedule=schedule, family=self, knobs=knobs)

    def _busy(self, plan: NpuBlocking, knobs: Knobs) -> dict[str, float]:
        return plan.rough_cycles(knobs["input_in"] == "dram", knobs["weight_in"] == "dram")

    def _rough(self, work: WorkloadT, target: Npu, knobs: Knobs) -> tuple[float, float]:
        """By how much the memories overflow, and then the cycles."""
        over = sum(
            max(0, size - getattr(target, f"{name}_bytes")) for name, size in self.memory(work, target, knobs).items()
        )
        cycles = 0.0
        for plan in self.plans(work, target, knobs):
            busy = self._busy(plan, knobs)
            loading = busy["latency"] + max(busy["dram"], busy["noc"])
            working = max(busy["compute"], busy["l1"]) + target.l1_contention * min(busy["compute"], busy["l1"])
            waves = math.prod(plan.waves)
            stored = plan.shape.batches * plan.shape.m * plan.shape.n * TYPES[work.out_dtype].bytes
            writing = stored / target.dram_bytes_per_cycle / target.write_efficiency * (knobs["out_in"] == "dram")
            # Nothing hides the first load or the last store.
            hidden = 0 if plan.depth == 1 else 1 - 1 / (waves * plan.blocks.k)
            working += writing / (waves if plan.out_depth > 1 else 1)
            cycles += max(max(loading, working) + (1 - hidden) * min(loading, working), busy["dram"] + writing)
        return over, cycles


def beyond_one_block(size: int, block: int) -> int:
    """A size of one block and a ragged second one, unless `size` is smaller."""
    return min(size, block + 1 + min(block // 2, 40))


def _sizes(tiles: int, shares: tuple[int, ...]) -> list[int]:
    """Round sizes, and those that divide the tiles evenly among the cores."""
    even = {ceil_div(tiles, cores * waves) for cores in (1, *shares) for waves in (1, 2)}
    return sorted(size for size in {*_SIZES, *even} if size <= min(tiles, _SIZES[-1]))


def clipped(knobs: Knobs, tiles: GemmShape) -> Knobs:
    return knobs | {f"{side}_block": smaller(knobs[f"{side}_block"], getattr(tiles, side)) for side in "mnk"}
