"""Tell a wrong value from a rounded one.

Most layers agree with the reference to a few digits less than their type has. Where one does not, the reference is run
again on operands that are moved by a few roundings. A difference no larger than that causes is the segment's own doing:
a value at the edge between two steps of a quantiser, a sum that cancels, or a sharp softmax.
"""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilescout.graph.check.reference import Arrays, NoReference, Reference, is_float
from tilescout.graph.check.segments import Run, Segment
from tilescout.ir.dtypes import TYPES


class _Precision(NamedTuple):
    # The share of its size that a value may be off by.
    tolerance: float
    # The share of its size by which an operand is moved.
    jitter: float
    # Below this size the type loses digits, or a kernel flushes to zero.
    smallest: float

    def allowed(self, expected: np.ndarray) -> np.ndarray:
        """A typical size is added to each element's, since a sum rounds by the size of its terms."""
        if not is_float(expected):
            return np.zeros(())
        sizes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
        ordinary = sizes[(sizes > 0) & (sizes < _FILL)]
        return self.tolerance * (sizes + (ordinary.mean() if ordinary.size else 0) + self.smallest)


_PRECISIONS = {name: _Precision(*each.precision) for name, each in TYPES.items() if each.precision}
_PIECE = 1 << 20
_TRIALS = 4
# A few trials see only part of what rounding can do.
_MARGIN = 8
# From here on a value is usually a mask's fill, which says nothing of the size of its neighbours.
_FILL = 1e4
# Their error is a share of 1, however small the result.
_SATURATING = (
    *("Gelu", "FastGelu", "BiasGelu", "Erf", "Tanh", "Sigmoid", "Sin", "Cos"),
    *("Softplus", "Mish", "LogSoftmax", "Elu", "Selu", "Celu"),
)


@dataclass(frozen=True)
class Comparator:
    reference: Reference
    segment: Segment
    # The names of the tensors that do not depend on the inputs.
    constants: Collection[str]
    # Those in the segment, in the model as written and as compiled.
    dtypes: Collection[str]

    def wrong(self, actual: np.ndarray) -> np.ndarray:
        """The elements that rounding does not explain. Where a reference has NaN, anything goes."""
        expected = self.segment.values[self.segment.name]
        if self._close(actual.reshape(-1), expected.reshape(-1)):
            return np.zeros((), bool)
        error, allowed = _distance(actual, expected), self._precision.allowed(expected)
        wrong = (error > allowed) & (expected == expected)
        if not wrong.any() or self._only_ties(error):
            return np.zeros((), bool)
        with contextlib.suppress(NoReference):
            wrong = self._beyond_spread(wrong, error, allowed)
        # ONNX Runtime has faults and long float32 sums of its own.
        with contextlib.suppress(NoReference):
            if wrong.any() and (second := self.segment.rerun(self.reference.run_precisely)).shape == actual.shape:
                wrong = wrong & (_distance(actual, second) > self._precision.allowed(second)) & (second == second)
        return wrong

    def undefined(self, wrong: np.ndarray) -> str | None:
        """Why correct runtimes may differ on the `wrong` elements, if they may."""
        values = self.segment.values
        for node in self.segment.nodes:
            inputs = [values[name] for name in node.input if name]
            varying = (values[name] for name in (*node.input, *node.output) if name and name not in self.constants)
            # Masks are made of -inf.
            if any(is_float(each) and not (each < np.inf).all() for each in varying):
                return "the sample inputs lead to NaN or infinity"
            if node.op_type in ("Div", "Mod") and not is_float(inputs[1]) and not inputs[1].all():
                return "the sample inputs lead to an integer division by zero"
            if node.op_type == "ReduceMean" and not is_float(inputs[0]) and not inputs[0].size:
                return "the mean of no integers is undefined"
            if node.op_type.startswith("Cast") and not _fits(inputs[0], values[node.output[0]].dtype):
                return "the sample inputs lead to a cast out of range"
            if fault := _fault_of_references(node, inputs, self.reference.file.opsets.get("", 1)):
                return fault
            # A later node may spread the difference anywhere.
            if (edges := _at_pixel_edges(node, values)).any() and (
                node is not self.segment.nodes[-1] or not (wrong & ~edges).any()
            ):
                return "the references round the place of a nearest pixel"
        return None

    @property
    def _precision(self) -> _Precision:
        """That of the coarsest float in the segment."""
        floats = ["float32", *(name for name in _PRECISIONS if name in self.dtypes)]
        return _PRECISIONS[max(floats, key=lambda name: TYPES[name].epsilon)]

    def _close(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """The usual case, a piece at a time, so that it takes little memory."""
        pieces = ((actual[at : at + _PIECE], expected[at : at + _PIECE]) for at in range(0, actual.size, _PIECE))
        return all(np.array_equal(x, y) or (_distance(x, y) <= self._precision.allowed(y)).all() for x, y in pieces)

    def _only_ties(self, error: np.ndarray) -> bool:
        """A quantiser's results are one step apart wherever a value lies halfway."""
        if is_float(self.segment.values[self.segment.name]) or error.max() > 1:
            return False
        # ONNX Runtime truncates an interpolated integer, and ONNX's evaluator rounds it.
        if any(node.op_type in ("Resize", "Upsample") for node in self.segment.nodes):
            return True
        return any(map(_quantises, self.segment.nodes)) and bool(np.count_nonzero(error) <= error.size // 200)

    def _beyond_spread(self, wrong: np.ndarray, error: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        expected, spread = self.segment.values[self.segment.name], np.zeros(error.shape)
        for seed in range(_TRIALS):
            # Both ways, so that a value at an edge crosses it in one of them.
            for sign in (1, -1):
                if (moved := self.segment.rerun(self._jittered(seed, sign))).shape == expected.shape:
                    spread = np.maximum(spread, _distance(moved, expected))
            if not (wrong := wrong & (error > allowed + _MARGIN * spread)).any():
                return wrong
        # Where many values lie at an edge, the trials miss a few of them.
        steps = spread[(spread > allowed) & np.isfinite(spread)]
        few = np.count_nonzero(wrong) <= steps.size // 20 and error[wrong].max() <= 2 * steps.max()
        return np.zeros((), bool) if few else wrong

    def _jittered(self, seed: int, sign: int) -> Run:
        generator, share = np.random.default_rng(seed), sign * self._precision.jitter

        def moved(array: np.ndarray, absolute: bool = False) -> np.ndarray:
            if not is_float(array):
                return array
            wide = array.astype(np.float64)
            # Small whole numbers are exact, as in a mask, and a large fill absorbs whatever is added to it.
            exact = (wide == np.rint(wide)) & (np.abs(wide) <= 256) & (not absolute) | (np.abs(wide) >= 1e8)
            noise = (
                share
                * generator.uniform(-1, 1, wide.shape)
                * (1 if absolute else np.abs(wide) + self._precision.smallest)
            )
            return np.where(exact, wide, wide + noise).astype(array.dtype)

        def run(node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
            # Constants may decide shapes. A quantised operator has no other floats to move.
            kept = () if _quantises(node) else self.constants
            with np.errstate(all="ignore"):
                results = self.reference.run(node, {name: x if name in kept else moved(x) for name, x in given.items()})
                return {name: moved(x, node.op_type in _SATURATING) for name, x in results.items()}

        return run


def _fault_of_references(node: Any, inputs: list[np.ndarray], opset: int) -> str | None:
    """Where neither reference follows ONNX's specification."""
    attributes = {each.name: each for each in node.attribute}
    if any(is_float(each) and (each != each).any() for each in inputs):
        return "the references differ on a constant NaN"
    if node.op_type == "Pow" and not is_float(inputs[0]):
        return "the references round the powers of integers"
    if opset < 9 and ({"broadcast", "axis"} <= {*attributes} or "spatial" in attributes or node.op_type == "PRelu"):
        return f"the references do not broadcast as opset {opset} does"
    return None


def _at_pixel_edges(node: Any, values: Arrays) -> np.ndarray:
    """The results of a nearest Resize that lie within a rounding of the edge between two pixels."""
    edges = np.zeros((), bool)
    attributes = {each.name: each for each in node.attribute}
    if node.op_type not in ("Resize", "Upsample") or ("mode" in attributes and attributes["mode"].s != b"nearest"):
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
            places = 2 * (np.add.outer([0, 0.5], pixels) * step + centring)
            near = np.isclose(places, np.rint(places), rtol=1e-6).any(axis=0)
            edges = edges | near.reshape(-1, *[1] * (len(after) - 1 - axis % len(after)))
    return edges


def _quantises(node: Any) -> bool:
    return node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantizeLinear"))


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Infinite between a number and NaN, and at least 1 between integers that differ."""
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(first.astype(np.float64) - second.astype(np.float64)), nan=math.inf, posinf=math.inf)
    return np.where(first == second, 0, gap if is_float(first) else np.maximum(gap, 1))


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    if not is_float(values) or dtype.kind not in "iu":
        return True
    wide, limits = np.trunc(values.astype(np.float64)), np.iinfo(dtype)
    return bool(((wide >= limits.min) & (wide < limits.max + 1)).all())
