"""TVM's runtime library and the thread pool, without the `tvm` package, whose import takes seconds."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilescout.deploy.cpu import glibc
from tilescout.deploy.host import allowed_cpus
from tilescout.errors import TargetError
from tilescout.version import DEPLOY_ONLY


class _Caller(threading.local):
    """The size of the calling thread's pool. Each calling thread has its own."""

    threads = 0


_caller = _Caller()
# Empty until a threaded library is loaded. Its first entry is the thread pool, and is never unmapped.
_pools: list[ctypes.CDLL] = []
_most_threads = allowed_cpus()


@functools.cache
def ffi() -> Any:
    """Imported on first use: it takes a second, in which a search can be starting its workers."""
    import tvm_ffi

    return tvm_ffi


@functools.cache
def load_runtime() -> None:
    """Load the runtime library of TVM's wheel, with its symbols visible to kernels. The deploy install has a copy."""
    ffi()  # loads the library that the runtime links against
    package = importlib.util.find_spec(__package__ if DEPLOY_ONLY else "tvm")
    if package is None or package.origin is None:
        raise TargetError("TVM's runtime is missing. Install apache-tvm.")
    suffix = "dylib" if sys.platform == "darwin" else "so"
    ctypes.CDLL(str(Path(package.origin).parent / "lib" / f"libtvm_runtime.{suffix}"), ctypes.RTLD_GLOBAL)


@functools.cache
def runtime_function(name: str) -> Any:
    load_runtime()
    return ffi().get_global_func(name)


def load_library(code: bytes) -> Any:
    """Map a shared library into this process. It is unmapped when its last function is dropped."""
    load_runtime()
    with tempfile.NamedTemporaryFile(prefix="tilescout-", suffix=".so") as file:
        file.write(glibc.portable(code))
        file.flush()
        module = ffi().load_module(file.name, keep_module_alive=False)
        _join_pool(ctypes.CDLL(file.name))
        return module


def use_threads(threads: int) -> None:
    """Size the calling thread's pool. Nearly free when the size has not changed."""
    if _caller.threads != threads and _pools:
        _pools[0].tilescout_use_threads(min(threads, _most_threads))
        _caller.threads = threads


@contextlib.contextmanager
def openmp_threads(entry: int | None) -> Iterator[None]:
    """Run the calling thread's parallel loops on the OpenMP runtime whose `GOMP_parallel` is at this address."""
    # The pool may come from a file that is older than this function.
    use_team = getattr(_pools[0], "tilescout_use_team", None) if _pools else None
    try:
        if use_team:
            use_team(ctypes.c_void_p(entry))
        yield
    finally:
        if use_team:
            use_team(None)


def _join_pool(library: ctypes.CDLL) -> None:
    """Send the library's parallel loops to the process's one pool, which backends/cpu/thread_pool.c describes."""
    # Only TVM's own pool has barriers, which a user's schedule may ask for.
    if hasattr(library, "tilescout_launch") and not hasattr(library, "__TVMBackendParallelBarrier"):
        if not _pools:
            _pools.append(library)
        launch = ctypes.cast(_pools[0].tilescout_launch, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, "__TVMBackendParallelLaunch").value = launch.value
    if library not in _pools:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
