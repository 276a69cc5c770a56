"""The libraries that kernels are compared with.

Each library's module has `prepare(work, inputs, threads)`, a context manager that gives a call, or raises Unsupported.
It may lay out constant operands first; the call does everything else.
"""

import importlib
import importlib.util
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from tilescout.backends import Target
from tilescout.errors import Error, suggest
from tilescout.measure.timing import Call
from tilescout.ops import Workload

# For each kind of target: a peer's name, its module here or `module:function`, and the packages that it needs.
PEERS: dict[str, dict[str, tuple[str, tuple[str, ...]]]] = {
    "cpu": {
        "numpy": ("numpy_cpu", ()),
        "torch": ("torch_cpu", ("torch",)),
        "onnxruntime": ("onnxruntime_cpu", ("onnx", "onnxruntime")),
        "openvino": ("openvino_cpu", ("onnx", "openvino")),
    },
    "cuda": {
        name: (f"torch_cuda:{name}", ("torch",))
        for name in ("cublas", "cublas_fused", "cudnn", "cudnn_fused", "flash_attention", "efficient_attention")
    }
    | {"triton": ("triton_cuda", ("torch", "triton"))},
}


class Unsupported(Exception):
    """The library has no kernel for this workload."""


def failure(error: Exception) -> str:
    """A library's release may lack an operator or a type, and each has its own exceptions for that."""
    return f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def prepare_peers(
    stack: ExitStack, work: Workload, target: Target, inputs: dict[str, np.ndarray], names: Iterable[str] | None
) -> tuple[dict[str, Call], dict[str, str]]:
    """A call for each peer that can do the work, and the reason for each that cannot."""
    known = PEERS.get(target.kind, {})
    calls, absent = {}, {}
    for name in known if names is None else names:
        if name not in known:
            raise Error(f"There is no peer {name} for {target}. {suggest(name, known)}")
        module, packages = known[name]
        try:
            if not all(map(importlib.util.find_spec, packages)):
                raise Unsupported("not installed")
            module, _, function = module.partition(":")
            prepare = getattr(importlib.import_module(f"tilescout.peers.{module}"), function or "prepare")
            calls[name] = stack.enter_context(prepare(work, inputs, target.threads))
        except Unsupported as reason:
            absent[name] = str(reason)
        except Exception as error:
            absent[name] = failure(error)
    return calls, absent
