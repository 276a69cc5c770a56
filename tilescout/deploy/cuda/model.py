"""Run an execution plan on a GPU, as one CUDA graph."""

import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_ulonglong, c_void_p

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.archive import Archive
from tilescout.deploy.cuda import driver as driver
from tilescout.deploy.cuda.launch import Launcher
from tilescout.deploy.execution_plan import ExecutionPlan, Step, TensorSlot
from tilescout.ir.dtypes import numpy_type


class CudaExecutor:
    def __init__(self, plan: ExecutionPlan, archive: Archive) -> None:
        self._device = device = driver.device(0)
        # A stream of its own, since another model's launches must not fall into this one's capture.
        with device:
            stream = driver.result("cuStreamCreate", driver.NON_BLOCKING)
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
        slots = (*plan.inputs, *plan.outputs, *(x for step in plan.steps for x in step.arguments))
        # Frees the original weights, of which only the packed copies are read.
        self._memories = {slot.memory: self._memories[slot.memory] for slot in slots}

    def write(self, slot: TensorSlot, array: np.ndarray) -> None:
        self._memories[slot.memory].write(arrays.dense(array), self._stream)

    def read(self, slot: TensorSlot) -> np.ndarray:
        array = np.empty(slot.shape, numpy_type(slot.dtype))
        self._memories[slot.memory].read(array, self._stream)
        return array

    def sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that runs these steps in order, and waits for them."""
        device, stream = self._device, c_void_p(self._stream)
        # Running them once allocates their workspaces, which cannot happen during a capture.
        self._launch(steps)
        with device:
            graph = c_void_p()
            driver.call("cuStreamBeginCapture_v2", stream, driver.RELAXED_CAPTURE)
            try:
                self._launch(steps)
            finally:
                driver.call("cuStreamEndCapture", stream, byref(graph))
            executable = driver.result("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
            driver.call("cuGraphDestroy", graph)

        def run() -> None:
            with device:
                driver.call("cuGraphLaunch", executable, stream)
            device.wait(self._stream)

        weakref.finalize(run, device.release, "cuGraphExecDestroy", executable).atexit = False
        return run

    def _launch(self, steps: Sequence[Step]) -> None:
        for step in steps:
            addresses = {slot.name: self._memories[slot.memory].address for slot in step.arguments}
            self._launchers[step.library].run(addresses, self._stream, step.function)
