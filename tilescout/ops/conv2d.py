"""Two-dimensional convolution, defined directly and through a column matrix."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ops.contraction import Contraction
from tilescout.ops.fields import Converted, Pair, Ranged, choice, extent, field, sizes, spell, whole, workload_class
from tilescout.ops.matrix_layout import MatrixLayout


class WindowAxis(NamedTuple):
    """One axis of the image: its length in the input and in the output, and how the window moves along it."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    # Padding.
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after


def read_padding(value: Any) -> Any:
    return "same" if str(value).strip().lower() == "same" else sizes(0, 4)(value)


@workload_class
class Convolution(Contraction):
    """The fields and layouts that a convolution shares with its transpose."""

    factors = ("x", "weight")
    ranged: ClassVar[Mapping[str, int]] = {"n": 1}

    n: Ranged = field(extent("n", 1), "Images in the batch. It may be a range: '1..8'.")
    ic: int = field(whole(1), "Input channels.")
    h: int = field(whole(1), "Input height.")
    w: int = field(whole(1), "Input width.")
    oc: int = field(whole(1), "Output channels.")
    kernel: Pair = field(sizes(1), "The filter's size: one number, or height and width.")
    stride: Pair = field(sizes(1), "One number, or height and width.", default=(1, 1))
    # Top, left, bottom, right.
    pad: Converted[int | Sequence[int] | str, tuple[int, int, int, int]] = field(
        read_padding,
        "One number, height and width, (top, left, bottom, right), or 'same' for ONNX's SAME_UPPER.",
        default=(0, 0, 0, 0),
    )
    dilation: Pair = field(sizes(1), "One number, or height and width.", default=(1, 1))
    groups: int = field(whole(1), "Must divide `ic` and `oc`. Equal to both, it is depthwise.", default=1)
    layout: str = field(choice("nchw", "nhwc"), "The order of the axes of `x` and the result.", default="nchw")

    @property
    def span(self) -> tuple[int, int]:
        """The height and width that the dilated kernel covers."""
        return (self.kernel[0] - 1) * self.dilation[0] + 1, (self.kernel[1] - 1) * self.dilation[1] + 1

    @property
    def out_h(self) -> int:
        return self._out_size(0)

    @property
    def out_w(self) -> int:
        return self._out_size(1)

    @property
    def window(self) -> tuple[WindowAxis, ...]:
        """Rows and columns. A family that takes the operator "conv" may also get a depth before them."""
        sizes = (self.h, self.w), (self.out_h, self.out_w)
        return tuple(map(WindowAxis, *sizes, self.kernel, self.stride, self.dilation, self.pad[:2], self.pad[2:]))

    @property
    def is_1d(self) -> bool:
        """Whether it was defined along one axis, so that tasks have to share its one row."""
        return False

    @property
    def pixels(self) -> int:
        return math.prod(axis.size for axis in self.window)

    @property
    def out_pixels(self) -> int:
        return math.prod(axis.out for axis in self.window)

    @property
    def rows_in_a_step(self) -> int:
        return self.out_pixels

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.window)

    @property
    def group_ic(self) -> int:
        return self.ic // self.groups

    @property
    def group_oc(self) -> int:
        return self.oc // self.groups

    @property
    def terms(self) -> int:
        return self.group_ic * self.taps

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "nchw" else 1 + len(self.window)

    @property
    def output(self) -> Operand:
        return Operand("out", self.in_layout(self.n, self.oc, *(axis.out for axis in self.window)), self.out_dtype)

    def in_layout(self, image: Any, channel: Any, *pixel: Any) -> tuple[Any, ...]:
        return (image, channel, *pixel) if self.layout == "nchw" else (image, *pixel, channel)

    def _from_layout(self, index: tuple[Any, ...]) -> tuple[Any, ...]:
        return index if self.layout == "nchw" else (index[0], index[-1], *index[1:-1])

    def _out_size(self, axis: int) -> int:
        raise NotImplementedError

    def _validate(self) -> None:
        for name in ("ic", "oc"):
            channels = getattr(self, name)
            self._require(channels % self.groups == 0, f"groups={self.groups} does not divide {name}={channels}.")
        super()._validate()


@workload_class
class Conv2d(Convolution):
    """Convolution: act(conv(x, weight) + bias + residual), with `weight` [oc,ic/groups,kh,kw]."""

    op = "conv2d"
    hints = trailing = ("algo",)

    algo: str = field(
        choice("auto", "im2col", "direct", "winograd", "no_winograd"),
        "Narrows the search to an algorithm.",
        default="auto",
    )

    @property
    def padded(self) -> tuple[int, int]:
        return self.h + self.pad[0] + self.pad[2], self.w + self.pad[1] + self.pad[3]

    @property
    def weight_layout(self) -> MatrixLayout:
        """Output channels, by a group's input channels, by taps."""
        return MatrixLayout.dense(self.oc, self.group_ic, self.taps)

    def _out_size(self, axis: int) -> int:
        return (self.padded[axis] - self.span[axis]) // self.stride[axis] + 1

    def _factors(self) -> tuple[Operand, ...]:
        return (
            Operand("x", self.in_layout(self.n, self.ic, self.h, self.w), self.dtype),
            Operand("weight", (self.oc, self.group_ic, *self.kernel), self.weight_dtype, constant=True),
        )

    def _validate(self) -> None:
        if isinstance(self.pad, str):
            # ONNX's SAME_UPPER: the output is the input over the stride, rounded up, and the odd pixel goes after.
            rows, columns = (
                max(0, (size - 1) // stride * stride + span - size)
                for size, stride, span in zip((self.h, self.w), self.stride, self.span, strict=True)
            )
            self._set("pad", (rows // 2, columns // 2, rows - rows // 2, columns - columns // 2))
        self._require(
            self.out_h >= 1 and self.out_w >= 1,
            f"kernel={spell(self.kernel)} with dilation={spell(self.dilation)} covers {self.span[0]}x{self.span[1]}, "
            f"more than the padded image of {self.padded[0]}x{self.padded[1]}. Add pad, or use a smaller kernel.",
        )
        super()._validate()

    def _sums(self, activations: Any, weights: Any, name: str) -> Any:
        """The im2col definition for `algo=im2col`, else the direct one."""
        from tvm import te, tirx

        def pad(*index: Any) -> Any:
            image, channel, row, column = self._from_layout(index)
            row, column = row - self.pad[0], column - self.pad[1]
            inside = tirx.all(row >= 0, row < self.h, column >= 0, column < self.w)
            value = activations[self.in_layout(image, channel, row, column)]
            return tirx.if_then_else(inside, value, tirx.const(self.zero_point, self.dtype))

        padded = activations
        if any(self.pad):
            padded = te.compute(self.in_layout(self.n, self.ic, *self.padded), pad, name="padded")

        def under_tap(
            image: Any, group: Any, row: Any, column: Any, channel: Any, tap_row: Any, tap_column: Any
        ) -> Any:
            row = row * self.stride[0] + tap_row * self.dilation[0]
            column = column * self.stride[1] + tap_column * self.dilation[1]
            return padded[self.in_layout(image, group * self.group_ic + channel, row, column)]

        if self.algo != "im2col":
            taps = [
                te.reduce_axis((0, size), axis)
                for size, axis in zip(weights.shape[1:], ("ic", "kh", "kw"), strict=True)
            ]

            def direct(*index: Any) -> Any:
                image, channel, row, column = self._from_layout(index)
                value = under_tap(image, channel // self.group_oc, row, column, *taps)
                return te.sum(self._product(value, weights[(channel, *taps)]), taps)

            return te.compute(self.output.shape, direct, name=name)

        def tap_of(term: Any) -> tuple[Any, Any, Any]:
            return (
                term // self.kernel[1] // self.kernel[0],
                term // self.kernel[1] % self.kernel[0],
                term % self.kernel[1],
            )

        columns = te.compute(
            (self.n, self.groups, self.out_h * self.out_w, self.terms),
            lambda image, group, pixel, term: under_tap(
                image, group, pixel // self.out_w, pixel % self.out_w, *tap_of(term)
            ),
            name="columns",
        )
        term = te.reduce_axis((0, self.terms), "k")

        def multiply(*index: Any) -> Any:
            image, channel, row, column = self._from_layout(index)
            value = columns[image, channel // self.group_oc, row * self.out_w + column, term]
            return te.sum(self._product(value, weights[(channel, *tap_of(term))]), term)

        return te.compute(self.output.shape, multiply, name=name)

    def _reference_sums(self, activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
        window = self.window
        x = activations if self.layout == "nchw" else np.moveaxis(activations, -1, 1)
        x = np.pad(x, ((0, 0), (0, 0), *((axis.before, axis.after) for axis in window)))
        grouped = weights.reshape(self.groups, self.group_oc, self.group_ic, self.taps)
        total = np.zeros((self.n, self.groups, self.group_oc, self.out_pixels))
        for number, corner in enumerate(itertools.product(*(range(0, axis.span, axis.dilation) for axis in window))):
            under = (
                slice(start, start + axis.out * axis.stride, axis.stride)
                for start, axis in zip(corner, window, strict=True)
            )
            pixels = x[:, :, *under].reshape(self.n, self.groups, self.group_ic, -1)
            total += grouped[..., number].astype(np.float64) @ pixels
        total = total.reshape(self.n, self.oc, *(axis.out for axis in window))
        return total.transpose(self.in_layout(*range(total.ndim)))
