"""Share one measurer, and one budget of time, among the searches of many workloads."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilescout.errors import Error, LogError
from tilescout.faults import is_shortage, require_sound_machine
from tilescout.logs.record import Record, fastest
from tilescout.measure.trial import Measurer, OutOfTime, Trial
from tilescout.ops import Workload
from tilescout.search.session import Session

# Moving to another workload costs its reference result, so each keeps the measurer for this many trials.
_TURN = 12
# A search's recent gains are judged over this many trials.
_WINDOW = 24
# When more of a workload's candidates than this run out of memory, their scratch space is not the cause.
_MOST_SHORTAGES = 3


@dataclass(eq=False)
class JobEntry:
    """One workload of a job."""

    work: Workload
    # How often it runs.
    weight: float
    session: Session | None = None
    error: Error | None = None
    # This job's trials of it, and the time that they took.
    trials: int = 0
    seconds: float = 0.0

    @property
    def wants_trials(self) -> bool:
        return self.error is None and (self.session is None or self.session.room > 0)

    def expected_gain(self) -> float:
        """The run time that a second of tuning it can be expected to save."""
        records = self.session.records if self.session else []
        now, before = fastest(records), fastest(records[: max(1, len(records) - _WINDOW)])
        if now is None or now.seconds is None:
            return math.inf
        recent = before.score / now.score - 1 if before else 1.0
        # A search with no recent gain keeps a small chance, which falls with its number of trials.
        gain_a_trial = min(recent, 0.5) / _WINDOW + 1 / len(records) ** 2
        return self.weight * now.seconds * gain_a_trial * (self.trials + 1) / (self.seconds + 0.25)


class Job:
    """Without a deadline, workloads are tuned one after the other. With one, each first gets a short turn."""

    def __init__(
        self,
        weights: Mapping[Workload, float],
        measurer: Measurer,
        open_session: Callable[[Workload], Session],
        on_record: Callable[[JobEntry, Record], None] = lambda entry, record: None,
    ) -> None:
        self.entries = [JobEntry(work, weight) for work, weight in weights.items()]
        self.measurer, self._open_session, self._on_record = measurer, open_session, on_record
        self.in_flight: dict[Trial, JobEntry] = {}
        self._started = time.monotonic()
        self._result_times: list[float] = []
        self._current: JobEntry | None = None
        self._turn_left = 0.0

    @property
    def pace(self) -> float:
        """Seconds a trial. The first also waited for the workers to start, and trials finish in batches."""
        first, *later = self._result_times
        return (later[-1] - first) / len(later) if len(later) >= 4 else 0.25

    def run(self) -> None:
        """Keep the measurer full until there is nothing more to propose, or the time is up.

        This takes the place of MetaSchedule's task scheduler, which has one batch of a task in flight at a time, sets
        every task up before the first trial, and has no deadline.
        """
        with contextlib.suppress(OutOfTime):
            while (trials := self._propose()) or self.in_flight:
                if trials:
                    self.measurer.submit(trials)
                else:
                    self._collect()
        for entry in self.entries:
            if entry.session and not entry.error:
                entry.session.finish()

    def _propose(self) -> list[Trial]:
        """The next trials, all of one workload. There are none while the measurer is full, or when the job is over."""
        while (
            (room := self.measurer.room())
            and time.monotonic() < self.measurer.deadline
            and (entry := self._next_entry())
        ):
            try:
                if entry.session is None:
                    entry.session = self._open_session(entry.work)
                    self._turn_left = 0
                    continue
                spent = (time.monotonic() - self._started) / (self.measurer.deadline - self._started)
                trials = entry.session.propose(room, spent)
            except LogError:
                raise
            except Error as error:
                entry.error = error
                continue
            except (OSError, MemoryError, ImportError) as error:
                require_sound_machine(error)
                raise
            if trials:
                self._turn_left -= len(trials)
                self.in_flight |= dict.fromkeys(trials, entry)
                return trials
        return []

    def _collect(self) -> None:
        """Wait for the next trial to finish, and log it. Raises OutOfTime at the deadline."""
        trial = self.measurer.next_finished()
        entry, now = self.in_flight.pop(trial), time.monotonic()
        assert entry.session is not None
        entry.trials += 1
        entry.seconds += now - self._result_times[-1] if self._result_times else 0.0
        self._result_times.append(now)
        entry.session.in_flight.remove(trial.candidate)
        if trial.error and is_shortage(trial.error) and len(entry.session.passed_over) < _MOST_SHORTAGES:
            entry.session.passed_over[trial.candidate] = trial.error
            warnings.warn(f"Going on without {trial.candidate}. {trial.error}", stacklevel=2)
        elif trial.error:
            entry.error = entry.error or trial.error
        else:
            self._on_record(entry, entry.session.log(trial))

    def _next_entry(self) -> JobEntry | None:
        if self._current and self._current.wants_trials and self._turn_left > 0:
            return self._current
        waiting = [entry for entry in self.entries if entry.wants_trials]
        if not waiting:
            return None
        if self.measurer.deadline == math.inf:
            self._current, self._turn_left = waiting[0], math.inf
        elif untried := [
            each for each in waiting if not (each.session and (each.session.records or each.session.in_flight))
        ]:
            # Heaviest first, in case the time runs out; and briefly, so that it may not.
            self._current, self._turn_left = max(untried, key=lambda entry: entry.weight * entry.work.flops), 1
        else:
            self._current, self._turn_left = max(waiting, key=JobEntry.expected_gain), _TURN
        return self._current
