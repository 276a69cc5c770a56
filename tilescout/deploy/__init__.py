"""Load and run exported kernels and models. Needs TVM's runtime and NumPy, and imports no compiler and no XGBoost."""

import os
from typing import Any

from tilescout.deploy.archive import Archive
from tilescout.deploy.kernel import Kernel
from tilescout.deploy.model import Model

__all__ = ["Kernel", "Model", "load"]


def load(path: str | os.PathLike[str], threads: int | None = None) -> Any:
    """Open a .tsk file, as a Kernel or a Model. It holds machine code: trust it as you would a program.

    `threads` defaults to the number that it was built for.
    """
    archive = Archive.read(path)
    return Model(archive, threads) if archive.kind == "model" else Kernel.from_archive(archive, threads)
