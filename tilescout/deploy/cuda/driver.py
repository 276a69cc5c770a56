"""NVIDIA's driver library, which is all that a compiled kernel needs: no toolkit, and no CUDA runtime."""

import copy
import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from tilescout.errors import Error, TargetError

_ATTRIBUTES = {
    "kilohertz": 13,
    "multiprocessors": 16,
    "memory_kilohertz": 36,
    "memory_bits": 37,
    "l2_bytes": 38,
    "threads_per_multiprocessor": 39,
    "major": 75,
    "minor": 76,
    "shared_per_multiprocessor": 81,
    "shared_bytes": 97,
}
NON_BLOCKING = 1
RELAXED_CAPTURE = 2


class DriverError(Error):
    """The driver refused a call, or a kernel faulted."""


@functools.cache
def library() -> Any:
    try:
        loaded = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TargetError("This machine has no CUDA GPU: NVIDIA's driver is not installed.") from None
    if status := loaded.cuInit(0):
        raise TargetError(f"This machine has no usable CUDA GPU: the driver says {_explain(loaded, status)}.")
    return loaded


def call(name: str, *arguments: Any) -> None:
    """Addresses and sizes must be given as ctypes values, since a Python int is passed as 32 bits."""
    if status := getattr(library(), name)(*arguments):
        raise DriverError(f"CUDA's {name} failed: {_explain(library(), status)}.")


def result(name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
    """Call a function whose first parameter is an output, and return that."""
    answer = kind()
    call(name, byref(answer), *arguments)
    return answer


class Device:
    """One GPU. `with device:` makes its primary context, which PyTorch and CuPy also use, the current one."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = result("cuDeviceGet", ordinal, kind=c_int)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        self.facts = {
            fact: result("cuDeviceGetAttribute", number, self._handle, kind=c_int).value
            for fact, number in _ATTRIBUTES.items()
        }
        self.capability: int = 10 * self.facts["major"] + self.facts["minor"]

    @functools.cached_property
    def uuid(self) -> str:
        """The same in every process, whatever number CUDA_VISIBLE_DEVICES gives it. A MIG instance has its own."""
        return bytes(result("cuDeviceGetUuid_v2", self._handle, kind=ctypes.c_ubyte * 16)).hex()

    @functools.cached_property
    def _context(self) -> c_void_p:
        return result("cuDevicePrimaryCtxRetain", self._handle)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        result("cuCtxPopCurrent_v2")

    @functools.cached_property
    def own_stream(self) -> int:
        """For setting memory up without touching a stream that is being captured."""
        with self.outside_capture():
            return result("cuStreamCreate", NON_BLOCKING).value

    def wait(self, stream: int) -> None:
        with self.outside_capture():
            call("cuStreamSynchronize", c_void_p(stream))

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Relaxed capture mode, in which allocating and loading code are allowed while a CUDA graph is captured."""
        with self:
            mode = c_int(RELAXED_CAPTURE)
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def release(self, function: str, handle: c_void_p) -> None:
        """Free a handle with `function`. Errors are ignored: after a kernel's fault, every call fails."""
        with suppress(DriverError), self.outside_capture():
            call(function, handle)


@functools.cache
def device(ordinal: int = 0) -> Device:
    return Device(ordinal)


class Memory:
    """Bytes on a GPU, which start as zeros and are freed with this object."""

    def __init__(self, owner: Device, size: int) -> None:
        self.device, self.size = owner, size
        with owner.outside_capture():
            pointer = result("cuMemAlloc_v2", c_size_t(max(size, 1)))
            weakref.finalize(self, owner.release, "cuMemFree_v2", pointer).atexit = False
            self.address: int = pointer.value
            self.fill(0, owner.own_stream)
            owner.wait(owner.own_stream)

    def part(self, start: int, size: int) -> "Memory":
        """A view, which frees nothing: this object must outlive it."""
        view = copy.copy(self)
        view.address, view.size = self.address + start, size
        return view

    def fill(self, byte: int, stream: int) -> None:
        with self.device:
            call("cuMemsetD8Async", c_void_p(self.address), byte, c_size_t(self.size), c_void_p(stream))

    def write(self, array: np.ndarray, stream: int) -> None:
        """Copy a dense array in, and wait for that."""
        self._copy("cuMemcpyHtoDAsync_v2", self.address, array.ctypes.data, array.nbytes, stream)
        self.device.wait(stream)

    def read(self, array: np.ndarray, stream: int) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, self.address, array.nbytes, stream)
        self.device.wait(stream)

    def copy_to(self, address: int, stream: int) -> None:
        """Queue a copy to elsewhere on the GPU."""
        self._copy("cuMemcpyDtoDAsync_v2", address, self.address, self.size, stream)

    def copy_from(self, address: int, stream: int) -> None:
        self._copy("cuMemcpyDtoDAsync_v2", self.address, address, self.size, stream)

    def _copy(self, function: str, destination: int, source: int, size: int, stream: int) -> None:
        with self.device.outside_capture():
            if size:
                call(function, c_void_p(destination), c_void_p(source), c_size_t(size), c_void_p(stream))


def _explain(loaded: Any, status: int) -> str:
    text = c_char_p()
    loaded.cuGetErrorString(status, byref(text))
    return f"{(text.value or b'unknown error').decode()} ({status})"
