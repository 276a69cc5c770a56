"""The state of one workload's search, all of which comes from the log and goes back to it."""

import base64
import time
import warnings
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tilescout.errors import Error
from tilescout.family import Candidate, is_built_in
from tilescout.logs.files import LogWarning
from tilescout.logs.record import Record, fastest, ranked, without_replaced
from tilescout.logs.store import LogWriter, Store
from tilescout.measure.runner import FULLY_CHECKED
from tilescout.measure.trial import Trial, TuningTask
from tilescout.ops.functions.function import Function
from tilescout.search.components import Components
from tilescout.search.space import Space
from tilescout.search.transferred import by_parts
from tilescout.search.validity import RecordValidator

if TYPE_CHECKING:
    from tilescout.search.metaschedule.proposer import Proposer

# A search stops when it has made this many trials and none works.
_HOPELESS = 32
# The log's order is trusted once this many of its fastest records are of the programs that their knobs give today.
_LEADERS = 3


class Session:
    def __init__(
        self, space: Space, store: Store, trials: float, seed: int = 0, components: Components | None = None
    ) -> None:
        self.space, self.trial_limit = space, trials
        self.store, self.components, self._seed = store, components or Components(), seed
        self._proposer: Proposer | None = None
        self.writer = LogWriter(store, space.work.key, space.target.kind)
        self.task = TuningTask(space.work, space.target)
        self.priors = [Store.priors()]
        self.in_flight: list[Candidate] = []
        # Candidates that the machine had no memory for. They leave no record, so a later run tries them again.
        self.passed_over: dict[Candidate, Error] = {}
        self._validator = RecordValidator(space)
        self.records: list[Record] = []
        # The records of earlier runs whose programs have not been compared with today's, by their ids.
        self._unverified: dict[int, Record] = {}
        # The records that are to be timed again, by the candidate that will replace each.
        self._outdated: dict[Candidate, Record] = {}
        self._resume(list(store.records(space.work.key)))
        self._resumed_with = len(self.records)
        # The best record at the time that the strategy had nothing more to propose.
        self._exhausted: tuple[Record | None] | None = None

    @property
    def best(self) -> Record | None:
        return fastest(self.records)

    @property
    def room(self) -> float:
        """How many more trials it may start."""
        if waiting := self._to_time_again():
            return len(waiting)
        best = self.best
        # Failures from an earlier run may have had a cause that is gone, so each run gets its own attempts.
        hopeless = best is None and len(self.records) - self._resumed_with >= _HOPELESS
        if hopeless or (self._exhausted and self._exhausted[0] is best):
            return 0
        return max(0, self.trial_limit - len(self.records) - len(self.in_flight))

    def hints(self) -> list[Candidate]:
        """The best knobs of a family that has been edited since, and for a function of several parts, each part's."""
        hint = (stale := self._validator.hint) and self.space.nearest(stale.family, stale.knobs)
        return [*([hint] if hint else []), *by_parts(self.space, self.store)]

    def propose(self, count: int, time_spent: float = 0.0) -> list[Trial]:
        """`time_spent` is a share of the time allowed."""
        if waiting := self._to_time_again():
            self.writer.require_writable()
            return self.trials_of(waiting[:count])
        if self._proposer is None:
            from tilescout.search.metaschedule.proposer import Proposer

            self.writer.require_writable()
            # A resumed search must not repeat the random draws that it has already made.
            self._proposer = Proposer(self, self._seed + 7919 * len(self.records))
        taken = {record.candidate for record in self.records} | {*self.in_flight, *self.passed_over}
        spent = max(time_spent, len(taken) / self.trial_limit)
        trials = self._proposer.propose(int(min(count, self.room)), spent, taken)
        if not trials:
            self._exhausted = (self.best,)
        self.in_flight += [each.candidate for each in trials]
        return trials

    def finish(self) -> None:
        if self._proposer:
            self._proposer.finish()

    def trials_of(self, candidates: list[Candidate]) -> list[Trial]:
        self.in_flight += candidates
        return [Trial(self.task, self.space.families[each.family], each) for each in candidates]

    def log(self, trial: Trial, again: bool = False) -> Record:
        """Record a finished trial, unless another job has meanwhile made the same one or used up the trials."""
        old = self._outdated.pop(trial.candidate, None)
        record = self._record(trial, old)

        def still_wanted(added: list[Record]) -> bool:
            known = {(each.candidate, each.time) for each in self.records} if added else set()
            self.records += [
                each for each in added if self._validator.is_valid(each) and (each.candidate, each.time) not in known
            ]
            repeated = any(each.knobs == record.knobs and each.family == record.family for each in self.records)
            return again or bool(old) or (not repeated and len(self.records) < self.trial_limit)

        if self.writer.append(record, still_wanted):
            self.records.append(record)
        if old:
            self.records = without_replaced(each for each in self.records if each is not old)
            self._verify_leaders()
        return record

    def reusable(self, candidates: Iterable[Candidate]) -> dict[Candidate, Record]:
        """The records that the log already has of these candidates, but for those whose programs have changed."""
        wanted = set(candidates)
        if self._outdated:
            for record in [each for each in self.records if each.candidate in wanted and id(each) in self._unverified]:
                self._verify(record)
        wanted -= self._outdated.keys()
        return {each.candidate: each for each in self.records if each.candidate in wanted}

    def _verify_leaders(self) -> None:
        while leaders := [each for each in ranked(self.records)[:_LEADERS] if id(each) in self._unverified]:
            self._verify(leaders[0])
        if (best := self.best) and best.time in self._earlier and self._needs_full_check(best):
            self._outdated.setdefault(best.candidate, best)

    def _needs_full_check(self, record: Record) -> bool:
        """A user's schedule that has passed on the samples alone may be wrong, and must not hold the lead so."""
        family = self.space.families.get(record.family)
        unchecked = FULLY_CHECKED not in (record.checked or "") and not record.modelled
        return unchecked and family is not None and not is_built_in(family)

    def _verify(self, record: Record) -> None:
        """Drop a record that is void, and mark one whose program or model has changed to be timed again."""
        del self._unverified[id(record)]
        if not (found := self._validator.is_valid(record) and self._validator.rebuild(record)):
            self.records = list(filter(self._validator.is_valid, self.records))
        elif not self._validator.holds_time(record, found[2]):
            self._outdated[found[0].candidate] = record

    def _to_time_again(self) -> list[Candidate]:
        return [each for each in self._outdated if each not in self.in_flight and each not in self.passed_over]

    def _record(self, trial: Trial, old: Record | None) -> Record:
        work, target, findings = self.space.work, self.space.target, dict(trial.findings or {})
        if findings["outcome"] != "ok":
            findings["revision"] = self._validator.revision(trial.family, findings["outcome"])
        if isinstance(work, Function):
            findings["details"] = findings.get("details", {}) | {"signature": work.signature, "flops": work.flops}
        if isinstance(work, Function) and findings["outcome"] == "ok" and (old or self._takes_lead(findings)):
            # `logs export` needs the function, and has only the log. The best record outlives any pruning.
            findings["details"]["function"] = base64.b64encode(zlib.compress(work.source.encode())).decode()
        if old:
            findings["details"] = findings.get("details", {}) | {"replaces": old.program or ""}
        return Record(
            workload=work.key,
            target=target.identity,
            family=trial.candidate.family,
            knobs=trial.candidate.knobs,
            predicted=trial.predicted,
            modelled=target.modelled,
            time=round(time.time(), 6),
            **findings,
        )

    def _takes_lead(self, findings: dict[str, Any]) -> bool:
        return not (best := self.best) or findings["seconds"] / findings.get("drift", 1) < best.score

    def _resume(self, logged: list[Record]) -> None:
        """Take the records that count as this search's trials. New candidates will race the best of them."""
        logged = without_replaced(logged)
        if found := self._validator.best(lambda accept: fastest(filter(accept, logged))):
            record, family, program = found
            # A kernel that has not been checked could crash its rivals' trials, and its old time is not its own.
            if self._validator.holds_time(record, program) and not self._needs_full_check(record):
                self.task.logged_best = family, record.knobs, record.score
        self.records = list(filter(self._validator.is_valid, logged))
        self._unverified = {id(each): each for each in self.records if each.ok and each.family in self.space.families}
        self._earlier = {each.time for each in self.records}
        self._verify_leaders()
        for name in self._validator.changed.keys() & self.space.families.keys():
            message = (
                f"The family {name} has changed since it was tuned for {self.space.work}: its old trials are void."
            )
            warnings.warn(message, LogWarning, stacklevel=2)
