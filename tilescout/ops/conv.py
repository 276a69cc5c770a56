"""A convolution as it is recognised in a user's definition: one to three axes, any order of weights, any epilogue."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ops.contraction import Recognised
from tilescout.ops.conv2d import Conv2d, WindowAxis
from tilescout.ops.fields import workload_class
from tilescout.ops.matrix_layout import MatrixLayout

POINT = WindowAxis(size=1, out=1, kernel=1, stride=1, dilation=1, before=0, after=0)


@workload_class
class Conv(Recognised, Conv2d):
    """The fields of `Conv2d` are its last two axes, so one axis is an image of one row."""

    op = "conv"

    # The axis before the rows.
    depth: WindowAxis | None = None
    weight: Operand
    # Output channels, by a group's input channels, by taps.
    weight_order: MatrixLayout

    @classmethod
    def of(cls, window: Sequence[WindowAxis], **fields: Any) -> Self:
        *depth, rows, columns = [POINT] * (2 - len(window)) + list(window)
        fields |= {name: (getattr(rows, name), getattr(columns, name)) for name in ("kernel", "stride", "dilation")}
        return cls(
            h=rows.size,
            w=columns.size,
            pad=(rows.before, columns.before, rows.after, columns.after),
            depth=depth[0] if depth else None,
            **fields,
        )

    @property
    def window(self) -> tuple[WindowAxis, ...]:
        return (self.depth, *super().window) if self.depth else super().window

    @property
    def is_1d(self) -> bool:
        return self.window[:-1] == (POINT,)

    @property
    def weight_dtype(self) -> str:
        return self.weight.dtype

    @property
    def weight_layout(self) -> MatrixLayout:
        return self.weight_order

    def _factors(self) -> tuple[Operand, ...]:
        return Operand(
            "x", self.in_layout(self.n, self.ic, *(axis.size for axis in self.window)), self.dtype
        ), self.weight

    def _sums(self, activations: Any, weights: Any, name: str) -> Any:
        from tvm import te, tirx

        member = te.reduce_axis((0, self.group_ic), "ic")
        taps = [te.reduce_axis((0, axis.kernel), f"tap_{number}") for number, axis in enumerate(self.window)]

        def element(*index: Any) -> Any:
            image, channel, *pixel = self._from_layout(index)
            place, inside, number = [], [], 0
            for axis, position, tap in zip(self.window, pixel, taps, strict=True):
                place.append(position * axis.stride + tap * axis.dilation - axis.before)
                inside += [place[-1] >= 0, place[-1] < axis.size] if axis.before or axis.after else []
                number = number * axis.kernel + tap
            value = activations[self.in_layout(image, channel // self.group_oc * self.group_ic + member, *place)]
            if inside:
                value = tirx.if_then_else(tirx.all(*inside), value, tirx.const(self.zero_point, self.dtype))
            weight = weights[self.weight_order.offset(channel, member, number)]
            return te.sum(self._product(value, weight), [member, *taps])

        return te.compute(self.output.shape, element, name=name)

    def _reference_sums(self, activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
        output, member, tap = np.indices(self.weight_order.shape, sparse=True)
        ordered = weights.reshape(-1)[self.weight_order.offset(output, member, tap)]
        return super()._reference_sums(activations, ordered)
