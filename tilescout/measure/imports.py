"""Load TVM without paying for the libraries that it imports only in case they are used."""

import inspect
import sys
from typing import Any

# For each hidden package, the packages that cannot import it.
_hidden: dict[str, tuple[str, ...]] = {}


class _HiddenFromTvm:
    """An import hook. Setting `sys.modules["torch"] = None` instead would break SciPy, and XGBoost through it."""

    @staticmethod
    def find_spec(name: str, *where: Any) -> None:
        frame = inspect.currentframe() if name in _hidden else None
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "importlib", "_frozen_importlib")):
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").partition(".")[0] in _hidden[name]:
            raise ModuleNotFoundError(f"tilescout keeps {name} from TVM", name=name)


def hide_from_tvm(name: str, importers: tuple[str, ...] = ("tvm", "tvm_ffi")) -> None:
    """Make TVM's own import of this package fail. Other code can still import it."""
    _hidden[name] = importers
    if _HiddenFromTvm not in sys.meta_path:
        sys.meta_path.insert(0, _HiddenFromTvm)


def skip_torch() -> None:
    """TVM imports PyTorch if it is installed, which takes seconds and hundreds of megabytes."""
    hide_from_tvm("torch")
