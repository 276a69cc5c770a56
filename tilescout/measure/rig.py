"""Check and time kernels for one workload, on inputs and a reference that are made once."""

import functools
import statistics
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.deploy.arrays import as_numpy
from tilescout.deploy.artifact import Artifact, numpy_type
from tilescout.deploy.kernel import Kernel
from tilescout.measure import timing
from tilescout.ops import Workload
from tilescout.targets import Target

_TURN_SECONDS = 0.002
# After this many rounds, a candidate this many times slower than the leader is dropped. The last entry ends any race.
_DROP_AFTER = {1: 1.6, 3: 1.12, 7: 1.02, 15: 0.0}
# Slow kernels stop sooner: their single calls already average out the noise.
_MOST_SECONDS = 0.5


@dataclass(frozen=True)
class Verdict:
    """What checking a kernel found."""

    checked: str
    # The largest difference from the reference.
    error: float | None = None
    # Why the kernel is wrong, if it is.
    problem: str | None = None


@dataclass(frozen=True)
class Measurement:
    verdict: Verdict
    samples: tuple[float, ...] = ()
    seconds: float | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Leader:
    """The best kernel so far, which candidates take turns with."""

    artifact: Artifact
    seconds: float


class Rig:
    """Runs kernels in this process. A kind of target subclasses it to move arrays, or to use its own clock."""

    clock: timing.Clock = staticmethod(timing.wall_clock)

    def __init__(self, work: Workload, target: Target) -> None:
        self.work, self.target = work, target
        self._loaded: dict[bytes, timing.Call] = {}

    @classmethod
    def memory_needed(cls, work: Workload) -> int:
        """Bytes at the peak: the operands, two kernels' copies of them, and the reference's arrays of float64."""
        return 3 * work.bytes + 8 * (2 * work.inputs[0].size + 4 * work.output.size)

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        return self.work.sample_inputs()

    @cached_property
    def expected(self) -> np.ndarray:
        return self.work.reference(self.inputs)

    def warm_up(self) -> None:
        """Do the slow work that is no candidate's fault, before any candidate's time limit starts."""
        self.expected  # noqa: B018

    def check(self, artifact: Artifact, error_growth: float = 1.0) -> Verdict:
        if not self.target.runnable:
            return Verdict(f"compiled only: this machine cannot run {self.target}")
        return self.check_call(self._call(artifact), error_growth)

    def measure(self, artifact: Artifact, error_growth: float = 1.0, leader: Leader | None = None) -> Measurement:
        """Check a kernel and, if it is right, time it."""
        # Keep the leader loaded, and drop the last candidate unless it has become the leader.
        self._loaded = {key: call for key, call in self._loaded.items() if leader and key == leader.artifact.library}
        calls = {"candidate": self._call(artifact)}
        verdict = self.check_call(calls["candidate"], error_growth)
        if verdict.problem:
            return Measurement(verdict)
        if leader:
            calls["leader"] = self._call(leader.artifact)
        own, ratio = self._race(calls)
        if ratio < 1:
            # The winner of a noisy race flatters itself, so only a second race counts.
            own, ratio = self._race(calls)
        seconds = statistics.median(own)
        if leader:
            # A machine's speed drifts by more than good schedules differ, so the race decides the order.
            seconds = leader.seconds * ratio
        return Measurement(verdict, tuple(own), seconds)

    def prepare_call(self, kernel: Kernel) -> timing.Call:
        """The public call on the sample inputs, with the constants bound and an output that starts as a sentinel."""
        output = self.work.output
        dtype = numpy_type(output.dtype)
        out = np.full(output.shape, np.iinfo(dtype).max - 5 if dtype.kind in "iu" else np.nan, dtype)
        bound = kernel.bind(**{each.name: self.inputs[each.name] for each in self.work.inputs if each.constant})
        return functools.partial(bound, *(self._to_device(name) for name in bound.operands), out=self._place(out))

    def compare(self, actual: np.ndarray, expected: np.ndarray, error_growth: float = 1.0) -> Verdict:
        difference = np.abs(actual.astype(np.float64) - expected)
        # Written so that NaN, which is what an unwritten element holds, fails.
        wrong = ~(difference <= error_growth * self.work.tolerance(expected))
        checked = f"all {expected.size:,} elements against the NumPy reference"
        error = float(difference.max(initial=0))
        if not wrong.any():
            return Verdict(checked, error)
        place = np.unravel_index(np.argmax(wrong), wrong.shape)
        problem = (
            f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements are wrong: "
            f"{list(map(int, place))} is {float(actual[place]):.7g}, and should be {expected[place]:.7g}"
        )
        return Verdict(checked, error if np.isfinite(error) else None, problem)

    def check_call(self, call: timing.Call, error_growth: float) -> Verdict:
        return self.compare(self._to_host(call()), self.expected, error_growth)

    def _race(self, calls: dict[str, timing.Call]) -> tuple[list[float], float]:
        """The candidate's samples, and how many times longer than the leader it takes."""
        for samples in timing.take_turns(calls, _TURN_SECONDS, self.clock):
            own = samples["candidate"]
            ratio = timing.paired_ratio(own, samples.get("leader", own))
            if ratio > _DROP_AFTER.get(len(own), np.inf) or sum(own) > _MOST_SECONDS:
                break
        return own, ratio

    def _call(self, artifact: Artifact) -> timing.Call:
        if artifact.library not in self._loaded:
            self._loaded[artifact.library] = self.prepare_call(Kernel.create(artifact, {}))
        return self._loaded[artifact.library]

    def _to_device(self, name: str) -> Any:
        """One of the sample inputs, where the kernel reads it."""
        return self.inputs[name]

    def _place(self, array: np.ndarray) -> Any:
        """A new array, where the kernel writes it."""
        return array

    def _to_host(self, result: Any) -> np.ndarray:
        """What a kernel or a library returned, as a NumPy array."""
        return as_numpy(result, self.work.output)
