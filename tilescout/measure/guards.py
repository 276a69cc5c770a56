"""An operand's bytes between two runs of guard bytes, which show a stray write and spoil a stray read."""

import numpy as np

from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand

# Bytes of 0xFF are NaN in every float type. Those of 0x7A are a large number in every type.
NAN, LARGE = 0xFF, 0x7A
# What a stray write stores is often NaN, having been computed from an input's guard.
_OUTPUT_GUARD = 0xA5
_PAGE, _MOST_GUARD = 4096, 1 << 20


def guard_bytes(operand: Operand) -> int:
    """Up to the operand's own size, since a write one row or plane too far lands that far away."""
    return min(operand.bytes // _PAGE * _PAGE + _PAGE, _MOST_GUARD)


def sentinel(output: Operand) -> int:
    """The byte that an output starts as."""
    return LARGE if numpy_type(output.dtype).kind in "iu" else NAN


def around_input(operand: Operand, array: np.ndarray) -> np.ndarray:
    raw = _guarded(operand, _input_guard(operand))
    contents(operand, raw)[...] = array
    return raw


def around_output(operand: Operand, byte: int) -> np.ndarray:
    raw, guard = _guarded(operand, _OUTPUT_GUARD), guard_bytes(operand)
    raw[guard:-guard] = byte
    return raw


def unwritten(operand: Operand) -> np.ndarray:
    """An output that fails its check wherever a kernel leaves it as it is."""
    dtype = numpy_type(operand.dtype)
    return np.full(operand.shape, np.iinfo(dtype).max - 5 if dtype.kind in "iu" else np.nan, dtype)


def contents(operand: Operand, raw: np.ndarray) -> np.ndarray:
    guard = guard_bytes(operand)
    return raw[guard:-guard].view(numpy_type(operand.dtype)).reshape(operand.shape)


def damage(operand: Operand, raw: np.ndarray, given: np.ndarray | None = None) -> str | None:
    """What a kernel did to bytes that are not its own. `given` is what an input held."""
    guard = guard_bytes(operand)
    byte = _OUTPUT_GUARD if given is None else _input_guard(operand)
    for side, run in (("before the start", raw[:guard]), ("past the end", raw[-guard:])):
        if count := np.count_nonzero(run != byte):
            return f"it wrote {count:,} bytes {side} of {operand.name}"
    if given is not None and not same_bits(contents(operand, raw), given):
        return f"it changed its input {operand.name}"
    return None


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def _input_guard(operand: Operand) -> int:
    """An index that is read from a guard should give a wrong result, not a crash."""
    return 0 if operand.bounds else NAN


def _guarded(operand: Operand, byte: int) -> np.ndarray:
    guard = guard_bytes(operand)
    raw = np.empty(operand.bytes + 2 * guard, np.uint8)
    raw[:guard] = raw[-guard:] = byte
    return raw
