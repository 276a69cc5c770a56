"""A model as a dataflow graph. Each node is a `Tensor`: a pure operation and its one result."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilescout.ir.dtypes import is_integer, numpy_type
from tilescout.ir.sizes import Extent, Size, symbols_of

# Each size is an int or, if it is read at call time, a `Size`.
Shape = tuple[Extent, ...]


@dataclass(eq=False, repr=False)
class Tensor:
    """`op` is one of:

    input, constant   `data` holds a constant's value
    sizes             integers that follow from the sizes of a call, as an array of objects in `data`
    positions         0, 1, 2 and so on, up to a length that is read at call time
    reshape           the same memory under another shape. After the last pass, it may be the part from `offset` on
    view              a transpose, slice or broadcast: see `algebra.view`
    kernel            the workload `work`; its operands and result may have any shape of the right size
    relax             result number `result` of a TensorIR `function` from Relax's importer
    concat, reduce    along `axis`; they become kernels once no pass needs to look inside them
    append            a buffer that is longer along `axis` than its input, which is written into it from `start` on
    splice            a past, new entries and where along `axis` they start in each sequence: see `movement.Splice`
    measure           reads its input as the size `name`, of at most `highest`
    onnxruntime       with to_onnxruntime and from_onnxruntime, the steps of a region: see `onnx/fallback.py`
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
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> Extent:
        return self.size * numpy_type(self.dtype).itemsize

    @property
    def known(self) -> bool:
        """Whether its value is known at compile time."""
        return self.op == "constant"

    @property
    def folded(self) -> bool:
        """Whether `data` has its value: it is a constant, or follows from the sizes of the call alone."""
        return self.op in ("constant", "sizes")

    @property
    def empty(self) -> bool:
        """Whether it has no elements, whatever the sizes of the call."""
        return 0 in self.shape

    @property
    def scalar(self) -> Any:
        """The value of a constant with one element, else None."""
        return self.data.item() if self.known and self.size == 1 else None

    @property
    def storage(self) -> "Tensor":
        """The tensor whose memory this one is."""
        return self.inputs[0].storage if self.op == "reshape" else self

    @property
    def offset(self) -> int:
        """Where it starts in `storage`, in bytes."""
        return self.inputs[0].offset + self.attributes.get("offset", 0) if self.op == "reshape" else 0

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
    extent: Extent
    node: str


@dataclass(frozen=True)
class State:
    """An input that a session keeps, and gives the value of an output after each call."""

    output: str
    before: Tensor
    after: Tensor
    # The output's shape. If it grows in place, `after` is the whole cache, and this is the part of it that is filled.
    shape: Shape
    in_place: bool = False


@dataclass
class Graph:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    guards: list[IndexGuard] = field(default_factory=list)
    # Every tensor of the ONNX graph by name, whether or not it is still computed.
    named: dict[str, Tensor] = field(default_factory=dict)

    # By the input's name. Neither it nor its output is among `inputs` and `outputs`.
    state: dict[str, State] = field(default_factory=dict)
    # For each dimension along which the state grows, its size after a call.
    growth: dict[str, Extent] = field(default_factory=dict)
    # Sizes that must not be negative in a call, each with that in words.
    conditions: dict[Extent, str] = field(default_factory=dict)
    # For inputs that give a length, the value that suits the shapes. Sample inputs have it.
    usual_values: dict[Tensor, Extent] = field(default_factory=dict)
    # What a race in the model chose for its workloads: see `Lineup`.
    schedules: dict[str, Any] = field(default_factory=dict)
    # The sizes that the data decide, each with the step that reads it.
    measured: dict[str, Tensor] = field(default_factory=dict)
    # The outputs whose values stay with ONNX Runtime, each with its type. In `outputs` each is its region's step.
    kept_outputs: dict[str, str] = field(default_factory=dict)

    # Whether the inputs and the outputs share no buffer with other tensors, so that a caller's can take their place.
    own_buffers: bool = False

    @property
    def roots(self) -> list[Tensor]:
        kept = (each.after for each in self.state.values())
        # Measured sizes come first, since a tensor may have one in its shape and read nothing that it follows from.
        return [*self.measured.values(), *self.outputs.values(), *(guard.indices for guard in self.guards), *kept]

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """Of the dimensions whose sizes are read at call time."""
        given = (*self.inputs.values(), *(each.before for each in self.state.values()))
        return {each.name: (each.lowest, each.highest) for each in symbols_of([x.shape for x in given])}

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
    """The value may hold Sizes."""
    if _holds_sizes(value):
        data, dtype = np.array(value, object), dtype or "int64"
        whole = Tensor("sizes", (), data.shape, dtype if is_integer(dtype) else "int64", data=data)
        return whole if whole.dtype == dtype else Tensor("cast", (whole,), data.shape, dtype)
    data = np.asarray(value, None if dtype is None else numpy_type(dtype))
    return Tensor("constant", (), data.shape, data.dtype.name, data=data)


def filled(shape: Sequence[Extent], value: float, dtype: str) -> Tensor:
    if is_ranged(shape):
        return Tensor("view", (constant(value, dtype),), tuple(shape), dtype, {"picks": ()})
    return constant(np.broadcast_to(np.asarray(value, numpy_type(dtype)), shape))


def joint_source(tensors: Sequence[Tensor]) -> str:
    """One name for merged layers, in which the path that they share stands once."""
    sources = [each.source for each in tensors]
    shared = os.path.commonprefix(sources).rfind("/") + 1  # noqa: RUF071  (it is cut at a slash)
    return sources[0][:shared] + "+".join(each[shared:] for each in sources)


def is_ranged(sizes: Iterable[Any]) -> bool:
    return any(isinstance(each, Size) for each in sizes)


def _holds_sizes(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and is_ranged(value.flat)
    return is_ranged(value if isinstance(value, tuple | list) else [value])
