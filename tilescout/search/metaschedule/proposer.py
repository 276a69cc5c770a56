"""Get a session's next trials from a space, a strategy and a cost model, whether tilescout's or TVM's."""

from collections import deque
from typing import TYPE_CHECKING, Any

from tvm.s_tir import meta_schedule

from tilescout.errors import ScheduleError, TuningError
from tilescout.family import Candidate
from tilescout.logs.record import Record
from tilescout.measure.trial import Trial
from tilescout.schedules.stock import rules_target, tune_context
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import original_errors
from tilescout.search.metaschedule.cost_model import CostModel, show_knobs
from tilescout.search.metaschedule.database import Database
from tilescout.search.metaschedule.space import Space
from tilescout.search.metaschedule.strategy import Strategy
from tilescout.search.metaschedule.task import SampledSpace, Task, runner_result

if TYPE_CHECKING:
    from tilescout.search.session import Session

# The job enforces the real limits.
_NO_LIMIT = 2**30
# TVM's strategies take seconds for a batch of any size, so they are asked for this many at once.
_BATCH = 16
# They may repeat themselves. After this many batches with nothing new, their space is taken to be used up.
_MOST_STALE_BATCHES = 8


class Proposer:
    def __init__(self, session: "Session", seed: int) -> None:
        self._session, self._task = session, Task(session.space, seed=seed)
        task, components, sampled = self._task, session.components, isinstance(session.space, SampledSpace)
        task.attach(session)
        task.searched = True
        self._strategy = _strategy(components.strategy, sampled)
        self._model = components.cost_model
        if self._model is None and components.strategy != "random":
            self._model = CostModel()
        if sampled:
            generator, target = components.space.clone(), rules_target(task.target)
        else:
            generator, target = Space(), task.target.tvm_target()
            generator._task = task
            show_knobs(self._model)
        self._waiting: deque[Trial] = deque()
        # What the strategy has proposed, until it has been told the results, and the cost model likewise.
        self._batches: list[list[tuple[Candidate, Any]]] = []
        self._untaught: dict[Candidate, Any] = {}
        self._taught: dict[int, Record] = {}
        with original_errors():
            self._context = tune_context(task.module, target, generator, self._strategy, seed % (2**31 - 2) + 1)
            sketches = self._context.generate_design_space()
            database = components.foreign("database")
            database = Database(session.store.folder) if database is None else database
            self._strategy.pre_tuning(_NO_LIMIT, _BATCH, sketches, database, self._model)

    def propose(self, count: int, spent: float, taken: set[Candidate]) -> list[Trial]:
        """Up to `count` trials that are not `taken`; none ends the search. `spent` is a share of the budget."""
        ours = isinstance(self._strategy, Strategy)
        self._waiting = deque(each for each in self._waiting if each.candidate not in taken)
        with original_errors():
            for _ in range(_MOST_STALE_BATCHES):
                if self._waiting:
                    break
                self._report()
                if ours:
                    self._strategy.request = count, spent
                if not (candidates := self._context.generate_measure_candidates()):
                    break
                self._queue(candidates, taken)
        trials = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
        if isinstance(self._model, CostModel):
            predictions = self._model.model_for(self._task).seconds([each.candidate for each in trials])
            for trial, seconds in zip(trials, predictions, strict=True):
                trial.predicted = seconds
        return trials

    def finish(self) -> None:
        """A user's parts outlive the search, and should know all of its results."""
        components = self._session.components
        if components.cost_model is not None or not isinstance(components.strategy, str):
            with original_errors():
                self._report()
                self._context.post_tuning()

    def _queue(self, candidates: Any, taken: set[Candidate]) -> None:
        batch = [(traces.candidate_of(each.sch), each) for each in candidates]
        self._batches.append(batch)
        for point, candidate in dict(batch).items():
            if point not in taken:
                self._waiting.append(self._trial(candidate.sch))
                self._untaught[point] = candidate

    def _trial(self, schedule: Any) -> Trial:
        try:
            return self._task.trial(schedule)
        except ScheduleError as error:
            raise TuningError(f"The strategy proposed a point that is not in the space: {error}") from None

    def _report(self) -> None:
        """Tell the strategy of the batches that have finished, and the cost model of every record that is new to it."""
        records = {each.candidate: each for each in self._session.records}
        running = set(self._session.in_flight)
        finished = [batch for batch in self._batches if not any(point in running for point, _ in batch)]
        self._batches = [batch for batch in self._batches if not any(batch is each for each in finished)]
        for batch in finished:
            results = [_result(records.get(point)) for point, _ in batch]
            self._context.notify_runner_results([candidate for _, candidate in batch], results)
        new = [each for each in records.values() if id(each) not in self._taught]
        self._taught |= {id(each): each for each in new}
        pairs = [(candidate, _result(each)) for each in new if (candidate := self._to_teach(each))]
        if pairs:
            self._model.update(self._context, *map(list, zip(*pairs, strict=True)))

    def _to_teach(self, record: Record) -> Any:
        candidate, space = self._untaught.pop(record.candidate, None), self._task.space
        if self._model is None or candidate is not None or not space.contains(record.candidate):
            return None if self._model is None else candidate
        if record.family in space.families:
            return self._task.measure_candidate(record.candidate)
        try:
            return record.trace and self._task.measure_candidate(record.candidate, record.trace)
        except ScheduleError:
            return None


def _strategy(given: Any, sampled: bool) -> Any:
    if isinstance(given, Strategy):
        return Strategy(given.name)
    if not isinstance(given, str):
        return given.clone()
    if not sampled:
        return Strategy(given)
    if given == "random":
        return meta_schedule.search_strategy.ReplayTrace()
    # Its default population takes longer to evolve than a batch does to measure.
    return meta_schedule.search_strategy.EvolutionarySearch(
        population_size=64, init_min_unmeasured=_BATCH, genetic_num_iters=2
    )


def _result(record: Record | None) -> Any:
    return runner_result(record.score if record and record.ok else None, record.cause if record else "not measured")
