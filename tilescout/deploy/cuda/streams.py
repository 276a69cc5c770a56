"""Queue a call after the work that makes its operands, and keep them alive until it has run."""

import functools
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_void_p
from typing import Any

from tilescout.deploy.cuda import device_arrays
from tilescout.deploy.cuda import driver as driver

# An event that keeps no time, and whose waiter sleeps.
_EVENT_FLAGS = 3


class StreamOrder:
    """`with StreamOrder(...) as stream:` gives the stream for a call: the first tensor's that is not the default one.

    Every library reuses memory in the order of its own stream, so the other streams wait for the call as it does for
    them. Where that stream is unknown, the tensor is held instead. `captured` keeps those that a graph will read.
    """

    def __init__(
        self, tensors: Sequence[tuple[Any, device_arrays.DeviceView]], ordinal: int, captured: list[Any]
    ) -> None:
        libraries = {type(value): value for value, _ in tensors}.values()
        streams = dict.fromkeys(device_arrays.current_stream(value, ordinal) for value in libraries)
        self._stream, *self._others = sorted(streams, key=bool, reverse=True) or [0]
        self._device = driver.device(ordinal)
        self._foreign = [(value, seen) for value, seen in tensors if seen.foreign]
        if (self._others or self._foreign) and (capturing := next(filter(self._capturing, streams), None)):
            # Nothing runs during a capture, and waiting for a stream outside it would end it.
            captured += self._foreign
            self._stream, self._others, self._foreign = capturing, [], []

    def __enter__(self) -> int:
        for other in self._others:
            self._follow(self._stream, other)
        return self._stream

    def __exit__(self, *_: object) -> None:
        if self._foreign:
            _held().put((self._device, self._mark(self._stream), self._foreign))
        for other in self._others:
            self._follow(other, self._stream)

    def _capturing(self, stream: int) -> bool:
        """The default stream cannot be captured, and asking about it during another's capture is an error."""
        status = c_int()
        if stream:
            with self._device:
                driver.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)

    def _mark(self, stream: int) -> c_void_p:
        with self._device:
            event = driver.result("cuEventCreate", _EVENT_FLAGS)
            driver.call("cuEventRecord", event, c_void_p(stream))
        return event

    def _follow(self, stream: int, earlier: int) -> None:
        event = self._mark(earlier)
        with self._device:
            driver.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            driver.call("cuEventDestroy_v2", event)


@functools.cache
def _held() -> queue.SimpleQueue[Any]:
    """A thread drops the tensors, since the kernel may never be called again."""
    held: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _drop_after(*held.get())

    threading.Thread(target=serve, name="tilescout-cuda-release", daemon=True).start()
    return held


def _drop_after(device: driver.Device, event: c_void_p, tensors: list[Any]) -> None:
    """Outside capture, or the wait and the owner's free would end one in another thread."""
    with suppress(driver.DriverError), device.outside_capture():
        driver.call("cuEventSynchronize", event)
        driver.call("cuEventDestroy_v2", event)
        tensors.clear()
