"""Load a kernel's code on a GPU, and run its launch plan on a stream."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any, cast

from tilescout.deploy.arrays import aligned_empty
from tilescout.deploy.cuda import driver as driver
from tilescout.deploy.cuda.launch_plan import IMAGE_SEPARATOR, Launch, TensorMap, memory_of, unpack
from tilescout.deploy.locks import fork_safe_lock
from tilescout.errors import TargetError
from tilescout.ir.dtypes import TYPES

# Vector loads and tensor maps need operands to start on this many bytes.
ALIGNMENT = 16
# The driver's numbers for these.
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}
_MOST_DYNAMIC_SHARED = 8
_CLUSTER, _PROGRAMMATIC_LAUNCH = 4, 6
_MAP_BYTES = 128
# So many stages and sizes are kept in the driver's structures.
_MOST_PREPARED = 4096


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("kind", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("count", c_uint),
    )


class Launcher:
    """A library on one GPU. Each stream has its own workspaces, so calls on different streams may overlap."""

    def __init__(self, library: bytes, device: driver.Device) -> None:
        self.plan, image = unpack(library)
        self.device = device
        self._workspaces: dict[tuple[str, int], driver.Memory] = {}
        # By name and sizes.
        self._stages: dict[tuple[Any, ...], Stage] = {}
        # Arguments are written in place, and the launches of two calls must not interleave on a workspace.
        self.lock = fork_safe_lock()
        for each in image.split(IMAGE_SEPARATOR):
            try:
                self._load(each)
                return
            except driver.DriverError as error:
                reason = str(error)
        raise self._load_error(reason)

    def run(
        self, addresses: Mapping[str, int], stream: int = 0, stage: str = "main", sizes: Mapping[str, int] = {}
    ) -> None:
        """Queue a stage's launches. `addresses` has each operand's and "out", all aligned to 16 bytes.

        `sizes` has a value for each symbol of a ranged workload, which the caller has checked.
        """
        with self.lock, self.device:
            if (key := (stage, *sizes.items())) not in self._stages:
                if len(self._stages) >= _MOST_PREPARED:
                    self._stages.clear()
                self._stages[key] = self.stage(stage, sizes)
            self._stages[key].point(addresses, stream)
            self._stages[key].start()

    def stage(self, name: str, sizes: Mapping[str, int]) -> "Stage":
        return Stage(self, self.plan.launches(name, sizes))

    def _load(self, image: bytes) -> None:
        device = self.device
        needed = max((launch.shared_bytes for stage in self.plan.stages.values() for launch in stage), default=0)
        if needed > (allowed := device.facts["shared_bytes"]):
            raise self._load_error(
                f"It needs {needed:,} bytes of shared memory for a block, and the GPU allows {allowed:,}."
            )
        with device.outside_capture():
            module = driver.result("cuModuleLoadData", image)
            weakref.finalize(self, device.release, "cuModuleUnload", module).atexit = False
            self.functions = {
                each.kernel: _function(module, each) for stage in self.plan.stages.values() for each in stage
            }

    def _load_error(self, reason: str) -> TargetError:
        name, architecture = self.device.name, f"sm_{self.device.capability}"
        return TargetError(f"This kernel does not load on the {name} ({architecture}). {reason} Build it for that GPU.")

    def workspace(self, name: str, stream: int) -> int:
        if (name, stream) not in self._workspaces:
            self._workspaces.setdefault((name, stream), driver.Memory(self.device, self.plan.workspaces[name]))
        return self._workspaces[name, stream].address


class Stage:
    """Launches whose arguments are written in place, so one thread uses it at a time."""

    def __init__(self, launcher: Launcher, launches: Sequence[Launch]) -> None:
        # The launcher keeps its stages, and frees the GPU's memory as soon as it is dropped.
        self._launcher, self._start = weakref.proxy(launcher), driver.library().cuLaunchKernelEx
        self._launches = [_PreparedLaunch(launcher.functions[each.kernel], each) for each in launches]
        used = {memory_of(each) for launch in launches for each in launch.arguments}
        self._workspaces = [name for name in launcher.plan.workspaces if name in used]

    def point(self, addresses: Mapping[str, int], stream: int) -> None:
        if self._workspaces:
            addresses = {**addresses, **{name: self._launcher.workspace(name, stream) for name in self._workspaces}}
        for launch in self._launches:
            try:
                launch.point(addresses, stream)
            except driver.DriverError:
                with self._launcher.device:
                    launch.point(addresses, stream)

    def start(self) -> None:
        """A thread that has not used the GPU yet has no context. Trying first is quicker than asking."""
        for launch in self._launches:
            if self._start(*launch.parameters):
                with self._launcher.device:
                    driver.call("cuLaunchKernelEx", *launch.parameters)


class _PreparedLaunch:
    """A launch in the driver's structures. Each call rewrites only the arguments whose address has changed."""

    def __init__(self, function: c_void_p, launch: Launch) -> None:
        wanted = [(_CLUSTER, launch.cluster)] if max(launch.cluster) > 1 else []
        if launch.overlaps:
            wanted.append((_PROGRAMMATIC_LAUNCH, (1,)))
        self._attributes = (_LaunchAttribute * 2)(*(_LaunchAttribute(kind, 0, value) for kind, value in wanted))
        self._configuration = _LaunchConfig(
            launch.grid, launch.block, launch.shared_bytes, None, self._attributes, len(wanted)
        )
        self._storage = aligned_empty((len(launch.arguments), _MAP_BYTES), "uint8")
        addresses = [row.ctypes.data for row in self._storage]
        self._pointers = (c_void_p * len(addresses))(*addresses)
        self._slots = []
        for each, address in zip(launch.arguments, addresses, strict=True):
            if name := memory_of(each):
                self._slots.append((name, each, c_uint64.from_address(address)))
            else:
                ctypes.c_int32.from_address(address).value = cast(int, each)
        self._last = [-1] * len(addresses)
        self.parameters = (byref(self._configuration), function, self._pointers, None)

    def point(self, addresses: Mapping[str, int], stream: int) -> None:
        for number, (name, argument, slot) in enumerate(self._slots):
            if (address := addresses[name]) != self._last[number]:
                if isinstance(argument, str):
                    slot.value = address
                elif self._last[number] < 0:
                    _encode(argument, address, byref(slot))
                else:
                    driver.call("cuTensorMapReplaceAddress", byref(slot), c_void_p(address + argument.offset))
                self._last[number] = address
        self._configuration.stream = stream


def _function(module: c_void_p, launch: Launch) -> c_void_p:
    function = driver.result("cuModuleGetFunction", module, launch.kernel.encode())
    if launch.shared_bytes:
        driver.call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, launch.shared_bytes)
    return function


def _encode(view: TensorMap, address: int, destination: Any) -> None:
    rank = len(view.shape)
    tensor = (TYPES[view.dtype].tensor_map, rank, c_void_p(address + view.offset))
    extents = (_array(c_uint64, view.shape), _array(c_uint64, view.strides))
    # Not interleaved, and what lies outside the tensor reads as zero.
    layout = (_array(c_uint32, view.steps or [1] * rank), 0, SWIZZLES[view.swizzle], PROMOTIONS[view.l2_promotion], 0)
    if view.lower_corner:
        corners = (_array(ctypes.c_int, view.lower_corner), _array(ctypes.c_int, view.upper_corner))
        driver.call("cuTensorMapEncodeIm2col", destination, *tensor, *extents, *corners, *view.box, *layout)
    else:
        driver.call("cuTensorMapEncodeTiled", destination, *tensor, *extents, _array(c_uint32, view.box), *layout)


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * max(1, len(values)))(*values)
