"""What follows a contraction: an elementwise expression of the accumulator and of other operands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.ir.dtypes import working_type
from tilescout.ir.elementwise import operation
from tilescout.ir.expression import Expression, Load, evaluate
from tilescout.ir.operand import Operand, strided_view
from tilescout.ir.sizes import highest
from tilescout.ops.matrix_layout import Divide, floor_divide

# The name under which an epilogue loads the sum of products.
ACCUMULATOR = "accumulator"
# A gate has two products of one input.
ACCUMULATORS = (ACCUMULATOR, "second_accumulator")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class EpilogueOperand:
    """An operand that varies along some of the output's axes."""

    operand: Operand
    # For each of its own axes, the output's axis that walks it, or None for an axis of length 1.
    axes: tuple[int | None, ...]
    output_shape: Shape

    @classmethod
    def along(
        cls, name: str, dtype: str, output_shape: Shape, axes: Sequence[int | None], constant: bool = False
    ) -> "EpilogueOperand":
        shape = tuple(1 if axis is None else output_shape[axis] for axis in axes)
        return cls(Operand(name, shape, dtype, constant), tuple(axes), output_shape)

    @property
    def name(self) -> str:
        return self.operand.name

    @property
    def load(self) -> Load:
        return Load(self.name, self.operand.dtype)

    @property
    def strides(self) -> Shape:
        """How far a step along each of the output's axes moves in it."""
        shape, walks = self.operand.shape, list(enumerate(self.axes))
        return tuple(
            sum(math.prod(shape[own + 1 :]) for own, walked in walks if walked == axis)
            for axis in range(len(self.output_shape))
        )

    @property
    def like_output(self) -> bool:
        return self.axes == tuple(range(len(self.output_shape)))

    def only_along(self, axis: int) -> bool:
        return [each for each in self.axes if each is not None] == [axis]

    def offset(self, output_offset: Any, divide: Divide = floor_divide) -> Any:
        """Its element for an element of the flat output."""
        total = 0
        for axis, stride in enumerate(self.strides):
            if stride and highest(self.output_shape[axis]) > 1:
                outer = divide(output_offset, math.prod(self.output_shape[axis + 1 :]))[0]
                total += (divide(outer, self.output_shape[axis])[1] if axis else outer) * stride
        return total

    def step(self, axes: range) -> int | None:
        """How far it moves between neighbours in a run over these axes of the output. None if that varies."""
        long = [axis for axis in axes if highest(self.output_shape[axis]) > 1]
        step = self.strides[long[-1]] if long else 0
        even = all(self.strides[axis] == step * math.prod(self.output_shape[axis + 1 : axes.stop]) for axis in long)
        return step if even else None

    def index(self, output_index: Sequence[Any], fixed: Any = 0) -> tuple[Any, ...]:
        return tuple(fixed if axis is None else output_index[axis] for axis in self.axes)


@dataclass(frozen=True)
class Epilogue:
    """The expression has the output's type, or float32 for an output of halves, which is rounded as it is stored."""

    expression: Expression
    # In the order of the kernel's parameters.
    operands: tuple[EpilogueOperand, ...] = ()

    def __post_init__(self) -> None:
        declared = {each.load for each in self.operands}
        for load in self.expression.loads:
            if load.name not in ACCUMULATORS and load not in declared:
                raise ValueError(f"the epilogue loads {load.name} as {load.dtype}, but has no such operand.")

    @property
    def is_identity(self) -> bool:
        return isinstance(self.expression, Load) and self.expression.name == ACCUMULATOR

    @property
    def is_curved(self) -> bool:
        """Whether it has a function that a kernel could approximate, or bend at the wrong place."""
        plain = {"add", "subtract", "multiply", "cast"}
        return any(name not in plain and not operation(name).exact for name in self.expression.operations)

    def reference(self, sums: Sequence[np.ndarray], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """From each product's sums. In float64, and not rounded to the output's type."""
        spread, accumulators = dict(zip(ACCUMULATORS, sums, strict=False)), sums[0]
        for each in self.operands:
            shape = [size if axis in each.axes else 1 for axis, size in enumerate(accumulators.shape)]
            spread[each.name] = strided_view(arrays[each.name], shape, each.strides)
        result = evaluate(self.expression, spread, exact=True).astype(np.float64, copy=False)
        return result if result.shape == accumulators.shape else np.broadcast_to(result, accumulators.shape).copy()

    def element(self, accumulators: Sequence[Any], tensors: Mapping[str, Any], index: Sequence[Any]) -> Any:
        """One element of the output, for the body of a `te.compute`."""
        from tilescout.ir.emitter import DefinitionEmitter

        loaded = {
            each.name: tensors[each.name](*each.index(index)).astype(working_type(each.operand.dtype))
            for each in self.operands
        }
        loaded |= dict(zip(ACCUMULATORS, accumulators, strict=False))
        return DefinitionEmitter().lower(self.expression, loaded.__getitem__)

    def parts(self, output_part: Sequence[Any]) -> dict[str, tuple[Any, ...]]:
        """The part of each operand that a part of the output needs, and that part itself as "out"."""
        parts = {"out": tuple(output_part)}
        for each in self.operands:
            padded = (*output_part, *[slice(None)] * (len(each.output_shape) - len(output_part)))
            parts[each.name] = each.index(padded, slice(None))
        return parts
