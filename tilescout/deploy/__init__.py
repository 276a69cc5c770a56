"""Load and run exported kernels and models. Needs TVM's runtime and NumPy, and imports no compiler and no XGBoost."""

import os
from typing import Any

from tilescout.deploy import cgroups
from tilescout.deploy.archive import Archive
from tilescout.deploy.kernel import Kernel
from tilescout.deploy.model import Model

__all__ = ["Kernel", "Model", "load"]


def load(path: str | os.PathLike[str], threads: int | None = None) -> Any:
    """Open a .tsk file, as a Kernel or a Model. It holds machine code: trust it as you would a program.

    `threads` defaults to the number that it was built for, or to a container's CPU quota if that is lower.
    """
    archive = Archive.read(path)
    threads = _lower_quota(archive) if threads is None else threads
    return Model(archive, threads) if archive.kind == "model" else Kernel.from_archive(archive, threads)


def _lower_quota(archive: Archive) -> int | None:
    match archive.content, cgroups.cpu_quota():
        case {"threads": int(built)} | {"artifact": {"threads": int(built)}}, int(quota) if quota < built:
            return quota
    return None
