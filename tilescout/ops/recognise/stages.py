"""A definition as stages. Each fills one buffer with an expression, or with a reduction of one.

An expression's leaves are constants, `Position`s and `Access`es. Halves are computed as float32: an access to one is
inside a cast, and only a cast that the definition spells out rounds to one.
"""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilescout.ir.dtypes import NARROW_FLOATS, working_type
from tilescout.ir.expression import Apply, Expression, Load, Position, replace, rewrite
from tilescout.ir.operand import Operand
from tilescout.ir.spelt_activations import with_activations
from tilescout.ops.recognise.indices import Index, digits, in_digits
from tilescout.ops.recognise.simplify import simplified


class Declined(Exception):
    """A stage cannot be read, or does not fit a form. The message says why, as in "it reads x out of bounds"."""


@dataclass(frozen=True)
class Buffer(Operand):
    """Dense memory, with a name of its own. An intermediate is `constant` if it follows from constants alone."""

    # Its place among the function's parameters. An intermediate has none.
    parameter: int | None = None


@dataclass(frozen=True)
class Access(Load):
    """An element of a buffer. In a branch of a `where`, the indices may be out of range while it is not chosen."""

    buffer: Buffer
    indices: tuple[Index, ...]

    @staticmethod
    def of(buffer: Buffer, indices: Iterable[Index | Position | int]) -> "Access":
        return Access(buffer.name, buffer.dtype, buffer, tuple(map(Index.of, indices)))

    @cached_property
    def offset(self) -> Index:
        """In the flat buffer. `offset.stride(axis)` is a stride, if `offset.is_affine`."""
        return Index.flat(self.indices, self.buffer.shape)

    @property
    def value(self) -> Expression:
        return self.astype(working_type(self.dtype))


def accesses(expression: Expression) -> list[Access]:
    return [each for each in expression.loads if isinstance(each, Access)]


def axes_of(expression: Expression) -> frozenset[Position]:
    """The axes that it varies along."""
    own = frozenset(each for each in expression.loads if isinstance(each, Position))
    return own.union(*(each.offset.axes for each in accesses(expression)))


def at(expression: Expression, positions: Mapping[Position, Index]) -> Expression:
    """With indices in place of some positions, all at once."""

    def moved(node: Expression) -> Expression:
        if isinstance(node, Access):
            return Access.of(node.buffer, (each.at(positions) for each in node.indices))
        return positions[node].expression if isinstance(node, Position) and node in positions else simplified(node)

    return rewrite(expression, moved)


def axes_for(shape: Sequence[int]) -> tuple[Position, ...]:
    return tuple(Position(f"axis{number}", extent) for number, extent in enumerate(shape))


@dataclass(frozen=True)
class Stage:
    """output[axes] = value, or with a `reducer`, the sum, prod, max or min of the value over `reduce_axes`."""

    output: Buffer
    value: Expression
    reducer: str | None = None
    # Each is longer than 1, and named after the output, so no two stages share one.
    reduce_axes: tuple[Position, ...] = ()
    # A max or a min may start from a finite float, as TE's do from the type's limit. Otherwise it is the identity.
    start: float | None = None
    # What the definition calls it. A stage that a form adds has no name.
    name: str = field(default="", compare=False)

    @staticmethod
    def storing(value: Expression, axes: Sequence[Position], dtype: str) -> "Stage":
        """A new intermediate that holds the value over these axes, in this order. Equal ones get the same buffer."""
        shape = tuple(each.extent for each in axes)
        value = at(value, dict(zip(axes, map(Index.of, axes_for(shape)), strict=True)))
        nodes = {node: number for number, node in enumerate(value.nodes)}
        text = [
            (each.op, each.dtype, *map(nodes.get, each.operands)) if isinstance(each, Apply) else each for each in nodes
        ]
        name = f"stored_{hashlib.sha256(repr((text, shape, dtype)).encode()).hexdigest()[:12]}"
        return Stage(Buffer(name, shape, dtype, all(each.buffer.constant for each in accesses(value))), value)

    @property
    def axes(self) -> tuple[Position, ...]:
        """One for each axis of the output. One of a single element appears in no expression."""
        return axes_for(self.output.shape)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(each.buffer for each in accesses(self.value)))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output,)

    @property
    def length(self) -> int:
        """The number of terms in each element."""
        return math.prod(each.extent for each in self.reduce_axes)

    def element(self, indices: Sequence[Index]) -> Expression:
        """The value, or a reduction's term, at these indices of the output."""
        return at(self.value, dict(zip(self.axes, indices, strict=True)))


@dataclass(frozen=True)
class Opaque:
    """Statements of the function that cannot be read as stages."""

    name: str
    reason: str
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    # Those statements, as a PrimFunc over the reads and then the writes.
    function: Any = field(compare=False)


@dataclass(frozen=True)
class Definition:
    """The stages that no part covers yet. Any other buffer is an input, or is written by a part."""

    stages: Mapping[Buffer, Stage]
    # These are kept in memory whatever reads them, so they are never inlined.
    stored: frozenset[Buffer] = frozenset()
    _values: dict[Buffer, Expression] = field(default_factory=dict, init=False, repr=False, compare=False)
    _inlined: dict[Buffer, Stage] = field(default_factory=dict, init=False, repr=False, compare=False)

    def inlined(self, buffer: Buffer) -> Stage:
        """Its stage with every elementwise stage before it inlined, and spelt activations named.

        So it reads only reductions and memory. A last cast to a half is left out, since the store rounds.
        """
        if buffer in self._inlined:
            return self._inlined[buffer]
        stage, value = self.stages[buffer], self._value(buffer)
        halves = [dtype for dtype in (buffer.dtype, *(each.dtype for each in value.nodes)) if dtype in NARROW_FLOATS]
        value = _with_gelus(with_activations(value, halves[0]), halves[0]) if halves else with_activations(value)
        if not stage.reducer and buffer.dtype in NARROW_FLOATS:
            value = unrounded(value, buffer.dtype)
        return self._inlined.setdefault(buffer, dataclasses.replace(stage, value=value))

    def reduction(self, access: Access) -> Stage | None:
        """The inlined reduction that it reads, if no part has that yet. `.element(access.indices)` is its term."""
        stage = self.stages.get(access.buffer)
        return self.inlined(access.buffer) if stage and stage.reducer and access.buffer not in self.stored else None

    def _value(self, buffer: Buffer) -> Expression:
        def expanded(node: Expression) -> Expression:
            stage = self.stages.get(node.buffer) if isinstance(node, Access) else None
            if not isinstance(node, Access) or not stage or stage.reducer or node.buffer in self.stored:
                return simplified(node)
            return at(self._value(node.buffer), dict(zip(stage.axes, node.indices, strict=True)))

        if buffer not in self._values:
            self._values[buffer] = rewrite(self.stages[buffer].value, expanded)
        return self._values[buffer]


def _with_gelus(value: Expression, half: str) -> Expression:
    """Relax's GELU of halves rounds its erf, as TensorIR has none for them. That rounding is no part of its meaning."""
    for node in value.nodes:
        if (bare := unrounded(node, half)) is not node and isinstance(bare, Apply) and bare.op == "erf":
            named = with_activations(replace(value, {node: bare}), half)
            value = named if bare not in named.nodes else value
    return value


def unrounded(value: Expression, half: str) -> Expression:
    """Without a last rounding to this type."""
    inner = value.operands[0] if isinstance(value, Apply) and value.op == "cast" else None
    if value.dtype == "float32" and isinstance(inner, Apply) and (inner.op, inner.dtype) == ("cast", half):
        return inner.operands[0].astype("float32")
    return value


def refined(
    axes: Iterable[Position], expressions: Sequence[Expression]
) -> tuple[dict[Position, tuple[Position, ...]], list[Expression]]:
    """Split the axes so that reshapes and groups, such as `head // 4`, become strides.

    Gives the `digits` of each axis, and the expressions over those.
    """
    finer = digits(axes, [each.offset for expression in expressions for each in accesses(expression)])
    return finer, [at(each, in_digits(finer)) for each in expressions]
