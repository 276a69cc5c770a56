"""This machine's CPU: its architecture, features and usable cores."""

import functools
import os
import platform
from pathlib import Path

from tilescout.deploy import cgroups
from tilescout.errors import TargetError

# Far past any machine: a mistyped count should not start that many threads.
MOST_THREADS = 1024


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def cpu_facts() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty on systems without one."""
    facts: dict[str, str] = {}
    try:
        with Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                key, colon, value = line.partition(":")
                if not colon:
                    break
                facts[key.strip()] = value.strip()
    except OSError:
        pass
    return facts


def cpu_features() -> frozenset[str]:
    """Instruction-set extensions, as Linux spells them."""
    facts = cpu_facts()
    return frozenset(facts.get("flags", facts.get("Features", "")).split())


def allowed_cpus() -> int:
    """The number of CPUs in the process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    """The allowed CPUs, limited by a container's CPU quota."""
    return min(allowed_cpus(), cgroups.cpu_quota() or MOST_THREADS)


def thread_count(threads: int | None) -> int:
    """Validate a user's thread count; None means every CPU that the process may use."""
    if threads is None:
        return usable_cpus()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MOST_THREADS:
        raise TargetError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}.")
    return int(threads)
