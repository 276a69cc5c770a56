"""Turn what callers pass into what compiled code can take, or say what is wrong with it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilescout.deploy.cpu.runtime import ffi, runtime_function
from tilescout.errors import OperandError
from tilescout.ir.dtypes import TYPES, is_extension, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Size

CACHE_LINE = 64
_NOTHING = np.zeros(1, np.int64)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype.name)
    copy[...] = array
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    element = numpy_type(dtype)
    size = math.prod(shape) * element.itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(element).reshape(shape)


def as_numpy(value: Any, operand: Operand) -> np.ndarray:
    """View an array or a DLPack tensor as a NumPy array of the operand's shape and type, without a copy."""
    array = np.asarray(value) if isinstance(value, np.ndarray) else _from_dlpack(value, operand.name)
    require_match(operand, array.shape, array.dtype.name)
    return array


def as_array(value: Any, name: str) -> np.ndarray:
    """The same, whatever its shape and type."""
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _from_dlpack(value, name)


def as_destination(out: Any, output: Operand) -> np.ndarray:
    if type(out) is not np.ndarray or out.shape != output.shape or out.dtype != numpy_type(output.dtype):
        out = as_numpy(out, output)
    if not out.flags.writeable:
        raise OperandError(f"Operand {output.name} is read-only. Pass a writeable array, or leave it out.")
    return out


def require_match(operand: Operand, shape: tuple[int, ...], dtype: str) -> None:
    if shape != operand.shape:
        raise OperandError(
            f"Operand {operand.name} has shape {shape}, but this kernel takes {operand.shape}. "
            "Reshape it, or build a kernel for that shape."
        )
    if dtype != operand.dtype:
        raise OperandError(
            f"Operand {operand.name} is {dtype}, but this kernel takes {operand.dtype}. Convert it first."
        )


def shape_of(value: Any, name: str) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if interface := getattr(value, "__cuda_array_interface__", None):
        return tuple(interface["shape"])
    return tuple(ffi().from_dlpack(value).shape) if hasattr(value, "__dlpack__") else _from_dlpack(value, name).shape


def read_sizes(operands: Sequence[Operand], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The value of each symbol that is an axis of an operand."""
    found: dict[str, tuple[int, str]] = {}
    for operand, shape in zip(operands, shapes, strict=True):
        if len(shape) != len(operand.shape):
            wanted = ", ".join(map(str, operand.shape))
            raise OperandError(f"Operand {operand.name} has shape {shape}, but this kernel takes ({wanted}).")
        for axis, length in zip(operand.shape, shape, strict=True):
            if not (symbol := isinstance(axis, Size) and axis.symbol):
                continue
            if not symbol.lowest <= length <= symbol.highest:
                raise OperandError(
                    f"Operand {operand.name} has shape {shape}, so {symbol} is {length}, but it was built for "
                    f"{symbol}={symbol.lowest}..{symbol.highest}. Build it for a wider range."
                )
            earlier, source = found.setdefault(symbol.name, (length, operand.name))
            if earlier != length:
                raise OperandError(
                    f"Operands disagree on {symbol}: it is {earlier} in {source}, and {length} in {operand.name}."
                )
    return {name: length for name, (length, _) in found.items()}


def dense(array: np.ndarray) -> np.ndarray:
    """The array itself if compiled code can read it in place, else a copy that it can."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def as_tensor(array: np.ndarray) -> Any:
    """Wrap a dense array for TVM, without a copy."""
    if not array.size:  # whose strides NumPy and TVM disagree on
        return _view(as_tensor(_NOTHING), array.dtype.name, array.shape)
    if array.dtype.isbuiltin != 1 and (form := _extension_form(array.dtype, array.shape)):
        return runtime_function("runtime.TVMTensorCreateView")(as_tensor(array.view(form[0])), *form[1:], 0)
    # Only versioned DLPack can carry a read-only array.
    return ffi().from_dlpack(array.__dlpack__(max_version=(1, 0)))


@functools.lru_cache(maxsize=1024)
def _extension_form(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[np.dtype, Any, Any] | None:
    """The type of its bits, then TVM's shape and type. Making them takes longer than a small kernel runs."""
    if not is_extension(dtype.name):
        return None
    return np.dtype(TYPES[dtype.name].as_bits), ffi().Shape(shape), ffi().dtype(dtype.name)


def as_argument(array: np.ndarray) -> Any:
    """What to pass to a compiled function. TVM takes an ordinary array as it is, which saves a microsecond."""
    if array.flags.carray and array.dtype.isbuiltin == 1 and array.size:
        return array
    return as_tensor(dense(array))


def require_bounds(indices: Mapping[Operand, np.ndarray]) -> None:
    """Refuse indices that would make the kernel read outside an array, and weights that would overflow it."""
    by_name = {operand.name: values for operand, values in indices.items()}
    for operand, values in indices.items():
        bounds = operand.bounds
        assert bounds is not None
        outside = (values < bounds.lowest) | (values > bounds.highest)
        if bounds.upto is not None:
            outside &= np.arange(values.shape[-1]) * bounds.step < by_name[bounds.upto][:, None]
        if outside.any():
            position = tuple(int(index) for index in np.argwhere(outside)[0])
            raise OperandError(
                f"Operand {operand.name} holds {values[position]} at {list(position)}, "
                f"but its values must be from {bounds.lowest} to {bounds.highest}."
            )


def _view(tensor: Any, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
    create = runtime_function("runtime.TVMTensorCreateView")
    return create(tensor, ffi().Shape(shape or tensor.shape), ffi().dtype(dtype), 0)


def _from_dlpack(value: Any, name: str) -> np.ndarray:
    if not hasattr(value, "__dlpack__"):
        raise OperandError(f"Operand {name} is a {type(value).__name__}. Pass a NumPy array or a DLPack tensor.")
    if getattr(value, "requires_grad", False):
        value = value.detach()
    try:
        if is_extension(dtype := str(getattr(value, "dtype", "")).rpartition(".")[2]):
            tensor = ffi().from_dlpack(value.contiguous() if hasattr(value, "contiguous") else value)
            return np.from_dlpack(_view(tensor, TYPES[dtype].as_bits)).view(numpy_type(dtype))
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise OperandError(f"Operand {name} cannot be read as a tensor in the CPU's memory: {error}") from None
