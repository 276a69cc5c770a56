"""TVM's runtime library and its thread pool, without the `tvm` package, whose import takes seconds."""

import ctypes
import functools
import importlib.util
import os
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any

from tilescout.deploy.host import usable_cpus
from tilescout.errors import TargetError


class _Pool(threading.local):
    """TVM keeps a pool for each calling thread."""

    requested = 0
    # A forked child inherits the pool's queues but none of its threads.
    orphaned = False


_pool = _Pool()


def _after_fork() -> None:
    _pool.orphaned = _pool.orphaned or _pool.requested > 0
    _pool.requested = 0


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def load_runtime(name: str = "tvm_runtime") -> None:
    """Load one of the runtime libraries in TVM's wheel, with its symbols visible to kernels."""
    import tvm_ffi  # noqa: F401  (loads the library that the runtime links against)

    # By default the pool takes half of an x86 machine's CPUs, and pins threads where they often share a core.
    os.environ.setdefault("TVM_NUM_THREADS", str(usable_cpus()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise TargetError("TVM's runtime is missing. Install apache-tvm.")
    suffix = "dylib" if sys.platform == "darwin" else "so"
    ctypes.CDLL(str(Path(package.origin).parent / "lib" / f"lib{name}.{suffix}"), ctypes.RTLD_GLOBAL)


@functools.cache
def runtime_function(name: str) -> Any:
    import tvm_ffi

    load_runtime()
    return tvm_ffi.get_global_func(name)


def load_library(code: bytes) -> Any:
    """Map a shared library into this process. It is unmapped when its last function is dropped."""
    import tvm_ffi

    load_runtime()
    with tempfile.NamedTemporaryFile(prefix="tilescout-", suffix=".so") as file:
        file.write(code)
        file.flush()
        return tvm_ffi.load_module(file.name, keep_module_alive=False)


def use_threads(threads: int) -> None:
    """Size the calling thread's pool. Nearly free when the size has not changed."""
    if _pool.requested == threads:
        return
    runtime_function("runtime.config_threadpool")(1, 1 if _pool.orphaned else threads)
    _pool.requested = threads
    granted = runtime_function("runtime.NumThreads")()
    if granted < min(threads, usable_cpus()):
        cause = "the process was forked after using it" if _pool.orphaned else "TVM_NUM_THREADS, or an earlier use"
        warnings.warn(f"TVM's thread pool gives {granted} of {threads} threads: {cause} capped it.", stacklevel=4)
