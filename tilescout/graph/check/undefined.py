"""Results that cannot be checked: ONNX leaves them undefined, or both references get them wrong."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from tilescout.graph.check.reference import Arrays, is_float
from tilescout.graph.check.segments import Segment

_RESIZES = ("Resize", "Upsample")


def why_undefined(segment: Segment, constants: Collection[str], opset: int, wrong: np.ndarray) -> str | None:
    """Why correct runtimes may differ on the `wrong` elements, if they may."""
    values = segment.values
    for node in segment.nodes:
        inputs = [values[name] for name in node.input if name]
        varying = (values[name] for name in (*node.input, *node.output) if name and name not in constants)
        # Masks are made of -inf.
        if any(is_float(each) and not (each < np.inf).all() for each in varying):
            return "the sample inputs lead to NaN or infinity"
        if node.op_type in ("Div", "Mod") and not is_float(inputs[1]) and not inputs[1].all():
            return "the sample inputs lead to an integer division by zero"
        if node.op_type == "ReduceMean" and not is_float(inputs[0]) and not inputs[0].size:
            return "the mean of no integers is undefined"
        if node.op_type.startswith("Cast") and not _cast_in_range(inputs[0], values[node.output[0]].dtype):
            return "the sample inputs lead to a cast out of range"
        # ONNX Runtime refuses it, and before onnx 1.24 the evaluator wraps round.
        if node.op_type == "GatherElements" and not _indices_in_range(node, *inputs):
            return "the sample inputs lead to an index out of range"
        if fault := _fault_of_references(node, inputs, opset):
            return fault
        # A later node may spread the difference anywhere.
        if (edges := _at_pixel_edges(node, values)).any() and (
            node is not segment.nodes[-1] or not (wrong & ~edges).any()
        ):
            return "the references round the coordinate of a nearest pixel"
    return None


def interpolates(node: Any) -> bool:
    return node.op_type in _RESIZES and any(each.name == "mode" and each.s != b"nearest" for each in node.attribute)


def _fault_of_references(node: Any, inputs: list[np.ndarray], opset: int) -> str | None:
    """Where neither reference follows ONNX's specification."""
    attributes = {each.name: each for each in node.attribute}
    if any(is_float(each) and (each != each).any() for each in inputs):
        return "the references differ on a constant NaN"
    if node.op_type == "Pow" and not is_float(inputs[0]):
        return "the references round the powers of integers"
    if node.op_type == "ReduceMean" and _sum_is_inexact(inputs[0]):
        return "the references overflow or round a sum of large values"
    if opset < 9 and ({"broadcast", "axis"} <= {*attributes} or "spatial" in attributes or node.op_type == "PRelu"):
        return f"the references do not broadcast as opset {opset} does"
    return None


def _sum_is_inexact(values: np.ndarray) -> bool:
    """Whether floats can add up to infinity even in float64, or integers to more than it holds exactly."""
    with np.errstate(over="ignore"):
        total = np.abs(values.astype(np.float64)).sum()
        return bool(np.isinf(total) if is_float(values) else total >= 2**53)


def _at_pixel_edges(node: Any, values: Arrays) -> np.ndarray:
    """The results of a nearest Resize that lie within a rounding of the edge between two pixels."""
    edges = np.zeros((), bool)
    attributes = {each.name: each for each in node.attribute}
    if node.op_type not in _RESIZES or interpolates(node):
        return edges
    before, after = values[node.input[0]].shape, values[node.output[0]].shape
    axes = attributes["axes"].ints if "axes" in attributes else range(len(before))
    given = attributes["scales"].floats if "scales" in attributes else values[[*filter(None, node.input)][-1]]
    rule = attributes.get("coordinate_transformation_mode")
    for axis, number in zip(axes, given, strict=True):
        old, new, pixels = before[axis], after[axis], np.arange(after[axis])
        step = old / max(1, new) if any(node.input[3:]) else 1 / float(number)
        if rule and rule.s == b"align_corners":
            step = (old - 1) / max(1, new - 1)
        # Powers of two are exact.
        if math.frexp(step)[0] != 0.5:
            centring = (old - new * step) / 2 if rule and rule.s == b"half_pixel_symmetric" else 0
            # From a pixel's corner or its middle, to a pixel's corner or its middle.
            coordinates = 2 * (np.add.outer([0, 0.5], pixels) * step + centring)
            near = np.isclose(coordinates, np.rint(coordinates), rtol=1e-6).any(axis=0)
            edges = edges | near.reshape(-1, *[1] * (len(after) - 1 - axis % len(after)))
    return edges


def _indices_in_range(node: Any, data: np.ndarray, indices: np.ndarray) -> bool:
    extent = data.shape[next((each.i for each in node.attribute if each.name == "axis"), 0)]
    return bool(((indices >= -extent) & (indices < extent)).all())


def _cast_in_range(values: np.ndarray, dtype: np.dtype) -> bool:
    if not is_float(values) or dtype.kind not in "iu":
        return True
    wide, limits = np.trunc(values.astype(np.float64)), np.iinfo(dtype)
    return bool(((wide >= limits.min) & (wide < limits.max + 1)).all())
