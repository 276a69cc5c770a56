"""Export a log as a database that stock MetaSchedule loads and applies."""

import base64
import collections
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import meta_schedule

from tilescout import ops
from tilescout.backends import Target
from tilescout.backends.compiler import program_hash
from tilescout.errors import Error, LogError
from tilescout.family import Program
from tilescout.logs.files import LogWarning
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.ops.function import Function, as_workload
from tilescout.schedules import layouts, stock_trace

_FILES = ("database_workload.json", "database_tuning_record.json")


def export_database(store: Store, folder: Path, target: Target) -> dict[str, Any]:
    """Write one target's records whose traces replay. MetaSchedule ignores targets when it looks a workload up."""
    left_out: collections.Counter[tuple[str, str, str]] = collections.Counter()
    works: dict[str, Workload] = {}
    exported = 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any((folder / name).exists() for name in _FILES):
            raise LogError(f"{folder} already holds a database. Name another folder, or remove that one.")
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            database = meta_schedule.database.JSONDatabase(work_dir=draft)
            # A function's first working record holds its text, unless pruning has left only a later one that does.
            for record in store.records(op=Function.op):
                if work := _function(record):
                    works[record.workload] = work
            for record in store.records():
                try:
                    _require_trace(record, target)
                    work = works[record.workload] = works.get(record.workload) or ops.parse(record.workload)
                    _commit(database, record, work, target)
                    exported += 1
                except Error as reason:
                    left_out[record.workload, record.family, str(reason)] += 1
            for name in _FILES:
                Path(draft, name).replace(folder / name)
    except OSError as error:
        raise LogError(f"Cannot write a database in {folder}: {error.strerror}.") from None
    reasons = [
        {"workload": workload, "family": family, "records": count, "reason": reason}
        for (workload, family, reason), count in left_out.items()
    ]
    return {"database": str(folder), "target": target.identity, "exported": exported, "left_out": reasons}


def _require_trace(record: Record, target: Target) -> None:
    if not record.ok:
        raise Error("The trial failed.")
    if record.trace is None:
        raise Error("There is no trace: the family writes its program from the knobs.")
    if not record.measured_on(target):
        raise Error("It is for another target, thread count or TVM version.")


def _commit(database: Any, record: Record, work: Workload, target: Target) -> None:
    schedule = stock_trace.replay(record.trace, work)
    if program_hash(Program(layouts.hoist(schedule.mod, work))) != record.program:
        raise Error("The trace no longer gives the program that was measured.")
    definition = work.definition()
    workload = database.commit_workload(tvm.IRModule({"main": definition}))
    arguments = meta_schedule.arg_info.ArgInfo.from_prim_func(definition)
    entry = meta_schedule.database.TuningRecord(
        schedule.trace, workload, [record.score], target.tvm_target(), arguments
    )
    database.commit_tuning_record(entry)


def _function(record: Record) -> Workload | None:
    """A user's function, which is only ever rearranged and written out again: never compiled, never run."""
    if "function" not in record.details:
        return None
    try:
        source = zlib.decompressobj().decompress(base64.b64decode(record.details["function"]), 64 << 20)
        return as_workload(tvm.ir.load_json(source.decode()))
    except Exception as error:  # TVM's errors share no narrower base
        warnings.warn(
            f"The log's copy of {record.workload} cannot be read: {describe(error)}", LogWarning, stacklevel=2
        )
        return None
