"""An array that a kernel reads or writes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilescout.ir.dtypes import numpy_type


@dataclass(frozen=True)
class Bounds:
    """The values that an integer operand may hold."""

    lowest: int
    highest: int
    # For a block table: entry j of a row is read only while j * step is below that row's value of operand `upto`.
    upto: str | None = None
    step: int = 1


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: str
    # A weight: a schedule may lay it out ahead of time.
    constant: bool = False
    bounds: Bounds | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        bounds = Bounds(**data["bounds"]) if data["bounds"] else None
        return cls(data["name"], tuple(data["shape"]), data["dtype"], data["constant"], bounds)


def strided_view(array: np.ndarray, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> np.ndarray:
    """A view of an array's elements in row-major order. The strides and the offset count elements."""
    # As bits, since `as_strided` does not know all of ml_dtypes' types.
    bits = np.ascontiguousarray(array).reshape(-1)[offset:].view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, shape, [each * bits.itemsize for each in strides]).view(array.dtype)
