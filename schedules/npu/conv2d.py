"""Convolution as a matmul of pixels by output channels for each group: through a column matrix, or directly."""

import math
from typing import Any, Generic, TypeVar

from tvm import tirx

from tilescout.intrinsics.npu import unit_type
from tilescout.ops import Conv2d
from tilescout.ops.conv2d import Convolution
from tilescout.schedules.npu.contraction import ContractionFamily
from tilescout.schedules.npu.family import beyond_one_block
from tilescout.schedules.npu.plan import up
from tilescout.schedules.npu.stages import Shape, Stages, View, compute, replace_loads
from tilescout.space import Knobs, register
from tilescout.targets.npu import Npu
from tilescout.targets.npu_keys import ELEMENT_BYTES

ConvolutionT = TypeVar("ConvolutionT", bound=Convolution)


class ConvolutionFamily(ContractionFamily[ConvolutionT], Generic[ConvolutionT]):
    """The unit's rows are output pixels, and its terms run over blocks of channels, taps, and a block's channels."""

    def view(self, work: ConvolutionT, target: Npu) -> View:
        lanes, (rows, columns) = _lanes(work, target), work.kernel

        def channel(term: Any) -> Any:
            return term // (lanes * rows * columns) * lanes + term % lanes

        def place(group: Any, pixel: Any, out_channel: Any, term: Any) -> tuple[Any, ...]:
            tap = term // lanes // columns % rows, term // lanes % columns
            return *_output_place(work, group, pixel, out_channel), channel(term), *tap

        shape = _shape(work, up(work.group_ic, lanes) * lanes * rows * columns)
        return View(shape, place, (lambda term: channel(term) < work.group_ic) if work.group_ic % lanes else None)

    def sample(self, work: ConvolutionT, target: Npu, knobs: Knobs) -> ConvolutionT:
        unit, groups = target.unit(unit_type(work)), min(work.groups, 2)
        side = math.isqrt(knobs["m_block"] * unit.m) + 1
        h, w = (
            min(size, side * stride + span + max(work.pad))
            for size, stride, span in zip((work.h, work.w), work.stride, work.span, strict=True)
        )
        ic = beyond_one_block(work.group_ic, up(knobs["k_block"], math.prod(work.kernel)) * unit.k)
        oc = beyond_one_block(work.group_oc, knobs["n_block"] * unit.n)
        return work.replace(n=min(work.n, 2), h=h, w=w, ic=groups * ic, oc=groups * oc, groups=groups)


@register
class Direct(ConvolutionFamily[Conv2d]):
    """The reader gathers each tap from an image in NC1HWC0, where C0 is the unit's k. No column matrix exists."""

    name = algo = "direct"
    op = "conv2d"
    layout = "nc1hwc0"

    def stages(self, work: Conv2d, target: Npu) -> Stages:
        stages, lanes = Stages(work), _lanes(work, target)
        padded, convolve = stages.pop("padded", None), stages[work.op]
        activation = convolve.value.b.a
        image = (activation.a if work.zero_point else activation).value.source

        def element(n: Any, block: Any, row: Any, column: Any, lane: Any) -> Any:
            place = work.in_layout(n, block * lanes + lane, row, column)
            value = padded.at(place, padded.value) if padded else image[place]
            inside = block * lanes + lane < work.ic
            return tirx.if_then_else(inside, value, tirx.const(0, work.dtype)) if work.ic % lanes else value

        def read(place: list[Any]) -> Any:
            n, channel, row, column = place if work.layout == "nchw" else (place[0], place[3], *place[1:3])
            return blocked.buffer[n, channel // lanes, row, column, channel % lanes]

        blocked = compute("nc1hwc0", _blocked_shape(work, lanes), element)
        convolve.value = replace_loads(convolve.value, image, read)
        stages.replace(work.op, {"nc1hwc0": blocked, work.op: convolve})
        return stages

    def resident(self, work: Conv2d, target: Npu, knobs: Knobs) -> dict[str, float]:
        blocked = math.prod(_blocked_shape(work, _lanes(work, target))) * ELEMENT_BYTES[work.dtype]
        return super().resident(work, target, knobs) | ({"nc1hwc0": blocked} if knobs["input_in"] == "l1" else {})

    def priority(self, work: Conv2d, target: Npu) -> float:
        # With few channels most of each block of them is padding, and a 1x1 kernel's columns are the image itself.
        return 2 if 2 * work.group_ic > _lanes(work, target) and work.kernel != (1, 1) else 0.5


@register
class Im2col(ConvolutionFamily[Conv2d]):
    """A first pass writes the column matrix, whose terms are dense whatever the number of channels."""

    name = algo = "im2col"
    op = "conv2d"

    def view(self, work: Conv2d, target: Npu) -> View:
        return View(_shape(work, work.terms), lambda *place: (*_output_place(work, *place[:3]), place[3]))

    def stages(self, work: Conv2d, target: Npu) -> Stages:
        stages = Stages(work.replace(algo="im2col"))
        if "padded" in stages:
            stages.inline("padded", "columns")
        if work.kernel == (1, 1):
            stages.inline("columns", work.op)
        return stages


@register
class Gather(ConvolutionFamily[Convolution]):
    """Each output pixel gathers the taps that reach it. A stride leaves the other taps as zeros."""

    name = "gather"
    op = "conv2d_transpose"


def _lanes(work: Convolution, target: Npu) -> int:
    return target.unit(unit_type(work)).k


def _shape(work: Convolution, terms: int) -> Shape:
    return Shape(work.groups, work.n * work.out_h * work.out_w, work.group_oc, terms)


def _blocked_shape(work: Conv2d, lanes: int) -> tuple[int, ...]:
    return work.n, up(work.ic, lanes), *work.padded, lanes


def _output_place(work: Convolution, group: Any, pixel: Any, channel: Any) -> tuple[Any, ...]:
    row = pixel // work.out_w
    return work.in_layout(row // work.out_h, group * work.group_oc + channel, row % work.out_h, pixel % work.out_w)
