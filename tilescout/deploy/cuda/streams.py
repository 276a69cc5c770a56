"""Synchronise a call with its operands' streams, and keep the operands alive until it has run."""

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

    The call waits for the other operands' streams, and they wait for it, since their allocators are stream-ordered.
    A tensor whose stream is unknown is kept alive until the call ends, or in `captured` if a CUDA graph will read it.
    """

    def __init__(
        self, tensors: Sequence[tuple[Any, device_arrays.DeviceView]], ordinal: int, captured: list[Any]
    ) -> None:
        streams = current_streams([value for value, _ in tensors], ordinal)
        self._stream, *self._others = sorted(streams, key=bool, reverse=True) or [0]
        self._device = driver.device(ordinal)
        self._foreign = [(value, view) for value, view in tensors if view.foreign]
        if (self._others or self._foreign) and (capturing := next(filter(self._capturing, streams), None)):
            # Nothing runs during a capture, and waiting for a stream outside it would end it.
            captured += self._foreign
            self._stream, self._others, self._foreign = capturing, [], []

    def __enter__(self) -> int:
        for other in self._others:
            wait_for(self._device, self._stream, other)
        return self._stream

    def __exit__(self, *_: object) -> None:
        if self._foreign:
            _release_queue().put((self._device, _record_event(self._device, self._stream), self._foreign))
        for other in self._others:
            wait_for(self._device, other, self._stream)

    def _capturing(self, stream: int) -> bool:
        """The default stream cannot be captured, and asking about it during another's capture is an error."""
        status = c_int()
        if stream:
            with self._device:
                driver.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)


def current_streams(tensors: Sequence[Any], ordinal: int) -> list[int]:
    libraries = {type(value): value for value in tensors}.values()
    return list(dict.fromkeys(device_arrays.current_stream(value, ordinal) for value in libraries))


def wait_for(device: driver.Device, stream: int, earlier: int) -> None:
    event = _record_event(device, earlier)
    with device:
        driver.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        driver.call("cuEventDestroy_v2", event)


def _record_event(device: driver.Device, stream: int) -> c_void_p:
    with device:
        event = driver.result("cuEventCreate", _EVENT_FLAGS)
        driver.call("cuEventRecord", event, c_void_p(stream))
    return event


@functools.cache
def _release_queue() -> queue.SimpleQueue[Any]:
    """A background thread releases finished calls' tensors, since there may be no next call to do it."""
    pending: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _release_after(*pending.get())

    threading.Thread(target=serve, name="tilescout-cuda-release", daemon=True).start()
    return pending


def _release_after(device: driver.Device, event: c_void_p, tensors: list[Any]) -> None:
    """In relaxed capture mode, so that waiting and freeing do not invalidate another thread's capture."""
    with suppress(driver.DriverError), device.outside_capture():
        driver.call("cuEventSynchronize", event)
        driver.call("cuEventDestroy_v2", event)
        tensors.clear()
