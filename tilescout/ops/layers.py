"""The operators of a model that are too light to search for: each has one schedule for each kind of target.

Their operands are flat, and float32 unless they say otherwise.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tilescout.ir.expression import Expression
from tilescout.ir.operand import Operand


@dataclass(frozen=True)
class Signature:
    """As much of a workload as compiling a program needs."""

    operands: tuple[Operand, ...]

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.operands[:-1]

    @property
    def output(self) -> Operand:
        return self.operands[-1]


class Layer(ABC):
    @property
    @abstractmethod
    def operands(self) -> tuple[Operand, ...]:
        """The inputs, then the output."""

    @property
    def label(self) -> str:
        return type(self).__name__.lower()


def _flat(dtype: str = "float32", **sizes: int) -> tuple[Operand, ...]:
    return tuple(Operand(name, (size,), dtype) for name, size in sizes.items())


@dataclass(frozen=True)
class Access:
    """A strided walk over an input."""

    size: int
    dtype: str
    offset: int
    strides: tuple[int, ...]

    def place(self, position: Any) -> Any:
        return sum((each * stride for each, stride in zip(position, self.strides, strict=False) if stride), self.offset)


@dataclass(frozen=True)
class Elementwise(Layer):
    """A formula of strided inputs: arithmetic, broadcasts, slices and transposes in one pass."""

    shape: tuple[int, ...]
    accesses: tuple[Access, ...]
    # It loads x0, x1 and so on.
    formula: Expression

    @property
    def operands(self) -> tuple[Operand, ...]:
        inputs = (Operand(f"x{number}", (each.size,), each.dtype) for number, each in enumerate(self.accesses))
        return (*inputs, *_flat(self.formula.dtype, out=math.prod(self.shape)))

    @property
    def operations(self) -> list[str]:
        return self.formula.operations

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(self.operations)) or "copy"


@dataclass(frozen=True)
class Concat(Layer):
    rows: int
    widths: tuple[int, ...]
    dtype: str

    @property
    def operands(self) -> tuple[Operand, ...]:
        sizes = {f"x{number}": self.rows * width for number, width in enumerate(self.widths)}
        return _flat(self.dtype, **sizes, out=self.rows * sum(self.widths))


@dataclass(frozen=True)
class Gather(Layer):
    """out[o, j, i] = x[o, indices[j], i]. A negative index counts from the end, and one out of range is clamped."""

    outer: int
    extent: int
    inner: int
    count: int
    dtype: str

    @property
    def operands(self) -> tuple[Operand, ...]:
        x, out = _flat(self.dtype, x=self.outer * self.extent * self.inner, out=self.outer * self.count * self.inner)
        return x, *_flat("int64", indices=self.count), out


@dataclass(frozen=True)
class Scatter(Layer):
    """A copy of x, then out[indices[j], i] = updates[j, i] for each j, with indices read as Gather reads them.

    A `kind` of sum, prod, max or min combines each update with what is there.
    """

    kind: str | None
    extent: int
    inner: int
    count: int
    dtype: str

    @property
    def operands(self) -> tuple[Operand, ...]:
        size = self.extent * self.inner
        x, updates, out = _flat(self.dtype, x=size, updates=self.count * self.inner, out=size)
        return x, *_flat("int64", indices=self.count), updates, out


@dataclass(frozen=True)
class Reduce(Layer):
    """The sum, mean, prod, max, min or Euclidean norm over the middle axis of three, in a type of 32 or 64 bits."""

    kind: str
    outer: int
    extent: int
    inner: int
    dtype: str = "float32"

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _flat(self.dtype, x=self.outer * self.extent * self.inner, out=self.outer * self.inner)

    @property
    def label(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Extremes(Layer):
    """The least and the greatest of some values and zero, passing over NaN: the range of dynamic quantisation."""

    size: int

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _flat(x=self.size, out=2)


@dataclass(frozen=True)
class Softmax(Layer):
    """A row of nothing but -inf gives zeros."""

    rows: int
    width: int

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _flat(x=self.rows * self.width, out=self.rows * self.width)


@dataclass(frozen=True)
class LayerNorm(Layer):
    rows: int
    width: int
    epsilon: float

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _flat(x=self.rows * self.width, scale=self.width, shift=self.width, out=self.rows * self.width)

    @property
    def label(self) -> str:
        return "layer_norm"


@dataclass(frozen=True)
class Pool(Layer):
    """The max or the sum over windows of channels-last images. Pixels outside the image take no part."""

    kind: str
    images: int
    channels: int
    # Each of these is (height, width).
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_before: tuple[int, ...]
    dtype: str = "float32"

    @property
    def operands(self) -> tuple[Operand, ...]:
        planes = self.images * self.channels
        return _flat(self.dtype, x=planes * math.prod(self.size), out=planes * math.prod(self.out_size))

    @property
    def label(self) -> str:
        return f"{self.kind}_pool"

    def source(self, axis: int, place: Any, tap: Any) -> Any:
        """The row or column of the image under one tap of a window."""
        return place * self.stride[axis] + tap * self.dilation[axis] - self.pad_before[axis]
