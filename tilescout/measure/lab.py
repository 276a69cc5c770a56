"""Turn candidates into measurements: builders work side by side, then one runner has the machine to itself."""

import atexit
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilescout.deploy import host
from tilescout.errors import TuningError
from tilescout.measure import jobs
from tilescout.measure.jobs import Built
from tilescout.measure.rig import Leader, Measurement
from tilescout.measure.worker import Worker, WorkerFailure
from tilescout.ops import Workload
from tilescout.space import Family, Knobs
from tilescout.targets import Target

# Each builder holds the compiler, about 250 MB. A CPU kernel builds about as fast as it is timed, so more builders
# would idle; a GPU kernel takes far longer to build than to time.
_MOST_BUILDERS = {"cpu": 4, "npu": 4, "cuda": 32}
_BUILD_SECONDS = 120.0
_RUN_SECONDS = 20.0
# A kernel slower than this many operations a second, even unscheduled, is taken to hang.
_SLOWEST_RATE = 1e9


@dataclass(frozen=True)
class Failure:
    outcome: str
    cause: str


class _Crew:
    def __init__(self) -> None:
        self.builders: list[Worker] = []
        self.runner = Worker()
        # Two searches at once would also spoil each other's timings.
        self.lock = threading.RLock()

    def stop(self) -> None:
        for worker in (*self.builders, self.runner):
            worker.stop()


# Workers outlive a search, because starting one takes as long as ten trials.
_crew = _Crew()
atexit.register(_crew.stop)


@contextmanager
def open_lab(work: Workload, target: Target, deadline: float = math.inf) -> Iterator["Lab"]:
    with _crew.lock:
        try:
            yield Lab(work, target, deadline)
        except BaseException:
            _crew.stop()
            raise


class Lab:
    """Its methods raise TimeoutError at the monotonic `deadline`."""

    def __init__(self, work: Workload, target: Target, deadline: float) -> None:
        self.work, self.target, self.deadline = work, target, deadline
        count = min(host.usable_cpus(), _MOST_BUILDERS[target.kind])
        _crew.builders += [Worker() for _ in range(count - len(_crew.builders))]
        self.builders, self._runner = _crew.builders[:count], _crew.runner
        self._run_limit = _limit(_RUN_SECONDS + work.flops / _SLOWEST_RATE)

    def start(self) -> None:
        """Set the workers loading, and return at once."""
        self._start_builders()
        self._start_runner()

    def build(self, recipes: Sequence[tuple[Family[Any, Any], Knobs]]) -> list[Built | Failure]:
        results: list[Built | Failure] = []
        for first in range(0, len(recipes), len(self.builders)):
            self._start_builders()
            batch = list(zip(self.builders, recipes[first:], strict=False))
            for builder, (family, knobs) in batch:
                self._await_start(builder)
                builder.submit(jobs.build, family, self.work, self.target, knobs)
            results += [
                self._outcome(builder, max(_BUILD_SECONDS, self._run_limit), "build_error") for builder, _ in batch
            ]
        return results

    def measure(self, built: Built, error_growth: float, leader: Leader | None) -> Measurement | Failure:
        self._start_runner()
        for worker in (*self.builders, self._runner):
            self._await_start(worker)
        self._runner.submit(jobs.measure, built.artifact, error_growth, leader)
        result = self._outcome(self._runner, self._run_limit, "crash")
        if isinstance(result, Failure) or result.verdict.problem:
            # A wrong kernel may have written anywhere, the inputs and the reference included.
            self._runner.stop()
        return result

    def _start_builders(self) -> None:
        for builder in self.builders:
            if builder.state != self.target.kind or not builder.alive:
                builder.submit(jobs.load_compiler, self.target)
                builder.state = self.target.kind

    def _start_runner(self) -> None:
        if self._runner.state != (self.work, self.target) or not self._runner.alive:
            self._runner.submit(jobs.set_up, self.work, self.target)
            self._runner.state = (self.work, self.target)

    def _await_start(self, worker: Worker) -> None:
        if worker.busy:
            try:
                worker.result(math.inf, self.deadline)
            except WorkerFailure as failure:
                raise TuningError(f"A worker could not get ready for {self.work}: {failure}") from None

    def _outcome(self, worker: Worker, limit: float, if_raised: str) -> Any:
        if time.monotonic() > self.deadline:
            raise TimeoutError
        try:
            return worker.result(limit, self.deadline)
        except WorkerFailure as failure:
            return Failure(if_raised if failure.kind == "raised" else failure.kind, str(failure))


def _limit(default: float) -> float:
    text = os.environ.get("TILESCOUT_TRIAL_SECONDS")
    try:
        limit = default if text is None else float(text)
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise TuningError(f"TILESCOUT_TRIAL_SECONDS must be a positive number, not {text!r}.")
    return limit
