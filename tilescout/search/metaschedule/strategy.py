"""tilescout's strategies as a MetaSchedule search strategy."""

from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from tilescout.errors import TuningError
from tilescout.family import Candidate
from tilescout.logs.record import Record
from tilescout.search import strategies
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import guarded
from tilescout.search.metaschedule.cost_model import predictor
from tilescout.search.metaschedule.task import SampledSpace, Task

# TVM's usual batch of 64 would leave a short search nothing to learn from.
_MOST_IN_A_BATCH = 8
_MOST_RESUMED = 4096


@derived_object
class Strategy(meta_schedule.search_strategy.PySearchStrategy):
    """The defaults and near shapes' best knobs, then what the cost model ranks highest, then a descent.

    Parameters
    ----------
    name : str
        "xgboost" for that, whichever the cost model is, or "random".
    """

    def __init__(self, name: str = "xgboost") -> None:
        strategies.require_name(name)
        self.name = name
        # A scheduler that knows better sets the size of the next batch, and the share of its budget that is spent.
        self.request: tuple[int, float] | None = None

    @guarded
    def _initialize_with_tune_context(self, context: Any) -> None:
        self._task = Task.of(context)
        if isinstance(self._task.space, SampledSpace):
            raise TuningError(
                "Strategy() moves the knobs of tilescout's families, so it needs space=Space(). "
                "For a space of TVM's, use one of TVM's strategies."
            )

    @guarded
    def pre_tuning(self, max_trials: int, batch: int, sketches: Any, database: Any, cost_model: Any) -> None:
        task = self._task
        self._limit, self._batch = max_trials, min(batch, _MOST_IN_A_BATCH)
        self._proposed: set[Candidate] = set()
        self._results: list[Record] = []
        if database is not None:
            # If the database is the log, this gives the task its session.
            workload = database.commit_workload(task.module)
            for each in () if task.session else database.get_top_k(workload, _MOST_RESUMED):
                candidate = traces.candidate_of(traces.applied(each.trace, task.module))
                self._results.append(task.record(candidate, each.run_secs))
        self._search: strategies.Strategy
        if self.name == "random":
            self._search = strategies.RandomSearch(task.space, task.seed)
        else:
            hints = task.session.hints() if task.session else []
            self._search = strategies.GuidedSearch(task.space, task.seed, task.near, predictor(cost_model, task), hints)

    @guarded
    def generate_measure_candidates(self) -> list[Any] | None:
        records = session.records if (session := self._task.session) else self._results
        made = len(self._proposed)
        count, spent = self.request or (min(self._batch, self._limit - made), made / max(1, self._limit))
        taken = self._proposed | {record.candidate for record in records}
        points = self._search.propose(records, taken, count, spent) if count > 0 else []
        self._proposed.update(points)
        return list(map(self._task.measure_candidate, points)) or None

    @guarded
    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        # The log's records know more: those of other jobs, and which have been timed again.
        if not self._task.session:
            for candidate, result in zip(candidates, results, strict=True):
                self._results.append(self._task.record(traces.candidate_of(candidate.sch), result.run_secs))

    def post_tuning(self) -> None:
        """It holds nothing to release."""

    def clone(self) -> Any:
        return Strategy(self.name)
