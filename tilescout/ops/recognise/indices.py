"""Index arithmetic: sums of positions and of their quotients, in a form in which a reshape and its inverse cancel.

i, j = Position("i", 4), Position("j", 6)
flat = Index.of(i) * 6 + j
flat // 4 * 4 + flat % 4 == flat
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from tilescout.ir.expression import Constant, Expression, Position, apply


@dataclass(frozen=True)
class Quotient:
    """Rounded down."""

    dividend: "Index"
    divisor: int


@dataclass(frozen=True)
class Index:
    """`constant`, plus each term times its coefficient. A remainder is its dividend less a multiple of a quotient."""

    terms: tuple[tuple[Position | Quotient, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: "Index | Position | int") -> "Index":
        """An axis of one element is always at 0."""
        if isinstance(value, Position):
            return Index(((value, 1),) if value.extent > 1 else ())
        return value if isinstance(value, Index) else Index((), value)

    @staticmethod
    def flat(indices: Sequence["Index | Position | int"], shape: Sequence[int]) -> "Index":
        """The offset in a dense array."""
        return sum((Index.of(each) * math.prod(shape[axis + 1 :]) for axis, each in enumerate(indices)), Index())

    @property
    def is_affine(self) -> bool:
        return all(isinstance(term, Position) for term, _ in self.terms)

    def stride(self, axis: Position) -> int:
        """How far a step along the axis moves an affine index."""
        return dict(self.terms).get(axis, 0)

    @property
    def quotients(self) -> Iterator[Quotient]:
        """The inner ones first."""
        for term, _ in self.terms:
            if isinstance(term, Quotient):
                yield from term.dividend.quotients
                yield term

    @property
    def axes(self) -> frozenset[Position]:
        sums = (self, *(each.dividend for each in self.quotients))
        return frozenset(term for each in sums for term, _ in each.terms if isinstance(term, Position))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """No value lies outside these two. An affine index reaches both."""
        ends = [sorted(end * factor for end in _bounds(term)) for term, factor in self.terms]
        return self.constant + sum(each[0] for each in ends), self.constant + sum(each[1] for each in ends)

    @property
    def expression(self) -> Expression:
        """As a value, in int32."""
        parts = [_expression(term) if factor == 1 else _expression(term) * factor for term, factor in self.terms]
        parts += [Constant(self.constant, "int32")] if self.constant or not parts else []
        return reduce(lambda total, each: total + each, parts)

    def at(self, positions: Mapping[Position, "Index"]) -> "Index":
        """With indices in place of some positions."""

        def moved(term: Position | Quotient) -> Index:
            if isinstance(term, Quotient):
                return term.dividend.at(positions) // term.divisor
            return positions.get(term, Index.of(term))

        return sum((moved(term) * factor for term, factor in self.terms), Index.of(self.constant))

    def __add__(self, other: "Index | Position | int") -> "Index":
        other, factors = Index.of(other), dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return _sum(factors.items(), self.constant + other.constant)

    def __sub__(self, other: "Index | Position | int") -> "Index":
        return self + Index.of(other) * -1

    def __mul__(self, number: int) -> "Index":
        return _sum(((term, factor * number) for term, factor in self.terms), self.constant * number)

    def __mod__(self, divisor: int) -> "Index":
        return self - self // divisor * divisor

    def __floordiv__(self, divisor: int) -> "Index":
        """By a positive number."""
        whole, rest = self._parted(divisor)
        lowest, highest = rest.bounds
        if lowest // divisor == highest // divisor:
            return whole + lowest // divisor
        for term, factor in rest.terms:
            if isinstance(term, Quotient) and factor == 1:
                others = rest - Index(((term, 1),))
                return whole + (others * term.divisor + term.dividend) // (term.divisor * divisor)
        for common in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            large, small = rest._parted(common)
            if small.bounds[0] >= 0 and small.bounds[1] < common:
                return whole + large // (divisor // common)
        # TVM writes (6 * i + j) % 4 as (2 * i + j) % 4. With the multiples taken out, both have the same quotient.
        multiples = _sum((term, max(factor, 0) // divisor) for term, factor in rest.terms)
        return whole + multiples + Index(((Quotient(rest - multiples * divisor, divisor), 1),))

    def _parted(self, divisor: int) -> tuple["Index", "Index"]:
        """The terms that are multiples of the divisor, divided by it, and the others."""
        multiples = ((term, factor // divisor) for term, factor in self.terms if factor % divisor == 0)
        whole = _sum(multiples, self.constant // divisor)
        return whole, self - whole * divisor


def unflatten(offset: Index, shape: Sequence[int]) -> list[Index]:
    """The indices at an offset into a dense array."""
    return [offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def digits(axes: Iterable[Position], indices: Iterable[Index]) -> dict[Position, tuple[Position, ...]]:
    """Each axis as the finer axes, outermost first, that make as many of the indices affine as can be.

    For `c // 4` over 8 channels, c becomes axes of 2 and 4. An axis of one element becomes none.
    """
    found: dict[Position, tuple[Position, ...]] = {axis: (axis,) * (axis.extent > 1) for axis in axes}
    left = list(indices)
    while cut := next(_cuts({each for finer in found.values() for each in finer}, left), None):
        axis, size = cut
        halves = (Position(f"{axis.name}.0", axis.extent // size), Position(f"{axis.name}.1", size))
        left = [each.at(in_digits({axis: halves})) for each in left]
        for whole, finer in found.items():
            found[whole] = tuple(part for each in finer for part in (halves if each == axis else (each,)))
    return found


def in_digits(finer: Mapping[Position, Sequence[Position]]) -> dict[Position, Index]:
    """What `digits` gives, as `at` takes it."""
    return {axis: Index.flat(parts, [each.extent for each in parts]) for axis, parts in finer.items()}


def _cuts(axes: set[Position], indices: Iterable[Index]) -> Iterator[tuple[Position, int]]:
    for quotient in (each for index in indices for each in index.quotients):
        for term, factor in quotient.dividend.terms:
            size = quotient.divisor // math.gcd(factor, quotient.divisor)
            if isinstance(term, Position) and term in axes and 1 < size < term.extent and term.extent % size == 0:
                yield term, size


def _sum(terms: Iterable[tuple[Position | Quotient, int]], constant: int = 0) -> Index:
    return Index(tuple(sorted((each for each in terms if each[1]), key=lambda each: repr(each[0]))), constant)


def _bounds(term: Position | Quotient) -> list[int]:
    return [end // term.divisor for end in term.dividend.bounds] if isinstance(term, Quotient) else [0, term.extent - 1]


def _expression(term: Position | Quotient) -> Expression:
    return apply("floor_divide", term.dividend.expression, term.divisor) if isinstance(term, Quotient) else term
