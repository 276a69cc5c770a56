"""Tell a wrong value from a rounded one.

Most layers agree with the reference within a fixed tolerance. For one that does not, the reference is run again with
its operands perturbed by a few ulps (Monte Carlo arithmetic). If its result moves as much, the layer is ill-conditioned
and not wrong: a value halfway between two steps of a quantiser, a sum that cancels, or a sharp softmax.
"""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilescout.graph.check.reference import Arrays, NoReference, Reference, is_float
from tilescout.graph.check.segments import Run, Segment
from tilescout.graph.check.undefined import interpolates
from tilescout.ir.dtypes import TYPES


class _Precision(NamedTuple):
    # The relative error that is allowed.
    tolerance: float
    # The relative size of a perturbation.
    jitter: float
    # Below this size the type loses digits, or a kernel flushes to zero.
    smallest: float

    def allowed(self, expected: np.ndarray) -> np.ndarray:
        """Each element's tolerance. The mean magnitude is added, since a sum's error scales with its terms."""
        if not is_float(expected):
            return np.zeros(())
        sizes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
        ordinary = sizes[(sizes > 0) & (sizes < _FILL)]
        return self.tolerance * (sizes + (ordinary.mean() if ordinary.size else 0) + self.smallest)


_PRECISIONS = {name: _Precision(*each.precision) for name, each in TYPES.items() if each.precision}
_CHUNK = 1 << 20
_TRIALS = 4
_MOST_MAGNIFIED = 8
# The references compute a pixel's coordinates in float32, which moves an interpolated byte by less than this.
_NEAR_TIE = 0.2
# A few trials see only part of what rounding can do.
_MARGIN = 8
# From here on a value is usually a mask's fill, which says nothing of the size of its neighbours.
_FILL = 1e4
# Their error is absolute, not relative to the result.
_SATURATING = (
    *("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Erf", "Tanh", "Sigmoid", "Sin", "Cos"),
    *("Softplus", "Mish", "LogSoftmax", "Elu", "Selu", "Celu"),
)


@dataclass(frozen=True)
class Comparator:
    reference: Reference
    segment: Segment
    # The names of the tensors that do not depend on the inputs.
    constants: Collection[str]
    # The types in the segment, in the model as written and as compiled.
    dtypes: Collection[str]

    def wrong(self, actual: np.ndarray) -> np.ndarray:
        """The elements that rounding does not explain. Where the reference has NaN, any value passes."""
        expected = self.segment.values[self.segment.name]
        if self._close(actual.reshape(-1), expected.reshape(-1)):
            return np.zeros((), bool)
        error, allowed = _distance(actual, expected), self._precision.allowed(expected)
        wrong = (error > allowed) & (expected == expected)
        if not wrong.any() or self._only_ties(error):
            return np.zeros((), bool)
        with contextlib.suppress(NoReference):
            if any(map(self._resizes_integers, self.segment.nodes)):
                for shift in (0, _NEAR_TIE, -_NEAR_TIE):
                    wrong = wrong & (_distance(actual, self.segment.rerun(self._rounding_run(shift))) > allowed)
            if wrong.any():
                wrong = self._beyond_sensitivity(wrong, error, allowed)
        # ONNX Runtime has faults and long float32 sums of its own.
        with contextlib.suppress(NoReference):
            if wrong.any() and (second := self.segment.rerun(self.reference.run_precisely)).shape == actual.shape:
                wrong = wrong & (_distance(actual, second) > self._precision.allowed(second))
                # For a query that sees no key the evaluator gives NaN, and releases of ONNX Runtime may differ.
                if any(node.op_type == "Attention" for node in self.segment.nodes):
                    wrong = wrong & (second == second)
        return wrong

    @property
    def _precision(self) -> _Precision:
        """That of the coarsest float in the segment."""
        floats = ["float32", *(name for name in _PRECISIONS if name in self.dtypes)]
        return _PRECISIONS[max(floats, key=lambda name: TYPES[name].epsilon)]

    def _close(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """The usual case, in chunks, so that it takes little memory."""
        chunks = ((actual[at : at + _CHUNK], expected[at : at + _CHUNK]) for at in range(0, actual.size, _CHUNK))
        return all(np.array_equal(x, y) or (_distance(x, y) <= self._precision.allowed(y)).all() for x, y in chunks)

    def _only_ties(self, error: np.ndarray) -> bool:
        """A quantiser's results are one step apart wherever a value lies halfway."""
        quantisers = sum(map(_quantises, self.segment.nodes))
        if is_float(self.segment.values[self.segment.name]) or not quantisers:
            return False
        # One step of an earlier quantiser may be several of the last.
        magnified = error.size // 2000 if quantisers > 1 and error.max() <= _MOST_MAGNIFIED else 0
        return bool(np.count_nonzero(error) <= error.size // 200 and np.count_nonzero(error > 1) <= magnified)

    def _resizes_integers(self, node: Any) -> bool:
        return interpolates(node) and not is_float(self.segment.values[node.output[0]])

    def _rounding_run(self, shift: float) -> Run:
        """ONNX Runtime truncates an interpolated integer. This rounds it, after a shift that decides the ties."""

        def run(node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
            if not self._resizes_integers(node):
                return self.reference.run(node, given)
            image = given[node.input[0]]
            floats, limits = {**given, node.input[0]: image.astype(np.float32)}, np.iinfo(image.dtype)
            return {
                name: np.rint(x.astype(np.float64) + shift).clip(limits.min, limits.max).astype(image.dtype)
                for name, x in self.reference.run(node, floats).items()
            }

        return run

    def _beyond_sensitivity(self, wrong: np.ndarray, error: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        expected, spread = self.segment.values[self.segment.name], np.zeros(error.shape)
        for seed in range(_TRIALS):
            # Both ways, so that a value at an edge crosses it in one of them.
            for sign in (1, -1):
                if (perturbed := self.segment.rerun(self._perturbed_run(seed, sign))).shape == expected.shape:
                    spread = np.maximum(spread, _distance(perturbed, expected))
            if not (wrong := wrong & (error > allowed + _MARGIN * spread)).any():
                return wrong
        # Where many values lie at an edge, the trials miss a few of them.
        steps = spread[(spread > allowed) & np.isfinite(spread)]
        few = np.count_nonzero(wrong) <= steps.size // 20 and error[wrong].max() <= 2 * steps.max()
        return np.zeros((), bool) if few else wrong

    def _perturbed_run(self, seed: int, sign: int) -> Run:
        generator, jitter = np.random.default_rng(seed), sign * self._precision.jitter

        def perturbed(array: np.ndarray, absolute: bool = False) -> np.ndarray:
            if not is_float(array):
                return array
            wide = array.astype(np.float64)
            # Small whole numbers are exact, as in a mask, and a large fill absorbs whatever is added to it.
            exact = (wide == np.rint(wide)) & (np.abs(wide) <= 256) & (not absolute) | (np.abs(wide) >= 1e8)
            magnitude = 1 if absolute else np.abs(wide) + self._precision.smallest
            noise = jitter * generator.uniform(-1, 1, wide.shape) * magnitude
            return np.where(exact, wide, wide + noise).astype(array.dtype)

        def run(node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
            # Constants may decide shapes. A quantised operator has no other floats to perturb.
            kept = () if _quantises(node) else self.constants
            with np.errstate(all="ignore"):
                results = self.reference.run(
                    node, {name: x if name in kept else perturbed(x) for name, x in given.items()}
                )
                return {name: perturbed(x, node.op_type in _SATURATING) for name, x in results.items()}

        return run


def _quantises(node: Any) -> bool:
    return node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantizeLinear"))


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Infinite between a number and NaN, and at least 1 between integers that differ."""
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(first.astype(np.float64) - second.astype(np.float64)), nan=math.inf, posinf=math.inf)
    return np.where(first == second, 0, gap if is_float(first) else np.maximum(gap, 1))
