"""A compiled CUDA kernel as a Python callable."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda import device_arrays, launch_plan
from tilescout.deploy.cuda import driver as driver
from tilescout.deploy.cuda.device_arrays import DeviceArray, DeviceView
from tilescout.deploy.cuda.launch import ALIGNMENT, Launcher
from tilescout.deploy.cuda.streams import StreamOrder
from tilescout.deploy.cuda.torch_call import TorchCall
from tilescout.deploy.kernel import Kernel
from tilescout.deploy.locks import fork_safe_lock
from tilescout.errors import OperandError, TargetError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand


class CudaKernel(Kernel):
    """Tensors on a GPU are used in place, on their library's current stream. NumPy arrays are copied there and back.

    Nothing touches a GPU before the first call, so a machine without one can bind constants and export.
    """

    def __init__(self, artifact: Artifact, about: dict[str, Any], threads: int | None = None) -> None:
        # These are shared with the kernels that `bind` makes from this one.
        self._launchers: dict[int, Launcher] = {}
        self._staging: dict[tuple[int, int, str, int], driver.Memory] = {}
        self._captured: list[Any] = []
        self._lock = fork_safe_lock()
        super().__init__(artifact, about, threads)

    def export(self, path: str | os.PathLike[str]) -> None:
        self._require_code()
        portable = copy.copy(self)
        portable._constants = {name: _on_host(value) for name, value in self._constants.items()}
        Kernel.export(portable, path)

    def _load(self) -> None:
        return None

    def _as_argument(self, array: Any) -> None:
        return None

    def _set_shapes(self, artifact: Artifact) -> None:
        super()._set_shapes(artifact)
        self._sizes = {each.name: each.bytes for each in (*artifact.inputs, *artifact.outputs)}

    def _set_constants(self, constants: dict[str, Any]) -> None:
        super()._set_constants(constants)
        self._device_constants: dict[int, dict[str, driver.Memory]] = {}
        self._torch_call: TorchCall | None = None

    def _readable(self, value: Any, operand: Operand) -> np.ndarray:
        return _on_host(self._laid_out(value, operand))

    def _laid_out(self, value: Any, operand: Operand) -> Any:
        """A private copy, not yet packed: each GPU packs it on its first call."""
        if (view := self._view(value, operand)) is None:
            return np.array(arrays.dense(arrays.as_numpy(value, operand)))
        copied = DeviceArray.zeros(operand.shape, operand.dtype, view.ordinal)
        stream = device_arrays.current_stream(value, view.ordinal)
        copied.memory.copy_from(view.address, stream)
        copied.memory.device.wait(stream)
        return copied

    def _packed(self, array: np.ndarray, operand: Operand) -> np.ndarray:
        launcher, form = self._launcher(0), self._prepared[operand.name]
        _, memory = self.bind(**{operand.name: array})._upload(launcher, operand.name)
        memory.read(packed := arrays.aligned_empty(form.shape, form.dtype), launcher.device.own_stream)
        return packed

    def _run(self, values: tuple[Any, ...], out: Any) -> Any:
        if self._torch_call and (finished := self._torch_call(values, None if out is None else (out,))):
            return finished[0]
        return self._run_any(values, (out,))[0]

    def _run_several(self, values: tuple[Any, ...], outs: Sequence[Any]) -> tuple[Any, ...]:
        given = outs if any(each is not None for each in outs) else None
        finished = self._torch_call and self._torch_call(values, given)
        return tuple(finished) if finished else self._run_any(values, outs)

    def _run_any(self, values: tuple[Any, ...], outs: Sequence[Any]) -> tuple[Any, ...]:
        outputs = self._artifact.outputs
        given = [(operand, value) for (_, operand, _), value in zip(self._unbound, values, strict=True)]
        views = [self._view(value, operand) for operand, value in given]
        destinations = [
            None if out is None else device_arrays.view(out, each) for out, each in zip(outs, outputs, strict=True)
        ]
        for number, destination in enumerate(destinations):
            if destination and not destination.contiguous:
                return self._run_into_strided(values, list(outs), number)
        on_gpu = [(value, view) for value, view in zip((*values, *outs), (*views, *destinations), strict=True) if view]
        ordinal = on_gpu[0][1].ordinal if on_gpu else 0
        if any(view.ordinal != ordinal for _, view in on_gpu):
            raise OperandError("The operands are on different GPUs. Move them to one.")
        library_tensor = next((value for value, _ in on_gpu if not isinstance(value, DeviceArray)), None)
        results, on_host = list(outs), {}
        for number, output in enumerate(outputs):
            if outs[number] is None and on_gpu:
                results[number] = device_arrays.empty_like(library_tensor, output, ordinal)
                destinations[number] = device_arrays.view(results[number], output)
            elif outs[number] is None:
                results[number] = on_host[number] = np.empty(output.shape, numpy_type(output.dtype))
            elif not destinations[number]:
                on_host[number] = arrays.as_destination(outs[number], output)
        if self._bounded:
            self._require_bounds(given, views)

        with StreamOrder(on_gpu, ordinal, self._captured) as stream, self._lock:
            launcher = self._launcher(ordinal)
            addresses, staged = self._stage_inputs(launcher, stream, given, views), {}
            taken = [(operand, view) for (operand, _), view in zip(given, views, strict=True) if view]
            for number, (output, destination) in enumerate(zip(outputs, destinations, strict=True)):
                if destination and self._can_write_directly(output, destination, taken):
                    addresses[output.name] = destination.address
                    taken.append((output, destination))
                else:
                    staged[number] = self._staging_buffer(launcher, stream, output.name, output)
                    addresses[output.name] = staged[number].address
            launcher.run(addresses, stream, "main", self._artifact.sizes)
            for number, memory in staged.items():
                if destination := destinations[number]:
                    memory.copy_to(destination.address, stream)
                else:
                    memory.read(dense := arrays.dense(on_host[number]), stream)
                    if dense is not on_host[number]:
                        on_host[number][...] = dense
        if values and all(views) and all(map(device_arrays.is_torch, values)):
            self._open_short_path(launcher)
        return tuple(results)

    def _open_short_path(self, launcher: Launcher) -> None:
        inputs = [operand for _, operand, _ in self._unbound]
        opened = self._torch_call and self._torch_call.ordinal == launcher.device.ordinal
        if not opened and not any(each.name in self._prepared for each in inputs):
            constants = {name: memory.address for name, memory in self._upload_constants(launcher).items()}
            self._torch_call = TorchCall(launcher, constants, inputs, self._artifact.outputs, self._artifact.sizes)

    def _run_into_strided(self, values: tuple[Any, ...], outs: list[Any], number: int) -> tuple[Any, ...]:
        if not device_arrays.is_torch(out := outs[number]):
            name = self._artifact.outputs[number].name
            raise OperandError(f"Operand {name} is not contiguous. Pass a contiguous array, or leave it out.")
        outs[number] = out.new_empty(out.shape)
        results = self._run_several(values, outs)
        out.detach().copy_(results[number])
        return (*results[:number], out, *results[number + 1 :])

    def _view(self, value: Any, operand: Operand) -> DeviceView | None:
        view = device_arrays.view(value, operand)
        if view is None or view.contiguous:
            return view
        if not device_arrays.is_torch(value):
            raise OperandError(f"Operand {operand.name} is not contiguous. Pass a contiguous copy.")
        return device_arrays.view(value.contiguous(), operand)

    def _require_bounds(self, given: list[tuple[Operand, Any]], views: list[DeviceView | None]) -> None:
        """Reading indices back from a GPU would stall its stream, so there the kernel clamps them instead."""
        bounded = [(pair, view) for pair, view in zip(given, views, strict=True) if pair[0].bounds]
        if not any(view for _, view in bounded):
            arrays.require_bounds({operand: arrays.as_numpy(value, operand) for (operand, value), _ in bounded})

    def _stage_inputs(
        self, launcher: Launcher, stream: int, given: list[tuple[Operand, Any]], views: list[DeviceView | None]
    ) -> dict[str, int]:
        """The address of every input on the GPU, after queueing the copies and the packing that they need."""
        addresses = {name: memory.address for name, memory in self._upload_constants(launcher).items()}
        for (operand, value), view in zip(given, views, strict=True):
            addresses[operand.name] = self._input_address(launcher, stream, operand, value, view)
            if form := self._prepared.get(operand.name):
                name = f"{operand.name}_prepared"
                addresses[name] = self._staging_buffer(launcher, stream, name, form).address
                launcher.run(addresses, stream, f"prepare_{operand.name}")
        return addresses

    def _input_address(
        self, launcher: Launcher, stream: int, operand: Operand, value: Any, view: DeviceView | None
    ) -> int:
        if view and view.address % ALIGNMENT == 0:
            return view.address
        staged = self._staging_buffer(launcher, stream, operand.name, operand)
        if view:
            staged.copy_from(view.address, stream)
        else:
            staged.write(arrays.dense(arrays.as_numpy(value, operand)), stream)
        return staged.address

    def _can_write_directly(
        self, output: Operand, destination: DeviceView, taken: list[tuple[Operand, DeviceView]]
    ) -> bool:
        """Compiled code assumes an aligned output that overlaps no other operand."""
        start, end = destination.address, destination.address + self._sizes[output.name]
        overlaps = (view.address < end and start < view.address + self._sizes[operand.name] for operand, view in taken)
        return start % ALIGNMENT == 0 and not any(overlaps)

    def _staging_buffer(self, launcher: Launcher, stream: int, name: str, form: Operand) -> driver.Memory:
        # Ranged sizes share a few buffers. None is replaced, since a captured graph may still use it.
        size = 1 << form.bytes.bit_length() if self._artifact.sizes else form.bytes
        key = (launcher.device.ordinal, stream, name, size)
        if key not in self._staging:
            self._staging[key] = driver.Memory(launcher.device, size)
        return self._staging[key].part(0, form.bytes)

    def _upload_constants(self, launcher: Launcher) -> dict[str, driver.Memory]:
        """The bound operands on the launcher's GPU, uploaded and packed on first use."""
        ordinal = launcher.device.ordinal
        if ordinal not in self._device_constants:
            self._device_constants[ordinal] = dict(self._upload(launcher, name) for name in self._constants)
        return self._device_constants[ordinal]

    def _upload(self, launcher: Launcher, name: str) -> tuple[str, driver.Memory]:
        """A bound operand's name in the launch plan, and its memory."""
        device, value = launcher.device, self._constants[name]
        if isinstance(value, DeviceArray) and value.memory.device is device:
            memory = value.memory
        else:
            memory = driver.Memory(device, (array := _on_host(value)).nbytes)
            memory.write(array, device.own_stream)
        if name not in self._prepared:
            return name, memory
        packed = driver.Memory(device, self._prepared[name].bytes)
        launcher.run({name: memory.address, f"{name}_prepared": packed.address}, device.own_stream, f"prepare_{name}")
        device.wait(device.own_stream)
        return f"{name}_prepared", packed

    def _launcher(self, ordinal: int) -> Launcher:
        if ordinal not in self._launchers:
            self._require_code()
            self._launchers[ordinal] = Launcher(self._artifact.library, driver.device(ordinal))
        return self._launchers[ordinal]

    def _require_code(self) -> None:
        if not launch_plan.unpack(self._artifact.library)[1]:
            raise TargetError("This kernel was generated but not compiled. Install nvcc, or the extra cuda for NVRTC.")


def _on_host(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, DeviceArray) else value
