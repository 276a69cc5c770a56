"""The form "rows": elementwise expressions around a chain of reductions along one axis.

A workload of this form gives only its `RowStatement`. Its definition and its reference follow from that, and each
backend's family `rows` schedules it.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.ir.dtypes import is_float, numpy_type, working_type
from tilescout.ir.expression import Expression, Load, evaluate
from tilescout.ir.operand import Operand
from tilescout.ir.reducers import REDUCERS
from tilescout.ops.fields import workload_class
from tilescout.ops.workload import Workload, rounding_tolerance


@dataclass(frozen=True)
class StridedRead:
    """An operand, walked with one stride for each axis of the statement. That covers slices and transposes too."""

    operand: Operand
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def element(self) -> Load:
        return Load(self.operand.name, self.operand.dtype)

    def offset_of(self, position: Sequence[Any]) -> Any:
        """Axes that `position` leaves out are at zero."""
        return sum((each * stride for each, stride in zip(position, self.strides, strict=False) if stride), self.offset)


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


@dataclass(frozen=True)
class RowStatement:
    """A row is the last axis of `shape`. Expressions use the reads' elements and earlier reductions' results."""

    shape: tuple[int, ...]
    reads: tuple[StridedRead, ...]
    reductions: tuple[Reduction, ...]
    outputs: tuple[RowOutput, ...]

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
        shapes = [(*self.shape[:-1], 1) if each.per_row else self.shape for each in self.outputs]
        return [
            np.broadcast_to(evaluate(each.value, values, exact), shape).reshape(each.operand.shape)
            for each, shape in zip(self.outputs, shapes, strict=True)
        ]

    def compute(self, tensors: Mapping[str, Any]) -> list[Any]:
        """The outputs in TE, with a stage for each reduction."""
        from tvm import te

        from tilescout.ops import stages

        totals: dict[str, Any] = {}
        reads = {each.operand.name: each for each in self.reads}

        def lowered(expression: Expression, position: Sequence[Any]) -> Any:
            def load(name: str) -> Any:
                if name in totals:
                    return totals[name](*position[: len(self.shape) - 1])
                return stages.element(tensors[name], reads[name].offset_of(position))

            return stages.EMITTER.lower(expression, load)

        def total(reduction: Reduction) -> Any:
            column = te.reduce_axis((0, self.columns), "column")
            return te.compute(
                self.shape[:-1],
                lambda *row: stages.reduced(reduction.kind, lowered(reduction.term, [*row, column]), column),
                reduction.name,
            )

        def written(output: RowOutput) -> Any:
            shape = self.shape[:-1] if output.per_row else self.shape
            return stages.output(output.operand, shape, lambda *position: lowered(output.value, position))

        for reduction in self.reductions:
            totals[reduction.name] = total(reduction)
        return list(map(written, self.outputs))

    def _view(self, read: StridedRead, array: np.ndarray) -> np.ndarray:
        """An axis that it is broadcast along has one element."""
        flat = np.ascontiguousarray(array).reshape(-1)
        shape = [size if stride else min(size, 1) for size, stride in zip(self.shape, read.strides, strict=True)]
        return np.lib.stride_tricks.as_strided(
            flat[read.offset :], shape, [stride * flat.itemsize for stride in read.strides], writeable=False
        )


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
        (only,) = self.statement.outputs
        return only.operand

    @property
    def flops(self) -> int:
        """One for each operation on an element, whatever it costs."""
        statement = self.statement
        loads = {each.element for each in statement.reads}
        nodes = {node for each in statement.passes for expression in each for node in expression.nodes}
        operations = sum(not isinstance(node, Load) and not loads.isdisjoint(node.loads) for node in nodes)
        return math.prod(statement.shape) * (operations + len(statement.reductions))

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        (values,) = self.statement.evaluate(arrays)
        return np.array(values, np.float64 if is_float(self.out_dtype) else numpy_type(self.out_dtype))

    def tolerance(self, expected: np.ndarray, growth: float = 1.0) -> np.ndarray | float:
        # In a short row, one rounding is a larger share of a reduction.
        return rounding_tolerance(expected, self.out_dtype, growth * (1 + 16 / max(1, self.statement.columns)))

    def _compute(self, tensors: dict[str, Any]) -> Any:
        (only,) = self.statement.compute(tensors)
        return only
