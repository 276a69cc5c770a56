"""A stand-in for NVIDIA's driver, whose streams run nothing until they are told to. Every kernel is out = a + b."""

import collections
import ctypes
import itertools
import threading
import weakref

import numpy as np

from tilescout.deploy import host
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda import driver, launch_plan
from tilescout.deploy.kernel import Kernel
from tilescout.ir.operand import Operand

SIZE = 8
_SHARED_BYTES, _MAJOR, _MINOR = 97, 75, 76
_NO_BINARY_FOR_GPU, _CAPTURE_ISOLATION = 209, 905


def adding_kernel(shared_bytes=0, code=b"code"):
    launch = launch_plan.Launch("add", (1, 1, 1), (32, 1, 1), ("a", "b", "out"), shared_bytes)
    a, b, out = (Operand(name, (SIZE,), "float32") for name in launch.arguments)
    library = launch_plan.pack(launch_plan.LaunchPlan({"main": (launch,)}), code)
    return Kernel.create(Artifact(library, (a, b), out, (), "cuda", host.architecture(), (), 1), {})


def floats_at(address):
    return np.ctypeslib.as_array((ctypes.c_float * SIZE).from_address(address))


class Tensor:
    """Host memory that DLPack calls a GPU's. Once it is dropped, the next owner fills it with NaN."""

    def __init__(self, value, offset=0):
        self.memory = np.full(SIZE + 1, value, np.float32)[offset : offset + SIZE]
        self._lent = self.memory[:]
        self.freed = threading.Event()
        weakref.finalize(self._lent, self._reuse, self.memory, self.freed)

    @staticmethod
    def _reuse(memory, freed):
        memory[:] = np.nan
        freed.set()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        capsule = self._lent.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule


class Driver:
    """Its methods take what the library's functions do. Those that it lacks succeed and do nothing."""

    def __init__(self, monkeypatch, uuid=b"first"):
        self.uuid, self.capturing, self.streams = uuid, set(), collections.defaultdict(collections.deque)
        self._handles, self._events, self._memory = itertools.count(1000), {}, []
        monkeypatch.setattr(driver, "library", lambda: self)
        device = driver.Device(0)
        monkeypatch.setattr(driver, "device", lambda ordinal=0: device)

    def __getattr__(self, name):
        return lambda *_: 0

    def queue(self, stream, work):
        self.streams[getattr(stream, "value", stream) or 0].append(work)

    def finish(self, stream):
        while self.streams[stream]:
            self.streams[stream].popleft()()

    def cuDeviceGetAttribute(self, answer, number, device):
        answer._obj.value = {_SHARED_BYTES: 99 << 10, _MAJOR: 8, _MINOR: 6}.get(number, 1)

    def cuDeviceGetUuid_v2(self, answer, device):
        answer._obj[: len(self.uuid)] = self.uuid

    def cuModuleLoadData(self, answer, image):
        return None if image == b"code" else _NO_BINARY_FOR_GPU

    def cuStreamCreate(self, answer, flags):
        answer._obj.value = next(self._handles)

    cuEventCreate = cuStreamCreate

    def cuStreamIsCapturing(self, stream, answer):
        answer._obj.value = stream.value in self.capturing

    def cuStreamSynchronize(self, stream):
        self.finish(stream.value or 0)

    def cuEventRecord(self, event, stream):
        self._events[event.value] = stream.value or 0, (reached := threading.Event())
        self.queue(stream, reached.set)

    def cuEventSynchronize(self, event):
        self._events[event.value][1].wait()

    def cuStreamWaitEvent(self, stream, event, flags):
        source, reached = self._events[event.value]
        if (source in self.capturing) != (stream.value in self.capturing):
            return _CAPTURE_ISOLATION

        def wait():
            while not reached.is_set():
                self.streams[source].popleft()()

        return self.queue(stream, wait)

    def cuMemAlloc_v2(self, answer, size):
        self._memory.append(np.zeros(size.value, np.uint8))
        answer._obj.value = self._memory[-1].ctypes.data

    def cuMemcpyDtoDAsync_v2(self, destination, source, size, stream):
        self.queue(stream, lambda: ctypes.memmove(destination, source, size.value))

    cuMemcpyHtoDAsync_v2 = cuMemcpyDtoHAsync_v2 = cuMemcpyDtoDAsync_v2

    def cuLaunchKernelEx(self, configuration, function, pointers, extra):
        a, b, out = (floats_at(ctypes.c_uint64.from_address(each).value) for each in pointers)
        self.queue(configuration._obj.stream, lambda: np.add(a, b, out=out))
