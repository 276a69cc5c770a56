"""Run an execution plan on a GPU, as one CUDA graph."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any, Self

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.archive import Archive
from tilescout.deploy.cuda import device_arrays
from tilescout.deploy.cuda import driver as driver
from tilescout.deploy.cuda.device_arrays import DeviceArray, DeviceView, is_on_gpu, is_torch
from tilescout.deploy.cuda.launch import Launcher
from tilescout.deploy.cuda.streams import current_streams, wait_for
from tilescout.deploy.execution_plan import ExecutionPlan, Step, TensorSlot
from tilescout.errors import OperandError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import evaluate

# A sequence keeps graphs for this many sets of sizes, and forgets the one that has waited longest.
_MOST_GRAPHS = 64


class CudaExecutor:
    # The caller's tensors in the call that is being made.
    _views: list[DeviceView]

    def __init__(self, plan: ExecutionPlan, archive: Archive) -> None:
        self._plan, self._device, own = plan, driver.device(0), plan.own_buffers
        names = dict.fromkeys(step.library for step in (*plan.setup, *plan.steps) if not step.on_host)
        self._launchers = {name: Launcher(archive.constants[name].tobytes(), self._device) for name in names}
        self._weights = {name: driver.Memory(self._device, n) for name, n in plan.buffers.items() if name not in own}
        for name, array in archive.constants.items():
            if name not in names:
                self._weights[name] = driver.Memory(self._device, array.nbytes)
                self._weights[name].write(array, self._device.own_stream)
        self._allocate()
        self._launch(plan.setup)
        self._device.wait(self._stream)
        slots = [*plan.outputs, *(x for step in plan.steps for x in step.arguments)]
        slots += [after for _, after in plan.state] + [slot for slot, _ in plan.guards]
        # Frees the original weights, of which only the packed copies are read.
        for name in self._weights.keys() - {slot.memory for slot in slots}:
            del self._weights[name], self._memories[name]

    def fork(self, threads: int) -> Self:
        """Another executor over the same code and weights."""
        other = copy.copy(self)
        other._allocate()
        return other

    @staticmethod
    def as_operand(value: Any, name: str) -> Any:
        if not is_on_gpu(value):
            return arrays.as_array(value, name)
        return value.contiguous() if is_torch(value) else value

    @contextlib.contextmanager
    def ordered_with(self, operands: Sequence[Any]) -> Iterator[None]:
        """A call waits for the streams of the caller's device tensors, and they wait for it."""
        tensors = list(filter(is_on_gpu, operands))
        streams = current_streams(tensors, self._device.ordinal)
        for stream in streams:
            wait_for(self._device, self._stream, stream)
        self._waits = not tensors
        try:
            yield
        finally:
            for stream in streams:
                wait_for(self._device, stream, self._stream)
            # A library whose stream is unknown may reuse its memory at once.
            if any(view.foreign for view in self._views):
                self._device.wait(self._stream)
            self._waits, self._views = True, []

    def resize(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes

    def write(self, slot: TensorSlot, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._memories[slot.memory].write(arrays.dense(arrays.as_numpy(value, slot)), self._stream)
        else:
            self._copy(self._memories[slot.memory].address, self._address(value, slot), slot)

    def read(self, slot: TensorSlot) -> np.ndarray:
        array = np.empty(slot.shape, numpy_type(slot.dtype))
        self._memories[slot.memory].read(array, self._stream)
        return array

    def writer(self, slot: TensorSlot, out: Any, inputs: Iterable[Any]) -> Callable[[], Any]:
        """Check `out`, if there is one, and give a function that delivers an output where the inputs are."""
        if out is None:
            if not (tensors := list(filter(is_on_gpu, inputs))):
                return lambda: self.read(slot)
            like = next((each for each in tensors if not isinstance(each, DeviceArray)), None)
            out = device_arrays.empty_like(like, slot, self._device.ordinal)
        destination = self._address(out, slot) if is_on_gpu(out) else arrays.as_destination(out, slot)

        def deliver() -> Any:
            if isinstance(destination, np.ndarray):
                destination[...] = self.read(slot)
            else:
                self._copy(destination, self._memories[slot.memory].address, slot)
            return out

        return deliver

    def clear(self, slot: TensorSlot) -> None:
        self._memories[slot.memory].fill(0, self._stream)

    def copy(self, slot: TensorSlot, memory: str) -> None:
        self._copy(self._memories[memory].address, self._memories[slot.memory].address, slot)

    def sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that runs these steps in order. Unless the call has device tensors, it waits for them.

        Sizes that come a second time get a graph. The first time allocates workspaces, which a capture cannot.
        """
        graphs: dict[tuple[int, ...], _Graph | None] = {}

        def run() -> None:
            if (key := tuple(self._sizes.values())) in graphs:
                graphs[key] = graph = graphs.pop(key) or _Graph(self._device, self._stream, lambda: self._launch(steps))
                graph.launch(self._stream)
            else:
                self._launch(steps)
                graphs[key] = None
                if len(graphs) > _MOST_GRAPHS:
                    del graphs[next(iter(graphs))]
            if self._waits:
                self._device.wait(self._stream)

        return run

    def bound(self, addresses: Mapping[str, int]) -> Callable[[int], None]:
        """The last call as a graph to launch on a stream, with its inputs and outputs at these aligned addresses.

        No other tensor of the plan may use their buffers.
        """
        plan, moved, copied = self._plan, {}, []
        for slot in (*plan.inputs, *plan.outputs):
            if slot.memory in plan.buffers and slot.memory not in moved:
                moved[slot.memory] = addresses[slot.name]
            else:
                copied.append(slot.at(self._sizes))

        def launch() -> None:
            self._launch(plan.steps, moved)
            for slot in copied:
                self._copy(addresses[slot.name], moved.get(slot.memory, self._memories[slot.memory].address), slot)

        return _Graph(self._device, self._stream, launch).launch

    def _allocate(self) -> None:
        # A stream of its own, since another model's launches must not fall into this one's capture.
        with self._device:
            stream = driver.result("cuStreamCreate", driver.NON_BLOCKING)
        weakref.finalize(self, self._device.release, "cuStreamDestroy_v2", stream).atexit = False
        self._stream: int = stream.value
        own = {name: driver.Memory(self._device, size) for name, size in self._plan.own_buffers.items()}
        self._memories, self._sizes, self._waits = self._weights | own, {}, True
        self._views = []

    def _address(self, tensor: Any, slot: TensorSlot) -> int:
        view = device_arrays.view(tensor, slot)
        assert view is not None
        if not view.contiguous or view.ordinal != self._device.ordinal:
            raise OperandError(f"{slot.name} must be a contiguous tensor on the first GPU. Pass a copy that is.")
        self._views.append(view)
        return view.address

    def _copy(self, destination: int, source: int, slot: TensorSlot) -> None:
        if size := slot.bytes:
            with self._device:
                ends = c_void_p(destination), c_void_p(source)
                driver.call("cuMemcpyDtoDAsync_v2", *ends, c_size_t(size), c_void_p(self._stream))

    def _launch(self, steps: Sequence[Step], moved: Mapping[str, int] = {}) -> None:
        # Most steps have the sizes of an earlier one.
        values: dict[Any, dict[str, int]] = {}
        for step in steps:
            addresses = {
                slot.name: moved.get(slot.memory, self._memories[slot.memory].address) + slot.offset
                for slot in step.arguments
            }
            if (formulas := tuple(step.sizes.items())) not in values:
                values[formulas] = evaluate(step.sizes, self._sizes)
            self._launchers[step.library].run(addresses, self._stream, step.function, values[formulas])


class _Graph:
    """What `launch` queues on a stream, captured."""

    def __init__(self, device: driver.Device, stream: int, launch: Callable[[], None]) -> None:
        self._device = device
        with device:
            graph = c_void_p()
            driver.call("cuStreamBeginCapture_v2", c_void_p(stream), driver.RELAXED_CAPTURE)
            try:
                launch()
            finally:
                driver.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
            self.executable = driver.result("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
            driver.call("cuGraphDestroy", graph)
        weakref.finalize(self, device.release, "cuGraphExecDestroy", self.executable).atexit = False

    def launch(self, stream: int) -> None:
        with self._device:
            driver.call("cuGraphLaunch", self.executable, c_void_p(stream))
