"""Which of a log's records are still valid, given that a family may have changed since they were made.

A built-in family's record is valid while its knobs are legal, whatever program they give. A user's family that gives
another schedule has been edited, and its records are void. A failure is valid only for the code that failed.
"""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from tilescout.backends import backend_of
from tilescout.errors import ScheduleError
from tilescout.family import STOCK, Candidate, Family, Program, is_built_in
from tilescout.faults import require_sound_machine
from tilescout.logs.files import LogWarning
from tilescout.logs.record import Record, replaced
from tilescout.measure import revisions
from tilescout.measure.local import trial_seconds
from tilescout.measure.worker import describe
from tilescout.search.space import Space

Accept = Callable[[Record], bool]
Rebuilt = tuple[Record, Family[Any, Any], Program]
# When this many of a family's records do not rebuild, the fault is the family's and the rest are not tried.
_MOST_REJECTED = 3


class RecordValidator:
    def __init__(self, space: Space, logged: Callable[[], Iterable[Record]] = tuple) -> None:
        """`logged` gives the workload's records. It is called only if a program turns out to have changed."""
        self._space, self._logged = space, logged
        # For each family that a user has edited, the time of its latest record that is known to be out of date.
        self.changed: dict[str, float] = {}
        # The fastest record that is void. Its knobs are still a good hint.
        self.hint: Record | None = None
        self._rejected: dict[str, list[Record]] = collections.defaultdict(list)
        self._replaced = replaced(())
        self._revisions: dict[str, str] = {}

    def is_valid(self, record: Record) -> bool:
        if not record.measured_on(self._space.target) or (record.time or 0.0) <= self.changed.get(record.family, -1):
            return False
        if record.ok and self._is_rejected(record):
            return False
        if not self._space.covers(record.candidate):
            return False
        family = self._space.families.get(record.family)
        if family is None:
            return True
        if not record.ok:
            return record.revision == self.revision(family, record.outcome)
        return not is_built_in(family) or self.candidate(record) is not None

    def candidate(self, record: Record) -> Candidate | None:
        """The record's point, if it is legal. A knob that the family has gained since takes its default."""
        try:
            return self._space.exact(record.family, record.knobs)
        except ScheduleError:
            return None

    def revision(self, family: Family[Any, Any], outcome: str) -> str:
        """What a failure depends on, beside its knobs."""
        if family.name not in self._revisions:
            self._revisions[family.name] = revisions.revision(family)
        limit = trial_seconds() if outcome == "timeout" else None
        return self._revisions[family.name] + (f" in {limit:g} s" if limit else "")

    def best(self, fastest: Callable[[Accept], Record | None]) -> Rebuilt | None:
        """The fastest record that is valid, with the program that its knobs give today."""
        while record := fastest(
            lambda each: not self._replaced(each) and self.is_valid(each) and self._rebuildable(each)
        ):
            if found := self.rebuild(record):
                if not self.holds_time(record, found[2]):
                    self._replaced = replaced(self._logged())
                if not self._replaced(record):
                    return found
        return None

    def rebuild(self, record: Record) -> Rebuilt | None:
        """Write the record's program again. None if that shows the record to be void, which is remembered."""
        from tilescout.backends.compiler import write_program
        from tilescout.schedules import stock, stock_trace

        family, candidate = self._space.families.get(record.family), None
        if family is None:
            traced = stock_trace.Traced(record.family, record.knobs, record.trace)
            family, candidate = stock.Stock() if record.family == STOCK else traced, record.candidate
        if candidate := candidate or self.candidate(record):
            try:
                program = write_program(family, self._space.work, self._space.target, candidate.knobs)
            except Exception as error:  # a family may raise anything
                require_sound_machine(error)
                self.reject(record, describe(error))
                return None
            # The same steps give another program when a release has changed the definition that they start from.
            same_steps = record.trace is not None and record.trace == program.trace
            if is_built_in(family) or same_steps or is_current(record, program):
                return dataclasses.replace(record, knobs=candidate.knobs), family, program
        self.hint = self.hint or record
        self.changed[record.family] = record.time or 0.0
        return None

    def holds_time(self, record: Record, program: Program) -> bool:
        """Whether the record's time is still this program's. A release may change a model, and not the program."""
        if not is_current(record, program):
            return False
        work, target = self._space.work, self._space.target
        seconds = backend_of(target).modelled_seconds(program, work, target)
        return seconds is None or math.isclose(seconds, record.score, rel_tol=1e-4)

    def reject(self, record: Record, reason: str) -> None:
        """Pass over a record whose program cannot be written, does not compile or is wrong."""
        message = f"The record {record.candidate} of {self._space.work} cannot be used: {reason}"
        warnings.warn(message, LogWarning, stacklevel=2)
        self._rejected[record.family].append(record)

    def _is_rejected(self, record: Record) -> bool:
        rejected = self._rejected[record.family]
        return len(rejected) >= _MOST_REJECTED or any(record.knobs.items() <= each.knobs.items() for each in rejected)

    def _rebuildable(self, record: Record) -> bool:
        return record.family in (*self._space.families, STOCK) or record.trace is not None


def is_current(record: Record, program: Program) -> bool:
    """Whether this is the very program that was checked and timed."""
    from tilescout.backends.compiler import program_hash

    return program_hash(program) == record.program
