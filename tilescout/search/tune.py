"""Search for the schedules of one workload, or of many under one budget."""

import collections
import math
import numbers
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.errors import Error, TuningError
from tilescout.logs.record import Record, fastest, without_replaced
from tilescout.logs.store import Folder, Store
from tilescout.measure.local import LocalMeasurer
from tilescout.measure.memory import require_memory
from tilescout.measure.trial import Measurer, require_runnable
from tilescout.ops import Workload
from tilescout.search.components import Components
from tilescout.search.job import Job, JobEntry
from tilescout.search.ranges import samples, with_samples
from tilescout.search.result import Progress, SearchResult
from tilescout.search.session import Session

DEFAULT_TRIALS = 64


class _NotReached(TuningError):
    """The time ran out before a workload's first trial."""


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Components):
    """The keywords of `tilescout.tune`, which documents them."""

    target: str | Target = "cpu"
    trials: int | None = None
    seconds: float | None = None
    threads: int | None = None
    logs: Folder = None
    seed: int = 0
    family: str | None = None
    ray: str | None = None
    rpc: str | None = None
    knobs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trials is not None and not (isinstance(self.trials, numbers.Integral) and self.trials >= 1):
            raise TuningError(f"trials must be a whole number of at least 1, not {self.trials!r}.")
        if self.seconds is not None and not (isinstance(self.seconds, numbers.Real) and 0 < self.seconds < math.inf):
            raise TuningError(f"seconds must be a positive number, not {self.seconds!r}.")
        if not isinstance(self.seed, numbers.Integral):
            raise TuningError(f"seed must be a whole number, not {self.seed!r}.")
        if self.ray is not None and self.rpc is not None:
            raise TuningError("Measure either on a Ray cluster or on a board: give ray or rpc, not both.")

    @property
    def trial_limit(self) -> float:
        return self.trials or (math.inf if self.seconds else DEFAULT_TRIALS)


def tune_many(
    weights: Mapping[Workload, float],
    options: SearchOptions,
    progress: Callable[[Progress], None],
    footprints: Mapping[Workload, int] | None = None,
) -> dict[Workload, SearchResult | Error]:
    """Each workload's result, or why it has none. A weight is how often the workload runs.

    A workload with a range of sizes gives way to its samples, less those that the time did not reach.

    `trials` is for each workload. `seconds` is for them all, and goes where most run time can be saved.
    `footprints` has, for a model's workloads, the bytes of weights that it reads between two calls of one.
    """
    started, store = time.monotonic(), options.store(options.logs)
    measurer, machine = _connect(options)
    measurer.deadline = started + (options.seconds or math.inf)
    measurer.footprints = {each: size for work, size in (footprints or {}).items() for each in samples(work, machine)}

    def open_session(work: Workload) -> Session:
        if options.ray is None:
            require_memory(work, machine)
        space = options.space_for(work, machine, options.family, options.knobs)
        space.require_any()
        return Session(space, store, options.trial_limit, int(options.seed), options)

    def on_record(entry: JobEntry, record: Record) -> None:
        if record.ok and entry.session and (database := options.foreign("database")) is not None:
            from tilescout.search.database import commit

            commit(database, record, entry.session.space)
        progress(_progress(job, entry, record))

    with measurer:
        named = {work.on(machine): weight for work, weight in weights.items()}
        weights = with_samples(named, machine)
        if weights and options.ray is None:
            _warm_up(measurer, next(iter(weights)), machine, store, options.trial_limit)
        job = Job(weights, measurer, open_session, on_record)
        job.run()
    outcomes = {entry.work: _result(entry, machine, store, options.seconds) for entry in job.entries}
    unreached = [work for work, each in outcomes.items() if isinstance(each, _NotReached) and work not in named]
    if unreached and any(isinstance(each, SearchResult) for each in outcomes.values()):
        count = f"{len(unreached)} of {len(outcomes)} sizes"
        warnings.warn(f"The time ran out before {count}, which stay untuned. The same job resumes.", stacklevel=3)
        return {work: each for work, each in outcomes.items() if work not in unreached}
    return outcomes


def _connect(options: SearchOptions) -> tuple[Measurer, Target]:
    """The measurer that runs the trials, and the target as it is on that machine."""
    target, threads = backends.from_tvm(options.target, options.threads)
    if options.foreign("builder") is not None or options.foreign("runner") is not None:
        return _foreign_measurer(options, backends.resolve(target, threads))
    if options.ray is not None:
        from tilescout.measure.remote import cluster

        return cluster.connect(options.ray, target, threads)
    if options.rpc is not None:
        from tilescout.measure.remote import board

        return board.connect(options.rpc, target, threads)
    machine = backends.resolve(target, threads)
    require_runnable(machine)
    return LocalMeasurer(machine), machine


def _foreign_measurer(options: SearchOptions, machine: Target) -> tuple[Measurer, Target]:
    from tilescout.search.metaschedule.foreign import ForeignMeasurer

    if options.ray is not None or options.rpc is not None or machine.modelled:
        raise TuningError("TVM's builder and runner need a CPU or a GPU of this machine, to check their kernels on.")
    if options.runner is not None and options.foreign("runner") is None:
        raise TuningError("tilescout's runner times only its own builder's code. Leave runner out, or give TVM's.")
    require_runnable(machine)
    return ForeignMeasurer(machine, options.foreign("builder"), options.runner), machine


def _warm_up(measurer: Measurer, work: Workload, target: Target, store: Store, limit: float) -> None:
    """Start the workers before this process imports TVM, so that they all load it at once."""
    try:
        require_memory(work, target)
    except Error:
        return
    if sum(record.measured_on(target) for record in store.records(work.key)) < limit:
        measurer.get_ready(work)


def _progress(job: Job, entry: JobEntry, record: Record) -> Progress:
    session = entry.session
    assert session is not None
    limit = session.trial_limit
    to_come = sum(
        limit - len(each.session.records if each.session else ()) for each in job.entries if each.wants_trials
    )
    left = min(job.measurer.deadline - time.monotonic(), (to_come or len(job.in_flight)) * job.pace)
    shown_limit = None if limit == math.inf else int(limit)
    return Progress(entry.work, record, session.best, len(session.records), shown_limit, max(0.0, left))


def _result(entry: JobEntry, target: Target, store: Store, seconds: float | None) -> SearchResult | Error:
    work, log = entry.work, store.path_for(entry.work.key, target.kind)
    if entry.error:
        return entry.error
    # The time may have run out before a workload's turn, and earlier runs' records still count.
    if entry.session:
        records = entry.session.records
    else:
        records = without_replaced(each for each in store.records(work.key) if each.measured_on(target))
    if best := fastest(records):
        return SearchResult(work, target, best, records, log)
    if entry.session and entry.session.passed_over:
        return next(iter(entry.session.passed_over.values()))
    if not records and seconds:
        return _NotReached(f"No trial of {work} finished in {seconds:g} s. Allow more seconds.")
    if not records:
        return TuningError(f"Every family that takes {work} refuses all of its knobs.")
    causes = collections.Counter(f"{record.family}, {record.outcome}: {record.cause}" for record in records)
    lines = "".join(f"\n  {count} x {cause}" for cause, count in causes.most_common(5))
    return TuningError(
        f"None of the {len(records)} schedules tried for {work} works. They are in {log}, and the causes are:{lines}"
    )
