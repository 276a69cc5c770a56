"""List, merge and prune logs. Each is safe while a job is writing, and can be killed at any moment."""

import hashlib
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tilescout.backends import BACKENDS
from tilescout.errors import LogError
from tilescout.logs import files
from tilescout.logs.record import Record, fastest, may_replace, replaced
from tilescout.logs.store import Store

_LINES_A_WRITE = 2000
# Those of MetaSchedule's JSONDatabase.
DATABASE_FILES = ("database_workload.json", "database_tuning_record.json")
# A built-in family's knobs are legal or not. A user's family may have been edited since any of its records.
Standing = Literal["legal", "illegal", "editable"]


@dataclass
class Summary:
    """A workload's records on one target."""

    first: Record
    best: Record | None = None
    trials: int = 0
    failures: int = 0

    def to_json(self) -> dict[str, Any]:
        first, best = self.first, self.best
        winner = best and {
            "seconds": best.seconds,
            "modelled": best.modelled,
            "family": best.family,
            "knobs": best.knobs,
        }
        counts = {"trials": self.trials, "failures": self.failures}
        return {"workload": first.workload, "target": first.target, "tvm": first.tvm, **counts, "best": winner}


def summarise(store: Store) -> list[Summary]:
    summaries: dict[object, Summary] = {}
    for record in itertools.filterfalse(replaced(store.replacements()), store.records()):
        summary = summaries.setdefault(record.group, Summary(record))
        summary.trials += 1
        summary.failures += not record.ok
        summary.best = fastest(filter(None, (summary.best, record)))
    return list(summaries.values())


def database_folder(source: Path) -> Path | None:
    """The folder of the MetaSchedule database that `source` is, or is a file of."""
    folder = source.parent if source.name in DATABASE_FILES else source
    return folder if os.path.isfile(folder / DATABASE_FILES[1]) else None  # noqa: PTH113  (as in Store)


def merge(sources: Sequence[Path], store: Store) -> dict[str, int]:
    """Add the records of other folders or files that the store lacks."""
    for source in sources:
        if not source.exists():
            raise LogError(f"There is no log {source}. Name folders of .jsonl files, or the files.")
    reasons = list(filter(None, map(_unreadable, sources)))
    if len(reasons) == len(sources):
        raise LogError(" ".join(["There is nothing to merge.", *reasons]))
    for reason in reasons:
        warnings.warn(reason, files.LogWarning, stacklevel=2)
    held = set(map(_fingerprint, store.records()))
    counts = {"added": 0, "duplicates": 0}
    pending: dict[Path, list[bytes]] = {}

    def write(path: Path) -> None:
        with files.locked(path) as file:
            files.append(file, b"".join(pending.pop(path)))

    for source in sources:
        for path in _paths(source):
            for record, line in files.read_lines(path):
                counts["duplicates" if (fingerprint := _fingerprint(record)) in held else "added"] += 1
                if fingerprint not in held:
                    held.add(fingerprint)
                    # The line as it stands, with any fields that a later release has added.
                    pending.setdefault(home := store.path_for(record.workload, record.target["kind"]), []).append(
                        line + b"\n"
                    )
                    if len(pending[home]) >= _LINES_A_WRITE:
                        write(home)
    for path in list(pending):
        write(path)
    return counts


def prune(
    store: Store, keep: int, dry_run: bool = False, judge: Callable[[Record], Standing] = lambda record: "legal"
) -> dict[str, int]:
    """Keep the `keep` fastest records of each family, workload and target, and any other that `build` may need."""
    if keep < 1:
        raise LogError(f"--keep must be at least 1, not {keep}.")
    counts = {"kept": 0, "removed": 0}
    for path in store.paths():
        with files.locked(path) as file:
            kept = [line.text for line in sorted(set(_worth_keeping(file, keep, judge)), key=lambda line: line.place)]
            total = sum(1 for _ in files.lines(file))
            if len(kept) < total and not dry_run:
                _replace(path, kept)
        counts["kept"] += len(kept)
        counts["removed"] += total - len(kept)
    return counts


class _Line(NamedTuple):
    """A working record, in less memory than a Record takes."""

    score: float
    place: int
    time: float
    text: bytes


def _worth_keeping(file: FileIO, keep: int, judge: Callable[[Record], Standing]) -> Iterator[_Line]:
    is_replaced = replaced(record for record, _ in files.read_lines(file, may_replace, quiet=True))
    groups: dict[object, list[_Line]] = {}
    for place, (record, text) in enumerate(files.read_lines(file)):
        line = _Line(record.score, place, record.time or 0.0, text)
        if record.target["kind"] not in BACKENDS:
            # Only the release that wrote it can judge it.
            yield line
        elif record.ok and not is_replaced(record):
            # Knobs that one release takes, another may not.
            groups.setdefault((record.group, record.family, record.tilescout, *sorted(record.knobs)), []).append(line)
    for group in map(sorted, groups.values()):
        yield from group[:keep]
        if len(group) > keep and judge(Record.from_line(group[0].text)) == "editable":
            yield from _fastest_since_each_edit(group)
        elif len(group) > keep:
            yield from itertools.islice((line for line in group if judge(Record.from_line(line.text)) == "legal"), keep)


def _fastest_since_each_edit(group: list[_Line]) -> Iterator[_Line]:
    """Each record that no later one beats. The family may have been edited at any time, voiding earlier records."""
    latest = -math.inf
    for line in group:
        if line.time > latest:
            latest = line.time
            yield line


def _unreadable(source: Path) -> str | None:
    """Why a folder or a file gives no record, if it gives none."""
    if not (paths := _paths(source)):
        deeper = next((path.parent for path in source.glob("*/*.jsonl")), None)
        return f"{source} has no .jsonl files." + (f" Did you mean {deeper}?" if deeper else "")
    if any(any(files.read_lines(path, quiet=True)) for path in paths):
        return None
    if any(any(files.lines(path)) for path in paths):
        return f"No line of {source} is a tilescout record."
    return f"{source} is an empty log."


def _paths(source: Path) -> list[Path]:
    return [source] if source.is_file() else Store(source).paths()


def _replace(path: Path, lines: Sequence[bytes]) -> None:
    draft = path.with_name(f".{path.name}.pruned")
    try:
        with draft.open("wb") as file:
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _fingerprint(record: Record) -> bytes:
    trial = record.group, record.family, sorted(record.knobs.items()), record.seconds, record.machine, record.time
    return hashlib.blake2b(repr(trial).encode(), digest_size=16).digest()
