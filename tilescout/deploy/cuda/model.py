"""Run a plan on a GPU, as one CUDA graph."""

import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_ulonglong, c_void_p

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.archive import Archive
from tilescout.deploy.cuda import driver as driver
from tilescout.deploy.cuda.launch import Launcher
from tilescout.deploy.model_plan import Place, Plan, Step
from tilescout.ir.dtypes import numpy_type

_RELAXED_CAPTURE = 2


class Executor:
    def __init__(self, plan: Plan, archive: Archive, threads: int) -> None:
        self._device = device = driver.device(0)
        # A stream of its own, since another model's launches must not fall into this one's capture.
        with device:
            stream = driver.result("cuStreamCreate", 1)
        weakref.finalize(self, device.release, "cuStreamDestroy_v2", stream).atexit = False
        self._stream: int = stream.value
        names = dict.fromkeys(step.library for step in (*plan.setup, *plan.steps))
        self._launchers = {name: Launcher(archive.constants[name].tobytes(), device) for name in names}
        self._memories = {name: driver.Memory(device, size) for name, size in plan.buffers.items()}
        for name, array in archive.constants.items():
            if name not in names:
                self._memories[name] = driver.Memory(device, array.nbytes)
                self._memories[name].write(array, self._stream)
        self._launch(plan.setup)
        device.wait(self._stream)
        places = (*plan.inputs, *plan.outputs, *(x for step in plan.steps for x in step.arguments))
        # That frees the weights which have now been laid out.
        self._memories = {place.memory: self._memories[place.memory] for place in places}

    def write(self, place: Place, array: np.ndarray) -> None:
        self._memories[place.memory].write(arrays.dense(array), self._stream)

    def read(self, place: Place) -> np.ndarray:
        array = np.empty(place.shape, numpy_type(place.dtype))
        self._memories[place.memory].read(array, self._stream)
        return array

    def sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that runs these steps in order, and waits for them."""
        device, stream = self._device, c_void_p(self._stream)
        # Running them once allocates their workspaces, which cannot happen during a capture.
        self._launch(steps)
        with device:
            graph = c_void_p()
            driver.call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                self._launch(steps)
            finally:
                driver.call("cuStreamEndCapture", stream, byref(graph))
            ready = driver.result("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
            driver.call("cuGraphDestroy", graph)

        def run() -> None:
            with device:
                driver.call("cuGraphLaunch", ready, stream)
            device.wait(self._stream)

        weakref.finalize(run, device.release, "cuGraphExecDestroy", ready).atexit = False
        return run

    def _launch(self, steps: Sequence[Step]) -> None:
        for step in steps:
            addresses = {place.name: self._memories[place.memory].address for place in step.arguments}
            self._launchers[step.library].run(addresses, self._stream, step.function)
