"""One ONNX node as a converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilescout.deploy.execution_plan import MEASURE
from tilescout.graph.extents import as_limit, known_bounds
from tilescout.graph.tensor import Graph, IndexGuard, Tensor
from tilescout.ir.sizes import Extent, Size, highest, lowest, symbol


class Declined(Exception):
    """Raised by a converter to pass a node on to the importer's fallbacks."""


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    # None stands for an optional input that is left out.
    inputs: list[Any]
    attributes: dict[str, Any]
    # For each output, whether the model names it.
    wanted: Sequence[bool]
    opset: int
    graph: Graph
    # Whether a slice may be taken to end inside its axis where the ranges leave that open. Calls then check it.
    slices_fit: bool = False

    def __getitem__(self, number: int) -> Any:
        return self.inputs[number] if number < len(self.inputs) else None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def convert(self, op: str, inputs: list[Any], **attributes: Any) -> Any:
        """What another operator gives for these inputs, with this node's attributes and further ones."""
        opset, attributes = self.get("opset", self.opset), self.attributes | attributes
        return CONVERTERS[op](replace(self, op=op, inputs=inputs, attributes=attributes, opset=opset))

    def numbers(self, number: int, attribute: str = "", default: Any = None) -> Any:
        """A list that older opsets give as an attribute, and newer ones as an input of constants or Sizes."""
        if (tensor := self[number]) is None:
            return self.get(attribute, default)
        if not tensor.folded:
            raise ValueError(f"its input {number} decides a shape, and so must not depend on the values of the inputs")
        return tensor.data.reshape(-1).tolist()

    def assume(self, margin: Extent, words: str = "") -> None:
        """Have each call check that a size is not negative, unless its range says so. `words` follow "it needs"."""
        words = words or as_limit(margin)
        if highest(margin) < 0:
            raise ValueError(f"it needs {words}")
        if lowest(margin) < 0:
            self.graph.conditions.setdefault(margin, f"{words} for the node {self.name}")

    def measure(self, value: Tensor, what: str, most: Extent) -> Extent:
        """An integer that the data decide, from 0 to `most`, as a size."""
        name = f"{self.name}.{what}"
        name += "'" * sum(each.startswith(name) for each in self.graph.measured)
        attributes = {"name": name, "highest": highest(most)}
        self.graph.measured[name] = step = Tensor(MEASURE, (value,), (1,), "uint8", attributes)
        step.credit(self.name)
        size = symbol(name, 0, highest(most))
        self.assume(most - size, f"{name} to be at most {most}")
        return size

    def guard(self, indices: Tensor, extent: Extent) -> None:
        """Check indices against an axis: at once if they are constant, before a run if sizes decide, else after it."""
        if indices.empty or (indices.op == "view" and _outside(indices.inputs[0], lowest(extent)) == []):
            return
        if indices.known and not isinstance(extent, Size):
            if outside := _outside(indices, extent):
                raise ValueError(f"the index {outside[0]} is out of range for an axis of {extent}")
        elif extremes := _extremes(indices):
            for index in extremes:
                self.assume(extent + index if lowest(index) < 0 and indices.folded else 0)
                self.assume(extent - 1 - index)
        else:
            if all((each.indices, each.extent) != (indices, extent) for each in self.graph.guards):
                self.graph.guards.append(IndexGuard(indices, extent, self.name))


def _outside(indices: Tensor, extent: int) -> list[int] | None:
    """The first that is out of range, if any is. None if they are not constant."""
    return indices.data[(indices.data < -extent) | (indices.data >= extent)][:1].tolist() if indices.known else None


def _extremes(indices: Tensor) -> Sequence[Extent] | None:
    """Some of the indices, which are in range only if all are."""
    if indices.folded:
        return [int(indices.data.min()), int(indices.data.max())] if indices.known else list(indices.data.flat)
    return known_bounds(indices) if lowest(indices.size) > 0 else None


Converter = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Converter], Converter]:
    """Register a function from a node to its output, or to a list of its outputs."""
    return entered_in(CONVERTERS, ops)


def entered_in(table: dict[str, Any], ops: tuple[str, ...]) -> Callable[[Any], Any]:
    """A decorator that makes a function the table's converter for these operators."""

    def register(converter: Any) -> Any:
        table.update(dict.fromkeys(ops, converter))
        return converter

    return register


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def require(condition: object) -> None:
    if not condition:
        raise Declined
