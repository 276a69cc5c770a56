"""Where the elements of a stack of matrices lie, when each of its three sides may be several axes of an array."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilescout.ir.sizes import highest


class Axis(NamedTuple):
    extent: int
    stride: int


# Outermost first, and never empty.
Side = tuple[Axis, ...]
# Gives the quotient and the remainder of an index.
Divide = Callable[[Any, int], tuple[Any, Any]]


def floor_divide(number: Any, divisor: int) -> tuple[Any, Any]:
    return number // divisor, number % divisor


def merged(axes: Iterable[tuple[int, int]]) -> Side:
    """The same walk in as few axes as there can be."""
    side: list[Axis] = []
    for extent, stride in axes:
        if side and side[-1].stride == extent * stride:
            side[-1] = Axis(side[-1].extent * extent, stride)
        elif extent != 1:
            side.append(Axis(extent, stride))
    return tuple(side) or (Axis(1, 1),)


def length(side: Side) -> int:
    return math.prod(axis.extent for axis in side)


def positions(side: Side, index: Any, divide: Divide = floor_divide) -> list[Any]:
    """An index along a side, as one for each of its axes."""
    found = []
    for axis in side[:0:-1]:
        index, position = divide(index, axis.extent)
        found.append(position)
    return [index, *reversed(found)]


def distance(side: Side, index: Any, divide: Divide = floor_divide) -> Any:
    steps = zip(positions(side, index, divide), side, strict=True)
    return sum(position * axis.stride for position, axis in steps if axis.stride)


@dataclass(frozen=True)
class MatrixLayout:
    """In elements. A batch axis with a stride of 0 is broadcast."""

    batch: Side
    rows: Side
    columns: Side
    start: int = 0

    @classmethod
    def dense(cls, batches: int, rows: int, columns: int) -> "MatrixLayout":
        return cls((Axis(batches, rows * columns),), (Axis(rows, columns),), (Axis(columns, 1),))

    @property
    def shape(self) -> tuple[int, int, int]:
        return length(self.batch), length(self.rows), length(self.columns)

    @property
    def is_dense(self) -> bool:
        return self == self.dense(*self.shape)

    @property
    def is_strided(self) -> bool:
        """Whether rows and columns each have one stride."""
        return len(self.rows) == len(self.columns) == 1

    @property
    def is_row_major(self) -> bool:
        return self.columns[-1].stride == 1

    @property
    def transposed(self) -> "MatrixLayout":
        return replace(self, rows=self.columns, columns=self.rows)

    @property
    def distinct(self) -> "MatrixLayout":
        """Each of its matrices once."""
        return replace(self, batch=tuple(axis for axis in self.batch if axis.stride) or (Axis(1, 0),))

    def distinct_batch(self, batch: Any, divide: Divide = floor_divide) -> Any:
        """The number of a batch's matrix in `distinct`."""
        if self.distinct.batch == self.batch:
            return batch
        number = 0
        for position, axis in zip(positions(self.batch, batch, divide), self.batch, strict=True):
            number = number * axis.extent + position if axis.stride else number
        return number

    def has_aligned_runs(self, run: int) -> bool:
        """Whether every row is made of contiguous runs of this length, each at a multiple of it."""
        others = (axis.stride for axis in (*self.batch, *self.rows, *self.columns[:-1]) if highest(axis.extent) > 1)
        return self.is_row_major and all(each % run == 0 for each in (self.start, self.columns[-1].extent, *others))

    def offset(self, batch: Any, row: Any, column: Any, divide: Divide = floor_divide) -> Any:
        if self.is_dense:
            return (batch * self.shape[1] + row) * self.shape[2] + column
        sides = zip((self.batch, self.rows, self.columns), (batch, row, column), strict=True)
        return sum((distance(side, index, divide) for side, index in sides), self.start)
