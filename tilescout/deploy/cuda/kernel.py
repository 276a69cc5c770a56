"""A compiled CUDA kernel as a Python callable."""

import copy
import os
from typing import Any

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.cuda import device_arrays, launch_plan
from tilescout.deploy.cuda import driver as driver
from tilescout.deploy.cuda.device_arrays import DeviceArray, DeviceView
from tilescout.deploy.cuda.launch import Launcher
from tilescout.deploy.cuda.streams import StreamOrder
from tilescout.deploy.kernel import Kernel
from tilescout.deploy.locks import fork_safe_lock
from tilescout.errors import OperandError, TargetError
from tilescout.ir.operand import Operand

# Vector loads and tensor maps need operands to start on this many bytes.
_ALIGNMENT = 16


class CudaKernel(Kernel):
    """Tensors on a GPU are used in place, on their library's current stream. NumPy arrays are copied there and back.

    Nothing touches a GPU before the first call, so a machine without one can bind constants and export.
    """

    def __init__(self, artifact: Artifact, about: dict[str, Any], threads: int | None = None) -> None:
        # These are shared with the kernels that `bind` makes from this one.
        self._launchers: dict[int, Launcher] = {}
        self._staging: dict[tuple[int, int, str], driver.Memory] = {}
        self._captured: list[Any] = []
        self._lock = fork_safe_lock()
        self._sizes = {each.name: each.bytes for each in artifact.inputs} | {"out": artifact.output.bytes}
        super().__init__(artifact, about, threads)

    def export(self, path: str | os.PathLike[str]) -> None:
        self._require_code()
        portable = copy.copy(self)
        portable._constants = {name: _on_host(value) for name, value in self._constants.items()}
        Kernel.export(portable, path)

    def _load(self) -> None:
        return None

    def _resident(self, array: Any) -> None:
        return None

    def _hold(self, constants: dict[str, Any]) -> None:
        super()._hold(constants)
        self._placed: dict[int, dict[str, driver.Memory]] = {}

    def _laid_out(self, value: Any, operand: Operand) -> Any:
        """A private copy in the operand's own form. Each GPU lays it out on its first call."""
        if (seen := self._view(value, operand)) is None:
            return np.array(arrays.dense(arrays.as_numpy(value, operand)))
        held = DeviceArray.zeros(operand.shape, operand.dtype, seen.ordinal)
        stream = device_arrays.current_stream(value, seen.ordinal)
        held.memory.copy_from(seen.address, stream)
        held.memory.device.wait(stream)
        return held

    def _run(self, values: tuple[Any, ...], out: Any) -> Any:
        output = self._artifact.output
        given = [(operand, value) for (_, operand, _), value in zip(self._free, values, strict=True)]
        views = [self._view(value, operand) for operand, value in given]
        destination = None if out is None else device_arrays.view(out, output)
        if destination and not destination.contiguous:
            return self._run_into_strided(values, out)
        on_gpu = [(value, seen) for value, seen in zip((*values, out), (*views, destination), strict=True) if seen]
        ordinal = on_gpu[0][1].ordinal if on_gpu else 0
        if any(seen.ordinal != ordinal for _, seen in on_gpu):
            raise OperandError("The operands are on different GPUs. Move them to one.")
        leader = next((value for value, _ in on_gpu if not isinstance(value, DeviceArray)), None)
        if out is None and on_gpu:
            out = device_arrays.empty_like(leader, output, ordinal)
            destination = device_arrays.view(out, output)
        if self._bounded:
            self._require_bounds(given, views)
        on_host = None if destination or out is None else self._destination(out)

        with StreamOrder(on_gpu, ordinal, self._captured) as stream, self._lock:
            launcher = self._launcher(ordinal)
            addresses = {name: memory.address for name, memory in self._constants_on(launcher).items()}
            for (operand, value), seen in zip(given, views, strict=True):
                addresses[operand.name] = self._readable(launcher, stream, operand, value, seen)
                if form := self._prepared.get(operand.name):
                    name = f"{operand.name}_prepared"
                    addresses[name] = self._scratch(launcher, stream, name, form).address
                    launcher.run(addresses, stream, f"prepare_{operand.name}")
            if destination and self._writable(destination, given, views):
                launcher.run(addresses | {"out": destination.address}, stream)
                return out
            staged = self._scratch(launcher, stream, "out", output)
            launcher.run(addresses | {"out": staged.address}, stream)
            if destination:
                staged.copy_to(destination.address, stream)
                return out
            result = np.empty(self._output_shape, self._output_type)
            staged.read(result, stream)
        if on_host is None:
            return result
        on_host[...] = result
        return out

    def _run_into_strided(self, values: tuple[Any, ...], out: Any) -> Any:
        if not device_arrays.is_torch(out):
            raise OperandError("Operand out is not contiguous. Pass a contiguous array, or leave it out.")
        out.detach().copy_(self._run(values, out.new_empty(out.shape)))
        return out

    def _view(self, value: Any, operand: Operand) -> DeviceView | None:
        seen = device_arrays.view(value, operand)
        if seen is None or seen.contiguous:
            return seen
        if not device_arrays.is_torch(value):
            raise OperandError(f"Operand {operand.name} is not contiguous. Pass a contiguous copy.")
        return device_arrays.view(value.contiguous(), operand)

    def _require_bounds(self, given: list[tuple[Operand, Any]], views: list[DeviceView | None]) -> None:
        """Reading indices back from a GPU would stall its stream, so there the kernel clamps them instead."""
        bounded = [(pair, seen) for pair, seen in zip(given, views, strict=True) if pair[0].bounds]
        if not any(seen for _, seen in bounded):
            arrays.require_bounds({operand: arrays.as_numpy(value, operand) for (operand, value), _ in bounded})

    def _readable(self, launcher: Launcher, stream: int, operand: Operand, value: Any, seen: DeviceView | None) -> int:
        if seen and seen.address % _ALIGNMENT == 0:
            return seen.address
        staged = self._scratch(launcher, stream, operand.name, operand)
        if seen:
            staged.copy_from(seen.address, stream)
        else:
            staged.write(arrays.dense(arrays.as_numpy(value, operand)), stream)
        return staged.address

    def _writable(
        self, destination: DeviceView, given: list[tuple[Operand, Any]], views: list[DeviceView | None]
    ) -> bool:
        """Compiled code assumes an aligned output that overlaps no input."""
        start, end = destination.address, destination.address + self._sizes["out"]
        overlaps = (
            seen and seen.address < end and start < seen.address + self._sizes[operand.name]
            for (operand, _), seen in zip(given, views, strict=True)
        )
        return start % _ALIGNMENT == 0 and not any(overlaps)

    def _scratch(self, launcher: Launcher, stream: int, name: str, form: Operand) -> driver.Memory:
        key = (launcher.device.ordinal, stream, name)
        if key not in self._staging:
            self._staging[key] = driver.Memory(launcher.device, form.bytes)
        return self._staging[key]

    def _constants_on(self, launcher: Launcher) -> dict[str, driver.Memory]:
        device = launcher.device
        if device.ordinal not in self._placed:
            placed = {}
            for name, value in self._constants.items():
                if isinstance(value, DeviceArray) and value.memory.device is device:
                    memory = value.memory
                else:
                    memory = driver.Memory(device, (array := _on_host(value)).nbytes)
                    memory.write(array, device.own_stream)
                if form := self._prepared.get(name):
                    placed[f"{name}_prepared"] = laid_out = driver.Memory(device, form.bytes)
                    addresses = {name: memory.address, f"{name}_prepared": laid_out.address}
                    launcher.run(addresses, device.own_stream, f"prepare_{name}")
                    device.wait(device.own_stream)
                else:
                    placed[name] = memory
            self._placed[device.ordinal] = placed
        return self._placed[device.ordinal]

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
