"""Inputs on which a user's function can be checked: it is finite on them, and its indices are in range."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.operand import Operand
from tilescout.ops.attention.workload import Attention, segments

if TYPE_CHECKING:
    from tilescout.ops.functions.function import Function

# Loop iterations for a look at the function on other inputs than the samples.
BRIEF_BUDGET = 1e7


@dataclass(frozen=True)
class Sampler:
    work: "Function"

    def finite_inputs(self, signed: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
        """The first inputs that give a finite result: signed, else positive, then with narrower integer ranges."""
        generator = np.random.default_rng(seed)
        positive = {name: np.abs(array) for name, array in signed.items()}
        highest = self._shortest_axis - 1
        spans = [(0, min(highest, 127)), (1, min(highest, 127)), (0, 1), (1, 1), (0, 0)] if self._integers else []
        narrow = ({each.name: _draw(generator, each, *span) for each in self._integers} for span in spans)
        for integers in itertools.chain([{}], narrow):
            for arrays in (signed | integers, positive | integers):
                if self._is_finite(arrays):
                    return arrays
        # A mask leaves the same elements infinite or NaN whatever the inputs, and the others can be checked.
        first, second = self._finite(signed), self._finite(positive)
        if first.any() and np.array_equal(first, second):
            return signed
        raise WorkloadError(
            f"{self.work.name} is not finite, or has an index or a divisor out of range, on floats between 1/2 and 1 "
            "and on small integers. So it cannot be checked."
        )

    def widened(self, samples: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each integer operand over the widest range that the function takes: its type's, or an axis's."""
        from tilescout.ops.functions.limits import is_opaque

        generator, changes = np.random.default_rng(1), dict[str, np.ndarray]()
        axes = sorted(
            {size for each in (*self.work.inputs, *self.work.outputs) for size in each.shape if size > 1}, reverse=True
        )
        for operand in () if is_opaque(self.work.definition()) else self._integers:
            limits = np.iinfo(operand.dtype)
            spans = [(limits.min, limits.max), (0, limits.max), (-(2**15), 2**15 - 1), (-128, 127)]
            spans += [(0, size - 1) for size in axes] + [(1, limits.max)]
            for lowest, highest in sorted(spans, key=lambda span: span[0] - span[1]):
                if limits.min <= lowest and highest <= limits.max:
                    wider = changes | {operand.name: _draw(generator, operand, lowest, highest)}
                    if self._is_finite(samples | wider, portable=True):
                        changes = wider
                        break
        return changes

    def indices(self, operand: Operand, generator: np.random.Generator) -> np.ndarray | None:
        """None for an operand that any values of its type will do for."""
        dtype = numpy_type(operand.dtype)
        if dtype.kind in "iu" and operand in self._segment_ids:
            return segments(operand, generator)
        if dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2):
            # Wide integers may be indices, so they stay inside every axis.
            return generator.integers(0, 2 if dtype.kind == "b" else self._shortest_axis, operand.shape).astype(dtype)
        return None

    def _is_finite(self, arrays: dict[str, np.ndarray], portable: bool = False) -> bool:
        return bool(self._finite(arrays, portable).all())

    def _finite(self, arrays: dict[str, np.ndarray], portable: bool = False) -> np.ndarray:
        """For each element that is evaluated. One False if the inputs are out of range."""
        results = self.work.evaluator.run(arrays, BRIEF_BUDGET, portable=portable)
        return np.concatenate([np.isfinite(each.values).ravel() for each in results]) if results else np.zeros(1, bool)

    @property
    def _integers(self) -> list[Operand]:
        return [each for each in self.work.inputs if numpy_type(each.dtype).kind in "iu"]

    @property
    def _segment_ids(self) -> set[Operand]:
        return {
            self.work.memory_of(buffer)
            for part in self.work.parts
            if isinstance(part.workload, Attention)
            for operand, buffer in zip(part.workload.inputs, part.reads, strict=True)
            if operand in part.workload.scoring.segment_ids
        }

    @property
    def _shortest_axis(self) -> int:
        return min((size for each in self.work.inputs for size in each.shape if size > 1), default=2)


def _draw(generator: np.random.Generator, operand: Operand, lowest: int, highest: int) -> np.ndarray:
    return np.asarray(generator.integers(lowest, highest, operand.shape, numpy_type(operand.dtype), endpoint=True))
