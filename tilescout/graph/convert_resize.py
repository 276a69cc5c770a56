"""Resize, one axis at a time, as weighted gathers. Relax's differs from ONNX's when a scaled size is not whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilescout.graph.algebra import along, apply, cast
from tilescout.graph.convert_shapes import gather
from tilescout.graph.node import Node, axis_of, converts
from tilescout.graph.tensor import Tensor, constant

# Where output pixel x lies in the input, from the scale and the two sizes.
_PLACES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if new > 1 else 0 * x,
    "half_pixel_symmetric": lambda x, scale, old, new: (old - new / scale) / 2 + (x + 0.5) / scale - 0.5,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(1, new - 1),
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, early = node[0], node.op == "Upsample" or node.opset < 11
    rule = node.get("coordinate_transformation_mode", "asymmetric" if early else "half_pixel")
    if rule not in _PLACES or node.get("antialias") or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise ValueError("antialiasing, cropping and keeping the aspect ratio are unsupported")
    axes = [axis_of(axis, x.rank) for axis in node.get("axes", range(x.rank))]
    sizes = None if early else node.numbers(3)
    scales = [new / x.shape[axis] for axis, new in zip(axes, sizes, strict=True)] if sizes else None
    for number, (axis, scale) in enumerate(zip(axes, scales or node.numbers(1 if early else 2, "scales"), strict=True)):
        if scale == 1:
            continue
        old = x.shape[axis]
        new = sizes[number] if sizes else math.floor(np.float32(old) * np.float32(scale))
        # In float32, as the scale was stored: in float64, 3 / 0.6 would fall just short of pixel 5.
        places = _PLACES[rule](np.arange(new, dtype=np.float32), scale, old, new)
        if node.get("mode", "nearest") == "nearest":
            rounding = _ROUNDINGS[node.get("nearest_mode", "floor" if early else "round_prefer_floor")]
            x = gather(x, constant(np.clip(rounding(places), 0, old - 1), "int64"), axis)
        else:
            x = _interpolate(node, cast(x, "float64" if x.dtype == "float64" else "float32"), axis, places)
    return cast(x, node[0].dtype)


def _interpolate(node: Node, x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    cubic, last = node.get("mode") == "cubic", x.shape[axis] - 1
    taps = np.floor(places) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    gap, a = np.abs(taps - places), node.get("cubic_coeff_a", -0.75)
    weights = 1 - gap
    if cubic:
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
    if node.get("exclude_outside"):
        weights *= (taps >= 0) & (taps <= last)
        weights /= weights.sum(axis=0)
    picked = (gather(x, constant(np.clip(tap, 0, last), "int64"), axis) for tap in taps)
    factors = (along(constant(weight, x.dtype), axis, x.rank) for weight in weights)
    return functools.reduce(functools.partial(apply, "add"), map(functools.partial(apply, "multiply"), picked, factors))
