"""`tilescout.tune`."""

import collections
import contextlib
import math
import numbers
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilescout import ops, targets
from tilescout.errors import TargetError, TuningError
from tilescout.logs.record import Record, fastest
from tilescout.logs.store import Folder, Store
from tilescout.measure.lab import open_lab
from tilescout.measure.memory import require_memory
from tilescout.ops import Workload
from tilescout.search.session import Session, own_records
from tilescout.space import Space
from tilescout.targets import Target

DEFAULT_TRIALS = 64


@dataclass(frozen=True)
class Progress:
    """How a search stands after a trial."""

    workload: Workload
    latest: Record
    best: Record | None
    trials: int
    trial_limit: int | None
    seconds_left: float


@dataclass(frozen=True)
class Result:
    workload: Workload
    target: Target
    best: Record
    # Every record of this workload and target in the user's log, failures too.
    records: list[Record] = field(repr=False)
    log: Path

    @property
    def gflops(self) -> float:
        return self.workload.flops / (self.best.seconds or math.inf) / 1e9

    @property
    def families(self) -> dict[str, Record]:
        """Each family's fastest record, fastest first."""
        ranked = sorted((record for record in self.records if record.ok), key=lambda record: record.seconds or 0.0)
        best: dict[str, Record] = {}
        for record in ranked:
            best.setdefault(record.family, record)
        return best

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": str(self.workload),
            "target": self.target.identity,
            "best": self.best.to_json(),
            "gflops": self.gflops,
            "trials": len(self.records),
            "failures": dict(collections.Counter(record.outcome for record in self.records if not record.ok)),
            "families": {
                name: {
                    "seconds": record.seconds,
                    "knobs": record.knobs,
                    "scratch_bytes": record.details.get("scratch_bytes"),
                }
                for name, record in self.families.items()
            },
            "log": str(self.log),
        }


def tune(
    workload: str | Workload,
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    threads: int | None = None,
    logs: Folder = None,
    seed: int = 0,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Search for a fast schedule, and log every trial. A repeated call resumes.

    `trials` caps the records that the log holds for this workload and target; it is 64 unless `seconds` is given.
    `seconds` caps the whole call. `progress` is called after each trial.
    """
    started = time.monotonic()
    trial_limit = _trial_limit(trials, seconds, seed)
    deadline = started + (seconds or math.inf)
    work, machine, store = ops.parse(workload), targets.resolve(target, threads), Store(logs)
    if not machine.runnable:
        raise TargetError(f"This machine can compile for {machine} but cannot run it, so it cannot tune for it.")
    require_memory(work, machine)
    log = store.path_for(work.key, machine.kind)

    with open_lab(work, machine, deadline) as lab:
        if sum(record.measured_on(machine) for record in store.records(work.key)) < trial_limit:
            # Before the space, whose families import TVM: the workers then load it at the same time.
            lab.start()
        space = Space(work, machine)
        space.require_any()
        records = own_records(space, store)
        if len(records) < trial_limit:
            store.require_writable(work.key, machine.kind)
            from tilescout.search import metaschedule

            report = _reporter(work, trial_limit, deadline, progress)
            session = Session(space, store, lab, trial_limit, seed, report)
            with contextlib.suppress(TimeoutError):
                metaschedule.search(session)
            records = session.records

    if (best := fastest(records)) is None:
        raise TuningError(_why_nothing_works(work, records, seconds, log))
    return Result(work, machine, best, records, log)


def _trial_limit(trials: int | None, seconds: float | None, seed: int) -> float:
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 1):
        raise TuningError(f"trials must be a whole number of at least 1, not {trials!r}.")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise TuningError(f"seconds must be a positive number, not {seconds!r}.")
    if not isinstance(seed, int):
        raise TuningError(f"seed must be a whole number, not {seed!r}.")
    return trials or (math.inf if seconds else DEFAULT_TRIALS)


def _reporter(
    work: Workload, limit: float, deadline: float, progress: Callable[[Progress], None] | None
) -> Callable[[list[Record]], None]:
    times = [time.monotonic()]

    def report(records: list[Record]) -> None:
        if progress is None:
            return
        times.append(now := time.monotonic())
        # The first trial also waits for the workers to start, so it says little about the pace.
        paced = times[1:] if len(times) > 4 else times
        pace = (now - paced[0]) / (len(paced) - 1)
        left = max(0.0, min(deadline - now, (limit - len(records)) * pace))
        progress(
            Progress(work, records[-1], fastest(records), len(records), None if limit == math.inf else int(limit), left)
        )

    return report


def _why_nothing_works(work: Workload, records: list[Record], seconds: float | None, log: Path) -> str:
    if not records:
        if seconds:
            return f"No trial of {work} finished in {seconds:g} s. Allow more seconds."
        return f"Every family that takes {work} refuses all of its knobs."
    causes = collections.Counter(f"{record.family}, {record.outcome}: {record.cause}" for record in records)
    lines = "".join(f"\n  {count} x {cause}" for cause, count in causes.most_common(5))
    return f"None of the {len(records)} schedules tried for {work} works. They are in {log}, and the causes are:{lines}"
