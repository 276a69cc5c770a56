"""Load TVM without paying for PyTorch."""

import inspect
import sys
from typing import Any


class _NoTorchForTvm:
    """Not `sys.modules["torch"] = None`, on which SciPy fails, and XGBoost with it where scikit-learn is installed."""

    @staticmethod
    def find_spec(name: str, *where: Any) -> None:
        frame = inspect.currentframe() if name == "torch" else None
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "importlib", "_frozen_importlib")):
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tvm", "tvm_ffi"):
            raise ModuleNotFoundError("tilescout keeps PyTorch from TVM", name=name)


def skip_torch() -> None:
    """TVM imports PyTorch if it is installed, which takes seconds and hundreds of megabytes. Others still can."""
    if _NoTorchForTvm not in sys.meta_path:
        sys.meta_path.insert(0, _NoTorchForTvm)
