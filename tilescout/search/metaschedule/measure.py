"""The two halves of tilescout's measurer, as a MetaSchedule builder and runner."""

import itertools
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, meta_schedule

from tilescout import backends
from tilescout.backends import Target, backend_of
from tilescout.deploy.artifact import Artifact
from tilescout.errors import ScheduleError, TuningError
from tilescout.measure.local import LocalBuilders, LocalMeasurer
from tilescout.measure.memory import require_memory
from tilescout.measure.trial import Trial, TuningTask, require_runnable
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import RunningSearch, running_search
from tilescout.search.metaschedule.task import SampledSpace, Task, runner_result
from tilescout.search.space import Space

# By the paths of their libraries. Their tasks keep them.
_built: "weakref.WeakValueDictionary[str, Trial]" = weakref.WeakValueDictionary()


@derived_object
class Builder(meta_schedule.builder.PyBuilder):
    """Writes and compiles candidates in worker processes that stay alive, and that import no tensor intrinsics."""

    def __init__(self) -> None:
        self._tasks: set[Task] = set()

    def build(self, inputs: Any) -> list[Any]:
        search = running_search()
        found = [_in_search(search, each.mod) if search else _alone(each) for each in inputs]
        self._tasks.update(task for task, _ in found)
        trials = [_trial(task, schedule) for task, schedule in found]
        # A search's leader is rebuilt by its runner.
        copies = {
            each: Trial(TuningTask(each.task.work, each.task.target), each.family, each.candidate)
            for each in trials
            if isinstance(each, Trial)
        }
        for target, group in itertools.groupby(copies.values(), lambda each: each.task.target):
            finish(LocalBuilders(target), list(group))
        for trial, copy in copies.items():
            trial.built, trial.findings = copy.built, None if copy.built else copy.findings
        return list(map(_builder_result, trials))


def _in_search(search: RunningSearch, module: Any) -> tuple[Task, Any]:
    context, schedule = next(
        (each.ctx, candidate.sch)
        for each in search.scheduler.tasks_
        for candidate in each.measure_candidates or ()
        if candidate.sch.mod.same_as(module)
    )
    task = Task.of(context)
    if search.database is not None and not task.session:
        # If the database is the log, candidates then race its best record.
        search.database.commit_workload(task.module)
    return task, schedule


def _alone(given: Any) -> tuple[Task, Any]:
    kind = Space if traces.has_knobs(given.mod) else SampledSpace
    return Task(kind(traces.workload_of(given.mod), backends.resolve(given.target))), Schedule(given.mod)


def _trial(task: Task, schedule: Any) -> Trial | ScheduleError:
    try:
        trial = task.trial(schedule)
    except ScheduleError as error:
        return error
    # A strategy may sample one point twice.
    known = task.trials.get(trial.candidate)
    task.trials[trial.candidate] = trial = known if known and not known.findings else trial
    return trial


def _builder_result(trial: Trial | ScheduleError) -> Any:
    if not isinstance(trial, Trial) or not trial.built:
        cause = (trial.findings or {})["cause"] if isinstance(trial, Trial) else str(trial)
        return meta_schedule.builder.BuilderResult(None, cause)
    path = saved_library(trial.built.artifact, trial.task.target)
    _built[path] = trial
    return meta_schedule.builder.BuilderResult(path, None)


def saved_library(artifact: Artifact, target: Target) -> str:
    """A path that TVM's runner can load. MetaSchedule removes its folder when the trial is over."""
    path = Path(tempfile.mkdtemp(prefix="tilescout-"), "kernel.so")
    path.write_bytes(backend_of(target).shared_library(artifact))
    return str(path)


@derived_object
class Runner(meta_schedule.runner.PyRunner):
    """Checks each of `Builder`'s kernels against the definition, and then times it in turns with the best so far."""

    def run(self, inputs: Any) -> list[Any]:
        if any(each.artifact_path not in _built for each in inputs):
            raise TuningError(
                "Runner() checks a kernel against its definition, which only tilescout's builder passes on. "
                "Give builder=tilescout.metaschedule.Builder() too."
            )
        trials = [_built[each.artifact_path] for each in inputs]
        measure([each for each in dict.fromkeys(trials) if not each.findings])
        for each in trials:
            each.built = None
        return [_future(each.findings or {}) for each in trials]


def measure(trials: Sequence[Trial]) -> None:
    """Build those that are not built, and check and time them all."""
    for task, group in itertools.groupby(trials, lambda each: each.task):
        require_runnable(task.target)
        require_memory(task.work, task.target)
        finish(LocalMeasurer(task.target), list(group))


def finish(measurer: LocalMeasurer, trials: list[Trial]) -> None:
    with measurer:
        measurer.submit(trials)
        for _ in trials:
            if error := measurer.next_finished().error:
                raise error


def _future(findings: dict[str, Any]) -> Any:
    seconds = findings["seconds"] / findings["drift"] if findings["outcome"] == "ok" else None
    result = runner_result(seconds, f"{findings['outcome']}: {findings['cause']}")
    return meta_schedule.runner.RunnerFuture(lambda: True, lambda: result)
