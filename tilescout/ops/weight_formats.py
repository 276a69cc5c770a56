"""Weights that are stored as small integers, with a scale and perhaps a zero point for each group of k."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.ir.operand import Bounds, Operand

# Quantised activations lie within this distance of zero.
LARGEST_ACTIVATION = 127
# A group's largest magnitude counts as at least this, which keeps the factor that quantises it finite.
LEAST_MAGNITUDE = 2.0**-120


@dataclass(frozen=True)
class WeightFormat:
    """A weight is (code - zero point) * scale. Codes that share a byte lie lowest first, as in ONNX."""

    name: str
    bits: int
    # The type of the bytes, and of the zero points. The codes are signed if it is.
    storage: str
    # The zero point of weights that bring none.
    zero_point: int

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def lowest(self) -> int:
        return self.zero_point - 2 ** (self.bits - 1)

    @property
    def highest(self) -> int:
        return self.lowest + 2**self.bits - 1

    def code(self, byte: Any, place: Any) -> Any:
        """One of a byte's codes. The byte is an integer of NumPy or of TensorIR."""
        return byte if self.per_byte == 1 else (byte >> place * self.bits) & self.highest

    def unpacked(self, stored: np.ndarray) -> np.ndarray:
        """The codes of each row."""
        codes = np.stack([self.code(stored, place) for place in range(self.per_byte)], axis=-1)
        return codes.reshape(*stored.shape[:-1], stored.shape[-1] * self.per_byte)

    def packed(self, codes: np.ndarray) -> np.ndarray:
        """The bytes of each row."""
        stored = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // self.per_byte)), self.storage)
        for place in range(self.per_byte):
            some = codes[..., place :: self.per_byte].astype(self.storage)
            stored[..., : some.shape[-1]] |= some << place * self.bits
        return stored


WEIGHT_FORMATS = {each.name: each for each in (WeightFormat("int4", 4, "uint8", 8), WeightFormat("int8", 8, "int8", 0))}


@dataclass(frozen=True)
class CodedWeights:
    """A matrix of k by n in such a format, as the operands `b`, `scales` and perhaps `zeros`, with a row for each n."""

    format: WeightFormat
    n: int
    k: int
    # The last group may be shorter.
    group: int
    has_zeros: bool
    scale_dtype: str

    @property
    def groups(self) -> int:
        return -(-self.k // self.group)

    @property
    def row_bytes(self) -> int:
        return -(-self.k // self.format.per_byte)

    @property
    def operands(self) -> tuple[Operand, ...]:
        by_group, storage = (self.n, self.groups), self.format.storage
        bounds = Bounds(self.format.lowest, self.format.highest) if self.format.per_byte > 1 else None
        return (
            Operand("b", (self.n, self.row_bytes), storage, constant=True),
            Operand("scales", by_group, self.scale_dtype, constant=True),
            Operand("zeros", by_group, storage, constant=True, bounds=bounds),
        )[: 2 + self.has_zeros]

    def values(self, arrays: Mapping[str, np.ndarray], columns: slice = slice(None)) -> np.ndarray:
        """These columns in float64, as rows."""
        own_group = np.arange(self.k) // self.group
        values = self.format.unpacked(arrays["b"][columns])[:, : self.k].astype(np.float64)
        values -= arrays["zeros"][columns][:, own_group] if self.has_zeros else self.format.zero_point
        values *= arrays["scales"][columns].astype(np.float32)[:, own_group]
        return values

    def element(self, tensors: Mapping[str, Any], column: Any, term: Any) -> Any:
        """One weight in float32, for the body of a `te.compute`."""
        group, per_byte = term // self.group, self.format.per_byte
        code = self.format.code(tensors["b"][column, term // per_byte].astype("int32"), term % per_byte)
        zero = tensors["zeros"][column, group].astype("int32") if self.has_zeros else self.format.zero_point
        return (code - zero).astype("float32") * tensors["scales"][column, group].astype("float32")

    def sample(self, operand: Operand, drawn: np.ndarray) -> np.ndarray:
        """Sample inputs, changed so that no weight is larger than 1."""
        if operand.name == "scales":
            return (drawn.astype(np.float32) / 2 ** (self.format.bits - 1 + self.has_zeros)).astype(drawn.dtype)
        return self.format.code(drawn, 0) if operand.name == "zeros" else drawn


def requantised(activations: np.ndarray, group: int) -> np.ndarray:
    """What rows become when each group is rounded to int8 and scaled back. The rounding is decided in float32."""
    values, largest = activations.astype(np.float32), np.float32(LARGEST_ACTIVATION)
    if not values.size:
        return values.astype(np.float64)
    k = values.shape[-1]
    magnitudes = np.maximum.reduceat(np.abs(values), np.arange(0, k, group), axis=-1)[..., np.arange(k) // group]
    codes = np.rint(values * (largest / np.maximum(magnitudes, np.float32(LEAST_MAGNITUDE))))
    return codes.astype(np.float64) * (magnitudes / largest)


def requantised_tensor(activations: Any, group: int) -> Any:
    """The same as a tensor expression."""
    from tvm import te, tirx

    rows, k = (int(each) if isinstance(each, tirx.IntImm) else each for each in activations.shape)
    within, largest = te.reduce_axis((0, group), "within"), tirx.const(LARGEST_ACTIVATION, "float32")

    def greatest(row: Any, number: Any) -> Any:
        return te.max(te.abs(activations[row, te.min(number * group + within, k - 1)].astype("float32")), within)

    magnitudes = te.compute((rows, -(-k // group)), greatest, name="magnitudes")

    def rounded(row: Any, term: Any) -> Any:
        magnitude = magnitudes[row, term // group]
        factor = largest / te.max(magnitude, tirx.const(LEAST_MAGNITUDE, "float32"))
        return te.nearbyint(activations[row, term].astype("float32") * factor) * (magnitude / largest)

    return te.compute((rows, k), rounded, name="requantised")
