"""The converter for DeformConv."""

import numpy as np

from tilescout.graph.algebra import apply, cast, channels_first, channels_last, padded, reshape, transpose
from tilescout.graph.extents import require_equal_ranges
from tilescout.graph.kernels import kernel
from tilescout.graph.onnx.converters.products import Window
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOATS
from tilescout.ops.deformable import DeformableConv
from tilescout.ops.layers import PANEL


@converts("DeformConv")
def _deformable_conv(node: Node) -> Tensor:
    if node[0].dtype not in FLOATS or node[0].rank != 4 or node[0].empty:
        raise ValueError(f"images of {node[0].dtype}{list(node[0].shape)} are unsupported")
    x, weight, offsets, bias, mask = (node[number] and cast(node[number], "float32") for number in range(5))
    work = _workload(node, x, weight)
    points = work.offset_groups * work.taps
    for name, given, channels in (("offsets", offsets, 2 * points), ("mask", mask, points)):
        if given is not None and given.shape != (shape := (work.images, channels, *work.out_size)):
            require_equal_ranges(given.shape, shape)
            raise ValueError(f"the shape of its {name} is {given.shape}, and should be {shape}")
    columns = padded(reshape(weight, (work.groups, work.columns, work.terms)), 1, work.panels * PANEL)
    panels = transpose(reshape(columns, (work.groups, work.panels, PANEL, weight.shape[1], work.taps)), (0, 1, 4, 3, 2))
    images = {name: channels_last(each) for name, each in (("x", x), ("offsets", offsets), ("mask", mask)) if each}
    result = kernel(work, (work.images, *work.out_size, work.out_channels), weights=panels, **images)
    return channels_first(cast(result if bias is None else apply("add", result, bias), node[0].dtype))


def _workload(node: Node, x: Tensor, weight: Tensor) -> DeformableConv:
    window, (images, channels) = Window.of(node, weight.shape[2:]), x.shape[:2]
    groups, offset_groups = node.get("group", 1), node.get("offset_group", 1)
    if (
        weight.shape[1] * groups != channels
        or weight.shape[0] % groups
        or offset_groups < 1
        or channels % offset_groups
    ):
        raise ValueError(f"its groups do not suit {channels} channels and weights of shape {weight.shape}")
    out_size = (np.add(window.size, window.before) + window.after - window.span) // window.stride + 1
    return DeformableConv(
        images=images,
        channels=channels,
        out_channels=weight.shape[0],
        groups=groups,
        offset_groups=offset_groups,
        masked=node[4] is not None,
        size=window.size,
        out_size=tuple(out_size.tolist()),
        kernel=window.kernel,
        stride=window.stride,
        dilation=window.dilation,
        pad_before=window.before,
        dtype="float32",
    )
