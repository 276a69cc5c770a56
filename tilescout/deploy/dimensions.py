"""Read the sizes of a model's call from its inputs and its state, or say why they do not fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilescout.deploy.execution_plan import ExecutionPlan
from tilescout.errors import OperandError
from tilescout.ir.sizes import Extent, Size, evaluate, shape_at, symbols_of, value_at

_STATE = "the state"


def spelt(shape: Sequence[Extent]) -> tuple[Any, ...]:
    return tuple(str(size) if isinstance(size, Size) else size for size in shape)


class Dimensions:
    def __init__(self, plan: ExecutionPlan) -> None:
        self._plan, kept = plan, [before.shape for before, _ in plan.state]
        symbols = symbols_of([[slot.shape for slot in plan.inputs], kept])
        self.ranges = {each.name: (each.lowest, each.highest) for each in symbols}
        self._kept = [each.name for each in symbols_of(kept)]
        # The others wait for a size that is measured.
        self._conditions = [pair for pair in plan.conditions if set(symbols_of(pair[0])) <= set(symbols)]
        # Each axis of an input that is a dimension by itself.
        self.axes = [
            (slot.name, axis, size.symbol.name)
            for slot in plan.inputs
            for axis, size in enumerate(slot.shape)
            if isinstance(size, Size) and size.symbol
        ]

    def read(self, shapes: Mapping[str, Sequence[int]], held: Mapping[str, int] | None) -> dict[str, int]:
        """`held` has the sizes of the state's dimensions, unless the state is empty."""
        sizes = dict.fromkeys(self._plan.growth, 0) if held is None else dict(held)
        sources = dict.fromkeys(sizes, _STATE)
        for slot in self._plan.inputs:
            if len(shapes[slot.name]) != len(slot.shape):
                raise _wrong_shape(slot.name, shapes[slot.name], slot.shape, sizes)
        for name, axis, dimension in self.axes:
            source = sources.setdefault(dimension, name)
            if sizes.setdefault(dimension, size := int(shapes[name][axis])) != size:
                remedy = " Call reset() to start again." if source is _STATE else ""
                raise OperandError(f"{dimension} is {sizes[dimension]} in {source}, but {size} in {name}.{remedy}")
        for dimension, (lowest, highest) in self.ranges.items():
            if not lowest <= sizes[dimension] <= highest:
                problem = f"{dimension} is {sizes[dimension]} in {sources[dimension]}"
                remedy = "Split the input, or compile" if sizes[dimension] > highest else "Compile"
                problem += f", but this model was compiled for {lowest}..{highest}."
                raise self._out_of_range(problem, f" {remedy} for a wider range.")
        for slot in self._plan.inputs:
            if tuple(shapes[slot.name]) != shape_at(slot.shape, sizes):
                raise _wrong_shape(slot.name, shapes[slot.name], slot.shape, sizes)
        for margin, words in self._conditions:
            if value_at(margin, sizes) < 0:
                found = ", ".join(f"{each.name} is {sizes[each.name]}" for each in symbols_of(margin))
                raise self._out_of_range(f"This model needs {words}, but {found}.")
        return sizes

    def held_after(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: value_at(self._plan.growth.get(name, sizes[name]), sizes) for name in self._kept}

    def _out_of_range(self, problem: str, remedy: str = "") -> OperandError:
        if self._plan.growth:
            remedy = " The state is as it was: call reset(), or compile for a wider range."
        return OperandError(problem + remedy)


def _wrong_shape(name: str, shape: Sequence[int], wanted: Sequence[Extent], sizes: Mapping[str, int]) -> OperandError:
    problem = f"The input {name} has shape {tuple(shape)}, but this model was compiled for"
    if not symbols_of(wanted):
        return OperandError(f"{problem} {wanted}. Pad or reshape it, or compile the model for that shape.")
    texts = ("(" + ", ".join(map(str, each)) + ")" for each in (wanted, evaluate(wanted, sizes)))
    return OperandError(f"{problem} {', which in this call is '.join(dict.fromkeys(texts))}.")
