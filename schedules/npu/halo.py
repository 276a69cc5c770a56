"""Convolution on an image that is sharded over L1, where each core also holds the pixels around its share."""

import math
from typing import Any

from tvm import tirx

from tilescout.backends.npu.model.arrays import rounded_up, smaller
from tilescout.backends.npu.model.tasks import GridPass
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics import npu
from tilescout.ir.builder import ceil_div, round_up
from tilescout.ir.dtypes import TYPES
from tilescout.ops import Conv2d
from tilescout.schedules.npu.blocking import NpuBlocking
from tilescout.schedules.npu.contraction import grid_pass
from tilescout.schedules.npu.conv2d import ConvolutionFamily, gemm_shape, in_nchw, output_indices, take_image
from tilescout.schedules.npu.stages import GemmView, Stages, compute, replace_loads


@register
class NpuHaloConv(ConvolutionFamily[Conv2d]):
    """Each row of cores takes a run of output pixels. A first pass gives it the padded input's pixels under them, from
    DRAM or from its neighbours. Its readers then gather the kernel's rows from that shard.
    """

    name = "halo"
    algo = "direct"
    op = "conv2d"
    layout = "nhwc"

    def __init__(self, slices: int = 1, row_length: int | None = None) -> None:
        """A measured kernel may cut the channels into `slices`, and pad each of the kernel's rows to `row_length`."""
        self._slices, self._row_length = slices, row_length

    def knobs(self, work: Conv2d, target: Npu) -> Ranges:
        if work.kernel == (1, 1):
            raise ScheduleError("a 1x1 kernel has no halo.")
        return super().knobs(work, target) | {"edges": ["mask"], "k_split": [1]}

    def view(self, work: Conv2d, target: Npu) -> GemmView:
        """k runs over the slices, the kernel's rows, its columns and a slice's channels."""
        channels, (rows, columns) = ceil_div(work.group_ic, self._slices), work.kernel
        length = self._row_length or round_up(columns * channels, target.unit(npu.unit_type(work)).k)

        def channel(k: Any) -> Any:
            return k // (rows * length) * channels + k % length % channels

        def indices(group: Any, pixel: Any, out_channel: Any, k: Any) -> tuple[Any, ...]:
            tap = k // length % rows, k % length // channels
            return *output_indices(work, group, pixel, out_channel), channel(k), *tap

        def real(_: Any, k: Any) -> Any:
            return tirx.all(k % length < columns * channels, channel(k) < work.group_ic)

        shape = gemm_shape(work, self._slices * rows * length)
        return GemmView(shape, indices, real if shape.k > work.terms else None)

    def plans(self, work: Conv2d, target: Npu, knobs: Knobs) -> list[NpuBlocking]:
        return super().plans(work, target, knobs | {"gather": self.piece(work, target)})

    def piece(self, work: Conv2d, target: Npu) -> int:
        """The elements along k that one request brings: a row of the kernel, unless there are gaps in it."""
        length = self.view(work, target).shape.k // (self._slices * work.kernel[0])
        return length if work.dilation[1] == work.groups == 1 else ceil_div(length, work.kernel[1])

    def l1_bytes(self, work: Conv2d, plans: list[NpuBlocking]) -> int:
        return super().l1_bytes(work, plans) + rounded_up(_bytes(work, plans[0]) / math.prod(plans[0].cores))

    def stages(self, work: Conv2d, plan: NpuBlocking) -> Stages:
        stages, (height, width), share = Stages(work), work.padded, _share(plan)
        convolve, image, padded = take_image(stages, work)

        def flat(n: Any, row: Any, column: Any) -> Any:
            return (n * height + row) * width + column

        def start(shard: Any) -> Any:
            """The padded pixel under the first tap of a shard's first output."""
            n, _, row, column = in_nchw(work, list(output_indices(work, 0, shard * share, 0)))
            return flat(n, row * work.stride[0], column * work.stride[1])

        def element(shard: Any, offset: Any, channel: Any) -> Any:
            pixel = start(shard) + offset
            value = padded(pixel // (height * width), channel, pixel // width % height, pixel % width)
            return tirx.if_then_else(pixel < work.n * height * width, value, tirx.const(0, work.dtype))

        def read(indices: list[Any]) -> Any:
            n, channel, row, column = in_nchw(work, indices)
            _, _, out_row, out_column = in_nchw(work, convolve.indices)
            shard = ((n * work.out_h + out_row) * work.out_w + out_column) // share
            # The offset is never negative. Where shards are whole rows its terms cancel, and without the `max` TVM's
            # analysis of the region then divides by zero.
            return halo.buffer[shard, tirx.max(flat(n, row, column) - start(shard), 0), channel]

        halo = compute("halo", (plan.cores[1], _shard_pixels(work, plan), work.ic), element)
        convolve.value = replace_loads(convolve.value, image, read)
        stages.replace(work.op, {"halo": halo, work.op: convolve})
        return stages

    def layout_pass(self, work: Conv2d, plan: NpuBlocking, home: str) -> GridPass:
        size = _bytes(work, plan)
        in_place = size + smaller(size, work.inputs[0].bytes) * (home == "l1")
        return grid_pass(math.prod(plan.cores), {home: size}, {"l1": size}, in_place=in_place)

    def write_plan(
        self, work: Conv2d, plan: NpuBlocking, resident: list[str], fused: bool = True, bfp_out: bool = False
    ) -> Any:
        schedule = super().write_plan(work, plan, [*resident, "halo"], fused, bfp_out)
        schedule.annotate(schedule.get_sblock("halo"), npu.HALO, math.prod(plan.cores))
        return schedule


def _share(plan: NpuBlocking) -> int:
    """The output pixels of one shard."""
    return plan.waves[1] * plan.m_block * plan.unit.m


def _shard_pixels(work: Conv2d, plan: NpuBlocking) -> int:
    """The most padded pixels from a shard's first tap to its last."""
    (height, width), (down, across) = work.padded, work.stride
    steps = smaller(_share(plan), plan.shape.m) - 1
    # What the window skips at the end of a row, and at the end of an image.
    skipped = ceil_div(steps, work.out_w) * max(0, down * width - work.out_w * across)
    skipped += smaller(ceil_div(steps, work.out_pixels), work.n - 1) * max(0, height - work.out_h * down) * width
    return smaller(steps * across + skipped + (work.span[0] - 1) * width + work.span[1], work.n * height * width)


def _bytes(work: Conv2d, plan: NpuBlocking) -> float:
    """Of all shards. The cores of a row share one by channels."""
    return plan.cores[1] * _shard_pixels(work, plan) * work.ic * TYPES[work.dtype].bytes
