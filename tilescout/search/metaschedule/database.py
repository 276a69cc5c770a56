"""The log as a MetaSchedule database."""

import base64
import contextlib
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule, meta_schedule

from tilescout import backends, ops
from tilescout.backends import Target, backend_of
from tilescout.errors import Error, TuningError, WorkloadError
from tilescout.logs.files import LogWarning
from tilescout.logs.record import Record, ranked, without_replaced
from tilescout.logs.store import Folder, Store
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function, as_logged, as_workload
from tilescout.search.build import Choice, choose
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import guarded, running_search
from tilescout.search.metaschedule.measure import measure
from tilescout.search.metaschedule.task import FAILED, Task
from tilescout.search.session import Session
from tilescout.search.space import Space
from tilescout.search.standing import target_of


@derived_object
class Database(meta_schedule.database.PyDatabase):
    """A folder of tuning logs. A record that `Runner` did not check is checked and timed before it is written.

    Parameters
    ----------
    logs : path, optional
        By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    """

    def __init__(self, logs: Folder = None) -> None:
        self.store = Store(logs)
        self._sessions: dict[Task, Session] = {}

    def has_workload(self, module: Any) -> bool:
        return any(any(self.store.records(work.key)) for work in self._workloads(module))

    @guarded
    def commit_workload(self, module: Any) -> Any:
        search = running_search()
        contexts = [each for each in search.tasks if each.mod.same_as(module)] if search else []
        if task := Task.of(contexts[0]) if contexts else Task.known(module):
            task.searched |= bool(contexts)
            self._open(task)
        return meta_schedule.database.Workload(module)

    def commit_tuning_record(self, record: Any) -> None:
        module = record.workload.mod
        if record.target is None:
            raise TuningError("A record is for one machine. Give the TuningRecord its target.")
        schedule, target = traces.applied(record.trace, module), backends.resolve(record.target)
        task = Task.known(module)
        if task is None or task.target.identity != target.identity:
            task = Task(
                Space(traces.workload_of(schedule.mod if traces.has_knobs(schedule.mod) else module), target), module
            )
        session = self._open(task)
        trial = task.trial(schedule)
        trial = task.trials.pop(trial.candidate, trial)
        if not trial.findings:
            failed = not record.run_secs or float(record.run_secs[0]) >= FAILED
            if failed or session.reusable([trial.candidate]):
                return
            measure([trial])
        session.log(trial)

    @guarded
    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        """During a search, those of its space and target. Otherwise those of every target that this machine knows."""
        if (task := Task.known(workload.mod)) and task.session and task.searched:
            found = [(task, each) for each in ranked(task.session.records) if task.space.contains(each.candidate)]
        else:
            found = [pair for work in self._workloads(workload.mod) for pair in self._logged(work.key, work)]
            found.sort(key=lambda pair: pair[1].score)
        return list(_tuning_records(found[:top_k]))

    def get_all_tuning_records(self) -> list[Any]:
        works = logged_workloads(self.store).items()
        return list(_tuning_records([pair for key, work in works for pair in self._logged(key, work)]))

    def __len__(self) -> int:
        return sum(record.ok for record in without_replaced(self.store.records()))

    def query_tuning_record(self, module: Any, target: Any, workload_name: str | None = None) -> Any:
        choice = self._best(module, target)
        return next(_tuning_records([(Task(choice.space), choice.record)]), None) if choice and choice.record else None

    def query_schedule(self, module: Any, target: Any, workload_name: str | None = None) -> Any:
        """The program that `build` gives, already written from its knobs."""
        if not (choice := self._best(module, target)):
            return None
        steps = choice.program.trace
        return Schedule(_standalone(choice)) if steps is None else traces.replay_json(steps, choice.space.work)

    def query_ir_module(self, module: Any, target: Any, workload_name: str | None = None) -> Any:
        choice = self._best(module, target)
        return choice and _standalone(choice)

    def _open(self, task: Task) -> Session:
        session = task.session
        if session is None or session.store.folder != self.store.folder:
            session = self._sessions[task] = Session(task.space, self.store, math.inf)
            session.writer.require_writable()
            task.attach(session)
        return session

    def _best(self, module: Any, target: Any) -> Choice | None:
        machine, choices = backends.resolve(target), []
        for work in self._workloads(module):
            with contextlib.suppress(TuningError):
                if any(each.ok and each.measured_on(machine) for each in self.store.records(work.key)):
                    choices.append(choose(work, machine, self.store, "tuned"))
        # A program that takes an operand laid out ahead cannot stand in for the function.
        whole = (each for each in choices if not each.artifact.prepared)
        return min(whole, key=lambda each: each.record.score if each.record else math.inf, default=None)

    def _workloads(self, module: Any) -> list[Workload]:
        try:
            return same_definition(as_workload(module), self.store)
        except WorkloadError:
            # Such as a function of dynamic shapes. TVM asks about each of a model's.
            return []

    def _logged(self, key: str, work: Workload) -> Iterator[tuple[Task, Record]]:
        tasks: dict[Target, Task] = {}
        for record in ranked(without_replaced(self.store.records(key))):
            if target := target_of(record):
                tasks[target] = tasks.get(target) or Task(Space(work, target))
                yield tasks[target], record


def _standalone(choice: Choice) -> Any:
    return backend_of(choice.space.target).standalone(choice.program, choice.space.work, choice.space.target)


def _tuning_records(found: list[tuple[Task, Record]]) -> Iterator[Any]:
    for task, record in found:
        # In a search of the knobs, a family's own steps would be of no use to the mutator.
        steps = None if task.searched and record.family in task.space.families else record.trace
        with contextlib.suppress(Error):
            schedule = task.schedule(record.candidate, steps)
            yield task.tuning_record(record, schedule, meta_schedule.database.Workload(task.module))


def same_definition(function: Workload, store: Store) -> list[Workload]:
    """A user's function, and then the log's other workloads that have its definition."""
    shapes, found = _shapes(function), [function]
    for key in store.workloads():
        with contextlib.suppress(WorkloadError):
            if key.startswith(f"{Function.op}:"):
                if key != function.key and f",hash={function.fields['hash']}" in key:
                    found.append(as_logged(key, function.definition()))
            elif _shapes(work := ops.parse(key)) == shapes and tvm_ffi.structural_equal(
                work.definition(), function.definition()
            ):
                found.append(work)
    return found


def _shapes(work: Workload) -> list[Any]:
    return [(each.shape, each.dtype) for each in work.inputs]


def logged_workloads(store: Store) -> dict[str, Workload]:
    """Those that can be read back, by their keys."""
    works: dict[str, Workload] = {}
    # A function's first working record holds its text, unless pruning has left only a later one that does.
    for record in store.records(op=Function.op):
        if record.workload not in works and (work := _function(record)):
            works[record.workload] = work
    for key in store.workloads().keys() - works.keys():
        with contextlib.suppress(WorkloadError):
            works[key] = ops.parse(key)
    return dict(sorted(works.items()))


def _function(record: Record) -> Workload | None:
    """A user's function, which is only ever rearranged and written out again: never compiled, never run."""
    if "function" not in record.details:
        return None
    try:
        source = zlib.decompressobj().decompress(base64.b64decode(record.details["function"]), 64 << 20)
        return as_logged(record.workload, tvm.ir.load_json(source.decode()))
    except Exception as error:  # TVM's errors share no narrower base
        warnings.warn(
            f"The log's copy of {record.workload} cannot be read: {describe(error)}", LogWarning, stacklevel=2
        )
        return None
