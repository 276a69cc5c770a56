"""Resize, one axis at a time, as weighted gathers. Relax's differs from ONNX's when a scaled size is not whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilescout.graph.algebra import along, apply, cast
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.node import Node, axis_of, converts
from tilescout.graph.tensor import Tensor, constant
from tilescout.graph.transposes import carried
from tilescout.ir.dtypes import FLOATS, TYPES, is_integer

# Where output pixel x lies in the input, from the two sizes and the scale, which is up / down. With whole numbers
# only the last division rounds, so a coordinate on a pixel, or halfway between two, is exact.
_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda x, up, down, old, new: x * down / up,
    "half_pixel": lambda x, up, down, old, new: (x + 0.5) * down / up - 0.5,
    "pytorch_half_pixel": lambda x, up, down, old, new: (x + 0.5) * down / up - 0.5 if new > 1 else 0 * x,
    "half_pixel_symmetric": lambda x, up, down, old, new: (old - new * down / up) / 2 + (x + 0.5) * down / up - 0.5,
    "tf_half_pixel_for_nn": lambda x, up, down, old, new: (x + 0.5) * down / up,
    "align_corners": lambda x, up, down, old, new: x * (old - 1) / max(1, new - 1),
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda coordinate: np.ceil(coordinate - 0.5),
    "round_prefer_ceil": lambda coordinate: np.floor(coordinate + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, early = carried(node[0]), node.op == "Upsample" or node.opset < 11
    rule = node.get("coordinate_transformation_mode", "asymmetric" if early else "half_pixel")
    if rule not in _TRANSFORMS or node.get("antialias") or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise ValueError("antialiasing, cropping and keeping the aspect ratio are unsupported")
    axes = [axis_of(axis, x.rank) for axis in node.get("axes", range(x.rank))]
    sizes = None if early else node.numbers(3)
    scales = sizes or node.numbers(1 if early else 2, "scales")
    nearest = node.get("mode", "nearest") == "nearest"
    # float32 does not hold every 32-bit integer.
    working = "float32" if x.dtype in FLOATS or (is_integer(x.dtype) and TYPES[x.dtype].bits <= 16) else "float64"
    for axis, up in zip(axes, scales, strict=True):
        old = x.shape[axis]
        new, down = (up, old) if sizes else (math.floor(np.float32(old) * np.float32(up)), 1)
        if up == down:
            continue
        # A scale is rounded already, and only float32 undoes that: in float64, 3 / 0.6 falls just short of pixel 5.
        pixels = np.arange(new, dtype=np.float32 if nearest and not sizes else np.float64)
        coordinates = _TRANSFORMS[rule](pixels, up, down, old, new)
        if nearest:
            # Before opset 11 the rounding was up for a smaller image, and down for a larger one.
            usual = "round_prefer_floor" if not early else "ceil" if up < down else "floor"
            rounding = _ROUNDINGS[node.get("nearest_mode", usual)]
            x = gather(x, constant(np.clip(rounding(coordinates), 0, old - 1), "int64"), axis)
        else:
            x = _interpolate(node, cast(x, working), axis, coordinates)
    return _saturated(x, node[0].dtype)


def _saturated(x: Tensor, dtype: str) -> Tensor:
    """An integer image is rounded, and stops at its type's limits where a cubic overshoots."""
    if x.dtype == dtype or not is_integer(dtype):
        return cast(x, dtype)
    lowest, highest = TYPES[dtype].limits
    # As a float, the greatest 64-bit integer rounds up and out of range.
    highest = highest if float(highest) == highest else math.nextafter(highest, 0)
    return cast(apply("minimum", apply("maximum", apply("round", x), lowest), highest), dtype)


def _interpolate(node: Node, x: Tensor, axis: int, coordinates: np.ndarray) -> Tensor:
    cubic, last = node.get("mode") == "cubic", x.shape[axis] - 1
    taps = np.floor(coordinates) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    gap, a = np.abs(taps - coordinates), node.get("cubic_coeff_a", -0.75)
    weights = 1 - gap
    if cubic:
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
    if node.get("exclude_outside"):
        weights *= (taps >= 0) & (taps <= last)
        weights /= weights.sum(axis=0)
    picked = (gather(x, constant(np.clip(tap, 0, last), "int64"), axis) for tap in taps)
    factors = (along(constant(weight, x.dtype), axis, x.rank) for weight in weights)
    return functools.reduce(functools.partial(apply, "add"), map(functools.partial(apply, "multiply"), picked, factors))
