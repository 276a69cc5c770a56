"""Run a search in MetaSchedule's loop, through its extension points. Every workaround for it lives here.

A candidate travels through MetaSchedule as the workload's definition, with its family and knobs as an attribute.
Builders apply the knobs in their own processes, so a family that fails there fails alone.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.task_scheduler import round_robin

from tilescout.logs.record import Record
from tilescout.search.session import Session
from tilescout.space import Candidate

_CANDIDATE = "tilescout.candidate"
# The session enforces the real limits.
_NO_LIMIT = 2**30


class _Bridge:
    """What the extensions share."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.definition = session.space.work.definition()
        self.built: dict[str, Any] = {}
        self.interruption: BaseException | None = None

    def module(self, candidate: Candidate) -> Any:
        label = json.dumps([candidate.family, candidate.knobs])
        return tvm.IRModule({"main": self.definition.with_attr(_CANDIDATE, label)})


def _label(module: Any) -> str:
    return str(module["main"].attrs[_CANDIDATE])


def _candidate(label: str) -> Candidate:
    return Candidate(*json.loads(label))


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """An exception that crosses MetaSchedule comes out as RuntimeError, Ctrl-C included, so keep the original."""

    @functools.wraps(method)
    def call(self: Any, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except BaseException as error:
            self.bridge.interruption = error
            raise RuntimeError("the search was interrupted") from None

    return call


class _Extension:
    def __init__(self, bridge: _Bridge) -> None:
        self.bridge = bridge


@derived_object
class _SpaceGenerator(meta_schedule.space_generator.PySpaceGenerator, _Extension):
    # The families' knobs stand in for MetaSchedule's rules, whose defaults import every tensor intrinsic.
    sch_rules: tuple[()] = ()
    postprocs: tuple[()] = ()
    mutator_probs: ClassVar[dict[Any, float]] = {}

    def _initialize_with_tune_context(self, context: Any) -> None:
        """The space is the session's."""

    @_guarded
    def generate_design_space(self, module: Any) -> list[Any]:
        return [tvm.s_tir.Schedule(self.bridge.module(each)) for each in self.bridge.session.space.defaults()]


@derived_object
class _Strategy(meta_schedule.search_strategy.PySearchStrategy, _Extension):
    def _initialize_with_tune_context(self, context: Any) -> None:
        """The session holds the state, and the runner has logged each result by the time that it arrives here."""

    def pre_tuning(self, *settings: Any) -> None:
        """As above."""

    def post_tuning(self) -> None:
        """As above."""

    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        """As above."""

    @_guarded
    def generate_measure_candidates(self) -> list[Any] | None:
        schedules = [tvm.s_tir.Schedule(self.bridge.module(each)) for each in self.bridge.session.propose()]
        return [meta_schedule.MeasureCandidate(schedule, []) for schedule in schedules] or None


@derived_object
class _Builder(meta_schedule.builder.PyBuilder, _Extension):
    @_guarded
    def build(self, inputs: list[Any]) -> list[Any]:
        labels = [_label(each.mod) for each in inputs]
        self.bridge.built = dict(zip(labels, self.bridge.session.build(list(map(_candidate, labels))), strict=True))
        result = meta_schedule.builder.BuilderResult
        return [
            result(None, built.cause) if isinstance(built, Record) else result(label, None)
            for label, built in self.bridge.built.items()
        ]


@derived_object
class _Runner(meta_schedule.runner.PyRunner, _Extension):
    @_guarded
    def run(self, inputs: list[Any]) -> list[Any]:
        labels = [str(each.artifact_path) for each in inputs]
        return [_finished(self.bridge.session.run(_candidate(label), self.bridge.built[label])) for label in labels]


def _finished(record: Record) -> Any:
    result = meta_schedule.runner.RunnerResult([record.seconds] if record.ok else None, record.cause)
    return meta_schedule.runner.RunnerFuture(lambda: True, lambda: result)


@derived_object
class _CostModel(meta_schedule.cost_model.PyCostModel, _Extension):
    @_guarded
    def update(self, context: Any, candidates: Any, results: Any) -> None:
        self.bridge.session.learn()

    @_guarded
    def predict(self, context: Any, candidates: Any) -> np.ndarray:
        return self.bridge.session.proposer.model.predict([_candidate(_label(each.sch.mod)) for each in candidates])


def _context(bridge: _Bridge, log: Any) -> Any:
    """TuneContext's constructor imports every tensor intrinsic that TVM has, which takes over 30 s."""
    module, target = tvm.IRModule({"main": bridge.definition}), bridge.session.space.target.tvm_target()
    context = meta_schedule.TuneContext.__new__(meta_schedule.TuneContext)
    extensions = _SpaceGenerator(bridge), _Strategy(bridge)
    context.__init_handle_by_constructor__(_ffi_api.TuneContext, module, target, *extensions, "main", 1, 1, log)
    _ffi_api.TuneContextInitialize(context)
    return context, extensions


def search(session: Session) -> None:
    """Propose, build, run and learn until the session has nothing more to propose."""
    bridge = _Bridge(session)
    # MetaSchedule's own reports would repeat the log, and clear a notebook's output as they go.
    scheduler = round_robin.RoundRobin.__new__(round_robin.RoundRobin)
    scheduler.__init_handle_by_constructor__(_ffi_api.TaskSchedulerRoundRobin, lambda *message: None)
    context, _extensions = _context(bridge, lambda *message: None)
    session.learn()
    try:
        scheduler.tune(
            tasks=[context],
            task_weights=[1.0],
            max_trials_global=_NO_LIMIT,
            max_trials_per_task=_NO_LIMIT,
            num_trials_per_iter=_NO_LIMIT,
            builder=_Builder(bridge),
            runner=_Runner(bridge),
            measure_callbacks=[meta_schedule.measure_callback.UpdateCostModel()],
            database=None,
            cost_model=_CostModel(bridge),
        )
    except RuntimeError:
        if bridge.interruption is None:
            raise
    if bridge.interruption is not None:
        raise bridge.interruption
