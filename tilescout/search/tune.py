"""`tilescout.tune`, for one workload or for many under one budget."""

import collections
import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.errors import Error, TargetError, TuningError, suggest
from tilescout.logs.record import Record, fastest, without_replaced
from tilescout.logs.store import Folder, Store
from tilescout.measure.local import LocalMeasurer
from tilescout.measure.memory import require_memory
from tilescout.measure.trial import Measurer
from tilescout.ops import Workload
from tilescout.ops.function import as_workload
from tilescout.search import strategies
from tilescout.search.job import Entry, Job
from tilescout.search.result import Progress, Result
from tilescout.search.session import Session
from tilescout.search.space import Space

DEFAULT_TRIALS = 64


def tune(
    workload: Any,
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    threads: int | None = None,
    logs: Folder = None,
    seed: int = 0,
    family: str | None = None,
    strategy: str = "xgboost",
    ray: str | None = None,
    rpc: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Search for a fast schedule, and log every trial. A repeated call resumes.

    `workload` may also be your own PrimFunc or list of TE tensors. `trials` caps the records that the log holds for
    it and the target; it is 64 unless `seconds` is given. `seconds` caps the whole call. `family` searches only that
    one. `ray` and `rpc` are addresses to measure at. `progress` is called after each trial.
    """
    settings = {"family": family, "strategy": strategy, "ray": ray, "rpc": rpc, "progress": progress}
    budget = {"trials": trials, "seconds": seconds, "threads": threads, "logs": logs, "seed": seed}
    [outcome] = tune_many({as_workload(workload): 1.0}, target, **(budget | settings)).values()  # type: ignore[arg-type]
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def tune_many(
    weights: Mapping[Workload, float],
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    threads: int | None = None,
    logs: Folder = None,
    seed: int = 0,
    family: str | None = None,
    strategy: str = "xgboost",
    ray: str | None = None,
    rpc: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> dict[Workload, Result | Error]:
    """Each workload's result, or why it has none. A weight is how often the workload runs.

    `trials` is for each workload. `seconds` is for them all, and goes where most run time can be saved.
    """
    started = time.monotonic()
    trial_limit = _trial_limit(trials, seconds, seed, strategy)
    store = Store(logs)
    measurer, machine = _measurer(target, threads, ray, rpc)
    measurer.deadline = started + (seconds or math.inf)

    def open_session(work: Workload) -> Session:
        if ray is None:
            require_memory(work, machine)
        space = Space(work, machine, family)
        space.require_any()
        return Session(space, store, trial_limit, int(seed), strategy)

    with measurer:
        _warm_up(measurer, weights, machine, store, trial_limit, local=ray is None)
        from tilescout.search import metaschedule

        job = Job(
            weights, measurer, open_session, lambda entry, record: progress and progress(_progress(job, entry, record))
        )
        metaschedule.search(job)
    return {entry.work: _result(entry, machine, store, seconds) for entry in job.entries}


def _trial_limit(trials: int | None, seconds: float | None, seed: int, strategy: str) -> float:
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 1):
        raise TuningError(f"trials must be a whole number of at least 1, not {trials!r}.")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise TuningError(f"seconds must be a positive number, not {seconds!r}.")
    if not isinstance(seed, numbers.Integral):
        raise TuningError(f"seed must be a whole number, not {seed!r}.")
    if strategy not in strategies.NAMES:
        raise TuningError(f"There is no strategy {strategy!r}. {suggest(strategy, strategies.NAMES)}")
    return trials or (math.inf if seconds else DEFAULT_TRIALS)


def _measurer(target: str | Target, threads: int | None, ray: str | None, rpc: str | None) -> tuple[Measurer, Target]:
    """Where trials run, and the target as it is there."""
    if ray is not None and rpc is not None:
        raise TuningError("Measure either on a Ray cluster or on a board: give ray or rpc, not both.")
    if ray is not None:
        from tilescout.measure.remote.cluster import connect

        return connect(ray, target, threads)
    if rpc is not None:
        from tilescout.measure.remote.board import connect

        return connect(rpc, target, threads)
    machine = backends.resolve(target, threads)
    require_runnable(machine)
    return LocalMeasurer(machine), machine


def require_runnable(target: Target) -> None:
    if not target.runnable:
        raise TargetError(
            f"This machine can compile for {target} but cannot run it, so it cannot tune for it. "
            "Tune where it runs, or measure there with --ray or --rpc."
        )


def _warm_up(
    measurer: Measurer, weights: Mapping[Workload, float], target: Target, store: Store, limit: float, local: bool
) -> None:
    """Start the workers before this process imports TVM, so that they all load it at once."""
    for work in list(weights)[:1] if local else ():
        try:
            require_memory(work, target)
        except Error:
            return
        if sum(record.measured_on(target) for record in store.records(work.key)) < limit:
            measurer.get_ready(work)


def _progress(job: Job, entry: Entry, record: Record) -> Progress:
    session = entry.session
    assert session is not None
    limit = session.trial_limit
    to_come = sum(
        limit - len(each.session.records if each.session else ()) for each in job.entries if each.wants_trials
    )
    left = min(job.measurer.deadline - time.monotonic(), (to_come or len(job.in_flight)) * job.pace)
    shown_limit = None if limit == math.inf else int(limit)
    return Progress(entry.work, record, session.best, len(session.records), shown_limit, max(0.0, left))


def _result(entry: Entry, target: Target, store: Store, seconds: float | None) -> Result | Error:
    work, log = entry.work, store.path_for(entry.work.key, target.kind)
    if entry.error:
        return entry.error
    # The time may have run out before a workload's turn, and earlier runs' records still count.
    if entry.session:
        records = entry.session.records
    else:
        records = without_replaced(each for each in store.records(work.key) if each.measured_on(target))
    if best := fastest(records):
        return Result(work, target, best, records, log)
    if entry.session and entry.session.passed_over:
        return next(iter(entry.session.passed_over.values()))
    if not records and seconds:
        return TuningError(f"No trial of {work} finished in {seconds:g} s. Allow more seconds.")
    if not records:
        return TuningError(f"Every family that takes {work} refuses all of its knobs.")
    causes = collections.Counter(f"{record.family}, {record.outcome}: {record.cause}" for record in records)
    lines = "".join(f"\n  {count} x {cause}" for cause, count in causes.most_common(5))
    return TuningError(
        f"None of the {len(records)} schedules tried for {work} works. They are in {log}, and the causes are:{lines}"
    )
