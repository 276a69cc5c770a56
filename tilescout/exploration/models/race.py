"""The end of tuning a model: the search's winners are timed inside it, and kept only where they make it faster."""

import copy
import functools
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target, backend_of
from tilescout.deploy.model import Model
from tilescout.exploration.models.clocks import from_empty_state, layer_timer
from tilescout.family import Candidate
from tilescout.graph.check.samples import sample_inputs, sample_sizes
from tilescout.graph.check.stepper import step_tensors
from tilescout.graph.lower.assemble import assemble
from tilescout.graph.lower.code import code_for
from tilescout.graph.passes.lineups import Lineup, latest_race, tunable, without_epilogue, workloads_of
from tilescout.graph.passes.partition import has_family
from tilescout.graph.tensor import Graph
from tilescout.logs.record import Record, ranked, without_replaced
from tilescout.logs.store import Store
from tilescout.measure import timing
from tilescout.ops import Workload
from tilescout.search.ranges import samples
from tilescout.search.space import Space
from tilescout.search.validity import RecordValidator

# One of two equals wins 15 or more of 21 rounds less than once in 25 times.
_ROUNDS, _WINS = 21, 15
_TURN_SECONDS = 0.02
# How many of a workload's logged schedules get a heat, and how much slower than its best they may have been.
_FINALISTS, _CLOSE = 3, 1.25
# A layer must gain this much to change.
_MARGIN = 1.01


@dataclass(frozen=True)
class _Entrant:
    lineup: Lineup
    model: Model
    # For each step, the key of the workload that it computes all or part of.
    owners: list[str | None]

    def schedules(self, key: str) -> list[str]:
        return [each["schedule"] for each, owner in zip(self.model.layers, self.owners, strict=True) if owner == key]


class Race:
    def __init__(self, graph: Graph, name: str, target: Target, store: Store) -> None:
        self.graph, self._name, self._target, self._store = graph, name, target, store
        self._works = [work for work in workloads_of(graph) if has_family(work, target)]
        anew = (sizes for sizes in sample_sizes(graph) if not any(sizes[name] for name in graph.growth))
        *self._smaller_inputs, self._inputs = (sample_inputs(graph, mild=True, sizes=sizes) for sizes in anew)
        self._compiled: dict[Any, Any] = {}

    def run(self, deadline: float) -> Record:
        """Log the lineup that wins. After the deadline no heat starts but the first, and the final."""
        logged = {work: self._logged(work) for work in self._works}
        last = latest_race(self.graph, self._target, self._store)
        if last and all((each.time or 0) < (last.time or 0) for records in logged.values() for each in records):
            return last
        untuned = best = self._entrant(Lineup({work.key: None for work in self._works}))
        finalists = {work: self._finalists(work, records) for work, records in logged.items() if records}
        for place in range(_FINALISTS):
            if place == 0 or time.monotonic() < deadline:
                changes = {work.key: each[place] for work, each in finalists.items() if place < len(each)}
                best = self._heat(best, changes)
            if place == 0 and time.monotonic() < deadline:
                best = self._heat(best, dict(self._unfused(best)))
        if last and (earlier := Lineup.of(last)) not in (untuned.lineup, best.lineup):
            best = self._defended(self._entrant(earlier), best)
        return self._final(untuned, best)

    def _logged(self, work: Workload) -> list[Record]:
        records = (each for sample in samples(work, self._target) for each in self._store.records(sample.key))
        return ranked(without_replaced(each for each in records if each.measured_on(self._target)))

    def _finalists(self, work: Workload, records: list[Record]) -> list[Lineup]:
        """The fastest, the fastest of each other family, and the runners-up."""
        validator = RecordValidator(space := Space(work, self._target))
        # A range has a schedule for each band, and a trace is replayed from its record.
        if work.symbols or records[0].family not in space.families:
            return [Lineup()]
        close = (each for each in records if each.score <= _CLOSE * records[0].score and each.family in space.families)
        legal = list(filter(None, map(validator.candidate, close)))
        firsts = {each.family: each for each in reversed(legal)}.values()
        in_turn = sorted(dict.fromkeys(legal), key=lambda each: each not in firsts)
        return [Lineup({work.key: each}) for each in in_turn]

    def _unfused(self, best: _Entrant) -> Iterator[tuple[str, Lineup]]:
        for work in self._works:
            if (plain := without_epilogue(work)) and has_family(plain, self._target):
                own: Candidate | None = best.lineup.schedules.get(work.key)
                near = own and Space(plain, self._target).nearest(own.family, own.knobs)
                added = {} if plain in self._works else {plain.key: near}
                yield work.key, Lineup({work.key: own} | added, frozenset([work.key]))

    def _heat(self, best: _Entrant, changes: dict[str, Lineup]) -> _Entrant:
        """Try a change to each workload at once, and keep those that make their own layers faster."""
        if not changes:
            return best
        rival = self._entrant(_changed(best.lineup, changes))
        contested = [key for key in changes if rival.schedules(key) != best.schedules(key)]
        clocks = [layer_timer(each.model, self._inputs) for each in (best, rival)]
        with backend_of(self._target).exclusive():
            rounds = [[_by_owner(*pair) for pair in zip((best, rival), clocks, strict=True)] for _ in range(_ROUNDS)]
        won = [
            key
            for key in contested
            if _beats([_MARGIN * new[key] for _, new in rounds], [old[key] for old, _ in rounds])
        ]
        del rival, clocks
        return self._entrant(_changed(best.lineup, {key: changes[key] for key in won})) if won else best

    def _defended(self, holder: _Entrant, rival: _Entrant) -> _Entrant:
        """An earlier verdict may come from heats for which this race had no time, so it stays until it is beaten."""
        old, new = self._inferences(holder, rival, self._inputs)
        return rival if _beats(new, old) else holder

    def _final(self, untuned: _Entrant, best: _Entrant) -> Record:
        """Layers that win alone may lose together, so whole inferences decide."""
        old, new = self._inferences(untuned, best, self._inputs)
        smaller = (self._inferences(untuned, best, inputs) for inputs in self._smaller_inputs)
        if best is untuned or not _beats(new, old) or any(_beats(*times) for times in smaller):
            best, new = untuned, old
        details = {"model": self._name, "gain": timing.paired_ratio(old, new)}
        record = best.lineup.record(self.graph, self._target, statistics.median(new), details)
        self._store.append(record)
        return record

    def _inferences(self, first: _Entrant, second: _Entrant, inputs: dict[str, Any]) -> list[list[float]]:
        """The times of each, round by round."""
        pair = {"first": first, "second": second}
        calls = {name: functools.partial(from_empty_state, each.model, inputs) for name, each in pair.items()}
        with backend_of(self._target).exclusive():
            *_, times = itertools.islice(timing.take_turns(calls, _TURN_SECONDS, timing.wall_clock), _ROUNDS)
        return list(times.values())

    def _entrant(self, lineup: Lineup) -> _Entrant:
        before = {tensor: copy.copy(tensor) for tensor in self.graph.computed()}
        try:
            lineup.apply(self.graph)
            codes = code_for(self.graph, self._target, self._store, None, self._compiled)
            model = Model(assemble(self.graph, codes, self._target, self._name))
            owners = {tensor: work.key for tensor, original in before.items() if (work := tunable(original))}
            owners |= {each: key for tensor, key in owners.items() for each in tensor.inputs if each not in before}
            return _Entrant(lineup, model, [owners.get(tensor) for tensor in step_tensors(self.graph, model)])
        finally:
            for tensor, original in before.items():
                tensor.become(original)


def _beats(times: list[float], others: list[float]) -> bool:
    return sum(own < other for own, other in zip(times, others, strict=True)) >= _WINS


def _changed(lineup: Lineup, changes: dict[str, Lineup]) -> Lineup:
    schedules = {key: each for key, each in lineup.schedules.items() if key not in changes}
    for change in changes.values():
        schedules |= change.schedules
    return Lineup(schedules, lineup.apart.difference(changes).union(*(each.apart for each in changes.values())))


def _by_owner(entrant: _Entrant, timed_pass: Any) -> Counter[Any]:
    # The first pass leaves the caches as this model does, and not as its rival did.
    timed_pass()
    totals = Counter[Any]()
    for owner, seconds in zip(entrant.owners, timed_pass(), strict=True):
        totals[owner] += seconds
    return totals
