"""Load and run exported kernels. Needs TVM's runtime and NumPy, and imports neither the compiler nor XGBoost."""

import os

from tilescout.deploy.archive import Archive
from tilescout.deploy.kernel import Kernel

__all__ = ["Kernel", "load"]


def load(path: str | os.PathLike[str], threads: int | None = None) -> Kernel:
    """Open a .tsk file. It holds machine code: trust it as you would a program.

    `threads` defaults to the number that the kernel was built for.
    """
    return Kernel.from_archive(Archive.read(path), threads)
