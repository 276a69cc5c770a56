"""One ONNX node as a converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.graph.tensor import Graph, IndexGuard, Tensor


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

    def __getitem__(self, number: int) -> Any:
        return self.inputs[number] if number < len(self.inputs) else None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def numbers(self, number: int, attribute: str = "", default: Any = None) -> Any:
        """A list that older opsets give as an attribute, and newer ones as an input that must be constant."""
        if (tensor := self[number]) is None:
            return self.get(attribute, default)
        if not tensor.known:
            raise ValueError(f"its input {number} decides a shape, and so must not depend on the values of the inputs")
        return tensor.data.reshape(-1).tolist()

    def guard(self, indices: Tensor, extent: int) -> None:
        """Check indices against an axis: at once if they are constant, else after each run."""
        if not indices.known:
            self.graph.guards.append(IndexGuard(indices, extent, self.name))
        elif (outside := indices.data[(indices.data < -extent) | (indices.data >= extent)]).size:
            raise ValueError(f"the index {outside[0]} is out of range for an axis of {extent}")


Converter = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Converter], Converter]:
    """Register a function from a node to its output, or to a list of its outputs."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def require(condition: object) -> None:
    if not condition:
        raise Declined
