"""The CPU time that a container, or any other control group, allows this process."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")
# The files that hold the quota and then its period, in each version's file system.
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


@functools.cache
def cpu_quota() -> int | None:
    """In CPUs, rounded up: the least among the process's group and those above it. None if there is no limit."""
    try:
        return min(filter(None, (_quota(folder, system) for folder, system in _groups())), default=None)
    except (OSError, ValueError):
        return None


def _groups() -> Iterator[tuple[Path, str]]:
    """The folder of each group that the process lies within, and the type of its file system."""
    paths = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines("mountinfo"):
        mount, _, source = line.partition(" - ")
        if (system := source.partition(" ")[0]) in paths:
            root, point = (Path(_unescaped(each)) for each in mount.split(" ")[3:5])
            # In a container the mount may hold only its own group, while /proc gives the host's path for it.
            inside = paths[system].relative_to(root) if paths[system].is_relative_to(root) else Path()
            yield from ((point / each, system) for each in (inside, *inside.parents))


def _quota(folder: Path, system: str) -> int | None:
    """No limit is spelt "max" or -1, or by having no such file."""
    try:
        quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[system]).split())
    except (OSError, ValueError):
        return None
    return -(-quota // period) if quota > 0 and period > 0 else None


def _lines(name: str) -> list[str]:
    return (_PROCESS / name).read_text(errors="surrogateescape").rstrip("\n").split("\n")


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
