"""Trials on this machine: builders compile side by side, and one runner has the device."""

import atexit
import math
import os
import platform
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from tilescout.backends import Target, backend_of
from tilescout.deploy import host
from tilescout.errors import TuningError
from tilescout.family import Candidate
from tilescout.measure import jobs, user_code
from tilescout.measure.jobs import Built
from tilescout.measure.memory import available_memory
from tilescout.measure.runner import Leader, Measurement, Runner
from tilescout.measure.trial import Measurer, OutOfTime, Trial
from tilescout.measure.worker import Worker, WorkerFailure
from tilescout.ops import Workload

# TVM, and a compiler under it.
_BUILDER_BYTES = 600 << 20
_BUILD_SECONDS = 120.0
_RUN_SECONDS = 20.0
# A kernel slower than this many operations a second, even unscheduled, is taken to hang.
_SLOWEST_RATE = 1e9
# The full check runs it about this many times.
_CHECK_RUNS = 4
# Builders idle while a batch's last build ends, which is a smaller share of a larger batch.
_LEAST_BATCH = 6


class _WorkerPool:
    def __init__(self) -> None:
        self.builders: list[Worker] = []
        self.runner = Worker()
        # Two searches at once would also spoil each other's timings.
        self.lock = threading.RLock()

    def stop(self) -> None:
        for worker in (*self.builders, self.runner):
            worker.stop()


# Workers outlive a search, because starting one takes as long as ten trials.
_pool = _WorkerPool()
atexit.register(_pool.stop)


class LocalMeasurer(Measurer):
    """`make_runner` stands in for the target's own Runner, to run kernels elsewhere. Records name `machine`."""

    def __init__(
        self, target: Target, make_runner: Callable[[Workload, Any], Runner] | None = None, machine: str | None = None
    ) -> None:
        self._target, self._make_runner, self._machine = target, make_runner, machine or platform.node()
        # A kernel that is timed on this CPU needs it to itself, so building and timing take turns.
        self._exclusive = backend_of(target).uses_host_cpu and make_runner is None
        # Otherwise builders never wait, except on a modelled target, where ordered batches make the search repeatable.
        self._streaming = not self._exclusive and not target.modelled
        self._time_limit = trial_seconds()
        # Each trial, and when it was submitted if the workers had started by then.
        self._in_flight: dict[Trial, float | None] = {}
        self._latencies: deque[float] = deque(maxlen=16)
        self._warm = self._machine_failed = False
        self._unbuilt: deque[Trial] = deque()
        self._built: list[tuple[Trial, Built]] = []
        # The logs' best schedules while they are being rebuilt, with their seconds.
        self._rebuilding: dict[Trial, float] = {}
        # What each busy worker's answer, or failure, is to be passed to.
        self._handlers: dict[Worker, Callable[[Any], None]] = {}

    def __enter__(self) -> Self:
        _pool.lock.acquire()
        affordable = max(len(_pool.builders), available_memory() // _BUILDER_BYTES, 1)
        count = min(host.usable_cpus(), backend_of(self._target).most_builders, affordable)
        _pool.builders += [Worker() for _ in range(count - len(_pool.builders))]
        self._builders, self._runner = _pool.builders[:count], _pool.runner
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            # A board serves one client at a time, so its runner must let go. After a fault of the machine all do:
            # they keep the environment and the limits that they started with, which the user may now mend.
            for worker in (*self._builders, self._runner):
                if worker.busy or self._machine_failed or (self._make_runner and worker is self._runner):
                    worker.stop()
        finally:
            _pool.lock.release()

    def get_ready(self, work: Workload) -> None:
        for builder in self._working:
            if not builder.busy and not self._has_state(builder, self._builder_state):
                self._start(builder, self._builder_state, jobs.load_compiler, self._target, self._streaming)
        self._get_runner_ready(work)

    def _get_runner_ready(self, work: Workload) -> None:
        # A modelled target's runner remembers what it has run, which must not carry over to another search.
        footprint = self.footprints.get(work, 0)
        state = work, footprint, self._target, self._make_runner, self if self._target.modelled else None
        if not self._runner.busy and not self._has_state(self._runner, state):
            self._start(self._runner, state, jobs.set_up, self._make_runner, work, self._target, footprint)

    def room(self) -> int:
        if self._latencies and time.monotonic() + statistics.median(self._latencies) > self.deadline:
            # It would be cut short, and its builder would have to be started again for the next search.
            return 0
        if self._streaming:
            # Two spare trials keep the builders busy while the search proposes more.
            return max(0, len(self._builders) + 2 - len(self._in_flight))
        return 0 if self._in_flight else 1 if self._starting_up else max(_LEAST_BATCH, len(self._builders))

    def submit(self, trials: list[Trial]) -> None:
        task = trials[0].task
        if [trial for trial in trials if user_code.edited(trial.family)]:
            for builder in (each for each in _pool.builders if not each.busy):
                builder.stop()
        if task.logged_best and not task.leader and not self._target.modelled:
            (family, knobs, seconds), task.logged_best = task.logged_best, None
            self._unbuilt.append(rebuilt := Trial(task, family, Candidate(family.name, knobs)))
            self._rebuilding[rebuilt] = seconds
        self._in_flight |= dict.fromkeys(trials, time.monotonic() if self._warm else None)
        self._unbuilt += [trial for trial in trials if not trial.built]
        self._built += [(trial, trial.built) for trial in trials if trial.built]
        self._dispatch()

    def next_finished(self) -> Trial:
        while True:
            for trial in list(self._in_flight)[: 1 if self._target.modelled else None]:
                if trial.findings or trial.error:
                    if (submitted := self._in_flight.pop(trial)) and (trial.findings or {}).get("outcome") == "ok":
                        self._latencies.append(time.monotonic() - submitted)
                    self._warm = True
                    self._machine_failed |= trial.error is not None
                    trial.findings = trial.findings and trial.findings | {"machine": self._machine}
                    return trial
            if time.monotonic() >= self.deadline:
                raise OutOfTime
            self._dispatch()
            for worker in Worker.finished(list(self._handlers), self.deadline) if self._handlers else ():
                try:
                    answer = worker.result()
                except WorkerFailure as failure:
                    answer = failure
                self._handlers.pop(worker)(answer)
            if self._streaming:
                self._dispatch()

    @property
    def _starting_up(self) -> bool:
        """Until the first result, build one trial at a time: timing waits for the whole batch to be built."""
        return self._exclusive and not self._warm

    @property
    def _working(self) -> list[Worker]:
        return self._builders[:1] if self._starting_up else self._builders

    @property
    def _builder_state(self) -> object:
        return self._target.kind, self._streaming

    def _dispatch(self) -> None:
        """Give each idle worker its next job."""
        if not (waiting := [*(trial for trial, _ in self._built), *self._unbuilt]):
            return
        self.get_ready(waiting[0].task.work)
        for builder in self._working:
            if self._unbuilt and not builder.busy:
                self._build(builder, self._unbuilt.popleft())
        if self._exclusive and (self._unbuilt or any(builder.busy for builder in self._builders)):
            return
        ready = self._built
        if self._target.modelled:
            # Of equal times the first is both the best and the one that is checked, so the order must be the log's.
            first = next((trial for trial in self._in_flight if not trial.findings and not trial.error), None)
            ready = [each for each in ready if each[0] is first]
        if ready and not self._runner.busy:
            trial, built = ready[0]
            if not any(rebuilt.task is trial.task for rebuilt in self._rebuilding):
                self._built = [each for each in self._built if each[0] is not trial]
                self._measure(trial, built)

    def _start(self, worker: Worker, state: object, job: Callable[..., None], *arguments: Any) -> None:
        def started(answer: Any) -> None:
            if isinstance(answer, WorkerFailure):
                worker.stop()
                # A runner that cannot get ready fails its own workload's trials, and leaves the others.
                for trial in self._in_flight:
                    if not trial.findings and (worker is not self._runner or trial.task.work in arguments):
                        trial.error = TuningError(f"A worker could not get ready for {trial.task.work}: {answer}")
                self._unbuilt = deque(trial for trial in self._unbuilt if not trial.error)
                self._built = [(trial, built) for trial, built in self._built if not trial.error]

        self._send(worker, started, math.inf, job, *arguments)
        worker.state = state

    def _build(self, builder: Worker, trial: Trial) -> None:
        task, intrinsics = trial.task, user_code.intrinsics()

        def built(answer: Built | WorkerFailure) -> None:
            failed = isinstance(answer, WorkerFailure)
            if failed and user_code.supplies(str(answer)) and user_code.intrinsics().keys() != intrinsics.keys():
                return self._unbuilt.appendleft(trial)
            seconds = self._rebuilding.pop(trial, None)
            if isinstance(answer, WorkerFailure):
                trial.fail(answer, "build_error")
            elif seconds:
                task.leader = Leader(answer.artifact, seconds)
            elif not trial.error:
                self._built.append((trial, answer))

        recipe = trial.family, task.work, task.target, trial.candidate.knobs, intrinsics
        self._send(builder, built, self._time_limit or _BUILD_SECONDS, jobs.build, *recipe)

    def _measure(self, trial: Trial, built: Built) -> None:
        task = trial.task

        def measured(answer: Measurement | WorkerFailure) -> None:
            if isinstance(answer, WorkerFailure):
                trial.fail(answer, "crash", program=built.program)
            else:
                trial.conclude(answer, built)
            if isinstance(answer, WorkerFailure) or answer.verdict.problem:
                # A wrong kernel may have written anywhere, and a GPU that has faulted stays so for its process.
                self._runner.stop()

        limit = self._time_limit or _RUN_SECONDS + _CHECK_RUNS * task.work.flops / _SLOWEST_RATE
        self._send(self._runner, measured, limit, jobs.measure, built.artifact, trial.family.error_growth, task.leader)

    def _send(self, worker: Worker, handler: Callable[[Any], None], limit: float, *job: Any) -> None:
        try:
            worker.submit(limit, *job)
        except WorkerFailure as failure:
            handler(failure)
        else:
            self._handlers[worker] = handler

    @staticmethod
    def _has_state(worker: Worker, state: object) -> bool:
        return worker.alive and worker.state == state


class LocalBuilders(LocalMeasurer):
    """Stops short of the runner, and leaves each trial's code in `built`."""

    def _get_runner_ready(self, work: Workload) -> None:
        """It has none."""

    def _measure(self, trial: Trial, built: Built) -> None:
        trial.built, trial.findings = built, {"outcome": "built"}


def trial_seconds() -> float | None:
    """The user's limit on each build and each run, if any."""
    if (text := os.environ.get("TILESCOUT_TRIAL_SECONDS")) is None:
        return None
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise TuningError(f"TILESCOUT_TRIAL_SECONDS must be a positive number, not {text!r}.")
    return limit
