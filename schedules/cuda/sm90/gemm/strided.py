"""Matrices in any layout that one tensor map can describe: a dimension for each axis of the array."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilescout.deploy.cuda.launch_plan import TensorMap
from tilescout.intrinsics.ptx import tma
from tilescout.ir.builder import Index
from tilescout.ir.sizes import highest
from tilescout.ops.matrix_layout import Axis, MatrixLayout, positions
from tilescout.schedules.cuda.common.writer import divide
from tilescout.schedules.cuda.sm90.pipeline import itemsize, panel_of

_MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class StridedMatrices:
    memory: str
    dtype: str
    layout: MatrixLayout

    def takes_boxes(self, rows: int, columns: int) -> bool:
        """Whether TMA can copy these. A box lies along one axis of each side, so it must not run into the next."""
        sides = (self.layout.rows, rows), (self.layout.columns, columns)
        whole = all(len(side) == 1 or side[-1].extent % size == 0 for side, size in sides)
        aligned = self.layout.has_aligned_runs(tma.ALIGNMENT // itemsize(self.dtype))
        return whole and aligned and len(self._order) <= _MOST_DIMENSIONS

    def tensor_map(self, rows: int, columns: int | None = None) -> TensorMap:
        columns, size = columns or panel_of(self.dtype), itemsize(self.dtype)
        axes, count = self._axes, len(self.layout.columns)
        sizes = {len(axes) - 1: columns, len(axes) - 1 - count: rows}
        return TensorMap(
            self.memory,
            self.dtype,
            shape=tuple(axes[each].extent for each in self._order),
            strides=tuple(axes[each].stride * size for each in self._order[1:]),
            box=tuple(sizes.get(each, 1) for each in self._order),
            swizzle=columns * size,
            offset=self.layout.start * size,
        )

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        layout = self.layout
        sides = zip((layout.batch, layout.rows, layout.columns), (batch, row, column), strict=True)
        index = [each for side, along in sides for each in positions(side, along, divide)]
        return [index[each] for each in self._order], ()

    @property
    def _axes(self) -> list[Axis]:
        """An axis of one element gets the span of the whole as its stride, since even that must be aligned."""
        axes = [*self.layout.batch, *self.layout.rows, *self.layout.columns]
        span = max(highest(axis.extent * axis.stride) for axis in axes)
        return [axis if highest(axis.extent) > 1 else Axis(1, span) for axis in axes]

    @property
    def _order(self) -> list[int]:
        """The axes that are not broadcast, innermost first."""
        axes = self._axes
        return sorted(
            (number for number, axis in enumerate(axes) if axis.stride), key=lambda each: highest(axes[each].stride)
        )
