"""The figures by which chips are compared, for a model or for workloads that each run alone."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilescout.backends.npu.model.chips import timing
from tilescout.backends.npu.planning.energy import area_mm2, static_joules
from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.network import Network
from tilescout.backends.npu.planning.parallel.search import Search, plan_on_one
from tilescout.backends.npu.planning.parallel.split import Goal
from tilescout.backends.npu.planning.pricing import Pricer
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.logs.store import Store
from tilescout.ops import Workload
from tilescout.ops.collectives import Collective
from tilescout.ops.functions.function import Function
from tilescout.schedules.npu.chips.family import ChipsFamily
from tilescout.search.parts import parts_on
from tilescout.search.space import Space


@dataclass(frozen=True)
class Problem:
    name: str
    # A model, or else each workload and how often it runs.
    content: Network | Mapping[Workload, float]
    # The type of a model's floats, and how many neighbours of each workload's best schedule are timed.
    dtype: str | None = None
    trials: int = 0
    goal: Goal = field(default_factory=Goal)

    def __str__(self) -> str:
        return self.name

    @property
    def workloads(self) -> Mapping[Workload, float]:
        if isinstance(self.content, Network):
            return Counter(layer.work for layer in self.content.layers if layer.work)
        return self.content

    @property
    def flops(self) -> int:
        return round(sum(work.flops * count for work, count in self.workloads.items()))

    def digest(self) -> str:
        """The same for problems that have the same figures on every chip."""
        parts: list[Any] = [self.dtype, self.trials, self.goal, *self.workloads.items()]
        if isinstance(network := self.content, Network):
            numbers = {value: number for number, value in enumerate(network.readers)}
            parts += [
                (each.shape, each.dtype, each.constant, each in network.outputs, each in network.state)
                for each in numbers
            ]
            parts += [(layer.work, *map(numbers.get, layer.inputs)) for layer in network.layers]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def evaluate(problem: Problem, chip: Npu, store: Store | None = None) -> dict[str, Any]:
    """`seconds`, `energy_joules`, `area_mm2` and `limit`. An Error says why the chip cannot run the problem."""
    if isinstance(network := problem.content, Network):
        pricer, goal = Pricer(FloatFormat.of(network, chip.chip, problem.dtype), store, problem.trials), problem.goal
        plan = (
            Search(network, pricer, chip, goal).run().best if chip.chips > 1 else plan_on_one(network, pricer, goal)[0]
        )
        # Otherwise a chip that takes no layer would win on energy, of which the host's is not counted.
        for layer, reason in plan.reasons.items():
            if layer.work and not layer.work.light:
                raise ScheduleError(f"The layer {layer.name} would run on the host: {reason}")
        seconds, joules, times = goal.seconds(plan), sum(plan.joules.values()), plan.breakdown
    else:
        joules, times = _alone(problem, chip, Pricer(FloatFormat(chip.chip, None), store, problem.trials))
        seconds = sum(times.values())
        joules += chip.chips * static_joules(chip, seconds)
    limit = max(times, key=times.__getitem__)
    area = chip.chips * sum(area_mm2(chip).values())
    return {"seconds": seconds, "energy_joules": joules, "area_mm2": area, "limit": limit}


def _kernels(whole: Workload, chip: Npu) -> list[Workload | None]:
    if not isinstance(whole, Function):
        return [whole]
    return [part.workload for part in parts_on(whole, chip, Space)] or [None]


def _alone(problem: Problem, box: Npu, pricer: Pricer) -> tuple[float, dict[str, float]]:
    """The joules, and the seconds by bottleneck, with each workload launched by itself from DRAM to DRAM.

    Shards are taken to spend what the whole does on one chip, and links nothing.
    """
    chip, joules, times = pricer.chip, 0.0, dict[str, float]()
    for whole, count in problem.workloads.items():
        for work in _kernels(whole, chip):
            ways = _on_several(work, box) if work else []
            if not isinstance(work, Collective):
                if work is None or not (schedule := pricer.fastest(work)):
                    raise ScheduleError(f"{whole}: {pricer.refusal(work or whole)}")
                price, launch = pricer.price(schedule, frozenset()), chip.seconds(chip.launch_cycles)
                ways.append(
                    (launch + price.seconds, price.figures["bottleneck"] if price.seconds > launch else "launch")
                )
                joules += count * sum(price.joules.values())
            seconds, limit = min(ways)
            times[limit] = times.get(limit, 0.0) + count * seconds
    return joules, times


def _on_several(work: Workload, box: Npu) -> list[tuple[float, str]]:
    """The seconds and the bottleneck of each default that uses the links."""
    if box.chips == 1 and not isinstance(work, Collective):
        return []
    space, found = Space(work := work.on(box), box), []
    # A collective has no other way, so its refusal is raised.
    default = space.exact if isinstance(work, Collective) else space.nearest
    for name, family in space.families.items():
        if isinstance(family, ChipsFamily) and (candidate := default(name, {})):
            figures = timing.figures(family.tasks(work, box, candidate.knobs), {})
            found.append((figures["seconds"], figures["bottleneck"]))
    return found
