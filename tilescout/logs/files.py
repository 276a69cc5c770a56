"""Read and write one .jsonl file, so that it survives kill -9, a full disk and a second writer."""

import codecs
import fcntl
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from tilescout.errors import LogError
from tilescout.logs.record import Record

_MOST_WARNINGS = 5


class LogWarning(UserWarning):
    """A line of a log was skipped."""


def lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            for number, raw in enumerate(file, 1):
                if line := raw.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, line
    except OSError as error:
        raise LogError(f"Cannot read the log {path}: {error.strerror}.") from None


def read_lines(
    path: Path, promising: Callable[[bytes], bool] = bool, start: int = 0, quiet: bool = False
) -> Iterator[tuple[Record, bytes]]:
    """The lines that look promising, with their records. Lines that are plainly damaged are reported in any case."""
    damaged = 0
    for number, line in lines(path, start):
        if promising(line) or not line.endswith(b"}"):
            try:
                yield Record.from_line(line), line
            except (ValueError, RecursionError) as problem:
                reason = "it is torn or is not JSON" if type(problem) is not ValueError else problem
                if (damaged := damaged + 1) <= _MOST_WARNINGS and not quiet:
                    warnings.warn(f"Skipped line {number} of {path}: {reason}.", LogWarning, stacklevel=2)
            except LogError as problem:
                raise LogError(f"Line {number} of {path} {problem}") from None
    if damaged > _MOST_WARNINGS and not quiet:
        warnings.warn(f"Skipped {damaged - _MOST_WARNINGS:,} more lines of {path}.", LogWarning, stacklevel=2)


def extent(path: Path) -> tuple[int, int]:
    """Which file the path names, and its size."""
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_ino, status.st_size


@contextmanager
def locked(path: Path) -> Iterator[FileIO]:
    """The file, open for appending, while no one else writes it. The system drops the lock of a killed process."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with path.open("a+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # Pruning may have replaced the file during the wait.
                if os.fstat(file.fileno()).st_ino == extent(path)[0]:
                    yield file
                    return
    except OSError as error:
        raise LogError(
            f"Cannot write the log {path}: {error.strerror}. Its records are intact: "
            "put that right or name another folder, and the same command resumes."
        ) from None


def append(file: FileIO, data: bytes) -> None:
    """Write whole lines to a locked file, or nothing."""
    size = file.seek(0, os.SEEK_END)
    # A writer that was killed may have left half a line, which must not swallow the next.
    if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
        data = b"\n" + data
    try:
        while data:
            data = data[file.write(data) :]
    except OSError:
        file.truncate(size)
        raise
