"""List, merge and prune logs. Each is safe while a job is writing, and can be killed at any moment."""

import hashlib
import heapq
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilescout.errors import LogError
from tilescout.logs import files
from tilescout.logs.record import Record, fastest
from tilescout.logs.store import Store

_LINES_A_WRITE = 2000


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
    for record in store.records():
        summary = summaries.setdefault(record.group, Summary(record))
        summary.trials += 1
        summary.failures += not record.ok
        summary.best = fastest(filter(None, (summary.best, record)))
    return list(summaries.values())


def merge(sources: Sequence[Path], store: Store) -> dict[str, int]:
    """Add the records of other folders or files that the store lacks."""
    for source in sources:
        if not source.exists():
            raise LogError(f"There is no log {source}. Name folders of .jsonl files, or the files.")
    held = set(map(_fingerprint, store.records()))
    counts = {"added": 0, "duplicates": 0}
    pending: dict[Path, list[bytes]] = {}

    def write(path: Path) -> None:
        with files.locked(path) as file:
            files.append(file, b"".join(pending.pop(path)))

    for source in sources:
        for path in [source] if source.is_file() else Store(source).paths():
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


def prune(store: Store, keep: int, dry_run: bool = False) -> dict[str, int]:
    """Keep the `keep` fastest records of each family, workload and target. Failures and damaged lines go."""
    if keep < 1:
        raise LogError(f"--keep must be at least 1, not {keep}.")
    counts = {"kept": 0, "removed": 0}
    for path in store.paths():
        with files.locked(path):
            kept, total = list(_fastest_lines(path, keep)), sum(1 for _ in files.lines(path))
            if len(kept) < total and not dry_run:
                _replace(path, kept)
        counts["kept"] += len(kept)
        counts["removed"] += total - len(kept)
    return counts


def _fastest_lines(path: Path, keep: int) -> Iterator[bytes]:
    heaps: dict[object, list[tuple[float, int, bytes]]] = {}
    for place, (record, line) in enumerate(files.read_lines(path)):
        if record.ok:
            heap = heaps.setdefault((record.group, record.family), [])
            heapq.heappush(heap, (-record.score, -place, line))
            if len(heap) > keep:
                heapq.heappop(heap)
    return (
        line for _, _, line in sorted((each for heap in heaps.values() for each in heap), key=lambda each: -each[1])
    )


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
