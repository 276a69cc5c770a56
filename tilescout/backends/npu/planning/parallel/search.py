"""The search over splits: a roofline ranks all that fit, and the most promising are planned in full."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tilescout.backends.npu.model.chips.estimate import collective_seconds
from tilescout.backends.npu.planning import dispatch
from tilescout.backends.npu.planning.network import Layer, Network, Value
from tilescout.backends.npu.planning.parallel.overlap import hidden_seconds
from tilescout.backends.npu.planning.parallel.parts import Part, Shares, cut_network
from tilescout.backends.npu.planning.parallel.pipeline import Stager, latency
from tilescout.backends.npu.planning.parallel.plan import ParallelPlan
from tilescout.backends.npu.planning.parallel.propagation import Collective, Cut, data_cuts, tensor_cuts
from tilescout.backends.npu.planning.parallel.roofline import rough_seconds
from tilescout.backends.npu.planning.parallel.split import Goal, Split, handover_seconds, link_slowdown
from tilescout.backends.npu.planning.plan import Plan, dram_bytes, plan_network
from tilescout.backends.npu.planning.pricing import Pricer
from tilescout.backends.npu.target import MOST_CHIPS, Npu
from tilescout.errors import ModelError
from tilescout.ops import Workload
from tilescout.report import units

_MOST_PLANNED = 6
# A split is planned if it would win with this share of the time that the planned ones suggest for it.
_DOUBT = 0.8
# Microbatches for each stage.
_DEPTHS = (1, 2, 4)
# More chips must gain this much.
_TIE = 1.005


class Outcome(NamedTuple):
    """The best plan, and every split that fits with its estimate, and its plan if it was given one."""

    best: ParallelPlan
    estimates: dict[Split, float]
    planned: dict[Split, ParallelPlan]


def plan_on_one(network: Network, pricer: Pricer, goal: Goal) -> tuple[Plan, Plan]:
    """As `plan_network`, but a ModelError says how many chips are needed if DRAM is too small."""
    chip = pricer.floats.chip
    if goal.split:
        Search(network, pricer, chip, goal).require_possible(goal.split)
    plans = plan_network(network, pricer)
    if sum(plans[0].memory.values()) > chip.dram_bytes:
        raise Search(network, pricer, chip, goal).too_large(plans[0].memory)
    return plans


class Search:
    def __init__(self, network: Network, pricer: Pricer, box: Npu, goal: Goal) -> None:
        """The pricer is for one of the box's chips."""
        self._network, self._pricer, self._floats, self._box, self._goal = network, pricer, pricer.floats, box, goal
        self._batch, self._part = functools.cache(self._cut_batch), functools.cache(self._cut_tensors)
        self._rough = functools.cache(lambda work: rough_seconds(work, self._floats))
        self._times, self._hidden = functools.cache(self._cumulative_seconds), functools.cache(self._hidden_seconds)

    def run(self) -> Outcome:
        if self._goal.split is not None:
            self.require_possible(self._goal.split)
        staged = {split: self._staged(split, self._rough) for split in self._splits(self._box.chips, self._goal.split)}
        estimates = {split: found[0] for split, found in staged.items() if found}
        if not estimates:
            raise self.too_large(self._whole_memory())
        estimates = dict(sorted(estimates.items(), key=lambda pair: self._rank(*pair)))
        planned: dict[Split, ParallelPlan] = {}
        scores: dict[Split, float] = {}
        for split, estimate in itertools.islice(estimates.items(), _MOST_PLANNED):
            ratios = [scores[each] / estimates[each] for each in scores if estimates[each]]
            if scores and _DOUBT * estimate * min(ratios, default=1) >= min(scores.values()):
                break
            planned[split] = self._planned(split)
            scores[split] = self._goal.seconds(planned[split])
        # The roofline reads every weight from DRAM, which flatters cutting those that one chip could keep in L1.
        whole = next((split for split in estimates if split.tensor == split.pipeline == 1), None)
        if whole and whole not in planned and self._kept_bytes["weights"] <= self._box.cores * self._box.l1_bytes:
            planned[whole] = self._planned(whole)
            scores[whole] = self._goal.seconds(planned[whole])
        return Outcome(planned[min(scores, key=lambda split: self._rank(split, scores[split]))], estimates, planned)

    def require_possible(self, pinned: Mapping[str, int]) -> None:
        split, name = Split(**pinned), self._network.name
        if split.chips > self._box.chips:
            raise ModelError(f"The split {split} takes {split.chips} chips, and {self._box} has {self._box.chips}.")
        if (ways := split.data * split.microbatches) > 1 and ways > self._most_ways:
            raise ModelError(
                f"The split {split} cuts the batch of {name} in {ways}, and its layers allow {self._most_ways}. "
                "Use a larger batch, or the objective throughput, which gives whole inferences to copies of the model."
            )
        if split.pipeline > len(self._network.layers):
            raise ModelError(f"{name} has {len(self._network.layers)} layers, too few for {split.pipeline} stages.")

    def too_large(self, memory: Mapping[str, int]) -> ModelError:
        box, pinned = self._box, self._goal.split
        where = f"{box} has {units.size(box.dram_bytes)}" + f" on each of {box.chips} chips" * (box.chips > 1)
        needs = f"{self._network.name} needs {units.size(sum(memory.values()))} of DRAM, "
        needs += f"{units.size(memory['weights'])} of it for weights, and {where}. "
        if pinned is not None and any(map(self._fits, self._splits(box.chips, None))):
            return ModelError(f"{needs}The split {Split(**pinned)} does not fit, and another does. Leave it out.")
        if (count := self._fewest_chips(memory)) is None:
            return ModelError(f"{needs}No split fits {MOST_CHIPS} chips. Use a narrower dtype, or more DRAM.")
        return ModelError(f"{needs}It needs {count} chips: set chips.count={count}, or use a narrower dtype.")

    def _rank(self, split: Split, seconds: float) -> float:
        return seconds * _TIE ** math.log2(split.chips // split.copies * split.microbatches)

    def _whole_memory(self) -> dict[str, int]:
        return dram_bytes(self._network, self._floats, dict.fromkeys(self._network.layers, ()))

    def _fewest_chips(self, memory: Mapping[str, int]) -> int | None:
        """By bisection, from the number that the weights and the state alone would fill."""

        def enough(count: int) -> bool:
            larger = dataclasses.replace(self._box, chips=count, mesh_rows=0)
            search = Search(self._network, self._pricer, larger, Goal())
            return any(map(search._fits, search._splits(count, None)))

        kept = memory["weights"] + memory.get("state", 0)
        too_few, step = max(self._box.chips, math.ceil(kept / self._box.dram_bytes) - 1), 1
        while too_few < MOST_CHIPS and not enough(count := min(too_few + step, MOST_CHIPS)):
            too_few, step = count, 2 * step
        if too_few >= MOST_CHIPS:
            return None
        return next(each for each in range(too_few + 1, count + 1) if each == count or enough(each))

    def _fits(self, split: Split) -> bool:
        kept = (
            self._kept_bytes["weights"] / split.tensor + self._kept_bytes.get("state", 0) / split.chips * split.pipeline
        )
        return kept <= self._box.dram_bytes * split.pipeline and self._staged(split, self._rough) is not None

    @functools.cached_property
    def _kept_bytes(self) -> dict[str, int]:
        return self._whole_memory()

    def _splits(self, chips: int, pinned: Mapping[str, int] | None) -> Iterator[Split]:
        """Chips may stay idle, so a larger machine has the splits of a smaller one, or nearly."""

        def degrees(name: str, most: int) -> list[int]:
            if pinned is not None:
                return [pinned.get(name, 1)]
            return [each for each in range(1, most + 1) if most % each == 0 or each.bit_count() == 1]

        for tensor in degrees("tensor", chips):
            for pipeline in degrees("pipeline", chips // tensor):
                spare = chips // tensor // pipeline
                for data in {each if each == 1 else min(each, self._most_ways) for each in degrees("data", spare)}:
                    copies = spare // data if self._goal.objective == "throughput" else 1
                    depths = {min(depth * pipeline, self._most_ways // data) for depth in _DEPTHS if pipeline > 1}
                    for count in (
                        [pinned["microbatches"]] if pinned and "microbatches" in pinned else sorted({1, *depths})
                    ):
                        yield Split(data, tensor, pipeline, count, copies)

    @functools.cached_property
    def _data_cuts(self) -> dict[Layer, Cut]:
        return data_cuts(self._network, self._floats) or {}

    @functools.cached_property
    def _most_ways(self) -> int:
        """The pieces that the batch can be cut into."""
        if not (cuts := self._data_cuts):
            return 1
        shares, cut = Shares(self._network, cuts, 2), [layer for layer in cuts if cuts[layer].axis]
        heavy = [layer for layer in cut if layer.work and not layer.work.light]
        return min(map(shares.pieces, heavy or cut), default=1)

    def _cut_batch(self, ways: int) -> Network:
        return cut_network(self._network, self._data_cuts, ways, self._floats).network if ways > 1 else self._network

    def _cut_tensors(self, ways: int, tensor: int) -> tuple[Part, Stager]:
        part = Part(network := self._batch(ways))
        if tensor > 1:
            collective = self._collective(tensor)
            cuts = tensor_cuts(network, self._floats, tensor, collective)
            part = cut_network(network, cuts, tensor, self._floats, collective)
        return part, Stager(part.network, self._floats)

    def _collective(self, tensor: int) -> Collective:
        return functools.cache(functools.partial(collective_seconds, self._box, group=tensor))

    def _priced(self, work: Workload) -> float:
        if (schedule := self._pricer.fastest(self._floats.convert(work))) is None:
            return dispatch.host_seconds(work.flops, work.bytes, self._box)
        return dispatch.steady_seconds(self._pricer.price(schedule, frozenset()).seconds, self._box)

    def _cumulative_seconds(self, ways: int, tensor: int, price: Callable[[Workload], float]) -> list[float]:
        layers, once = self._part(ways, tensor)[0].network.layers, functools.cache(price)
        hidden = self._hidden(ways, tensor, price)
        each = (once(x.work) if x.work else (x.link_seconds or 0.0) - hidden.get(x, 0.0) for x in layers)
        return [0.0, *itertools.accumulate(each)]

    def _hidden_seconds(self, ways: int, tensor: int, price: Callable[[Workload], float]) -> dict[Layer, float]:
        network = self._part(ways, tensor)[0].network
        return hidden_seconds(network, self._floats, self._collective(tensor), self._rough, price)

    def _staged(self, split: Split, price: Callable[[Workload], float]) -> tuple[float, list[int]] | None:
        """The objective's estimate and the places between the stages. None if they cannot fit."""
        key, count = (split.data * split.microbatches, split.tensor), split.microbatches
        (part, stager), seconds = self._part(*key), self._times(*key, price)
        loads, ends = self._link_loads(split), [0.0, 0.0]
        for value, load in loads.items():
            ends[value in part.network.writers] += dispatch.crossing_seconds(load * self._floats.size(value), self._box)

        def estimate(places: list[int]) -> float:
            stages = [seconds[end] - seconds[first] for first, end in itertools.pairwise(places)]
            stages[0] += ends[0]
            stages[-1] += ends[1]
            if self._goal.objective == "latency":
                return latency(stages, self._sends(split, places), count)
            return count * max(*stages, *self._sends(split, places)) / split.copies

        found = stager.balanced(seconds, split.pipeline, count, self._box.dram_bytes)
        return min(((estimate(places), places) for places in found), default=None)

    def _sends(self, split: Split, places: list[int]) -> list[float]:
        part, stager = self._part(split.data * split.microbatches, split.tensor)
        sends = []
        for stage, place in enumerate(places[1:-1]):
            live = stager.live[place]
            sizes = (sum(self._floats.size(x) for x in live if (x in part.pieces) == cut) for cut in (True, False))
            sends.append(handover_seconds(self._box, split.tensor, stage, *sizes))
        return [*sends, 0.0]

    def _link_loads(self, split: Split) -> dict[Value, float]:
        """Of the model's own inputs and outputs. Chips that all have an output each return a piece of it."""
        part, slowdown = self._part(split.data * split.microbatches, split.tensor)[0], link_slowdown(self._box, split)
        network = part.network
        loads = {x: slowdown for x in network.readers if not (x.constant or x in network.writers)}
        loads |= {
            x: slowdown / (1 if x in part.pieces else split.tensor) for x in network.outputs if x in network.writers
        }
        return {value: load for value, load in loads.items() if value not in network.state}

    def _planned(self, split: Split) -> ParallelPlan:
        part, stager = self._part(split.data * split.microbatches, split.tensor)
        staged = self._staged(split, self._priced)
        assert staged is not None
        loads = dict.fromkeys(part.network.writers, 0.0) | self._link_loads(split)
        hidden = self._hidden(split.data * split.microbatches, split.tensor, self._priced)
        parts = {x: split.data * split.copies * (split.tensor if x in part.axes else 1) for x in part.network.layers}
        stages, alone = list[Plan](), list[Plan]()
        for first, end in itertools.pairwise(staged[1]):
            # A stage's other inputs come from the stage before, and not from the host.
            own = loads | dict.fromkeys(stager.live[first], 0.0)
            for found, plan in zip((stages, alone), plan_network(stager.stage(first, end), self._pricer), strict=True):
                found.append(dataclasses.replace(plan, link_loads=own, host_loads=parts, hidden=hidden))
        return ParallelPlan(self._box, split, part, stages, alone, self._sends(split, staged[1]))
