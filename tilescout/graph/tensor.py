"""A model as a dataflow graph. Each node is a `Tensor`: a pure operation and its one result."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilescout.ir.dtypes import numpy_type

Shape = tuple[int, ...]


@dataclass(eq=False, repr=False)
class Tensor:
    """`op` is one of:

    input, constant   `data` holds a constant's value
    reshape           the same memory under another shape
    view              a transpose, slice or broadcast: see `algebra.view`
    kernel            the workload `work`; its operands and result may have any shape of the right size
    relax             result number `result` of a TensorIR `function` from Relax's importer
    concat, reduce    along `axis`; they become kernels once no pass needs to look inside them
    any other         an elementwise operation, which broadcasts its inputs
    """

    op: str
    inputs: tuple["Tensor", ...]
    shape: Shape
    dtype: str
    attributes: dict[str, Any] = field(default_factory=dict)
    data: Any = None
    # The ONNX node that it came from.
    source: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize

    @property
    def known(self) -> bool:
        """Whether its value is known at compile time."""
        return self.op == "constant"

    @property
    def scalar(self) -> Any:
        """The value of a constant with one element, else None."""
        return self.data.item() if self.known and self.size == 1 else None

    @property
    def storage(self) -> "Tensor":
        """The tensor whose memory this one is."""
        return self.inputs[0].storage if self.op == "reshape" else self

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} {self.source}>"

    def become(self, other: "Tensor") -> None:
        """Replace this node, in place, with one that computes the same values."""
        other.credit(self.source)
        self.op, self.inputs, self.attributes, self.data = other.op, other.inputs, other.attributes, other.data
        self.source = other.source

    def credit(self, source: str) -> None:
        """Set `source` on this tensor and its ancestors, where they have none."""
        if not self.source and source:
            self.source = source
            for each in self.inputs:
                each.credit(source)


@dataclass(frozen=True)
class IndexGuard:
    """Indices that must lie in [-extent, extent). Kernels clamp them, and the model raises after the run."""

    indices: Tensor
    extent: int
    node: str


@dataclass
class Graph:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    guards: list[IndexGuard] = field(default_factory=list)
    # Every tensor of the ONNX graph by name, whether or not it is still computed.
    named: dict[str, Tensor] = field(default_factory=dict)

    @property
    def roots(self) -> list[Tensor]:
        return [*self.outputs.values(), *(guard.indices for guard in self.guards)]

    def order(self) -> list[Tensor]:
        """The tensors that the outputs need, each after its inputs."""
        return in_order(self.roots)

    def computed(self) -> list[Tensor]:
        """The tensors that need a step in the execution plan."""
        return [tensor for tensor in self.order() if tensor.op not in ("input", "constant", "reshape")]

    def uses(self) -> Counter[Tensor]:
        return Counter([*self.roots, *(each for tensor in self.order() for each in tensor.inputs)])


def in_order(roots: Iterable[Tensor]) -> list[Tensor]:
    """A topological sort, without recursion, since a deep network is thousands of tensors long."""
    done: dict[Tensor, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            done[tensor] = None
        elif tensor not in done:
            stack += [(tensor, True), *((each, False) for each in reversed(tensor.inputs))]
    return list(done)


def constant(value: Any, dtype: str | None = None) -> Tensor:
    data = np.asarray(value, None if dtype is None else numpy_type(dtype))
    return Tensor("constant", (), data.shape, data.dtype.name, data=data)


def filled(shape: Sequence[int], value: float, dtype: str) -> Tensor:
    return constant(np.broadcast_to(np.asarray(value, numpy_type(dtype)), shape))
