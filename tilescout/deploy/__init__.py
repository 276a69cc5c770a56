"""Load and run exported kernels and models. Needs TVM's runtime and NumPy, and imports no compiler and no XGBoost."""

import os
from typing import TYPE_CHECKING, cast

from tilescout.deploy import cgroups
from tilescout.deploy.archive import Archive
from tilescout.deploy.kernel import Kernel
from tilescout.deploy.model import Model

__all__ = ["Kernel", "Model", "load"]

if TYPE_CHECKING:

    class KernelOrModel(Kernel, Model):
        """Only the file says which it holds, so a type checker allows the use of either."""


def load(path: str | os.PathLike[str], threads: int | None = None) -> "KernelOrModel":
    """Open a .tsk file, as a Kernel or a Model. It holds machine code: trust it as you would a program.

    Parameters
    ----------
    path : path
        A file written by `Kernel.export`, `Model.export` or `tilescout export`.
    threads : int, optional
        CPU threads to run on. By default the number that it was built for, or a container's CPU quota if that is lower.
    """
    archive = Archive.read(path)
    threads = _lower_quota(archive) if threads is None else threads
    loaded = Model(archive, threads) if archive.kind == "model" else Kernel.from_archive(archive, threads)
    return cast("KernelOrModel", loaded)


def _lower_quota(archive: Archive) -> int | None:
    match archive.content, cgroups.cpu_quota():
        case {"threads": int(built)} | {"artifact": {"threads": int(built)}}, int(quota) if quota < built:
            return quota
    return None
