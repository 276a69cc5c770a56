"""`tilescout.records`: a log as a pandas DataFrame."""

import functools
from collections.abc import Iterable
from typing import Any

from tilescout import ops
from tilescout.errors import WorkloadError
from tilescout.logs.record import Record
from tilescout.logs.store import Folder, Store
from tilescout.ops.functions.function import as_workload
from tilescout.report.display import optional

_COLUMNS = ("workload", "kind", "device", "threads", "family", "outcome", "seconds", "gflops", "predicted", "modelled")


def records(workload: Any = None, *, logs: Folder = None, shipped: bool = False) -> Any:
    """The log as a pandas DataFrame: a row for each trial, with a column for each knob and each figure.

    Parameters
    ----------
    workload : str, Workload, PrimFunc or list of TE tensors, optional
        Only this workload's trials. By default, all.
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    shipped : bool
        Add the records that come with the package.
    """
    if (work := None if workload is None else as_workload(workload)) is not None:
        work.require_fixed("A table of records")
    store, key = Store(logs), work.key if work else None
    return to_frame(store.with_shipped(key) if shipped else store.records(key))


def to_frame(found: Iterable[Record]) -> Any:
    pandas = optional("pandas", "A DataFrame")
    rows = [_row(record) for record in found]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=[*_COLUMNS, "checked", "cause"])


def flops_of(record: Record) -> int | None:
    """None for a workload that this release cannot read, such as a plugin's. A function's records carry their own."""
    logged = record.details.get("flops") if record.title != record.workload else None
    return logged if isinstance(logged, int) and 0 < logged < 2**63 else _flops(record.workload)


@functools.lru_cache(maxsize=1024)
def _flops(workload: str) -> int | None:
    try:
        return ops.parse(workload).flops
    except WorkloadError:
        return None


def _row(record: Record) -> dict[str, Any]:
    flops, seconds = flops_of(record), record.seconds if record.ok else None
    target = [record.target.get(name) for name in ("kind", "device", "threads")]
    speed = flops / seconds / 1e9 if flops is not None and seconds else None
    values = (
        record.workload,
        *target,
        record.family,
        record.outcome,
        seconds,
        speed,
        record.predicted,
        record.modelled,
    )
    row = dict(zip(_COLUMNS, values, strict=True)) | {"checked": record.checked, "cause": record.cause}
    figures = {name: value for name, value in record.details.items() if isinstance(value, int | float | str)}
    for prefix, extra in (("knob", record.knobs), ("detail", figures)):
        row |= {f"{prefix}_{name}" if name in row else name: value for name, value in extra.items()}
    return row
