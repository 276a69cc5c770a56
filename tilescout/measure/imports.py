"""Load TVM without paying for the libraries that it imports only in case they are used."""

import inspect
import sys
from typing import Any

_hidden: set[str] = set()


class _HiddenFromTvm:
    """An import hook. Setting `sys.modules["torch"] = None` instead would break SciPy, and XGBoost through it."""

    @staticmethod
    def find_spec(name: str, *where: Any) -> None:
        frame = inspect.currentframe() if name in _hidden else None
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "importlib", "_frozen_importlib")):
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tvm", "tvm_ffi"):
            raise ModuleNotFoundError(f"tilescout keeps {name} from TVM", name=name)


def hide_from_tvm(name: str) -> None:
    """Make TVM's own import of this package fail. Other code can still import it."""
    _hidden.add(name)
    if _HiddenFromTvm not in sys.meta_path:
        sys.meta_path.insert(0, _HiddenFromTvm)


def skip_torch() -> None:
    """TVM imports PyTorch if it is installed, which takes seconds and hundreds of megabytes."""
    hide_from_tvm("torch")
