"""The tasks that `tiling.tile` gives for a blocking, worked out without writing the program.

Writing and reading a program takes tens of milliseconds, and its outline a fraction of one. A blocking whose knobs are
arrays has the outlines of thousands of schedules. Reported times still come from the program, and tests compare them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.backends.npu.keys import STREAMED
from tilescout.backends.npu.model.arrays import choose, larger, rounded_up, smaller
from tilescout.backends.npu.model.costs import TaskCost, cost
from tilescout.backends.npu.model.tasks import (
    CircularBuffer,
    Drain,
    Task,
    TaskLoop,
    Tilize,
    Transfer,
    UnitCalls,
    VectorWork,
    feed,
)
from tilescout.ir.dtypes import TYPES
from tilescout.schedules.npu.blocking import NpuBlocking

# The axes of a and of b, and the order that keeps each stationary.
_OPERANDS = {"a": ("mk", "input"), "b": ("kn", "weight")}


@dataclass(frozen=True)
class Store:
    """What becomes of each sum."""

    home: str
    element_bytes: float
    operations: int = 0
    functions: int = 0
    # What the epilogue loads from DRAM: each operand's axes, and the bytes of an element.
    operands: Sequence[tuple[str, float]] = ()


class GemmOutline:
    def __init__(self, plan: NpuBlocking, a_home: str, b_home: str, store: Store) -> None:
        self._plan, self._cores, self._waves = plan, math.prod(plan.cores), math.prod(plan.waves)
        self._runs = self._waves * plan.blocks.k
        self._sums = CircularBuffer("sums", "accumulator", depth=plan.out_depth)
        self._loads = {"a": self._load("a", a_home, "reader 0"), "b": self._load("b", b_home, "reader 1")}
        self._held = next((name for name, (_, order) in _OPERANDS.items() if order == plan.order), None)
        self._tilize = self._tilized() if plan.gather else None
        self._calls = self._unit_calls()
        self._finish = self._stores(store)

    def phase(self) -> TaskLoop:
        """For one schedule, as the pipeline takes it."""
        plan, (batches, rows, columns) = self._plan, self._plan.waves
        steps: dict[bool, list[Any]] = {True: [], False: []}
        for name, load in self._loads.items():
            steps[name == self._held] += [load, self._tilize] if name == "a" and self._tilize else [load]
        held, streamed = ([task.writes for task in steps[each]] for each in (True, False))
        along_k = TaskLoop(plan.blocks.k, [*steps[False], self._calls], streamed)
        inner = rows if plan.order == "weight" else columns
        waves = TaskLoop(inner, [along_k, *self._finish], [self._sums])
        return TaskLoop(batches * rows * columns // inner, [*steps[True], waves], held)

    def rough_cycles(self) -> Any:
        """The pipeline's time in closed form, to a few percent and mostly from below."""
        plan, target, steps = self._plan, self._plan.target, self._plan.blocks.k
        loads = {name: cost(load, self._load_runs(name), target) for name, load in self._loads.items()}
        streamed = [each for name, each in loads.items() if name != self._held]
        compute = cost(self._calls, self._runs, target).cycles
        held_work = 0.0
        if self._tilize:
            tilize = cost(self._tilize, 1, target).cycles
            compute, held_work = (compute, tilize) if self._held == "a" else (compute + tilize, 0.0)
        finish = [(task, cost(task, self._waves, target)) for task in self._finish]
        vector = sum(each.cycles for _, each in finish if each.engine == "compute")
        writer = sum(each.cycles for _, each in finish if each.engine == "writer")
        # The epilogue's operands arrive while the unit still works.
        tail = vector + sum(each.cycles for task, each in finish if each.engine == "writer" and task.reads)
        drain = next((each.cycles + vector for task, each in finish if isinstance(task, Drain)), tail)
        stall = choose(plan.out_depth > 1, vector, drain)

        arrival, dram = _arrival(streamed), _busy(streamed, "dram")
        period = larger(dram, _busy(streamed, "noc"), *(each.cycles for each in streamed))
        step = larger(period, compute, (arrival + compute) / plan.depth)
        # While the unit stalls at the end of a wave, the readers fill every slot.
        refill = compute + (steps - plan.depth - 1) * step
        # A wave's store takes its turn at DRAM after the wave's last load, and holds up the next one's first.
        written = _busy([each for _, each in finish], "dram")
        behind = written + 2 * dram + streamed[-1].after
        wave = larger(
            steps * step,
            steps * compute + stall,
            choose(steps > plan.depth, larger(stall + compute + arrival, behind) + refill, 0.0),
            choose((steps > 1) & (written > 0) & (dram > 0), behind + (steps - 2) * period, 0.0),
            writer + vector,
            steps * dram + written,
        )
        first = _arrival(list(loads.values()))
        first_wave = held_work + (steps - 1) * step + compute
        if self._held is None:
            return first + first_wave + (self._waves - 1) * wave + tail
        # A stationary operand has one slot, so its next block is loaded only once the unit has done with the last.
        groups, held = self._load_runs(self._held), loads[self._held]
        between = larger(stall, held.cycles, _busy([held, *streamed], "dram") + streamed[-1].after)
        changing = larger(first_wave + between, wave + _busy([held], "dram"))
        cycles = first + first_wave + (groups - 1) * changing + (self._waves - groups) * wave + tail
        return larger(cycles, self._runs * dram + groups * _busy([held], "dram") + self._waves * written)

    def _load_runs(self, name: str) -> Any:
        if name != self._held:
            return self._runs
        return self._waves // self._plan.waves[2 if name == "a" else 1]

    def _elements(self, side: str) -> Any:
        """Of a block along one axis, on the busiest core: the average, where masks cut its last one short."""
        plan = self._plan
        turns = {"m": plan.waves[1], "n": plan.waves[2], "k": plan.blocks.k}[side]
        return smaller(getattr(plan, f"{side}_block") * getattr(plan.unit, side), getattr(plan.shape, side) / turns)

    def _transfer(self, axes: str, width: float, whole_k: bool = False, **fields: Any) -> Transfer:
        plan, shape = self._plan, self._plan.shape
        elements = math.prod(shape.k if whole_k and side == "k" else self._elements(side) for side in axes)
        total, sharers = shape.batches * width * math.prod(getattr(shape, side) for side in axes), 1
        for position, side in ((1, "m"), (2, "n")):
            if side not in axes:
                sharers = plan.cores[position]
                total = total * sharers * (1 if whole_k else plan.waves[position])
        tiles = rounded_up(elements / (plan.unit.m * plan.unit.k))
        sizes = {"bytes": elements * width, "tiles": tiles, "total_bytes": total, "sharers": sharers}
        return Transfer(name="transfer", cores=self._cores, **sizes, **fields)

    def _load(self, name: str, home: str, engine: str) -> Transfer:
        plan, (axes, order) = self._plan, _OPERANDS[name]
        held, width = plan.order == order, TYPES[plan.unit.dtype].bytes
        buffer = CircularBuffer(name, "l1", depth=1 if held else plan.depth)
        load = self._transfer(axes, width, held, home=home, engine=engine, writes=buffer, multicast=plan.multicast == 1)
        if name == "a" and plan.gather:
            load.pieces = load.bytes / width / plan.gather
        return load

    def _tilized(self) -> Tilize:
        load = self._loads["a"]
        size = load.bytes / choose(load.multicast, load.sharers, 1)
        tiles = CircularBuffer("tiles", "l1")
        return Tilize(name="tilize", reads=_filled(load), writes=tiles, read=size, written=size)

    def _unit_calls(self) -> UnitCalls:
        plan, unit, width = self._plan, self._plan.unit, TYPES[self._plan.unit.dtype].bytes
        turns = {"m": plan.waves[1], "n": plan.waves[2], "k": plan.blocks.k}
        tiles = {
            side: smaller(getattr(plan, f"{side}_block"), getattr(plan.tiles, side) / turns[side]) for side in "mnk"
        }
        count, folds, streamed = math.prod(tiles.values()), 0.0, 1.0
        if side := STREAMED.get(unit.dataflow):
            folds = count / (plan.fold * tiles[side] / getattr(plan, f"{side}_block"))
            streamed = smaller(1.0, getattr(plan.shape, side) / getattr(unit, side) / (tiles[side] * turns[side]))
        return UnitCalls(
            name="calls",
            reads=_filled(self._tilize or self._loads["a"], self._loads["b"]),
            writes=self._sums,
            unit=unit,
            count=count,
            total=0,
            streamed=streamed,
            folds=folds,
            drained_bytes=plan.sums_in_l1 * plan.accumulator_tile_bytes / plan.k_block,
            held_bytes=0,
            waves=self._waves,
            k_blocks=plan.blocks.k,
            **feed(plan.target, unit.m * unit.k * width, unit.k * unit.n * width, *plan.reused),
        )

    def _stores(self, store: Store) -> list[Task]:
        plan, tasks = self._plan, list[Task]()
        elements, staging = self._elements("m") * self._elements("n"), CircularBuffer("operands", "staging")
        tasks += [self._transfer(*each, home="dram", engine="writer", writes=staging) for each in store.operands]
        reads: tuple[CircularBuffer, ...] = (self._sums,)
        if plan.target.unified_buffer_bytes:
            size, finished = elements * plan.target.sum_bytes, CircularBuffer("finished", "unified_buffer")
            tasks.append(Drain(name="drain", reads=reads, writes=finished, bytes=size, total_bytes=0))
            reads = (finished,)
        if store.operations or store.functions:
            work = {"operations": elements * max(store.operations, 1), "functions": elements * store.functions}
            tasks.append(VectorWork(name="epilogue", reads=(*reads, staging), writes=staging, **work))
        last = self._transfer("mn", store.element_bytes, home=store.home, engine="writer", reads=(*reads, staging))
        last.from_accumulator = not plan.target.unified_buffer_bytes and plan.sums == "accumulator"
        return [*tasks, last]


def _filled(*tasks: Task) -> tuple[CircularBuffer, ...]:
    return tuple(task.writes for task in tasks if task.writes)


def _busy(costs: Sequence[TaskCost], resource: str) -> Any:
    return sum(each.busy.get(resource, 0.0) for each in costs)


def _arrival(loads: Sequence[TaskCost]) -> Any:
    """Of loads that start together, and queue for DRAM and the NoC."""
    queued = larger(_busy(loads, "dram"), _busy(loads, "noc")) + loads[-1].after
    return larger(queued, *(each.cycles for each in loads))
