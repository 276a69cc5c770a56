"""The state of one workload's search, all of which comes from the log and goes back to it."""

import math
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilescout.logs.record import Record, fastest
from tilescout.logs.store import Store
from tilescout.measure.jobs import Built
from tilescout.measure.lab import Failure, Lab
from tilescout.measure.rig import Leader, Measurement
from tilescout.search.proposer import Proposer
from tilescout.search.transfer import near_candidates
from tilescout.space import Candidate, Space

# A search stops when this many trials in a row have not gained a percent.
_PATIENCE = 150
# Or when this many have been tried, and none works.
_HOPELESS = 32
# Neighbours up to this many doublings away are worth a trial.
_REACH = 4.0


def own_records(space: Space, store: Store) -> list[Record]:
    """The records in the user's log that count as this search's trials."""
    algo_chosen = getattr(space.work, "algo", "auto") != "auto"
    return [
        record
        for record in store.records(space.work.key)
        if record.measured_on(space.target) and (record.family in space.families or not algo_chosen)
    ]


class Session:
    def __init__(
        self, space: Space, store: Store, lab: Lab, trials: float, seed: int, on_record: Callable[[list[Record]], None]
    ) -> None:
        self.space, self._store, self._lab, self._trials, self._on_record = space, store, lab, trials, on_record
        self.records = own_records(space, store)
        near = near_candidates(space, store.with_shipped(op=space.work.op), _REACH)[:3]
        defaults = space.defaults()
        # A resumed search must not repeat the random draws that it has already made.
        self.proposer = Proposer(space, [*defaults[:1], *near, *defaults[1:]], seed + len(self.records))
        self._leader: Leader | None = None
        self._resumed_with = len(self.records)

    def propose(self) -> list[Candidate]:
        room = min(
            self._trials - len(self.records), 2 * len(self._lab.builders) if self.records else len(self._lab.builders)
        )
        if room <= 0 or self._stalled() or time.monotonic() > self._lab.deadline:
            return []
        return self.proposer.propose(self.records, int(room))

    def learn(self) -> None:
        if len(self.records) < self._trials:
            self.proposer.model.fit(self.records)

    def build(self, candidates: Sequence[Candidate]) -> list[Built | Record]:
        """Each candidate's code, or the record of its failure."""
        self._recall_leader()
        results = self._lab.build([(self.space.families[each.family], each.knobs) for each in candidates])
        return [
            self._log(candidate, outcome=result.outcome, cause=result.cause) if isinstance(result, Failure) else result
            for candidate, result in zip(candidates, results, strict=True)
        ]

    def run(self, candidate: Candidate, built: Built) -> Record:
        result = self._lab.measure(built, self.space.families[candidate.family].error_growth, self._leader)
        if isinstance(result, Failure):
            return self._log(candidate, program=built.program, outcome=result.outcome, cause=result.cause)
        if result.seconds is not None and result.seconds < (self._leader.seconds if self._leader else math.inf):
            self._leader = Leader(built.artifact, result.seconds)
        return self._log(candidate, program=built.program, trace=built.trace, **self._fields(result, built))

    def _fields(self, result: Measurement, built: Built) -> dict[str, Any]:
        return {
            "outcome": "wrong" if result.verdict.problem else "ok",
            "cause": result.verdict.problem,
            "checked": result.verdict.checked,
            "error": result.verdict.error,
            "seconds": result.seconds,
            "samples": [float(f"{sample:.5g}") for sample in result.samples],
            "details": built.artifact.details | result.details,
        }

    def _log(self, candidate: Candidate, **fields: Any) -> Record:
        record = Record(
            workload=self.space.work.key,
            target=self.space.target.identity,
            family=candidate.family,
            knobs=candidate.knobs,
            modelled=self.space.target.modelled,
            machine=platform.node(),
            time=round(time.time(), 3),
            **fields,
        )
        self._store.append(record)
        self.records.append(record)
        self._on_record(self.records)
        return record

    def _recall_leader(self) -> None:
        """On resuming, rebuild the log's best kernel for new candidates to race."""
        if self._leader is None and (best := fastest(self.records)) and self.space.contains(best.candidate):
            [built] = self._lab.build([(self.space.families[best.family], best.knobs)])
            if isinstance(built, Built) and built.program == best.program and best.seconds:
                self._leader = Leader(built.artifact, best.seconds)

    def _stalled(self) -> bool:
        best, since = math.inf, 0
        for record in self.records:
            since += 1
            if record.ok and record.seconds and record.seconds < 0.99 * best:
                best, since = record.seconds, 0
        # Failures from an earlier run may have had a cause that is gone, so each run gets its own attempts.
        return since >= _PATIENCE if best < math.inf else len(self.records) - self._resumed_with >= _HOPELESS
