"""The table of element types. A type has the name that TVM, NumPy, DLPack and PyTorch give it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np


def is_float(name: str) -> bool:
    return "float" in name


def is_integer(name: str) -> bool:
    return "int" in name


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    # The stored bits of a float's fraction.
    mantissa: int = 0
    # The wider float whose upper bits it is. Shifts then convert it, and the compiler need not know the type.
    truncates: str | None = None
    # For block floating point, the neighbours that share one exponent byte.
    block: int = 0
    # Its suffix in PTX instructions, and its CUtensorMapDataType.
    ptx: str | None = None
    tensor_map: int | None = None
    # The format of the weights that it is multiplied by, where that is not the type itself.
    weights: str | None = None
    # For the check of a model: the relative tolerance, one step's relative noise, and the least size that counts.
    precision: tuple[float, float, float] | None = None
    # A model that computes in it is expected to reach this signal-to-noise ratio, in dB.
    least_sqnr: float | None = None

    @property
    def bytes(self) -> float:
        """Of one element, with its share of a block's exponent."""
        return self.bits / 8 + 1 / self.block if self.block else self.bits // 8

    @property
    def as_bits(self) -> str:
        return f"uint{self.bits}"

    @property
    def working(self) -> str:
        """The type of its arithmetic. A narrow float is rounded only when it is stored or cast to."""
        return "float32" if self.mantissa and self.bits < 32 else self.name

    @property
    def accumulator(self) -> str:
        """The type in which its products are summed."""
        return "int32" if is_integer(self.name) and self.bits < 32 else self.working

    @property
    def cpu_storage(self) -> str:
        """The type in which a CPU loads and stores it."""
        unknown = self.truncates or self.name == "bool" or (self.mantissa and self.bits == 8)
        return self.as_bits if unknown else self.name

    @property
    def cuda_storage(self) -> str:
        return self.as_bits if self.working != self.name else self.cpu_storage

    @property
    def c_storage(self) -> str:
        """`cuda_storage` in C, which has no narrow floats either."""
        return {"float32": "float", "float64": "double"}.get(self.name, f"{self.cuda_storage}_t")

    @property
    def epsilon(self) -> float:
        """The distance from 1 to the next float. Integers are exact."""
        return 2.0**-self.mantissa if self.mantissa else 0.0

    @property
    def overflows_early(self) -> bool:
        """Whether it is a float with a smaller range than float32's."""
        return is_float(self.name) and self.bits - 1 - self.mantissa < 8

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if is_integer(self.name):
            return np.iinfo(self.name).min, np.iinfo(self.name).max
        return (-math.inf, math.inf) if self.mantissa else (0, 1)


_ENTRIES = (
    DType("float32", 32, 23, ptx="f32", tensor_map=7, precision=(2**-13, 2**-18, 2**-112), least_sqnr=70),
    DType("float16", 16, 10, ptx="f16", tensor_map=6, precision=(2**-7, 2**-9, 2**-14), least_sqnr=35),
    DType("bfloat16", 16, 7, "float32", ptx="bf16", tensor_map=9, precision=(2**-5, 2**-7, 2**-120), least_sqnr=25),
    DType("float64", 64, 52),
    DType("float8_e4m3fn", 8, 3, ptx="e4m3", tensor_map=0, precision=(2**-8, 2**-11, 2**-112), least_sqnr=10),
    DType("int8", 8, ptx="s8", tensor_map=0, least_sqnr=10),
    DType("uint8", 8, ptx="u8", tensor_map=0, weights="int8", least_sqnr=10),
    DType("int16", 16),
    DType("uint16", 16, tensor_map=1),
    DType("int32", 32, ptx="s32", tensor_map=3),
    DType("uint32", 32, tensor_map=2),
    DType("int64", 64),
    DType("uint64", 64),
    DType("bool", 8, tensor_map=0),
    DType("bfp8", 8, 7, block=16),
    DType("bfp4", 4, 3, block=16),
)
TYPES = {each.name: each for each in _ENTRIES}

# The floats and the integers that the built-in operators take.
FLOATS = tuple(name for name, each in TYPES.items() if is_float(name) and each.bits in (16, 32))
BYTES = tuple(name for name, each in TYPES.items() if is_integer(name) and each.bits == 8)
# Those that are computed as float32, and those of them that have 16 bits.
NARROW_FLOATS = tuple(name for name in FLOATS if TYPES[name].working != name)
HALVES = tuple(name for name in FLOATS if TYPES[name].bits == 16)
# Integers that a model's constants may have, and the bytes that hold them. No kernel takes them.
NIBBLES = {"int4": "int8", "uint4": "uint8"}
# Floats that only a matmul's factors have, and the tensors of a model that is quantised to them.
FLOAT8S = tuple(name for name, each in TYPES.items() if is_float(name) and each.bits == 8)
# Formats in which an NPU moves and multiplies floats. No array has one as its type.
BLOCK_FLOATS = tuple(name for name, each in TYPES.items() if each.block)
# The bits of a float64 below the twelve that decide how it rounds to a half. float32 holds the others exactly.
BELOW_HALVES = 2**40 - 1
LOWEST_FLOAT32 = float(np.finfo(np.float32).min)


def working_type(name: str) -> str:
    return TYPES[name].working


@functools.cache
def numpy_type(name: str) -> np.dtype:
    if is_extension(name):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def rounds_twice(source: str, narrow: str) -> bool:
    """Whether a cast through float32 could land on a tie of the narrow float that the value itself is beside."""
    if narrow not in NARROW_FLOATS:
        return False
    # An integer that float32 rounds is past the range of float16.
    long_integer = is_integer(source) and source.endswith(("32", "64"))
    return source == "float64" or (long_integer and not TYPES[narrow].overflows_early)


def rounded_to_odd(bits: Any, dropped: Any, kept: Any) -> Any:
    """A float's bits without the mask `dropped`, and with the lowest of `kept` set if that lost anything."""
    return (bits | ((bits & dropped) + dropped)) & kept


def converted(values: np.ndarray, name: str) -> np.ndarray:
    """`astype`, with one rounding."""
    if rounds_twice(values.dtype.name, name):
        bits = values.astype(np.float64).view(np.int64)
        values = np.asarray(rounded_to_odd(bits, BELOW_HALVES, ~BELOW_HALVES)).view(np.float64)
    return values.astype(numpy_type(name), copy=False)


def is_extension(name: str) -> bool:
    """Whether NumPy lacks the type. ml_dtypes then supplies it, and its arrays cross DLPack as their bits."""
    return is_float(name) and name in TYPES and not hasattr(np, name)
