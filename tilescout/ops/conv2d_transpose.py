"""Transposed convolution, as ONNX's ConvTranspose and PyTorch's conv_transpose2d define it."""

import itertools
from typing import Any

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ops.conv2d import Convolution
from tilescout.ops.fields import Pair, field, sizes, spell, workload_class


@workload_class
class Conv2dTranspose(Convolution):
    """Transposed convolution of `x` with `weight` [ic,oc/groups,kh,kw]. `pad` crops the result."""

    op = "conv2d_transpose"
    trailing = ("output_pad",)

    output_pad: Pair = field(sizes(0), "Extra rows and columns at the end of the result.", default=(0, 0))

    @property
    def flops(self) -> int:
        return 2 * self.n * self.h * self.w * self.oc * self.terms

    def _uncropped(self, axis: int) -> int:
        return ((self.h, self.w)[axis] - 1) * self.stride[axis] + self.span[axis] + self.output_pad[axis]

    def _out_size(self, axis: int) -> int:
        return self._uncropped(axis) - self.pad[axis] - self.pad[axis + 2]

    def _factors(self) -> tuple[Operand, Operand]:
        return (
            Operand("x", self.in_layout(self.n, self.ic, self.h, self.w), self.dtype),
            Operand("weight", (self.ic, self.group_oc, *self.kernel), self.weight_dtype, constant=True),
        )

    def _validate(self) -> None:
        if isinstance(self.pad, str):
            # ONNX's SAME_UPPER: the output is the input times the stride.
            rows, columns = (self._uncropped(axis) - (self.h, self.w)[axis] * self.stride[axis] for axis in (0, 1))
            self._require(min(rows, columns) >= 0, "pad=same needs a kernel that covers the stride. Set output_pad.")
            self._set("pad", (rows // 2, columns // 2, rows - rows // 2, columns - columns // 2))
        self._require(self.out_h >= 1 and self.out_w >= 1, f"pad={spell(self.pad)} crops away the whole output.")
        super()._validate()

    def _sums(self, activations: Any, weights: Any, name: str) -> Any:
        from tvm import te, tirx

        extents = (self.group_ic, *self.kernel)
        taps = [te.reduce_axis((0, size), axis) for size, axis in zip(extents, ("ic", "kh", "kw"), strict=True)]

        def element(*index: Any) -> Any:
            image, channel, *pixel = self._from_layout(index)
            source = channel // self.group_oc * self.group_ic + taps[0]
            reach = [pixel[axis] + self.pad[axis] - taps[axis + 1] * self.dilation[axis] for axis in (0, 1)]
            row, column = (reach[axis] // self.stride[axis] for axis in (0, 1))
            on_grid = [reach[axis] % self.stride[axis] == 0 for axis in (0, 1)]
            value = tirx.if_then_else(
                tirx.all(*on_grid, row >= 0, row < self.h, column >= 0, column < self.w),
                activations[self.in_layout(image, source, row, column)],
                tirx.const(self.zero_point, self.dtype),
            )
            return te.sum(self._product(value, weights[source, channel % self.group_oc, taps[1], taps[2]]), taps)

        return te.compute(self.output.shape, element, name=name)

    def _reference_sums(self, activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
        x = activations if self.layout == "nchw" else activations.transpose(0, 3, 1, 2)
        x = x.reshape(self.n, self.groups, self.group_ic, -1)
        grouped = weights.reshape(self.groups, self.group_ic, self.group_oc, *self.kernel).swapaxes(1, 2)
        total = np.zeros((self.n, self.oc, self._uncropped(0), self._uncropped(1)))
        for row, column in itertools.product(*map(range, self.kernel)):
            window = total[:, :, row * self.dilation[0] :: self.stride[0], column * self.dilation[1] :: self.stride[1]]
            products = grouped[..., row, column].astype(np.float64) @ x
            window[:, :, : self.h, : self.w] += products.reshape(self.n, self.oc, self.h, self.w)
        total = total[:, :, self.pad[0] : self.pad[0] + self.out_h, self.pad[1] : self.pad[1] + self.out_w]
        return total.transpose(self.in_layout(0, 1, 2, 3))
