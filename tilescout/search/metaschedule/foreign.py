"""A measurer whose times come from a MetaSchedule builder and runner of the user's."""

import statistics
import time
from collections import deque
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule

from tilescout.backends import Target, backend_of
from tilescout.backends.compiler import write_program
from tilescout.deploy.artifact import Artifact
from tilescout.errors import TuningError
from tilescout.family import Candidate
from tilescout.measure.local import LocalBuilders
from tilescout.measure.trial import Measurer, Trial, TuningTask
from tilescout.search.metaschedule.calls import original_errors
from tilescout.search.metaschedule.measure import finish, measure, saved_library

# TVM's builder starts its workers afresh for each batch.
_BATCH = 8
_Built = tuple[Trial, Artifact]


class ForeignMeasurer(Measurer):
    """Those parts check nothing, so each batch is first built and checked here. They get the kernels that are right."""

    def __init__(self, target: Target, builder: Any, runner: Any) -> None:
        self._target, self._builder = target, builder
        self._runner = meta_schedule.runner.LocalRunner() if runner is None else runner
        self._waiting: list[Trial] = []
        self._finished: deque[Trial] = deque()
        # How many times longer the runner's time is than the log's, for the log's best kernel.
        self._drifts: dict[TuningTask, float] = {}

    def room(self) -> int:
        return 0 if self._waiting or self._finished or time.monotonic() >= self.deadline else _BATCH

    def submit(self, trials: list[Trial]) -> None:
        self._waiting = trials

    def next_finished(self) -> Trial:
        if not self._finished:
            trials, self._waiting = self._waiting, []
            self._run(trials)
            self._finished += trials
        return self._finished.popleft()

    def _run(self, trials: list[Trial]) -> None:
        drift = self._drift(trials[0].task)
        right = self._checked(trials)
        for (trial, _), samples in zip(right, self._time(right), strict=True):
            assert trial.findings is not None
            details = trial.findings["details"] | {"runner": type(self._runner).__name__}
            timed = {"seconds": statistics.median(samples), "samples": samples, "drift": drift, "details": details}
            trial.findings |= timed

    def _drift(self, task: TuningTask) -> float:
        """Another runner has another clock, so its times are ranked by how they compare with the log's best."""
        if task not in self._drifts:
            self._drifts[task] = 1.0
            if task.logged_best:
                family, knobs, score = task.logged_best
                for samples in self._time(self._checked([Trial(task, family, Candidate(family.name, knobs))])):
                    self._drifts[task] = statistics.median(samples) / score
        return self._drifts[task]

    def _checked(self, trials: list[Trial]) -> list[_Built]:
        """Give each its findings. With a task of its own, a trial has no leader and so gets the full check."""
        copies = [Trial(TuningTask(each.task.work, self._target), each.family, each.candidate) for each in trials]
        finish(LocalBuilders(self._target), copies)
        built = [each for each in copies if each.built]
        for each in built:
            each.findings = None
        measure(built)
        right = []
        for trial, copy in zip(trials, copies, strict=True):
            trial.findings = copy.findings
            if copy.built and copy.findings and copy.findings["outcome"] == "ok":
                right.append((trial, copy.built.artifact))
        return right

    def _time(self, kernels: list[_Built]) -> list[list[float]]:
        device, paths = self._target.kind, []
        try:
            with original_errors():
                built = self._build(kernels) if kernels else []
                paths = [each.artifact_path for each in built if each.artifact_path]
                _require_success("builder", kernels, built)
                inputs = [
                    meta_schedule.runner.RunnerInput(path, device, _arguments(artifact))
                    for path, (_, artifact) in zip(paths, kernels, strict=True)
                ]
                results = [each.result() for each in self._runner.run(inputs)]
        finally:
            for path in paths:
                _remove(Path(path))
        _require_success("runner", kernels, results)
        return [[float(each) for each in result.run_secs] for result in results]

    def _build(self, kernels: list[_Built]) -> list[Any]:
        target = self._target
        if self._builder is None:
            return [meta_schedule.builder.BuilderResult(saved_library(each, target), None) for _, each in kernels]
        inputs = []
        for trial, _ in kernels:
            program = write_program(trial.family, trial.task.work, target, trial.candidate.knobs)
            module = backend_of(target).standalone(program, trial.task.work, target)
            inputs.append(meta_schedule.builder.BuilderInput(module, target.tvm_target()))
        return list(self._builder.build(inputs))


def _arguments(artifact: Artifact) -> list[Any]:
    return [meta_schedule.arg_info.TensorInfo(each.dtype, each.shape) for each in artifact.main_parameters]


def _require_success(part: str, kernels: list[_Built], results: list[Any]) -> None:
    """The kernels are right, so a failure is the part's. Logging it would keep a good schedule from later searches."""
    for (trial, _), result in zip(kernels, results, strict=True):
        timed = part == "builder" or (result.run_secs and min(map(float, result.run_secs)) > 0)
        if result.error_msg or not timed:
            cause = str(result.error_msg or "it gave no time").strip()[-500:]
            raise TuningError(f"The {part} failed on {trial.candidate}, which tilescout builds and runs: {cause}")


def _remove(artifact: Path) -> None:
    """As MetaSchedule does after a trial, but a folder that holds anything else stays."""
    artifact.unlink(missing_ok=True)
    if artifact.parent.is_dir() and not any(artifact.parent.iterdir()):
        artifact.parent.rmdir()
