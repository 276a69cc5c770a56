"""Run the real search against recorded timings, so that strategies can be compared without noise or a device."""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from tilescout.backends import Target
from tilescout.family import Candidate
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.measure.trial import Measurer, Trial
from tilescout.ops import Workload
from tilescout.search.components import Components
from tilescout.search.job import Job
from tilescout.search.session import Session
from tilescout.search.space import Space

# Each recorded point's seconds, or None where it failed.
Timings = Mapping[Candidate, float | None]


class RecordedSpace(Space):
    """A space cut down to the points that were recorded."""

    def __init__(self, work: Workload, target: Target, timings: Timings) -> None:
        self._timings = timings
        super().__init__(work, target)
        self.families = {name: family for name, family in self.families.items() if any(self.points(name))}
        self.ranges = {
            name: {knob: self._recorded_values(name, knob) for knob in self.ranges[name]} for name in self.families
        }

    def legal(self, candidate: Candidate) -> bool:
        return candidate in self._timings

    def size(self, family: str) -> int:
        return sum(1 for _ in self.points(family))

    def points(self, family: str) -> Iterator[Candidate]:
        return (point for point in self._timings if point.family == family)

    def sample(self, family: str, generator: random.Random) -> Candidate | None:
        return generator.choice(list(self.points(family)))

    def _recorded_values(self, family: str, knob: str) -> list[Any]:
        recorded = {point.knobs[knob] for point in self.points(family)}
        return [value for value in self.ranges[family][knob] if value in recorded]


class ReplayMeasurer(Measurer):
    """Takes trials in batches of the size that a small CPU does."""

    def __init__(self, timings: Mapping[Workload, Timings], batch: int = 4) -> None:
        self._timings, self._batch = timings, batch
        self._in_flight: deque[Trial] = deque()

    def room(self) -> int:
        return 0 if self._in_flight else self._batch

    def submit(self, trials: list[Trial]) -> None:
        self._in_flight += trials

    def next_finished(self) -> Trial:
        trial = self._in_flight.popleft()
        seconds = self._timings[trial.task.work][trial.candidate]
        outcome = {"outcome": "ok", "seconds": seconds} if seconds else {"outcome": "crash", "cause": "as recorded"}
        trial.findings = outcome | {"checked": "when recorded", "machine": "replay"}
        return trial


def replay(
    timings: Mapping[Workload, Timings], target: Target, store: Store, trials: int, strategy: str, seed: int = 0
) -> list[Record]:
    """Tune each recorded space in turn, into a store whose other records the model learns from."""
    records: list[Record] = []

    def open_session(work: Workload) -> Session:
        session = Session(
            RecordedSpace(work, target, timings[work]), store, trials, seed, Components(strategy=strategy)
        )
        # They may hold the very shape that a comparison leaves out.
        session.priors = []
        return session

    weights = dict.fromkeys(timings, 1.0)
    Job(weights, ReplayMeasurer(timings), open_session, lambda _, record: records.append(record)).run()
    return records
