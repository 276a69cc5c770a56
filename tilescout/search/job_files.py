"""Read the workloads that a command line names: directly, or in files."""

import os
from collections.abc import Iterable
from pathlib import Path

from tilescout import ops
from tilescout.errors import WorkloadError
from tilescout.ops import Workload

MOST_FILE_BYTES = 4 << 20


def read_workloads(arguments: Iterable[str]) -> list[Workload]:
    """Each distinct workload, in order. Every bad line of a file is reported at once."""
    found: list[Workload] = []
    for argument in arguments:
        is_file = os.path.exists(argument) or (":" not in argument and ("." in argument or "/" in argument))  # noqa: PTH110
        found += _read_file(Path(argument)) if is_file else [ops.parse(argument)]
    return list(dict.fromkeys(found))


def _read_file(path: Path) -> list[Workload]:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise WorkloadError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_FILE_BYTES:
        raise WorkloadError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB, the limit for a list of workloads.")
    found, problems = [], []
    for number, line in enumerate(data.decode("utf-8-sig", errors="replace").splitlines(), 1):
        if text := line.partition("#")[0].strip():
            try:
                found.append(ops.parse(text))
            except WorkloadError as problem:
                problems.append(f"{path}, line {number}: {problem}")
    if problems or not found:
        raise WorkloadError("\n".join(problems) or f"{path} has no workloads.")
    return found
