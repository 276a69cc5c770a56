"""A layer's schedules, and what each costs with its operands in DRAM or in L1. Equal workloads are priced once."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilescout.backends.compiler import write_program
from tilescout.backends.npu.model import timing
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.model.tasks import CoreProgram, GridPass, TaskLoop, Transfer
from tilescout.backends.npu.planning.energy import kernel_joules
from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Candidate, Knobs, families
from tilescout.intrinsics import npu
from tilescout.ir.operand import Operand
from tilescout.logs.store import Store
from tilescout.ops import Workload, movement
from tilescout.ops.contraction import Contraction
from tilescout.ops.rows import RowWorkload, StridedRead
from tilescout.search.space import Space
from tilescout.search.validity import RecordValidator

# A kernel and its own operands get this share of L1, which leaves room for a tensor that only passes by.
_SHARE_OF_L1 = 0.75
# Below this share of a kernel's time, an epilogue cannot gain from being a pass of its own.
_SLOW_EPILOGUE = 0.1
# They move elements, and compute nothing.
COPIES = (movement.Concat, movement.Indexed, movement.Append)


class Sharding(NamedTuple):
    """How a tensor in L1 is shared among the cores."""

    # "height", "width" or "block" for a matrix; "interleaved" for tiles dealt to all cores in turn; and "gathered" or
    # "scattered" for what a kernel reads or writes in an order of its own.
    kind: str
    # The parts that its rows are cut into.
    rows: int
    cores: int

    def serves(self, wanted: "Sharding | None") -> bool:
        """The cores of one row of blocks multicast their parts, so it does not matter how many they are."""
        return wanted is None or self[:2] == wanted[:2]


@dataclass(frozen=True, eq=False)
class Schedule:
    work: Workload
    # None for a layer that no family takes, and that streams through the vector units.
    candidate: Candidate | None = None
    origin: str = "fixed"
    function: Any = None
    # How the unit wants its input.
    layout: str = "tiles"
    # The buffers that its knobs keep in L1.
    pinned: frozenset[str] = frozenset()
    # For each input and then the output, how it must lie if it is in L1. None where it crosses the NoC anyway.
    shardings: tuple[Sharding | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Price:
    """One program. Its launch is left to the model of dispatch."""

    seconds: float
    # What it takes of each core's L1, beside its operands.
    buffer_bytes: int
    joules: dict[str, float]
    figures: dict[str, Any]


class Pricer:
    def __init__(self, floats: FloatFormat, store: Store | None = None, trials: int = 0) -> None:
        """`trials` is how many neighbours of each workload's best schedule are timed too."""
        self.floats, self.chip = floats, floats.machine
        self._store, self._trials = store, trials
        self._in_dram = functools.cache(self._schedules_in_dram)
        self.schedules = functools.cache(self._schedules)
        self.price = functools.cache(self._price)
        self.reshard = functools.cache(self._reshard)

    def fastest(self, work: Workload) -> Schedule | None:
        """With every operand in DRAM."""
        return min(self._in_dram(work), key=self._seconds, default=None)

    def refusal(self, work: Workload) -> str:
        declined = Space(work, self.chip).declined
        return " ".join(dict.fromkeys(declined.values())) or f"No schedule for this {work.op} fits the NPU."

    def _schedules_in_dram(self, work: Workload) -> list[Schedule]:
        space = Space(work, self.chip) if families(work, self.chip) else None
        if space is None or not (found := self._written(space, space.defaults(every=False), "default")):
            streamed = Schedule(work, shardings=(None,) * (len(work.inputs) + 1))
            return [streamed] if work.light else []
        found += self._written(space, self._logged(space), "tuned")
        return found + self._searched(space, min(found, key=self._seconds))

    def _schedules(self, work: Workload) -> list[Schedule]:
        found = list(self._in_dram(work))
        known = {_without_placement(each.candidate) for each in found}
        for narrowed in () if work.light else self._spaces_for_l1(work):
            fresh = [each for each in narrowed.defaults(every=False)[:1] if _without_placement(each) not in known]
            known |= {*map(_without_placement, fresh)}
            found += self._written(narrowed, fresh, "searched")
        return found

    def _logged(self, space: Space) -> list[Candidate]:
        if (store := self._store) is None or space.work.light:
            return []
        validator = RecordValidator(space)
        record = store.fastest(space.work.key, lambda each: each.family in space.families and validator.is_valid(each))
        candidate = validator.candidate(record) if record else None
        return [candidate] if candidate else []

    def _searched(self, space: Space, best: Schedule) -> list[Schedule]:
        """A descent over neighbours, timed by their programs. Only a better schedule than `best` is returned."""
        start, seen = best, {best.candidate}
        assert best.candidate is not None
        figures, apart = self.price(best, frozenset()).figures, best.candidate.knobs | {"epilogue": "separate"}
        slow = figures["stalls"]["vector"] > _SLOW_EPILOGUE * figures["cycles"]
        first = list(filter(space.contains, [Candidate(best.candidate.family, apart)] if slow else []))
        waiting: Iterator[Candidate] = iter([*first, *(_promising(space, best) if self._trials else ())])
        while len(seen) <= self._trials + len(first) and (candidate := next(waiting, None)):
            tried = self._written(space, {candidate} - seen, "searched")
            seen.add(candidate)
            if tried and self._seconds(tried[0]) < self._seconds(best):
                best, waiting = tried[0], iter(_promising(space, tried[0]) if self._trials else ())
        return [best] if best is not start else []

    def _spaces_for_l1(self, work: Workload) -> Iterator[Space]:
        """One for each sharding, since neighbours gain from agreeing on one that neither would pick alone."""
        chip = dataclasses.replace(self.chip, l1_bytes=int(_SHARE_OF_L1 * self.chip.l1_bytes))
        room = _SHARE_OF_L1 * chip.l1_bytes * chip.cores
        sizes = {"input_in": self._bytes(work.inputs[0]), "out_in": self._bytes(work.output)}
        groups = [list(sizes)] if sum(sizes.values()) <= room else [[name] for name in sizes if sizes[name] <= room]
        shardings = [{"sharding": each} for each in ("block", "height", "width")]
        for group in groups:
            for sharding in shardings if isinstance(work, Contraction) and chip.cores > 1 else [{}]:
                with contextlib.suppress(ScheduleError):
                    yield Space(work, chip, pinned=dict.fromkeys(group, "l1") | sharding)

    def _written(self, space: Space, candidates: Any, origin: str) -> list[Schedule]:
        """Those whose programs fit."""
        work, found = space.work, []
        for candidate in candidates:
            with contextlib.suppress(ScheduleError):
                family = space.families[candidate.family]
                function = write_program(family, work, self.chip, candidate.knobs).module["main"]
                program = self._read(function, work)
                for memory, needed in program.memory().items():
                    self.chip.require_room(memory, needed)
                pinned = frozenset(map(str, function.attrs.get(npu.RESIDENT, ()))) - {work.output.name}
                layout, shardings = getattr(family, "layout", "tiles"), _shardings(program, function, work)
                found.append(Schedule(work, candidate, origin, function, layout, pinned, shardings))
        return found

    def _seconds(self, schedule: Schedule) -> float:
        return self.price(schedule, frozenset()).seconds

    def _price(self, schedule: Schedule, resident: frozenset[str]) -> Price:
        """`resident` names the operands in L1."""
        work = schedule.work
        if schedule.function is None:
            return self._timed(self._streamed(work, resident), work)
        function = schedule.function.with_attr(npu.RESIDENT, sorted(schedule.pinned | resident))
        return self._timed(self._read(function, work), work)

    def _reshard(self, size: float) -> Price:
        moved = {"dram": 0.0, "l1": size}
        return self._timed(_one_pass(self.chip, 0, moved, moved), movement.Concat(rows=1, widths=(1,), dtype="int8"))

    def _timed(self, program: CoreProgram, work: Workload) -> Price:
        figures = timing.figures(program, work, dataclasses.replace(self.chip, launch_cycles=0.0))
        shards = sum(program.shards.get(each.name, 0) for each in (*work.inputs, work.output))
        joules = kernel_joules(program, figures["bytes_moved"], self.chip, self.floats.element_bytes)
        return Price(figures["seconds"], figures["memory"]["l1"]["needed"] - shards, joules, figures)

    def _read(self, function: Any, work: Workload) -> CoreProgram:
        return read(function, work, self.chip, self.floats.element_bytes("float32") if self.floats.name else None)

    def _streamed(self, work: Workload, resident: frozenset[str]) -> CoreProgram:
        def by_home(operands: Sequence[Operand]) -> dict[str, float]:
            sizes = {"dram": 0.0, "l1": 0.0}
            for each in operands:
                sizes["l1" if each.name in resident else "dram"] += self._bytes(touched(work, each))
            return sizes

        copies = isinstance(work, COPIES)
        return _one_pass(self.chip, 0 if copies else work.flops, by_home(work.inputs), by_home(work.outputs))

    def _bytes(self, operand: Operand) -> float:
        return operand.size * self.floats.element_bytes(operand.dtype)


def touched(work: Workload, operand: Operand) -> Operand:
    """An operand of the size that the workload reads or writes of this one."""
    if isinstance(work, movement.Gather) and operand.name == "x":
        return work.output
    return work.inputs[0] if isinstance(work, movement.Append) else operand


def _one_pass(chip: Npu, operations: float, read: dict[str, float], written: dict[str, float]) -> CoreProgram:
    task = GridPass(name="pass", cores=chip.cores, operations=operations, functions=0, read=read, written=written)
    return CoreProgram([TaskLoop(1, [task])], {})


def _without_placement(candidate: Candidate | None) -> Candidate | None:
    knobs: Knobs = dict.fromkeys(("input_in", "out_in"), "dram")
    return candidate and Candidate(candidate.family, candidate.knobs | knobs)


def _promising(space: Space, schedule: Schedule) -> list[Candidate]:
    """Its neighbours, by the family's estimate if it has one, and else nearest first."""
    assert schedule.candidate is not None
    family = space.families[schedule.candidate.family]
    near = space.neighbours(schedule.candidate)
    return sorted(near, key=lambda each: family.estimate(space.work, space.target, each.knobs) or 0)


def _shardings(program: CoreProgram, function: Any, work: Workload) -> tuple[Sharding | None, ...]:
    """The cores that share the first load lie in one row of the grid of blocks."""
    transfers = [task for task, _ in program.tasks() if isinstance(task, Transfer)]
    first = next((each for each in transfers if each.writes), None)
    if first is None:
        return (None,) * (len(work.inputs) + 1)
    rows = first.cores // first.sharers
    matrix = Sharding("height" if first.sharers == 1 else "width" if rows == 1 else "block", rows, first.cores)
    moved, aligned = {each.name.partition(" ")[2] for each in transfers}, _aligned(work)
    # A halo exchange moves only the borders of shards that are already in place.
    if any(isinstance(task, GridPass) and task.in_place for task, _ in program.tasks()):
        moved.add(work.inputs[0].name)

    def sharding(operand: Operand, buffer: Any) -> Sharding | None:
        own = Sharding("scattered" if operand.name == work.output.name else "gathered", 0, first.cores)
        return None if moved.isdisjoint((operand.name, buffer.name)) else matrix if operand.name in aligned else own

    return tuple(map(sharding, (*work.inputs, work.output), function.params))


def _aligned(work: Workload) -> set[str]:
    """The operands of which a core needs the same rows as it computes."""
    if isinstance(work, Contraction):
        return {work.factors[0], "residual", work.output.name}
    if not isinstance(work, RowWorkload):
        return set()
    shape = work.statement.shape
    return {work.output.name, *(each.operand.name for each in work.statement.reads if _is_dense(each, shape))}


def _is_dense(walk: StridedRead, shape: tuple[int, ...]) -> bool:
    return walk.strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
