"""A trial of one candidate, and the interface of the measurers that build, check and time it."""

import math
import socket
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from tilescout.backends import Target
from tilescout.errors import Error, TargetError, TuningError
from tilescout.family import Candidate, Family, Knobs
from tilescout.measure.jobs import Built
from tilescout.measure.runner import Leader, Measurement
from tilescout.measure.timing import bounded_score
from tilescout.measure.worker import WorkerFailure
from tilescout.ops import Workload

_CONNECT_SECONDS = 10


class OutOfTime(Exception):
    """The measurer's deadline has passed. It is not TimeoutError, which a user's own code may raise."""


@dataclass(eq=False)
class TuningTask:
    """A workload on one target. The measurer keeps `leader`, which candidates are timed against, up to date."""

    work: Workload
    target: Target
    leader: Leader | None = None
    # On resuming, the log's best schedule and its score: the measurer builds the first leader from it.
    logged_best: tuple[Family[Any, Any], Knobs, float] | None = None


@dataclass(eq=False)
class Trial:
    task: TuningTask
    family: Family[Any, Any]
    candidate: Candidate
    predicted: float | None = None
    # When it has finished: the fields of its record, or an error that is no fault of the candidate.
    findings: dict[str, Any] | None = None
    error: Error | None = None
    # Its code, if that was compiled before it was submitted.
    built: Built | None = None

    def conclude(self, result: Measurement, built: Built) -> None:
        task = self.task
        to_beat = task.leader.seconds if task.leader else math.inf
        seconds, drift = None, 1.0
        if result.seconds:
            seconds = statistics.median(result.samples)
            score = bounded_score(result.seconds, seconds, to_beat)
            drift = seconds / score
            if score < to_beat and not task.target.modelled:
                task.leader = Leader(built.artifact, score)
        self.findings = {
            "outcome": "wrong" if result.verdict.problem else "ok",
            "cause": result.verdict.problem,
            "checked": result.verdict.checked,
            "error": result.verdict.error,
            "seconds": seconds,
            "drift": drift,
            "samples": [float(f"{sample:.5g}") for sample in result.samples],
            "program": built.program,
            "trace": built.trace,
            "details": built.artifact.details | result.details,
        }

    def fail(self, failure: WorkerFailure, if_raised: str, **known: Any) -> None:
        if failure.kind == "machine":
            self.error = TuningError(f"Cannot try schedules for {self.task.work}: {failure}")
        else:
            outcome = if_raised if failure.kind == "raised" else failure.kind
            self.findings = {"outcome": outcome, "cause": str(failure), **known}


class Measurer(ABC):
    """Builds, checks and times trials, several at once. Leaving its `with` block abandons those in flight."""

    # On the monotonic clock.
    deadline = math.inf
    # See `Runner.footprint`.
    footprints: Mapping[Workload, int] = MappingProxyType({})

    @abstractmethod
    def room(self) -> int:
        """How many more trials it can use now. It is never 0 while none is in flight, unless time is up."""

    @abstractmethod
    def submit(self, trials: list[Trial]) -> None:
        """Take trials of one task, and return at once."""

    @abstractmethod
    def next_finished(self) -> Trial:
        """Wait for one of the trials in flight. Raises OutOfTime at the deadline."""

    def get_ready(self, work: Workload) -> None:  # noqa: B027
        """Start on what a workload's trials will need, and return at once."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        """Nothing to release, unless a subclass has."""


def require_runnable(target: Target) -> None:
    if not target.runnable:
        raise TargetError(
            f"This machine can compile for {target} but cannot run it, so it cannot tune for it. "
            "Tune where it runs, or measure there with --ray or --rpc."
        )


def reach(address: str, option: str, remedy: str) -> tuple[str, int]:
    """Another machine's host and port, if it answers. Ray's and TVM's clients are slow to say that nothing is there."""
    host, _, port = str(address).rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 2**16):
        raise TargetError(f"{option}={str(address)[:80]!r} is not an address. Write HOST:PORT.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise TargetError(f"Cannot reach {address}: {getattr(error, 'strerror', None) or error}. {remedy}") from None
    return host.strip("[]"), int(port)
