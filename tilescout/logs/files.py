"""Read and write one .jsonl file, so that it survives kill -9, a full disk and a second writer."""

import codecs
import fcntl
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedReader, FileIO, RawIOBase
from pathlib import Path
from typing import Any

from tilescout.errors import LogError
from tilescout.logs.record import Record

_MOST_WARNINGS = 5
_BUFFER_BYTES = 1 << 16


class LogWarning(UserWarning):
    """A line or a record of a log was passed over."""


class _Reader(RawIOBase):
    """Reads an open file from an offset, and leaves it open."""

    def __init__(self, file: FileIO, offset: int) -> None:
        self._file = file
        if offset or file.writable():
            file.seek(offset)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        try:
            return self._file.readinto(buffer)
        except PermissionError:
            if self._file.writable():
                raise
        # On SMB a writer's lock keeps readers out, so wait for it.
        fcntl.flock(self._file, fcntl.LOCK_SH)
        try:
            return self._file.readinto(buffer)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


def lines(log: Path | FileIO, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number.

    Whoever holds the lock must pass the locked file. SMB refuses to read it through any other descriptor, and on NFS
    closing another may drop the lock.
    """
    try:
        with log.open("rb", buffering=0) if isinstance(log, Path) else nullcontext(log) as file:
            for number, raw in enumerate(BufferedReader(_Reader(file, start), _BUFFER_BYTES), 1):
                if line := raw.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, line
    except OSError as error:
        raise LogError(f"Cannot read the log {_name(log)}: {error.strerror}.") from None


def read_lines(
    log: Path | FileIO, promising: Callable[[bytes], bool] = bool, start: int = 0, quiet: bool = False
) -> Iterator[tuple[Record, bytes]]:
    """The records of the lines that pass the filter. Lines that are plainly damaged are reported in any case."""
    damaged, path = 0, _name(log)
    for number, line in lines(log, start):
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


def extent(log: Path | FileIO) -> tuple[int, int]:
    """The file's inode and size, which change when it is replaced or appended to."""
    try:
        status = log.stat() if isinstance(log, Path) else os.fstat(log.fileno())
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
                if extent(file)[0] == extent(path)[0]:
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


def _name(log: Path | FileIO) -> object:
    return log if isinstance(log, Path) else log.name
