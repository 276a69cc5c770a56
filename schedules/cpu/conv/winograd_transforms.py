"""Winograd's F(size, 3): `size` outputs of a 3-tap filter from `size + 2` products.

This is Toom-Cook: both factors are evaluated as polynomials at 0, at pairs of opposite points, and at infinity. A pair
shares its even and odd parts, which halves the additions.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import polynomial

from tilescout.intrinsics.cpu.vector import multiply_add
from tilescout.ir.vectors import Let, PrimExpr, constant_like

# Points whose product is 1 keep the coefficients close in size, and round less than the usual 1 and 2.
_PAIRS = {2: (1.0,), 4: (2 / 3, 3 / 2)}
SIZES = tuple(_PAIRS)
Line = Sequence[PrimExpr]
Square = Sequence[Line]


class Transforms:
    """For integers the size is 2, whose only fractions are halves. The weights are then doubled along each axis."""

    def __init__(self, let: Let, size: int, integers: bool = False) -> None:
        self._let, self._size, self._pairs, self._integers = let, size, _PAIRS[size], integers
        self._points = [0.0, *(sign * point for point in self._pairs for sign in (1, -1))]

    def inputs(self, square: Square) -> Square:
        return _both_axes(self._input_line, square)

    def weights(self, square: Square) -> Square:
        return _both_axes(self._weight_line, square)

    def outputs(self, square: Square) -> Square:
        outputs = _both_axes(self._output_line, square)
        return [[each >> constant_like(2, each) for each in line] for line in outputs] if self._integers else outputs

    def _vanishing(self, skipped: float | None) -> np.ndarray:
        """The polynomial that is zero at every point but one."""
        return polynomial.polyfromroots([point for point in self._points if point != skipped])

    def _input_line(self, line: Line) -> Line:
        result = [self._combine(self._vanishing(0.0), line)]
        for point in self._pairs:
            coefficients = self._vanishing(point)
            even, odd = (self._combine(coefficients[parity::2], line[parity::2]) for parity in (0, 1))
            result += [self._let("plus", even + odd), self._let("minus", even - odd)]
        return [*result, self._combine(self._vanishing(None), line)]

    def _weight_line(self, line: Line) -> Line:
        rows = (point ** np.arange(3) / polynomial.polyval(point, self._vanishing(point)) for point in self._points)
        return [self._combine((1 + self._integers) * row, line) for row in (*rows, np.array([0, 0, 1]))]

    def _output_line(self, line: Line) -> Line:
        pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
        parts = [self._let("even", a + b) for a, b in pairs], [self._let("odd", a - b) for a, b in pairs]
        return [
            self._combine(
                [power == 0, power == self._size - 1, *(point**power for point in self._pairs)],
                [line[0], line[-1], *parts[power % 2]],
            )
            for power in range(self._size)
        ]

    def _combine(self, coefficients: Sequence[float] | np.ndarray, values: Line) -> PrimExpr:
        """A weighted sum. It starts from a term whose weight is 1, which needs no multiplication."""
        terms = [(round(float(weight), 12), value) for weight, value in zip(coefficients, values, strict=False)]
        terms = [(int(weight), value) for weight, value in terms] if self._integers else terms
        (weight, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
        total = total if weight == 1 else total * constant_like(weight, total)
        for weight, value in others:
            factor = constant_like(weight, value)
            total = factor * value + total if self._integers else multiply_add(factor, value, total)
        return self._let("combined", total)


def _both_axes(transform: Callable[[Line], Line], square: Square) -> Square:
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [transform(row) for row in zip(*columns, strict=True)]
