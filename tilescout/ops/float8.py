"""The scales of a float8 matmul's factors, and how exactly tensor cores add their products."""

from dataclasses import dataclass

import numpy as np

from tilescout.ir.operand import Operand

SCALINGS = ("none", "tensor", "row", "block")
SCALES = ("a_scale", "b_scale")
# The side of a block of `b`, and the length of a block of `a`. Sums are promoted to float32 after this many terms.
BLOCK = 128
# Hopper's tensor cores align float8 products to the largest, or to the sum so far, and drop what lies below this.
_KEPT = 2.0**-13


def summation_error(terms: int, promoted: bool) -> float:
    """A bound for samples. The sum so far grows as the root of a run's length, and so do the errors relative to it.

    Few promoted runs grow enough to lose anything, so their errors do not add up.
    """
    return 4 * _KEPT * (BLOCK + (min(terms, BLOCK) if promoted else terms))


def drift(terms: int) -> float:
    """A bound for promoted sums of positive samples, whose errors all have one sign."""
    return _KEPT * min(terms, BLOCK) * terms


@dataclass(frozen=True)
class BlockScales:
    """A scale for each 1 by 128 of `a`, and each 128 by 128 of `b`. Blocks at the edges may be smaller."""

    a: Operand
    b: Operand

    @property
    def operands(self) -> tuple[Operand, ...]:
        shapes = [
            (*factor.shape[:-2], *(-(-size // side) for size, side in zip(factor.shape[-2:], sides, strict=True)))
            for factor, sides in self._blocks
        ]
        return Operand(SCALES[0], shapes[0], "float32"), Operand(SCALES[1], shapes[1], "float32", self.b.constant)

    def values(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Both factors times their scales, in float64."""
        scaled = []
        for (factor, (down, across)), name in zip(self._blocks, SCALES, strict=True):
            rows, columns = np.ix_(*map(np.arange, factor.shape[-2:]))
            scaled.append(arrays[factor.name].astype(np.float64) * arrays[name][..., rows // down, columns // across])
        return scaled

    @property
    def _blocks(self) -> tuple[tuple[Operand, tuple[int, int]], ...]:
        return (self.a, (1, BLOCK)), (self.b, (BLOCK, BLOCK))
