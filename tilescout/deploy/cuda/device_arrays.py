"""Arrays in a GPU's memory: the caller's, seen through DLPack, and a small one of our own."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tvm_ffi

from tilescout.deploy import arrays
from tilescout.deploy.cuda import driver as driver
from tilescout.errors import OperandError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand

# DLPack's numbers for device and managed memory.
_ON_GPU = (2, 13)
_NO_STREAM = -1


class DeviceArray:
    """A dense array on a GPU, for callers without PyTorch. Its copies and its kernels use the default stream."""

    def __init__(self, memory: driver.Memory, shape: tuple[int, ...], dtype: str) -> None:
        self.memory, self.shape, self.dtype = memory, tuple(shape), dtype

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: str, ordinal: int = 0) -> Self:
        return cls(driver.Memory(driver.device(ordinal), math.prod(shape) * numpy_type(dtype).itemsize), shape, dtype)

    @classmethod
    def from_numpy(cls, array: np.ndarray, ordinal: int = 0) -> Self:
        result = cls.zeros(array.shape, array.dtype.name, ordinal)
        result.memory.write(arrays.dense(array), 0)
        return result

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, numpy_type(self.dtype))
        self.memory.read(array, 0)
        return array

    def reshape(self, shape: tuple[int, ...]) -> Self:
        if math.prod(shape) != math.prod(self.shape):
            raise OperandError(f"An array of shape {self.shape} cannot be viewed as {shape}.")
        return type(self)(self.memory, shape, self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.memory.address, False)
        return {"shape": self.shape, "typestr": numpy_type(self.dtype).str, "data": data, "version": 3, "stream": 1}


class DeviceView(NamedTuple):
    """The address and the GPU of a caller's tensor."""

    address: int
    ordinal: int
    contiguous: bool
    # Whatever keeps the memory alive.
    owner: Any
    # Whether the owner may reuse the memory as soon as it is dropped, whatever work is queued.
    foreign: bool = False


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_on_gpu(value: Any) -> bool:
    if is_torch(value):
        return value.is_cuda
    return isinstance(value, DeviceArray) or (
        hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _ON_GPU
    )


def view(value: Any, operand: Operand) -> DeviceView | None:
    """A tensor on a GPU, without a copy. None for anything else."""
    if isinstance(value, DeviceArray):
        arrays.require_match(operand, value.shape, value.dtype)
        return DeviceView(value.memory.address, value.memory.device.ordinal, True, value)
    if not is_on_gpu(value):
        return None
    if (torch := is_torch(value)) and value.requires_grad:
        value = value.detach()
    cupy = not torch and is_cupy(value)
    try:
        # Otherwise CuPy makes the default stream wait for its own, which ends a capture.
        tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=_NO_STREAM) if cupy else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise OperandError(f"Operand {operand.name} cannot be read as a dense tensor: {error}") from None
    arrays.require_match(operand, tuple(tensor.shape), str(tensor.dtype))
    # Libraries disagree on the strides of an empty tensor.
    contiguous = tensor.is_contiguous() or not operand.size
    return DeviceView(tensor.data_ptr(), tensor.device.index, contiguous, tensor, not (torch or cupy))


def current_stream(value: Any, ordinal: int) -> int:
    """The stream on which the library that owns a tensor is queueing its own work.

    For another library it is the default stream, which DLPack has made wait for that work.
    """
    if is_torch(value):
        return torch_stream_getter()(ordinal)
    if is_cupy(value):
        return sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
    return 0


def torch_stream_getter() -> Callable[[int], int]:
    """From a GPU's number to PyTorch's current stream on it."""
    torch = sys.modules["torch"]
    # The public function builds a Stream object, which takes as long as the launch itself.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)


def empty_like(value: Any, operand: Operand, ordinal: int) -> Any:
    """A new tensor from the same library as `value`, so that its allocator knows about streams and graphs."""
    if is_torch(value):
        return value.new_empty(operand.shape, dtype=getattr(sys.modules["torch"], operand.dtype))
    if is_cupy(value):
        with value.device:
            return sys.modules["cupy"].empty(operand.shape, numpy_type(operand.dtype))
    return DeviceArray.zeros(operand.shape, operand.dtype, ordinal)
