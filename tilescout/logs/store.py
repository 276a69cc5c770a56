"""A folder of append-only .jsonl files: the toolkit's only state."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import tilescout.tuning_logs
from tilescout.errors import LogError
from tilescout.logs import files
from tilescout.logs.record import Record, may_replace

Folder = str | os.PathLike[str] | None
SHIPPED = Path(tilescout.tuning_logs.__file__).parent
# Searching a line's bytes is thirty times quicker than parsing it.
_WORKLOAD = re.compile(rb'"workload": ?"([^"\\]*)"')
_WORKS = re.compile(rb'"outcome": ?"ok"')
_SECONDS, _DRIFT = (re.compile(rb'"%s": ?(\d+\.?\d*(?:[eE][+-]?\d+)?)' % name) for name in (b"seconds", b"drift"))


class Store:
    def __init__(self, folder: Folder = None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise LogError(f"logs must name a folder, not {folder!r}.")
        self.folder = Path(folder or os.environ.get("TILESCOUT_LOGS") or "tilescout_logs").expanduser()
        if os.path.isfile(self.folder):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
            raise LogError(f"{self.folder} is a file. Name the folder that holds the .jsonl files.")

    def paths(self) -> list[Path]:
        """Not hidden files, such as the `._` ones that macOS leaves in archives."""
        try:
            # Not glob, which takes a folder that it may not read for an empty one.
            return sorted(path for path in self.folder.iterdir() if path.suffix == ".jsonl" and path.name[0] != ".")
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise LogError(f"Cannot read the logs in {self.folder}: {error.strerror}.") from None

    def path_for(self, workload: str, kind: str) -> Path:
        return self.folder / f"{workload.partition(':')[0]}-{kind}.jsonl"

    def append(self, record: Record) -> None:
        with files.locked(self.path_for(record.workload, record.target["kind"])) as file:
            files.append(file, record.to_line())

    def records(self, workload: str | None = None, op: str | None = None) -> Iterator[Record]:
        """Those of one workload, of one operator, or all, in the order that they were written."""
        needle = (f'"{workload}"' if workload else f'"{op}:' if op else "").encode()
        for record in self._read(lambda line: needle in line):
            if workload in (None, record.workload) and op in (None, record.workload.partition(":")[0]):
                yield record

    def records_of(self, skips: Mapping[str, int]) -> Iterator[Record]:
        """The records of some workloads, but for the given number of each one's first lines."""
        left = {workload.encode(): count for workload, count in skips.items()}

        def promising(line: bytes) -> bool:
            if not (found := _WORKLOAD.search(line)) or found[1] not in left:
                return False
            left[found[1]] -= 1
            return left[found[1]] < 0

        return (record for record in self._read(promising) if record.workload in skips)

    def failures(self, workload: str) -> Iterator[Record]:
        needle = f'"{workload}"'.encode()
        found = self._read(lambda line: needle in line and not _WORKS.search(line))
        return (record for record in found if record.workload == workload and not record.ok)

    def replacements(self) -> Iterator[Record]:
        """The records that timed an earlier one's knobs again."""
        for path in self.paths():
            yield from (record for record, _ in files.read_lines(path, may_replace, quiet=True))

    def fastest(self, workload: str, accept: Callable[[Record], bool]) -> Record | None:
        """The fastest accepted record of a workload. Only lines that might beat the best so far are parsed."""
        needle, best, bound = f'"{workload}"'.encode(), None, math.inf

        def promising(line: bytes) -> bool:
            if needle not in line:
                return False
            drift = max([1.0, *map(float, _DRIFT.findall(line))])
            return any(float(each) <= bound * drift for each in _SECONDS.findall(line))

        for record in self._read(promising):
            if record.workload == workload and record.score < bound and accept(record):
                best, bound = record, record.score
        return best

    def workloads(self, op: str | None = None) -> Counter[str]:
        """How many lines each workload has on all targets, of one operator or of all."""
        found = (_WORKLOAD.search(line) for path in self.paths() for _, line in files.lines(path))
        names = (each[1].decode(errors="replace") for each in found if each)
        return Counter(name for name in names if op is None or name.startswith(f"{op}:"))

    def and_shipped(self) -> list["Store"]:
        """This store, and then the shipped records unless it is those."""
        return [self] if os.path.realpath(self.folder) == os.path.realpath(SHIPPED) else [self, Store(SHIPPED)]

    @staticmethod
    def priors() -> "Store":
        """Shipped records that only steer searches. For a CPU, `build` trusts its own caches over another's times."""
        return Store(SHIPPED / "priors")

    def with_shipped(self, workload: str | None = None, op: str | None = None) -> Iterator[Record]:
        for store in self.and_shipped():
            yield from store.records(workload, op)

    def _read(self, promising: Callable[[bytes], bool]) -> Iterator[Record]:
        for path in self.paths():
            yield from (record for record, _ in files.read_lines(path, promising))


class LogWriter:
    """Appends one workload's records to a log that other jobs may be writing too."""

    def __init__(self, store: Store, workload: str, kind: str) -> None:
        self.path, self._needle = store.path_for(workload, kind), f'"{workload}"'.encode()
        # How much of which file has been seen. Make a writer before reading the store, so that nothing is missed.
        self._seen = files.extent(self.path)

    def require_writable(self) -> None:
        """Fail before a search starts, and not when its first result would be lost."""
        with files.locked(self.path):
            pass

    def append(self, record: Record, still_wanted: Callable[[list[Record]], bool]) -> bool:
        """Write a record if `still_wanted`, which is shown the workload's records that others have added meanwhile."""
        with files.locked(self.path) as file:
            inode, size = files.extent(file)
            start = self._seen[1] if self._seen[0] == inode and self._seen[1] <= size else 0
            added = files.read_lines(file, lambda line: self._needle in line, start, quiet=True)
            if wanted := still_wanted([each for each, _ in added if each.workload == record.workload]):
                files.append(file, record.to_line())
            self._seen = files.extent(file)
        return wanted
