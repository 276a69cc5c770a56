"""Converters for matmuls and convolutions. Images are channels-last inside them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, channels_first, channels_last
from tilescout.graph.kernels import kernel, matmul, with_vectors
from tilescout.graph.onnx.node import Node, converts, require
from tilescout.graph.tensor import Shape, Tensor, filled, is_ranged
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import SizeError
from tilescout.ops import Conv2d, Conv2dTranspose


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    require(node[0].dtype in FLOATS)
    return with_vectors(matmul, node[0], node[1])


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    require(node[0].dtype in FLOATS)
    a, b = (
        algebra.swap_last(x) if node.get(flag) and x.rank > 1 else x
        for x, flag in ((node[0], "transA"), (node[1], "transB"))
    )
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    # A product of halves may overflow until it is scaled.
    working = a.dtype if alpha == 1 else "float32"
    result = apply("multiply", with_vectors(functools.partial(matmul, out_dtype=working), a, b), alpha)
    if node[2] is not None and beta:
        result = apply("add", result, apply("multiply", cast(node[2], working), beta))
    return cast(result, a.dtype)


@dataclass(frozen=True)
class Window:
    """How a kernel slides, with an entry for each axis of the image."""

    size: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @classmethod
    def of(cls, node: Node, kernel: Shape) -> "Window":
        size = node[0].shape[2:]
        if is_ranged(size):
            raise SizeError("only the number of images may be read at call time, and not their size")
        count = len(size)
        stride, dilation = (tuple(node.get(name) or (1,) * count) for name in ("strides", "dilations"))
        pads = tuple(node.get("pads") or (0,) * 2 * count)
        if {len(kernel), len(stride), len(dilation), len(pads) / 2} != {count} or min(kernel + stride + dilation) < 1:
            raise ValueError(f"its kernel, strides, dilations or pads do not suit an image of shape {size}")
        window = cls(size, kernel, stride, dilation, pads[:count], pads[count:])
        if node.get("auto_pad", "").startswith("SAME"):
            reach = (np.array(size) - 1) // stride * stride + window.span
            return window.padded_by(np.maximum(reach - size, 0), node.get("auto_pad"))
        return window

    @property
    def span(self) -> np.ndarray:
        return (np.array(self.kernel) - 1) * self.dilation + 1

    def padded_by(self, total: np.ndarray, rule: str) -> "Window":
        before = total // 2 if rule == "SAME_UPPER" else total - total // 2
        sides = (tuple(side.tolist()) for side in (before, total - before))
        return Window(self.size, self.kernel, self.stride, self.dilation, *sides)

    def fields(self) -> dict[str, Any]:
        """For a workload, in which a sequence is an image of one row."""
        height, width = _plane(self.size, 1)
        sliding = {name: _plane(getattr(self, name), 1) for name in ("kernel", "stride", "dilation")}
        pad = (*_plane(self.before, 0), *_plane(self.after, 0))
        return {"h": height, "w": width, **sliding, "pad": pad, "layout": "nhwc"}


def _plane(values: Any, filler: int) -> Shape:
    return (filler, *map(int, values))[-2:]


def convolution(node: Node, weight_shape: Shape) -> functools.partial[Tensor]:
    """The node's product of a channels-last image and weights."""
    fields = Window.of(node, weight_shape[2:]).fields()
    return functools.partial(convolve, Conv2d, groups=node.get("group", 1), oc=weight_shape[0], **fields)


def convolve(op: Any, x: Tensor, weight: Tensor, **fields: Any) -> Tensor:
    work = op.create({"n": 1 if x.shape[0] == 0 else x.shape[0], "ic": x.shape[-1], "dtype": x.dtype, **fields})
    shape = (x.shape[0], *(work.out_h, work.out_w)[4 - x.rank :], work.oc)
    return filled(shape, 0, work.out_dtype) if x.empty else kernel(work, shape, x=x, weight=weight)


@converts("Conv")
def _conv(node: Node) -> Tensor:
    require(node[0].dtype in FLOATS and node[0].rank in (3, 4))
    return _biased(convolution(node, node[1].shape)(channels_last(node[0]), node[1]), node[2])


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, weight, groups = node[0], node[1], node.get("group", 1)
    require(x.dtype in FLOATS and x.rank in (3, 4))
    window = Window.of(node, weight.shape[2:])
    extra = np.array(node.get("output_padding", [0] * (x.rank - 2)))
    if node.get("output_shape") or node.get("auto_pad", "").startswith("SAME"):
        wanted = np.array(node.get("output_shape") or np.array(window.size) * window.stride)[2 - x.rank :]
        surplus = (np.array(window.size) - 1) * window.stride + window.span + extra - wanted
        window, extra = window.padded_by(np.maximum(surplus, 0), node.get("auto_pad")), extra - np.minimum(surplus, 0)
    fields = window.fields() | {"groups": groups, "oc": weight.shape[1] * groups, "output_pad": _plane(extra, 0)}
    return _biased(convolve(Conv2dTranspose, channels_last(x), weight, **fields), node[2])


def _biased(image: Tensor, bias: Tensor | None) -> Tensor:
    return channels_first(image if bias is None else apply("add", image, bias))
