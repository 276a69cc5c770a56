"""Compare `bench`'s results with those of an earlier run."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilescout import ops
from tilescout.backends import Target
from tilescout.errors import Error, WorkloadError
from tilescout.exploration.bench import OURS, Benchmark, Timing
from tilescout.ops import Workload
from tilescout.report import units

MOST_BYTES = 16 << 20
# Two runs of one kernel differ by more than the rounds of either show: memory and clock rates differ between processes.
_LEAST_NOISE = 0.10
_ATTEMPTS = 3
_REMEDY = "Make one with: tilescout bench WORKLOAD --json > FILE"


@dataclass(frozen=True)
class Change:
    workload: str
    before: float
    now: float
    # The slowing, as a share, that the two runs' noise could explain.
    noise: float

    @property
    def regressed(self) -> bool:
        return self.now > self.before * (1 + self.noise)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"regressed": self.regressed}

    def __str__(self) -> str:
        times = f"{units.duration(self.before)} before, {units.duration(self.now)} now"
        word = "REGRESSION" if self.regressed else "ok"
        return f"{word}: {self.workload}: {times} ({self.now / self.before - 1:+.0%}, with noise of {self.noise:.0%})"


class Baseline:
    def __init__(self, path: Path, works: Sequence[Workload], target: Target) -> None:
        results = read_results(path)
        self._before = {work: found for work in works if (found := find(results, work.key, target.identity))}
        self.missing = [f"not in the baseline: {work}" for work in works if work not in self._before]
        if not self._before:
            # Passing would let a check that compares nothing look like one that found nothing.
            others = [each.target for each in results if each.target != target.identity]
            why = f"It was timed on {others[0]}, and this is {target.identity}" if others else "It has other workloads"
            raise Error(f"{path} has nothing to compare with. {why}. {_REMEDY}")

    def compare(self, work: Workload, measure: Callable[[], Benchmark]) -> tuple[Benchmark, Change | None]:
        """A slowdown counts only if it repeats, since a busy moment is no regression."""
        if work not in self._before:
            return measure(), None
        old = self._before[work].timings[OURS]
        for _ in range(_ATTEMPTS):
            new = (result := measure()).timings[OURS]
            change = Change(str(work), old.seconds, new.seconds, max(_LEAST_NOISE, old.spread + new.spread))
            if not change.regressed:
                break
        return result, change


def read_results(path: Path) -> list[Benchmark]:
    """What `bench --json` printed, in any Unicode encoding: PowerShell's `>` writes UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from None
    if len(data) > MOST_BYTES:
        raise Error(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for bench's results.")
    try:
        return [_benchmark(each) for each in json.loads(data)["results"]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Error(f"{path} does not hold the results of bench. {_REMEDY}") from None


def find(results: list[Benchmark], key: str, target: dict[str, Any]) -> Benchmark | None:
    return next((each for each in results if each.target == target and _key(each.workload) == key), None)


def _benchmark(data: dict[str, Any]) -> Benchmark:
    timings = {
        name: Timing(*(float(each[figure]) for figure in ("seconds", "spread", "gflops", "ratio")))
        for name, each in data["timings"].items()
    }
    if not all(
        0 < t.seconds < math.inf and 0 < t.ratio < math.inf and 0 <= t.spread < math.inf for t in timings.values()
    ):
        raise ValueError
    if OURS not in timings:
        raise ValueError
    origin, family, knobs = str(data["origin"]), str(data["family"]), dict(data["knobs"])
    return Benchmark(str(data["workload"]), dict(data["target"]), origin, family, knobs, timings, {})


def _key(workload: str) -> str:
    try:
        return ops.parse(workload).key
    except WorkloadError:
        return workload
