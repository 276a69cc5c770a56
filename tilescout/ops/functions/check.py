"""What a kernel for a user's function must give: the unscheduled definition's values, within a tolerance.

The definition is evaluated twice, in float64 and with its own roundings. An element is right if it is near either, and
how far the two lie apart shows how much this definition magnifies rounding.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import HALVES, TYPES, is_float, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ops.functions.function import Function
from tilescout.ops.functions.runs import Precision, Values
from tilescout.ops.functions.samples import BRIEF_BUDGET

# Loop iterations for the sample inputs. A function of up to three times as many is evaluated whole, in about a second.
_BUDGET = 6e7
# A larger difference between the two evaluations is a jump, such as a comparison that went the other way.
_MOST_ROUNDING = 0.03


class Expectation:
    """The definition's outputs on some inputs. An edge case is `brief`, and may have a tolerance of its own."""

    def __init__(
        self,
        work: Function,
        inputs: dict[str, np.ndarray],
        brief: bool = False,
        least: Callable[[np.ndarray], Any] | None = None,
    ) -> None:
        self._work, self._inputs, self._brief = work, inputs, brief
        self._rounded = self._run("rounded")
        self._exact = self._rounded if work.evaluator.same("exact") == "written" else self._run("exact")
        pairs = zip(work.outputs, self._exact, self._rounded, strict=True)
        self._tolerances = [self._tolerance(operand, exact.values, rounded.values) for operand, exact, rounded in pairs]
        if least:
            self._tolerances[0] = np.maximum(self._tolerances[0], least(self._exact[0].values))
        if not brief:
            work.evaluator.require_whole_outputs(inputs)

    @property
    def sampled(self) -> bool:
        return self._exact[0].positions is not None

    @cached_property
    def finite(self) -> bool:
        """With room to spare in the outputs' types."""
        limits = [2.0**15 if each.dtype == "float16" else math.inf for each in self._work.outputs]
        return all(
            (np.abs(each.values) < limit).all()
            for run in (self._exact, self._rounded)
            for each, limit in zip(run, limits, strict=True)
        )

    @cached_property
    def checked(self) -> str:
        total = sum(each.size for each in self._work.outputs)
        if not self.sampled:
            return f"all {total:,} elements against the unscheduled definition"
        # np.unique hashes, which takes ten times as long as this.
        ordered = (np.sort(each.positions, axis=None) for each in self._exact if each.positions is not None)
        count = sum(np.count_nonzero(np.diff(each, prepend=-1)) for each in ordered)
        rest = "edges included" + ", and the rest written and finite" * self.finite
        return f"{count:,} sampled of {total:,} elements against the unscheduled definition, {rest}"

    def judge(self, outputs: Sequence[np.ndarray], growth: float, narrow_sums: bool) -> tuple[float | None, str | None]:
        """The largest error, and what is wrong. With `narrow_sums` a kernel may add in halves, as it is written."""
        largest = 0.0
        for number, (operand, whole) in enumerate(zip(self._work.outputs, outputs, strict=True)):
            expected, tolerance = self._exact[number], growth * self._tolerances[number]
            actual = whole if expected.positions is None else whole.reshape(-1)[expected.positions]
            actual = actual.astype(expected.values.dtype)
            wrong = _apart(actual, expected.values, tolerance) & _apart(actual, self._rounded[number].values, tolerance)
            if narrow_sums and wrong.any():
                written = self._written[number].values
                wrong &= _apart(actual, written, growth * self._work.tolerance(written))
            with np.errstate(invalid="ignore"):
                errors = np.abs(actual.astype(np.float64) - expected.values)
            largest = float(np.max(errors, initial=largest, where=np.isfinite(expected.values)))
            where = f" of {operand.name}" * (len(outputs) > 1)
            if wrong.any() and not self._are_ties(operand, errors[wrong], wrong.size):
                return _reported(largest), _problem(where, operand, actual, expected, wrong)
            if (
                self.sampled
                and not self._brief
                and self.finite
                and is_float(operand.dtype)
                and not np.isfinite(whole).all()
            ):
                return None, f"{np.count_nonzero(~np.isfinite(whole)):,} elements{where} are unwritten or not finite"
        return _reported(largest), None

    @cached_property
    def _written(self) -> list[Values]:
        return self._rounded if self._work.evaluator.same("rounded") == "written" else self._run("written")

    def _run(self, precision: Precision) -> list[Values]:
        found = self._work.evaluator.run(self._inputs, BRIEF_BUDGET if self._brief else _BUDGET, precision)
        if found is None:
            raise WorkloadError(
                f"These inputs give {self._work.name} an index, a divisor or a loop that is out of range."
            )
        return found

    def _tolerance(self, operand: Operand, exact: np.ndarray, rounded: np.ndarray) -> np.ndarray | float:
        if not is_float(operand.dtype):
            return 0.0
        floats = self._work.evaluator.floats
        if self._exact is self._rounded:
            return self._work.tolerance(exact)
        values = np.where(np.isfinite(exact), exact, 0)
        with np.errstate(all="ignore"):
            # A sum's error goes with the size of its terms, which its row shows where the sum itself has cancelled.
            rows = np.mean(np.square(values), axis=-1, keepdims=True) if values.ndim else np.square(values)
            size = np.abs(values) + np.sqrt(np.maximum(rows, rows.mean()))
            shares = np.abs(rounded - exact) / size
        seen = np.max(shares, initial=0, where=shares < _MOST_ROUNDING)
        # Reordered sums differ as a random walk does, and a fast exponential by a few units in the last place.
        sums = 2 * TYPES["float32"].epsilon * (math.sqrt(self._work.steps) + 8)
        halves = max((TYPES[each].epsilon for each in floats & {*HALVES}), default=0)
        return (sums + 1.5 * halves + 3 * seen) * size + 2.0**-24 * (operand.dtype == "float16")

    def _are_ties(self, operand: Operand, errors: np.ndarray, size: int) -> bool:
        """A float sum that is rounded to an integer lands on the other side of a tie now and then."""
        floats = self._work.evaluator.floats
        sums = bool(floats) and any(
            is_float(each.dtype) and each.size * 2 < self._work.flops for each in self._work.inputs
        )
        share = 0.001 + 16 * max((TYPES[each].epsilon for each in floats), default=0)
        return sums and numpy_type(operand.dtype).kind in "iu" and errors.max() <= 1 and errors.size <= share * size


def _apart(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    if expected.dtype.kind in "iu":
        return actual != expected
    # Written so that NaN, which is what an unwritten element holds, fails.
    with np.errstate(invalid="ignore"):
        return ~(
            (np.abs(actual - expected) <= tolerance) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        )


def _reported(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _problem(where: str, operand: Operand, actual: np.ndarray, expected: Values, wrong: np.ndarray) -> str:
    first = int(np.argmax(wrong))
    position = np.unravel_index(first if expected.positions is None else expected.positions.flat[first], operand.shape)
    return (
        f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements{where} are wrong: "
        f"{list(map(int, position))} is {actual.flat[first]:.7g}, and should be {expected.values.flat[first]:.7g}"
    )
