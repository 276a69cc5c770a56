"""The family `flash`: its knobs, and the default that the estimate favours."""

import functools
import heapq
import math
from typing import Any

import numpy as np

from tilescout.backends.npu.model.pipeline import Pipeline
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.model.uneven import MOST_POINTS
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.ir.builder import ceil_div
from tilescout.ops import Attention
from tilescout.schedules.npu.family import NpuProgram, beyond_one_block
from tilescout.schedules.npu.flash import estimate, program
from tilescout.schedules.npu.flash.plan import FlashPlan

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_LONGEST_CHUNK, _MOST_SHARERS = 1024, 16
_PLAN_KNOBS = ("q_chunk", "k_chunk", "sharers", "splits", "depth", "overlap")
_PLACED = {"q": "input_in", "k": "weight_in", "v": "weight_in", "out": "out_in"}
# The plans with the lowest bounds are estimated, and the best of those timed, until no other can gain this share.
_MOST_ESTIMATED, _MOST_TIMED, _WORTHWHILE = 96, 48, 0.005


@register
class NpuFlashAttention(Family[Attention, Npu]):
    """A core keeps a chunk of queries, and streams past it the chunks of keys and values that they see."""

    name = "flash"
    op = "attention"
    target = "npu"

    def knobs(self, work: Attention, target: Npu) -> Ranges:
        unit, rows = target.unit(work.dtype), work.group * work.q_len
        key_tile = math.lcm(unit.n, unit.k)
        ranges: Ranges = {
            "q_chunk": _chunks(rows, unit.m),
            "k_chunk": _chunks(work.kv_len, key_tile),
            "sharers": _counts(min(target.cores, _MOST_SHARERS, ceil_div(rows, unit.m))),
            "splits": _counts(min(target.cores, ceil_div(work.kv_len, key_tile))),
            "depth": [1, 2, 3],
            "overlap": [1, 0],
            "sharding": ["height"],
        }
        return ranges | {knob: ["dram", "l1"] for knob in _PLACED.values()}

    def check(self, work: Attention, target: Npu, knobs: Knobs) -> None:
        target.require_room("l1", self.memory(work, target, knobs)["l1"])
        if not _countable(_plan(work, target, knobs)):
            raise ScheduleError(
                "There are too many chunks for the model to count. Use a larger q_chunk or fewer splits."
            )

    def memory(self, work: Attention, target: Npu, knobs: Knobs) -> dict[str, Any]:
        """The bytes that one core needs, without writing the program."""
        placed = (each for each in (*work.inputs, work.output) if each.name in _resident(knobs))
        return {"l1": _plan(work, target, knobs).l1_bytes + sum(ceil_div(each.bytes, target.cores) for each in placed)}

    def default(self, work: Attention, target: Npu) -> Knobs:
        return dict(self.guess(work, target))

    def complete(self, work: Attention, target: Npu, given: Knobs) -> Knobs | None:
        return dict(self.guess(work, target, tuple(sorted(given.items())))) if given else None

    @functools.lru_cache(maxsize=256)  # noqa: B019  (families live as long as the process)
    def guess(self, work: Attention, target: Npu, held: tuple[tuple[str, Any], ...] = ()) -> Knobs:
        """The fastest of all the plans that fit, with `held` knobs fixed. If none does, the smallest."""
        ranges = self.knobs(work, target) | {name: [value] for name, value in held}
        first = {name: values[0] for name, values in ranges.items()}
        every = first | dict(zip(_PLAN_KNOBS, np.ix_(*(ranges[name] for name in _PLAN_KNOBS)), strict=True))
        plans = _plan(work, target, every)
        fits = (self.memory(work, target, every)["l1"] <= target.l1_bytes) & _countable(plans)
        bounds = np.where(fits, estimate.cycles(plans, estimate.least_load(plans), _resident(first)), math.inf)
        lowest = np.argsort(bounds, axis=None, kind="stable")[:_MOST_ESTIMATED]
        # Best first. A plan that comes to the front with only a bound is estimated, and with an estimate is timed.
        queue = [(bounds.flat[place], False, place) for place in lowest]
        best, least, timed = first, math.inf, 0
        while queue and queue[0][0] < least * (1 - _WORTHWHILE) and timed < _MOST_TIMED:
            _, estimated, place = heapq.heappop(queue)
            places = zip(_PLAN_KNOBS, np.unravel_index(place, bounds.shape), strict=True)
            knobs = first | {name: ranges[name][each] for name, each in places}
            if not estimated:
                heapq.heappush(queue, (_cycles(work, target, knobs), True, place))
                continue
            timed += 1
            if (cycles := _timed(work, target, tuple(sorted(knobs.items())))) < least:
                best, least = knobs, cycles
        return best

    def estimate(self, work: Attention, target: Npu, knobs: Knobs) -> float:
        return target.seconds(_timed(work, target, tuple(sorted(knobs.items()))))

    def features(self, work: Attention, target: Npu, knobs: Knobs) -> dict[str, float]:
        plan = _plan(work, target, knobs)
        ideal = (
            max(work.flops, 1) / (2 * plan.unit.m * plan.unit.n * plan.unit.k) * plan.unit.call_cycles / target.cores
        )
        return {
            "rough_over_ideal": _cycles(work, target, knobs) / ideal,
            "l1_share": plan.l1_bytes / target.l1_bytes,
            "core_share": plan.teams * plan.sharers / target.cores,
            "waves": ceil_div(plan.items, plan.teams),
        }

    def priority(self, work: Attention, target: Npu) -> float:
        return 3

    def sample(self, work: Attention, target: Npu, knobs: Knobs) -> Attention:
        kv_heads, group = min(work.kv_heads, 2), min(work.group, 2)
        return work.replace(
            batch=1,
            kv_heads=kv_heads,
            heads=kv_heads * group,
            q_len=beyond_one_block(work.q_len, knobs["q_chunk"] // group),
            kv_len=beyond_one_block(work.kv_len, knobs["k_chunk"]),
        )

    def schedule(self, work: Attention, target: Npu, knobs: Knobs) -> Program:
        module = program.write(_plan(work, target, knobs), _resident(knobs))
        return NpuProgram(module, schedule=None, family=self, knobs=knobs)


def _plan(work: Attention, target: Npu, knobs: Knobs) -> FlashPlan:
    return FlashPlan(work=work, target=target, **{name: knobs[name] for name in _PLAN_KNOBS})


def _resident(knobs: Knobs) -> list[str]:
    return [operand for operand, knob in _PLACED.items() if knobs[knob] == "l1"]


def _cycles(work: Attention, target: Npu, knobs: Knobs) -> float:
    plan = _plan(work, target, knobs)
    return float(estimate.cycles(plan, estimate.exact_load(plan), _resident(knobs)))


@functools.lru_cache(maxsize=256)
def _timed(work: Attention, target: Npu, knobs: tuple[tuple[str, Any], ...]) -> float:
    """The estimate misses what waits on what when loads and arithmetic take about as long. The program does not."""
    module = program.write(_plan(work, target, dict(knobs)), _resident(dict(knobs)))
    return Pipeline(read(module["main"], work, target), target).cycles


def _countable(plan: FlashPlan) -> Any:
    return (plan.items + plan.teams) * plan.sharers <= MOST_POINTS


def _counts(most: int) -> list[int]:
    return [each for each in _COUNTS if each <= most]


def _chunks(length: int, tile: int) -> list[int]:
    """Round numbers of tiles, and those that cut a short length into equal parts."""
    tiles = ceil_div(length, tile)
    counts = {*_counts(tiles), *(ceil_div(tiles, parts) for parts in (1, 2, 3, 4))}
    return sorted(each * tile for each in counts if each * tile <= _LONGEST_CHUNK)
