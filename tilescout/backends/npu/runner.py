"""An NPU kernel's time comes from the model. The host runs the program to check its values."""

import math

import cloudpickle

from tilescout.backends.cpu.runner import CpuRunner
from tilescout.backends.npu.compiler import NpuArtifact, compile_program
from tilescout.backends.npu.target import Npu
from tilescout.deploy.artifact import Artifact
from tilescout.measure.runner import Leader, Measurement, Verdict
from tilescout.ops import Workload

# What the host runs whole in about a second: multiply-adds in the unit, padding included, and bytes of operands.
_MOST_PRODUCTS = 2**31
_MOST_BYTES = 64 << 20
_READ = "the unit's calls match its meaning, and the buffers fit"


class NpuRunner(CpuRunner):
    target: Npu  # type: ignore[assignment]

    def __init__(self, work: Workload, target: Npu) -> None:
        super().__init__(work, target)
        self._best: dict[str, float] = {}

    @classmethod
    def memory_needed(cls, work: Workload) -> int:
        return super().memory_needed(work) if _small(work) else 0

    def warm_up(self) -> None:
        if _small(self.work):
            super().warm_up()

    def check(self, artifact: Artifact, error_growth: float = 1.0, earlier: str | None = None) -> Verdict:
        """Run the program whole, or if it is large, the same knobs on a smaller workload."""
        assert isinstance(artifact, NpuArtifact)
        self._loaded.clear()
        useful = 1 - artifact.details["padding_waste"]
        if _small(self.work) and self.work.flops / 2 <= _MOST_PRODUCTS * useful:
            return super().check(artifact, error_growth, earlier)
        if artifact.parts:
            return self._check_parts(artifact, error_growth)
        if artifact.origin is None:
            return Verdict(f"not run, being too large for the host: {_READ}")
        family, knobs = cloudpickle.loads(artifact.origin[1])
        sample = family.sample(self.work, self.target, knobs)
        smaller = compile_program(family.schedule(sample, self.target, knobs), sample, self.target)
        verdict = CpuRunner(sample, self.target).check(smaller, error_growth)
        checked = f"too large to run whole, so the same knobs ran on {sample}: {verdict.checked}"
        return Verdict(checked, verdict.error, verdict.problem)

    def measure(self, artifact: Artifact, error_growth: float = 1.0, leader: Leader | None = None) -> Measurement:
        """A built-in family's candidate is run only if it is the family's best so far. A user's own always is."""
        assert isinstance(artifact, NpuArtifact)
        seconds, family = artifact.details["seconds"], artifact.origin and artifact.origin[0]
        if family and seconds >= self._best.get(family, math.inf):
            return Measurement(Verdict(f"not run, being no faster than one that was: {_READ}"), (seconds,), seconds)
        verdict = self.check(artifact, error_growth)
        if verdict.problem:
            return Measurement(verdict)
        if family:
            self._best[family] = seconds
        return Measurement(verdict, (seconds,), seconds)

    def _check_parts(self, artifact: NpuArtifact, error_growth: float) -> Verdict:
        verdicts = [NpuRunner(work, self.target).check(own, error_growth) for work, own in artifact.parts]
        checked = "too large to run whole, so only each recognised part was checked, and not the definition: "
        problem = next((each.problem for each in verdicts if each.problem), None)
        return Verdict(checked + "; then ".join(each.checked for each in verdicts), verdicts[-1].error, problem)


def _small(work: Workload) -> bool:
    operands = (*work.inputs, *work.outputs)
    return work.flops / 2 <= _MOST_PRODUCTS and sum(each.bytes for each in operands) <= _MOST_BYTES
