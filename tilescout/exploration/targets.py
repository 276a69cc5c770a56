"""`tilescout.list_targets`."""

from typing import Any

from tilescout import backends
from tilescout.errors import TargetError


def list_targets(threads: int | None = None) -> list[dict[str, Any]]:
    """Each built-in target's name, its status on this machine, and its parameters or why it is unavailable.

    Parameters
    ----------
    threads : int, optional
        The thread count to describe the CPU targets with. By default, every CPU that the process may use.
    """
    backends.resolve("cpu", threads)  # a bad thread count is the caller's mistake, and no target's
    rows: list[dict[str, Any]] = []
    for name in backends.names():
        try:
            target = backends.resolve(name, threads)
        except TargetError as reason:
            rows.append({"name": name, "status": "unavailable", "reason": str(reason)})
            continue
        status = "modelled" if target.modelled else "runs here" if target.runnable else "compile only"
        rows.append({"name": name, "status": status, **target.describe()})
    return rows
