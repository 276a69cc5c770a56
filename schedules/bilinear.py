"""Where a deformable convolution samples its image, on any target."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from tilescout.ir.builder import Builder, Condition, Index
from tilescout.ir.emitter import Value
from tilescout.ir.vectors import constant, convert
from tilescout.ops.deformable import DeformableConv


class Corner(NamedTuple):
    # In the image. It may be read only if the corner is inside.
    offset: Index
    weight: Value
    inside: Condition


def position_of(writer: Builder, work: DeformableConv, pixel: Index) -> list[Index]:
    """An output pixel's image, row and column."""
    return writer.unflatten(pixel, work.images, *work.out_size)


def corners(
    writer: Builder,
    work: DeformableConv,
    array: Callable[[str], Any],
    position: Sequence[Index],
    group: Index,
    term: Index,
) -> list[Corner]:
    """The four values whose weighted sum is one term of a pixel's sums. Those of the rest of its run follow each."""
    let, (image, *place), (height, width) = writer.let, position, work.size
    *tap, within = writer.unflatten(term, *work.kernel, work.channels // work.groups)
    channel = let("channel", group * (work.channels // work.groups) + within)
    offset_group = writer.unflatten(channel, work.offset_groups, work.channels // work.offset_groups)[0]
    pixel = (image * work.out_size[0] + place[0]) * work.out_size[1] + place[1]
    point = let("point", (pixel * work.offset_groups + offset_group) * work.taps + tap[0] * work.kernel[1] + tap[1])
    sides = []
    for axis, size in enumerate(work.size):
        plain = work.source(axis, place[axis], tap[axis])
        moved = let("moved", convert(constant(plain), "float32") + array("offsets").load(2 * point + axis))
        # Anywhere further out is as empty, and so is a NaN.
        near = let("near", tirx.Select(moved > -2.0, tirx.min(moved, constant(size + 1.0)), constant(-2.0)))
        whole = let("whole", convert(near + 2.0, writer.index_type) - 2)
        part = let("part", near - convert(whole, "float32"))
        sides.append([(whole, 1.0 - part), (whole + 1, part)])
    factor = let("mask", array("mask").load(point)) if work.masked else 1.0
    return [
        Corner(
            let("corner", ((image * height + y) * width + x) * work.channels + channel),
            let("weight", down * across * factor),
            let("inside", tirx.all(y >= 0, y < height, x >= 0, x < width)),
        )
        for (y, down), (x, across) in itertools.product(*sides)
    ]
