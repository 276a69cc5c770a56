"""The form "rows": elementwise expressions around a chain of reductions along one axis.

A workload of this form gives only its `RowStatement`. Its definition and its reference follow from that, and each
backend's family `rows` schedules it.
"""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tilescout.ir.dtypes import is_float, numpy_type, working_type
from tilescout.ir.expression import Expression, Load, Position, evaluate
from tilescout.ir.operand import Operand, strided_view
from tilescout.ir.reducers import REDUCERS
from tilescout.ir.sizes import highest
from tilescout.ops.fields import workload_class
from tilescout.ops.workload import Workload, rounding_tolerance


class Strided:
    """Something that moves by one stride for each axis of the statement."""

    strides: tuple[int, ...]
    offset: int

    def offset_of(self, position: Sequence[Any]) -> Any:
        """Axes that `position` leaves out are at zero."""
        return sum(
            (each * stride for each, stride in zip(position, self.strides, strict=False) if stride != 0), self.offset
        )


@dataclass(frozen=True)
class StridedPosition(Strided):
    """A position as a value, for a mask or an angle."""

    element: Position
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class StridedRead(Strided):
    """An operand, walked with one stride for each axis of the statement. That covers slices and transposes too."""

    operand: Operand
    strides: tuple[int, ...]
    offset: int = 0
    # The walk leaves the operand, as padding does, where a `where` discards the value. A kernel then reads any element.
    clamped: bool = False

    @property
    def element(self) -> Load:
        return Load(self.operand.name, self.operand.dtype)


@dataclass(frozen=True)
class Reduction:
    """One of `REDUCERS` over the terms of a row. They have 32 or 64 bits."""

    name: str
    kind: str
    term: Expression

    @property
    def result(self) -> Load:
        """What later expressions know it by."""
        return Load(self.name, working_type(self.term.dtype))


@dataclass(frozen=True)
class RowOutput:
    """A dense operand with a value for each element, or for each row. A float32 is rounded to a half when stored."""

    operand: Operand
    value: Expression
    per_row: bool = False
    # Only if a row is not its innermost axis, as in a softmax along the first. Neighbouring rows are then adjacent.
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True)
class RowStatement:
    """A row is the last axis of `shape`. Expressions use the reads' elements and earlier reductions' results."""

    shape: tuple[int, ...]
    reads: tuple[StridedRead, ...]
    reductions: tuple[Reduction, ...]
    outputs: tuple[RowOutput, ...]
    positions: tuple[StridedPosition, ...] = ()

    @property
    def walks(self) -> dict[str, StridedRead | StridedPosition]:
        """The reads and the positions, by the names that expressions load."""
        every: tuple[StridedRead | StridedPosition, ...] = (*self.reads, *self.positions)
        return {each.element.name: each for each in every}

    def axis_order(self, output: RowOutput) -> list[int]:
        """The axes that an output has, from its outermost to its innermost."""
        axes, strides = range(len(self.shape) - output.per_row), output.strides
        return sorted(axes, key=lambda axis: -highest(strides[axis])) if strides else list(axes)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*(each.operand for each in self.reads), *(each.operand for each in self.outputs))

    @property
    def passes(self) -> list[list[Expression]]:
        """What each pass over a row computes for every element."""
        last = [each.value for each in self.outputs if not each.per_row]
        return [[each.term] for each in self.reductions] + [last] * bool(last)

    @property
    def reused_term(self) -> Expression | None:
        """The last reduction's term, if an output needs it again, as softmax needs its exponentials."""
        term = self.reductions[-1].term if self.reductions else None
        needed = any(term in each.value.nodes for each in self.outputs if not each.per_row)
        return term if needed and not isinstance(term, Load) else None

    def evaluate(self, arrays: Mapping[str, np.ndarray], exact: bool = True) -> list[np.ndarray]:
        """The outputs by NumPy. With `exact`, floats are float64."""
        values = {each.operand.name: self._view(each, arrays[each.operand.name]) for each in self.reads}
        values |= {each.element.name: each.offset_of(np.indices(self.shape, sparse=True)) for each in self.positions}
        for reduction in self.reductions:
            reducer, terms = REDUCERS[reduction.kind], evaluate(reduction.term, values, exact)
            with np.errstate(all="ignore"):
                values[reduction.name] = reducer.numpy.reduce(
                    np.broadcast_to(terms, self.shape),
                    axis=-1,
                    dtype=terms.dtype,
                    keepdims=True,
                    initial=reducer.identity(reduction.term.dtype),
                )

        def written(output: RowOutput) -> np.ndarray:
            shape = (*self.shape[:-1], 1) if output.per_row else self.shape
            result = np.broadcast_to(evaluate(output.value, values, exact), shape)
            return (result.transpose(self.axis_order(output)) if output.strides else result).reshape(
                output.operand.shape
            )

        return list(map(written, self.outputs))

    def compute(self, tensors: Mapping[str, Any]) -> list[Any]:
        """The outputs in TE, with a stage for each reduction."""
        from tvm import te, tirx

        from tilescout.ops import stages

        totals: dict[str, Any] = {}

        def lowered(expression: Expression, position: Sequence[Any]) -> Any:
            def load(name: str) -> Any:
                if name in totals:
                    return totals[name](*position[: len(self.shape) - 1])
                walk = self.walks[name]
                offset = walk.offset_of(position)
                if isinstance(walk, StridedPosition):
                    return tirx.Cast("int32", offset)
                inside = tirx.max(tirx.min(offset, walk.operand.size - 1), 0) if walk.clamped else offset
                return stages.element(tensors[name], inside)

            return stages.EMITTER.lower(expression, load)

        def total(reduction: Reduction) -> Any:
            column = te.reduce_axis((0, self.columns), "column")
            return te.compute(
                self.shape[:-1],
                lambda *row: stages.reduced(reduction.kind, lowered(reduction.term, [*row, column]), column),
                reduction.name,
            )

        def written(output: RowOutput) -> Any:
            order = self.axis_order(output)
            return stages.output(
                output.operand,
                [self.shape[axis] for axis in order],
                lambda *position: lowered(output.value, [position[order.index(axis)] for axis in sorted(order)]),
            )

        for reduction in self.reductions:
            totals[reduction.name] = total(reduction)
        return list(map(written, self.outputs))

    def _view(self, read: StridedRead, array: np.ndarray) -> np.ndarray:
        """An axis that it is broadcast along has one element."""
        shape = [size if stride else min(size, 1) for size, stride in zip(self.shape, read.strides, strict=True)]
        if read.clamped:
            return array.take(read.offset_of(np.indices(shape, sparse=True)), mode="clip")
        return strided_view(array, shape, read.strides, read.offset)


@workload_class
class RowWorkload(Workload):
    form = "rows"
    light = True

    @property
    @abstractmethod
    def statement(self) -> RowStatement: ...

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(each.operand for each in self.statement.reads)

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(each.operand for each in self.statement.outputs)

    @property
    def flops(self) -> int:
        """One for each operation on an element, whatever it costs."""
        statement = self.statement
        loads = {each.element for each in statement.reads}
        nodes = {node for each in statement.passes for expression in each for node in expression.nodes}
        operations = sum(not isinstance(node, Load) and not loads.isdisjoint(node.loads) for node in nodes)
        return math.prod(statement.shape) * (operations + len(statement.reductions))

    def definition(self) -> Any:
        from tvm import te

        tensors = {each.name: te.placeholder(each.shape, each.dtype, each.name) for each in self.inputs}
        return te.create_prim_func([*tensors.values(), *self.statement.compute(tensors)])

    def reference(self, arrays: dict[str, np.ndarray]) -> Any:
        """Several outputs give a tuple."""
        results = [
            np.array(values, np.float64 if is_float(each.dtype) else numpy_type(each.dtype))
            for each, values in zip(self.outputs, self.statement.evaluate(arrays), strict=True)
        ]
        return tuple(results) if len(results) > 1 else results[0]

    def tolerance(self, expected: np.ndarray, growth: float = 1.0) -> np.ndarray | float:
        # In a short row, one rounding is a larger share of a reduction.
        return rounding_tolerance(expected, self.out_dtype, growth * (1 + 16 / max(1, self.statement.columns)))

    def _compute(self, tensors: dict[str, Any]) -> Any:
        return self.statement.compute(tensors)[0]


@workload_class
class StatedRows(RowWorkload):
    """Any row statement, as it was recognised in a user's definition. It has no text form."""

    op = "rows"

    stated: RowStatement

    @classmethod
    def of(cls, statement: RowStatement) -> Self:
        return cls(stated=statement, dtype=statement.operands[0].dtype, out_dtype=statement.outputs[0].operand.dtype)

    @property
    def statement(self) -> RowStatement:
        return self.stated

    @cached_property
    def fields(self) -> dict[str, Any]:
        digest = hashlib.sha256(repr(self.stated).encode()).hexdigest()[:16]
        return {"rows": self.stated.rows, "columns": self.stated.columns, "hash": digest}

    @property
    def label(self) -> str:
        return "+".join(each.kind.removesuffix("_number") for each in self.stated.reductions) or "elementwise"
