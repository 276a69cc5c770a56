"""Exchange records with a `JSONDatabase` of stock MetaSchedule."""

import collections
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule

from tilescout import backends
from tilescout.backends import Target
from tilescout.backends.compiler import program_hash
from tilescout.errors import Error, LogError
from tilescout.family import Program
from tilescout.faults import require_sound_machine
from tilescout.logs.record import Record, without_replaced
from tilescout.logs.store import Store
from tilescout.logs.upkeep import DATABASE_FILES
from tilescout.measure.trial import Trial, require_runnable
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function, as_workload
from tilescout.ops.functions.limits import is_opaque, nodes_of
from tilescout.schedules import layouts
from tilescout.search.metaschedule import traces
from tilescout.search.metaschedule.calls import original_errors
from tilescout.search.metaschedule.database import logged_workloads, same_definition
from tilescout.search.metaschedule.measure import measure
from tilescout.search.metaschedule.task import FAILED, Task
from tilescout.search.session import Session
from tilescout.search.space import Space

# Trials are logged after this many, so an interrupted merge loses no more.
_BATCH = 8
# TVM's highest class of effect for a call that only computes a value.
_PURE = tirx.CallEffectKind.Pure.value


def export_database(store: Store, folder: Path, target: Target) -> dict[str, Any]:
    """Write one target's working records. MetaSchedule ignores targets when it looks a workload up."""
    left_out: collections.Counter[tuple[str, str, str]] = collections.Counter()
    works, tasks, exported = logged_workloads(store), dict[str, Task](), 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any((folder / name).exists() for name in DATABASE_FILES):
            raise LogError(f"{folder} already holds a database. Name another folder, or remove that one.")
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            database = meta_schedule.database.JSONDatabase(work_dir=draft)
            for record in without_replaced(store.records()):
                try:
                    _require_exportable(record, target, works)
                    if record.workload not in tasks:
                        tasks[record.workload] = Task(Space(works[record.workload], target))
                    _commit(database, record, tasks[record.workload])
                    exported += 1
                except Error as reason:
                    left_out[record.workload, record.family, str(reason)] += 1
            for name in DATABASE_FILES:
                Path(draft, name).replace(folder / name)
    except OSError as error:
        raise LogError(f"Cannot write a database in {folder}: {error.strerror}.") from None
    return {"database": str(folder), "target": target.identity, "exported": exported, "left_out": _reasons(left_out)}


def _reasons(left_out: collections.Counter[tuple[str, str, str]]) -> list[dict[str, Any]]:
    return [
        {"workload": workload, "family": family, "records": count, "reason": reason}
        for (workload, family, reason), count in left_out.items()
    ]


def _require_exportable(record: Record, target: Target, works: dict[str, Workload]) -> None:
    if not record.ok:
        raise Error("The trial failed.")
    if not record.measured_on(target):
        raise Error("It is for another target, thread count or TVM version.")
    if record.workload.startswith("model:"):
        raise Error("It is the verdict on a model, and no schedule.")
    if record.workload not in works:
        raise Error("Its workload cannot be read from the log.")


def commit(database: Any, record: Record, space: Space) -> None:
    """Copy a search's record to one of TVM's databases."""
    with original_errors():
        _commit(database, record, Task(space))


def _commit(database: Any, record: Record, task: Task) -> None:
    """A record's own steps if it has them, since stock TVM can apply those. Otherwise its knobs."""
    if record.trace is not None:
        schedule = task.schedule(record.candidate, record.trace)
        if program_hash(Program(layouts.hoist(schedule.mod, task.work))) != record.program:
            raise Error("The trace no longer gives the program that was measured.")
    elif record.family in task.space.families:
        schedule = task.schedule(task.space.exact(record.family, record.knobs))
    else:
        schedule = task.schedule(record.candidate)
    database.commit_tuning_record(task.tuning_record(record, schedule, database.commit_workload(task.module)))


def merge_database(folder: Path, store: Store, target: str | None = None, threads: int | None = None) -> dict[str, Any]:
    """Check and time a database's schedules here, and log them. Its own times are not comparable with a log's."""
    merge = _Merge(store, target, threads)
    workloads, records = (list(_lines(folder / name)) for name in DATABASE_FILES)
    for line in records:
        name = "?"
        try:
            number, (trace, seconds, tvm_target, _) = json.loads(line)
            function = merge.function(workloads[number])
            name = function.key
            if not seconds or not 0 < seconds[0] < FAILED:
                raise Error("The trial failed.")
            merge.add(function, trace, tvm_target)
        except LogError:
            raise
        except Exception as error:  # a damaged file may raise anything
            require_sound_machine(error)
            reason = str(error) if isinstance(error, Error) else f"It cannot be read: {describe(error)[:200]}"
            merge.left_out[name, traces.SAMPLED, reason] += 1
        merge.run(at_least=_BATCH)
    merge.run()
    return {"added": merge.added, "duplicates": merge.duplicates, "left_out": _reasons(merge.left_out)}


def _lines(path: Path) -> Iterator[bytes]:
    try:
        yield from filter(bytes.strip, path.read_bytes().splitlines())
    except OSError as error:
        raise LogError(f"Cannot read the database's {path}: {error.strerror}.") from None


class _Merge:
    def __init__(self, store: Store, target: str | None, threads: int | None) -> None:
        self._store, self._threads = store, threads
        self._target = None if target is None else backends.resolve(target, threads)
        self._functions: dict[bytes, Workload] = {}
        self._alike: dict[Workload, list[Workload]] = {}
        self._sessions: dict[tuple[Workload, Target], tuple[Task, Session]] = {}
        self._waiting: list[tuple[Trial, Session]] = []
        self.added = self.duplicates = 0
        self.left_out: collections.Counter[tuple[str, str, str]] = collections.Counter()

    def function(self, line: bytes) -> Workload:
        if line not in self._functions:
            self._functions[line] = as_workload(meta_schedule.database.Workload.from_json(json.loads(line)).mod)
        return self._functions[line]

    def add(self, function: Workload, trace: Any, tvm_target: Any) -> None:
        if self._target is None and tvm_target is None:
            raise Error("It names no target. Give one with --target.")
        target = self._target or backends.resolve(tvm.target.Target(tvm_target), self._threads)
        require_runnable(target)
        schedule = traces.replay_json(trace, function)
        for work in self._workloads(function, schedule):
            if (work, target) not in self._sessions:
                self._open(work, target)
            task, session = self._sessions[work, target]
            trial = task.trial(schedule)
            if trial.candidate in session.in_flight or session.reusable([trial.candidate]):
                self.duplicates += 1
            else:
                session.in_flight.append(trial.candidate)
                self._waiting.append((trial, session))

    def run(self, at_least: int = 0) -> None:
        if len(self._waiting) < at_least:
            return
        waiting, self._waiting = self._waiting, []
        try:
            measure([trial for trial, _ in waiting])
        except Error as error:
            # Such as a function that has no reference. The other workloads' trials may still be made.
            require_sound_machine(error)
            failure = str(error)
        for trial, session in waiting:
            record = session.log(trial, again=True) if trial.findings else None
            if record and record.ok:
                self.added += 1
            else:
                reason = f"{record.outcome}: {record.cause}" if record else failure
                self.left_out[trial.task.work.key, trial.candidate.family, reason] += 1

    def _workloads(self, function: Workload, schedule: Any) -> list[Workload]:
        if traces.has_knobs(schedule.mod):
            if isinstance(named := traces.workload_of(schedule.mod), Function):
                _require_arithmetic(function.definition())
            return [named]
        if function not in self._alike:
            _require_arithmetic(function.definition())
            self._alike[function] = same_definition(function, self._store)
        return self._alike[function]

    def _open(self, work: Workload, target: Target) -> None:
        task = Task(Space(work, target))
        task.attach(session := Session(task.space, self._store, math.inf))
        session.writer.require_writable()
        self._sessions[work, target] = task, session


def _require_arithmetic(function: Any) -> None:
    """The check runs a definition, so one from a file may only compute."""
    operators = nodes_of(function.body, tvm.ir.Call, lambda call: call.op)
    effects = (each.get_attr("TCallEffectKind") if isinstance(each, tvm.ir.Op) else None for each in operators)
    notes = [
        name
        for kind in (tirx.For, tvm.s_tir.SBlock)
        for each in nodes_of(function.body, kind)
        for name in each.annotations
    ]
    if (
        is_opaque(function)
        or nodes_of(function.body, tirx.AttrStmt)
        or any(effect is None or int(effect) > _PURE for effect in effects)
        or any("pragma" in name for name in notes)
    ):
        raise Error("Its function is more than loops and arithmetic, and could carry code.")
