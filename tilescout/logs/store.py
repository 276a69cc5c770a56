"""A folder of append-only .jsonl files: the toolkit's only state."""

import codecs
import fcntl
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import tilescout.tuning_logs
from tilescout.errors import LogError
from tilescout.logs.record import Record

Folder = str | os.PathLike[str] | None
SHIPPED = Path(tilescout.tuning_logs.__file__).parent


class LogWarning(UserWarning):
    """A line of a log was skipped."""


class Store:
    def __init__(self, folder: Folder = None) -> None:
        self.folder = Path(folder or os.environ.get("TILESCOUT_LOGS") or "tilescout_logs").expanduser()
        if os.path.isfile(self.folder):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
            raise LogError(f"{self.folder} is a file. Name the folder that holds the .jsonl files.")

    def path_for(self, workload: str, kind: str) -> Path:
        return self.folder / f"{workload.partition(':')[0]}-{kind}.jsonl"

    def require_writable(self, workload: str, kind: str) -> None:
        """Fail before a search starts, and not when its first result would be lost."""
        self._append(self.path_for(workload, kind), b"")

    def append(self, record: Record) -> None:
        self._append(self.path_for(record.workload, record.target["kind"]), record.to_line())

    def records(self, workload: str | None = None, op: str | None = None) -> Iterator[Record]:
        """Those of one workload, of one operator, or all, in the order that they were written."""
        # Searching a line's bytes is a hundred times quicker than parsing it.
        needle = (f'"{workload}"' if workload else f'"{op}:' if op else "").encode()
        for path in sorted(self.folder.glob("*.jsonl")):
            for record in _read(path, needle):
                if workload in (None, record.workload) and op in (None, record.workload.partition(":")[0]):
                    yield record

    def with_shipped(self, workload: str | None = None, op: str | None = None) -> Iterator[Record]:
        yield from self.records(workload, op)
        if self.folder.resolve() != SHIPPED.resolve():
            yield from Store(SHIPPED).records(workload, op)

    def _append(self, path: Path, line: bytes) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                size = file.seek(0, os.SEEK_END)
                # A writer that was killed may have left half a line, which must not swallow this one.
                if line and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    line = b"\n" + line
                try:
                    while line:
                        line = line[file.write(line) :]
                except OSError:
                    file.truncate(size)
                    raise
        except OSError as error:
            raise LogError(
                f"Cannot write the log {path}: {error.strerror}. Its records are intact: "
                "put that right or name another folder, and the same command resumes."
            ) from None


def _read(path: Path, needle: bytes) -> Iterator[Record]:
    try:
        with path.open("rb") as lines:
            for number, raw in enumerate(lines, 1):
                line = raw.removeprefix(codecs.BOM_UTF8).strip()
                if not line or (needle not in line and line.endswith(b"}")):
                    continue
                try:
                    yield Record.from_line(line)
                except (ValueError, RecursionError) as problem:
                    reason = "it is torn or is not JSON" if type(problem) is not ValueError else problem
                    warnings.warn(f"Skipped line {number} of {path}: {reason}.", LogWarning, stacklevel=2)
                except LogError as problem:
                    raise LogError(f"Line {number} of {path} {problem}") from None
    except OSError as error:
        raise LogError(f"Cannot read the log {path}: {error.strerror}.") from None
