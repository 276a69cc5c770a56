"""A contraction as a convolution: one factor is an image, whose indices add a tap to an output position."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilescout.ir.expression import Apply, Constant, Expression, Position, apply, evaluate
from tilescout.ir.operand import Operand
from tilescout.ops.conv import Conv
from tilescout.ops.conv2d import WindowAxis
from tilescout.ops.matrix_layout import MatrixLayout
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.products import (
    Group,
    Operands,
    Sums,
    bare,
    by_stride,
    require_types,
    side,
    size,
    without_zero_point,
)
from tilescout.ops.recognise.stages import Access, Declined, accesses, at, axes_of

_MOST_AXES = 3


@dataclass(frozen=True)
class _Dimension:
    """One of the image's, with the axes in its index."""

    index: Index
    extent: int
    # Those of the output that the weights lack, those that they have too, and those of the sum.
    pixels: Group
    groups: Group
    terms: Group

    @property
    def is_whole(self) -> bool:
        """Whether the index walks it once, from end to end."""
        axes = [*self.pixels, *self.groups, *self.terms]
        return self.index == Index.flat(axes, [each.extent for each in axes]) and size(axes) == self.extent


def slides(sums: Sums) -> bool:
    pairs = (sums.shared, sums.others[0]), (sums.others[0], sums.shared)
    return any(_slides(sums, *pair) for pair in pairs)


def match(sums: Sums) -> Match:
    pairs = (sums.shared, sums.others[0]), (sums.others[0], sums.shared)
    for image, weights in (pair for pair in pairs if _slides(sums, *pair)):
        # A true convolution walks the image backwards, which is to walk the weights backwards.
        backwards = {each for read in accesses(image) for each in sums.terms if read.offset.stride(each) < 0}
        flipped = {each: Index.of(each) * -1 + (each.extent - 1) for each in backwards}
        return _Convolution(sums, at(image, flipped), at(weights, flipped)).match()
    raise Declined("no window slides over a factor")


def _slides(sums: Sums, image: Expression, weights: Expression) -> bool:
    pixels = {*sums.axes} - axes_of(weights)
    return any(index.axes & pixels and index.axes & {*sums.terms} for each in accesses(image) for index in each.indices)


class _Convolution:
    def __init__(self, sums: Sums, image: Expression, weights: Expression) -> None:
        image, self.zero_point = without_zero_point(image)
        (x, self.conditions), weight = _padded(image, self.zero_point), bare(weights)
        if not (isinstance(weight, Access) and weight.offset.is_affine and all(each.is_affine for each in x.indices)):
            raise Declined("its weights or its image are not read with strides")
        require_types(x.dtype, weight.dtype)
        self.sums, self.x, self.weight = sums, x, weight
        shared, terms = weight.offset.axes, {*sums.terms}
        self.dimensions = [
            _Dimension(
                index,
                extent,
                *(by_stride(index, index.axes & each) for each in ({*sums.axes} - shared, shared - terms, terms)),
            )
            for index, extent in zip(x.indices, x.buffer.shape, strict=True)
            if index.terms or extent > 1
        ]
        used = [each for dimension in self.dimensions for each in dimension.index.axes]
        self.members = [each for each in sums.axes if each not in used]
        if len(used) > len({*used}) or not terms <= {*used} or not {*self.members} <= shared:
            raise Declined("an axis walks its image twice, or not at all")

    def match(self) -> Match:
        """The reading that gives the output's own order, if there is one."""
        found = []
        for reading in self._readings():
            with contextlib.suppress(Declined):
                found.append(self._as(*reading))
        if not found:
            raise Declined("its image is not a batch, channels and up to three padded axes")
        return next((each for each in found if each.writes == (self.sums.output,)), found[0])

    def _readings(self) -> Iterator[tuple[str, Sequence[_Dimension], _Dimension, Sequence[_Dimension]]]:
        """A layout, and the dimensions that are then the batch, the channels and the window's."""
        every, single = self.dimensions, _Dimension(Index(), 1, (), (), ())
        first = next(number for number, each in enumerate(every) if each.pixels or each.terms or each.groups)
        for start in range(len(every) - 1, first - 1, -1):
            yield "nchw", every[:start], every[start], every[start + 1 :]
            yield "nhwc", every[:start], every[-1], every[start:-1]
            for layout in ("nchw", "nhwc"):
                yield layout, every[:start], single, every[start:]

    def _as(
        self, layout: str, batch: Sequence[_Dimension], channels: _Dimension, window: Sequence[_Dimension]
    ) -> Match:
        plain = all(each.is_whole and not (each.groups or each.terms) for each in batch)
        if not (plain and channels.is_whole and not channels.pixels and 0 < len(window) <= _MOST_AXES):
            raise Declined("it is not in this layout")
        if not all(any(axes_of(each) <= axis.index.axes for axis in window) for each in self.conditions):
            raise Declined("it masks more than its padding")
        axes = list(map(self._window_axis, window))
        images, outputs = [each for axis in batch for each in axis.pixels], [*channels.groups, *self.members]
        pixels = [()] * (2 - len(window)) + [each.pixels for each in window]
        groups = [images, outputs, *pixels] if layout == "nchw" else [images, *pixels, outputs]
        operands, weight, taps = Operands(self.sums), self.weight, [each for axis in window for each in axis.terms]
        operands.reads += [self.x.buffer, weight.buffer]
        sides = [side(weight.offset, each) for each in (outputs, channels.terms, taps)]
        work = Conv.of(
            axes,
            n=size(images),
            ic=channels.extent,
            oc=size(outputs),
            groups=size(channels.groups),
            layout=layout,
            dtype=self.x.dtype,
            out_dtype=self.sums.output.dtype,
            zero_point=self.zero_point,
            weight=Operand("weight", (weight.buffer.size,), weight.dtype, weight.buffer.constant),
            weight_order=MatrixLayout(sides[0], sides[1], sides[2], weight.offset.constant),
            tail=operands.epilogue(groups),
        )
        return operands.match(work, [each for group in groups for each in group])

    def _window_axis(self, dimension: _Dimension) -> WindowAxis:
        index = dimension.index
        moves, taps = side(index, dimension.pixels), side(index, dimension.terms)
        (out, stride), (kernel, dilation) = moves[0], taps[0]
        after = max(0, index.bounds[1] + 1 - dimension.extent)
        axis = WindowAxis(dimension.extent, out, kernel, stride, dilation, -index.constant, after)
        if dimension.groups or len(moves) + len(taps) > 2 or stride < 1 or axis.before < 0:
            raise Declined("its window does not slide evenly")
        if out == 1:
            axis = axis._replace(stride=axis.padded)
        if (axis.padded - axis.span) // axis.stride + 1 != out:
            raise Declined("its window stops before the image does")
        self._require_padding(dimension)
        return axis

    def _require_padding(self, dimension: _Dimension) -> None:
        """The conditions on this dimension hold exactly where its index is in the image."""
        axes: list[Position] = [*dimension.pixels, *dimension.terms]
        grid = np.indices([each.extent for each in axes], sparse=True)
        values = {each.name: along for each, along in zip(axes, grid, strict=True)}
        place, shown = evaluate(dimension.index.expression, values), np.array(True)
        for each in self.conditions:
            shown = shown & evaluate(each, values) if axes_of(each) <= {*axes} else shown
        if np.any(shown != ((place >= 0) & (place < dimension.extent))):
            raise Declined("it masks more than its padding")


def _padded(value: Expression, fill: int) -> tuple[Access, list[Expression]]:
    """A read, and the conditions on positions that must all hold for it to be made. Otherwise the value is `fill`."""
    value = bare(value)
    if isinstance(value, Access):
        return value, []
    if isinstance(value, Apply) and value.op == "where" and not accesses(value.operands[0]):
        condition, *branches = value.operands
        for holds, (chosen, other) in ((True, branches), (False, branches[::-1])):
            if isinstance(other, Constant) and other.value == fill:
                access, conditions = _padded(chosen, fill)
                return access, [*_conjuncts(condition, holds), *conditions]
    raise Declined("its image is computed")


def _conjuncts(condition: Expression, holds: bool) -> list[Expression]:
    if isinstance(condition, Apply) and condition.op == "not":
        return _conjuncts(condition.operands[0], not holds)
    if isinstance(condition, Apply) and condition.op == ("and" if holds else "or"):
        return [each for operand in condition.operands for each in _conjuncts(operand, holds)]
    return [condition if holds else apply("not", condition)]
