"""Run a job in MetaSchedule's loop, through its extension points.

Each of MetaSchedule's tasks is a lane that carries one batch of trials at a time, so that its scheduler can keep
many in flight: a lane's strategy takes the job's next batch, the builder hands that to the measurer, the runner gives a
future for each trial, and the cost model learns when a lane's futures are joined. MetaSchedule sees only a stub of
each candidate. Builders apply the knobs in their own processes, so a family that fails there fails alone.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule import _ffi_api

from tilescout.measure.trial import OutOfTime, Trial
from tilescout.schedules.stock import tune_context
from tilescout.search.job import Job
from tilescout.search.session import Session

# The job enforces the real limits.
_NO_LIMIT = 2**30
_LANES = 48


class _Bridge:
    """What the extensions share."""

    def __init__(self, job: Job) -> None:
        self.job, self.bridge = job, self
        self.interruption: BaseException | None = None
        # The batch that each busy lane carries, and the one that is being started or joined.
        self.lanes: dict[int, tuple[Session, list[Trial]]] = {}
        self.current = 0
        # Its own reports would repeat the log.
        self.scheduler = meta_schedule.TaskScheduler.__new__(meta_schedule.TaskScheduler)
        parts = lambda *message: None, functools.partial(_guarded(_Bridge.next_lane), self), None, None
        self.scheduler.__init_handle_by_constructor__(_ffi_api.TaskSchedulerPyTaskScheduler, *parts)

    def next_lane(self) -> int:
        """Join the lanes whose trials have finished, until there is a new batch for an idle one. -1 ends the loop."""
        while True:
            for lane, (_, trials) in list(self.lanes.items()):
                if not any(trial in self.job.in_flight for trial in trials):
                    self.current = lane
                    self.scheduler.join_running_task(lane)
                    del self.lanes[lane]
            if len(self.lanes) < _LANES and (trials := self.job.propose()):
                self.current = min(set(range(_LANES)) - self.lanes.keys())
                session = self.job.in_flight[trials[0]].session
                assert session is not None
                self.lanes[self.current] = session, trials
                return self.current
            if not self.job.in_flight:
                return -1
            self.job.collect()


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """An exception that crosses MetaSchedule comes out as RuntimeError, Ctrl-C included, so keep the original."""

    @functools.wraps(method)
    def call(self: Any, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except BaseException as error:
            self.bridge.interruption = self.bridge.interruption or error
            raise RuntimeError("the search was interrupted") from None

    return call


class _Extension:
    def __init__(self, bridge: _Bridge) -> None:
        self.bridge = bridge


@functools.cache
def _stub() -> Any:
    source = tvm.te.placeholder((1,))
    return tvm.IRModule({"main": tvm.te.create_prim_func([source, tvm.te.compute((1,), lambda i: source[i] + 1)])})


@derived_object
class _SpaceGenerator(meta_schedule.space_generator.PySpaceGenerator):
    # The families' knobs stand in for MetaSchedule's rules, whose defaults import every tensor intrinsic.
    sch_rules: tuple[()] = ()
    postprocs: tuple[()] = ()
    mutator_probs: ClassVar[dict[Any, float]] = {}

    def _initialize_with_tune_context(self, context: Any) -> None:
        """Each space is its session's."""

    def generate_design_space(self, module: Any) -> list[Any]:
        return []


@derived_object
class _Strategy(meta_schedule.search_strategy.PySearchStrategy, _Extension):
    def _initialize_with_tune_context(self, context: Any) -> None:
        """The sessions hold the state, and have logged each result by the time that it arrives here."""

    def pre_tuning(self, *settings: Any) -> None:
        """As above."""

    def post_tuning(self) -> None:
        """As above."""

    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        """As above."""

    @_guarded
    def generate_measure_candidates(self) -> list[Any]:
        _, trials = self.bridge.lanes[self.bridge.current]
        return [meta_schedule.MeasureCandidate(tvm.s_tir.Schedule(_stub()), []) for _ in trials]


@derived_object
class _Builder(meta_schedule.builder.PyBuilder, _Extension):
    @_guarded
    def build(self, inputs: list[Any]) -> list[Any]:
        _, trials = self.bridge.lanes[self.bridge.current]
        self.bridge.job.measurer.submit(trials)
        return [meta_schedule.builder.BuilderResult(str(trial.candidate), None) for trial in trials]


@derived_object
class _Runner(meta_schedule.runner.PyRunner, _Extension):
    @_guarded
    def run(self, inputs: list[Any]) -> list[Any]:
        return list(map(_future, self.bridge.lanes[self.bridge.current][1]))


def _future(trial: Trial) -> Any:
    def result() -> Any:
        findings = trial.findings or {"outcome": str(trial.error)}
        seconds = [findings["seconds"]] if findings["outcome"] == "ok" else None
        return meta_schedule.runner.RunnerResult(seconds, None if seconds else findings["outcome"])

    return meta_schedule.runner.RunnerFuture(lambda: bool(trial.findings or trial.error), result)


@derived_object
class _CostModel(meta_schedule.cost_model.PyCostModel, _Extension):
    @_guarded
    def update(self, context: Any, candidates: Any, results: Any) -> None:
        self.bridge.lanes[self.bridge.current][0].learn()


@contextmanager
def _not_in_a_notebook() -> Iterator[None]:
    """There MetaSchedule displays a table after every batch, whatever its logger."""
    name = "s_tir.meta_schedule.using_ipython"
    original = tvm_ffi.get_global_func(name)
    tvm_ffi.register_global_func(name, lambda: False, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(name, original, override=True)


def search(job: Job) -> None:
    """Propose, build, run and learn until the job has nothing more to propose, or its time is up."""
    bridge = _Bridge(job)
    extensions = [(_SpaceGenerator(), _Strategy(bridge)) for _ in range(_LANES)]
    try:
        with _not_in_a_notebook():
            bridge.scheduler.tune(
                tasks=[tune_context(_stub(), tvm.target.Target("llvm"), *each) for each in extensions],
                task_weights=[1.0] * _LANES,
                max_trials_global=_NO_LIMIT,
                max_trials_per_task=_NO_LIMIT,
                num_trials_per_iter=_NO_LIMIT,
                builder=_Builder(bridge),
                runner=_Runner(bridge),
                measure_callbacks=[meta_schedule.measure_callback.UpdateCostModel()],
                database=None,
                cost_model=_CostModel(bridge),
            )
    except RuntimeError as error:
        if bridge.interruption is None and "KeyboardInterrupt" not in str(error):
            raise
        bridge.interruption = bridge.interruption or KeyboardInterrupt()
    finally:
        # The scheduler holds the bridge through C++, where the collector cannot see the cycle.
        del bridge.scheduler
    if bridge.interruption is not None and not isinstance(bridge.interruption, OutOfTime):
        raise bridge.interruption
