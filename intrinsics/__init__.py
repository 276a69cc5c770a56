"""Instructions: a file for each unit, with its meaning beside its implementation."""

import importlib

from tilescout.errors import ScheduleError

# The module whose `define` makes the intrinsics whose names start so.
_DEFINERS = {"npu_mac_": "npu", "mma_": "ptx.warp_tile"}


def register(name: str) -> str:
    """Make one of tilescout's tensor intrinsics known to TVM, so that a `tensorize` step can name it. Returns the name.

    Parameters
    ----------
    name : str
        As it appears in a schedule's steps. A name that TVM already knows is left as it is.
    """
    from tvm.s_tir import TensorIntrin

    if TensorIntrin.get(name, allow_missing=True) is None:
        modules = [module for prefix, module in _DEFINERS.items() if name.startswith(prefix)]
        try:
            functions = importlib.import_module(f"{__name__}.{modules[0]}").define(name)
        except (LookupError, TypeError, ValueError):
            raise ScheduleError(
                f"The tensor intrinsic {name[:80]} is not tilescout's, and is not registered."
            ) from None
        TensorIntrin.register(name, *functions)
    return name
