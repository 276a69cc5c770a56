"""Refuse a workload that cannot fit, before anything is allocated."""

import resource
from pathlib import Path

import psutil

from tilescout.backends import Target, backend_of
from tilescout.errors import WorkloadError
from tilescout.ops import Workload


def require_memory(work: Workload, target: Target) -> None:
    needed, available = backend_of(target).runner_class().memory_needed(work.largest), available_memory()
    if target.runnable and needed > available:
        raise WorkloadError(
            f"{work} is too large: running and checking it needs {needed / 2**30:,.1f} GiB of memory, "
            f"and {available / 2**30:,.1f} GiB is available. Use a smaller workload."
        )


def available_memory() -> int:
    limits = [psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)[0]]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)
