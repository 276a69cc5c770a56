"""Converters for pooling. Images are channels-last inside them."""

import math

import numpy as np

from tilescout.graph.algebra import apply, cast, channels_first, channels_last, reshape, widened
from tilescout.graph.kernels import computed_by
from tilescout.graph.onnx.converters.products import Window
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import Shape, Tensor, constant, filled
from tilescout.ir.dtypes import is_integer
from tilescout.ops import pooling


@converts("MaxPool", "AveragePool", "LpPool")
def _pool(node: Node) -> Tensor:
    if any(node.wanted[1:]):
        raise ValueError("its output of indices is unsupported")
    x, window = node[0], Window.of(node, tuple(node.get("kernel_shape")))
    if min(window.before + window.after) < 0:
        raise ValueError("its pads must not be negative")
    out_size = _out_size(window, node.get("ceil_mode"))
    if min(out_size) < 1:
        raise ValueError(f"its window is larger than the padded image of shape {window.size}")
    image = cast(channels_last(x), "float64" if x.dtype == "float64" else "float32")
    if node.op == "MaxPool":
        result = _pooled("max", image, window, out_size)
        if is_integer(x.dtype) and not _taps_inside(window, out_size, False).data.all():
            # A window of nothing but padding gives -inf.
            result = apply("maximum", result, np.iinfo(x.dtype).min)
    elif node.op == "AveragePool":
        counts = _taps_inside(window, out_size, node.get("count_include_pad"))
        overhangs = out_size != _out_size(window, False)
        if x.rank > 4 and overhangs and node.get("count_include_pad"):
            raise ValueError("ONNX's tests and its runtime disagree on a 3-D window that hangs over the padding")
        result = apply("divide", _pooled("sum", image, window, out_size), cast(counts, image.dtype))
    else:
        # A power of a float32 may not fit in one.
        order = node.get("p", 2)
        powers = apply("power", apply("abs", image if order == 1 else cast(image, "float64")), order)
        result = apply("power", _pooled("sum", powers, window, out_size), 1 / order)
    return channels_first(cast(result, x.dtype))


@converts("LRN")
def _local_response_normalization(node: Node) -> Tensor:
    x, size = widened(node[0]), node.get("size")
    if size < 1 or x.rank < 2:
        raise ValueError("it needs a positive size, and an input with channels")
    if x.empty:
        return node[0]
    channels = x.shape[1:2]
    window = Window(channels, (size,), (1,), (1,), ((size - 1) // 2,), (size // 2,))
    squares = reshape(apply("multiply", x, x), (*x.shape[:2], math.prod(x.shape[2:])))
    sums = reshape(_pooled("sum", squares, window, channels), x.shape)
    base = apply("add", apply("multiply", sums, node.get("alpha", 1e-4) / size), node.get("bias", 1.0))
    return cast(apply("divide", x, apply("power", base, node.get("beta", 0.75))), node[0].dtype)


def _out_size(window: Window, ceiling: bool) -> Shape:
    size, stride = np.array(window.size), np.array(window.stride)
    room = size + window.before + window.after - window.span
    out_size = room // stride + 1
    if ceiling:
        # A last window may hang over the end, but must start inside the image or the padding before it.
        out_size += (room % stride > 0) & (out_size * stride < size + window.before)
    return tuple(out_size.tolist())


def _pooled(kind: str, image: Tensor, window: Window, out_size: Shape) -> Tensor:
    """Two axes at a time, from the last. Those before them count as images, and those after as channels."""
    for end in range(len(out_size), 0, -2):
        start = max(0, end - 2)
        sliding = (window.size, out_size, window.kernel, window.stride, window.dilation)
        size, pooled_size, kernel, stride, dilation = ((1, *each[start:end])[-2:] for each in sliding)
        outer, inner, before = image.shape[: start + 1], image.shape[end + 1 :], (0, *window.before[start:end])[-2:]
        work = pooling.Pool(
            kind=kind,
            images=math.prod(outer),
            channels=math.prod(inner),
            size=size,
            out_size=pooled_size,
            kernel=kernel,
            stride=stride,
            dilation=dilation,
            pad_before=before,
            dtype=image.dtype,
        )
        image = computed_by(work, (*outer, *out_size[start:end], *inner), image)
    return image


def _taps_inside(window: Window, out_size: Shape, padding_counts: bool) -> Tensor:
    """The number of pixels that each window averages."""
    counts = filled((), 1, "float32")
    for axis, size in enumerate(window.size):
        taps = np.arange(window.kernel[axis]) * window.dilation[axis] - window.before[axis]
        pixels = np.arange(out_size[axis])[:, None] * window.stride[axis] + taps
        inside = pixels < size + window.after[axis] if padding_counts else (pixels >= 0) & (pixels < size)
        counts = constant(np.multiply.outer(counts.data, inside.sum(axis=1)), "float32")
    return reshape(counts, (*counts.shape, 1))
