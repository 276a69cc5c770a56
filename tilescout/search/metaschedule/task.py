"""What the parts of one search share. They are made apart, and find it by the task's module."""

import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tvm.s_tir import Trace, meta_schedule

from tilescout import backends
from tilescout.family import Candidate, Family
from tilescout.logs.record import Record
from tilescout.logs.store import SHIPPED, Store
from tilescout.measure.trial import Trial, TuningTask
from tilescout.ops.functions.function import as_workload
from tilescout.schedules import stock_trace
from tilescout.schedules.stock import tune_context
from tilescout.search.metaschedule import traces
from tilescout.search.space import Space
from tilescout.search.transfer import Neighbour, neighbours

if TYPE_CHECKING:
    from tilescout.search.session import Session

# MetaSchedule's mark of a failed trial, in seconds.
FAILED = 1e10
_tasks: "weakref.WeakValueDictionary[Any, Task]" = weakref.WeakValueDictionary()


class SampledSpace(Space):
    """Stands for one of TVM's spaces, whose points are known only once they have been sampled."""

    def admit(self, family: Family[Any, Any]) -> None:
        """The families are no part of it."""

    def _admit_parts(self, work: Any) -> None:
        """Nor are those of a function's stages."""

    def require_any(self) -> None:
        """TVM's generator says if it is empty."""

    def covers(self, candidate: Candidate) -> bool:
        return candidate.family == traces.SAMPLED

    contains = covers

    def features(self, candidate: Candidate) -> dict[str, float]:
        return {}


class Task:
    def __init__(self, space: Space, module: Any = None, seed: int = 0) -> None:
        self.space, self.work, self.target, self.seed = space, space.work, space.target, seed
        self.module = traces.definition_module(self.work) if module is None else module
        self.timing = TuningTask(self.work, self.target)
        # The trials between the builder and the database.
        self.trials: dict[Candidate, Trial] = {}
        # Whether a strategy is proposing its points.
        self.searched = False
        self._session: weakref.ref[Session] | None = None
        self._sketches: dict[str, tuple[Any, list[Any]]] = {}
        _tasks[self.module] = self

    @staticmethod
    def known(module: Any) -> "Task | None":
        return _tasks.get(module)

    @staticmethod
    def of(context: Any) -> "Task":
        """The task that tilescout's space has made for the context, or else one for a space of TVM's."""
        if task := _tasks.get(context.mod):
            return task
        space = SampledSpace(as_workload(context.mod), backends.resolve(context.target))
        return Task(space, context.mod, context.rand_state)

    @property
    def session(self) -> "Session | None":
        """Its log, if that is the database. Held weakly, since a cycle through C++ is never collected."""
        return self._session() if self._session else None

    def attach(self, session: "Session") -> None:
        self._session, self.timing = weakref.ref(session), session.task

    @cached_property
    def near(self) -> list[Neighbour]:
        stores = (session.store, *session.priors) if (session := self.session) else (Store(SHIPPED), Store.priors())
        return neighbours(self.space, *stores)

    @cached_property
    def context(self) -> Any:
        """A context for the cost model. It holds no part, so that a part may hold it."""
        return tune_context(self.module, self.target.tvm_target(), None)

    def sketch(self, family: str) -> tuple[Any, list[Any]]:
        """A family's steps, and those of them that sample."""
        if family not in self._sketches:
            trace = traces.sketch(self.module, self.work, family, self.space.ranges[family])
            self._sketches[family] = trace.insts, traces.sampling_steps(trace)
        return self._sketches[family]

    def schedule(self, candidate: Candidate, steps: Any = None) -> Any:
        """The candidate as a Schedule of the definition: the `steps` that its record has kept, or else its knobs."""
        if steps is not None:
            return stock_trace.replay(steps, self.work)
        ranges, knobs = self.space.ranges.get(candidate.family, {}), candidate.knobs
        if not ranges or ranges.keys() != knobs.keys() or any(knobs[name] not in ranges[name] for name in knobs):
            alone = {name: [value] for name, value in knobs.items()}
            return traces.applied(traces.sketch(self.module, self.work, candidate.family, alone), self.module)
        instructions, samples = self.sketch(candidate.family)
        places = (values.index(knobs[name]) for name, values in ranges.items())
        return traces.applied(Trace(instructions, dict(zip(samples, places, strict=True))), self.module)

    def measure_candidate(self, candidate: Candidate, steps: Any = None) -> Any:
        return meta_schedule.MeasureCandidate(self.schedule(candidate, steps), self._arguments)

    def tuning_record(self, record: Record, schedule: Any, workload: Any) -> Any:
        seconds = [min(record.score, FAILED)]
        return meta_schedule.database.TuningRecord(
            schedule.trace, workload, seconds, self.target.tvm_target(), self._arguments
        )

    def record(self, candidate: Candidate, seconds: Any) -> Record:
        """A result that MetaSchedule reports, in the form that strategies and the model read. It is never logged."""
        mean = sum(map(float, seconds)) / len(seconds) if seconds else FAILED
        outcome: dict[str, Any] = {"outcome": "ok", "seconds": mean} if 0 < mean < FAILED else {"outcome": "crash"}
        return Record(workload=self.work.key, target={}, family=candidate.family, knobs=candidate.knobs, **outcome)

    def trial(self, schedule: Any) -> Trial:
        candidate = traces.candidate_of(schedule)
        if not traces.has_knobs(schedule.mod):
            family = stock_trace.Traced(candidate.family, candidate.knobs, stock_trace.to_json(schedule.trace))
            return Trial(self.timing, family, candidate)
        candidate = self.space.exact(candidate.family, candidate.knobs)
        return Trial(self.timing, self.space.families[candidate.family], candidate)

    @cached_property
    def _arguments(self) -> Any:
        return meta_schedule.arg_info.ArgInfo.from_prim_func(self.module["main"])


def runner_result(seconds: float | None, cause: object) -> Any:
    return meta_schedule.runner.RunnerResult([seconds] if seconds else None, None if seconds else str(cause))
