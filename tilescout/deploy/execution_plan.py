"""A model's execution plan: the buffers and the calls of one inference. docs/models.md has the format."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, shape_at

# Left out where they are empty, so that a plan without them has format 1.
_FORMAT_3 = ("sizes", "conditions", "state", "growth", "needs", "measured", "kept_outputs")
# The functions of the steps that Python runs.
SEND, RUN, RECEIVE, MEASURE = ON_HOST = ("to_onnxruntime", "onnxruntime", "from_onnxruntime", "measure")


@dataclass(frozen=True)
class TensorSlot(Operand):
    """A tensor that is stored in `memory`: a buffer's name, or a constant's in the archive."""

    memory: str = ""
    # In bytes. Only the arguments of a GPU's steps have one, and only under torch.compile, so no file does.
    offset: int = 0

    def at(self, sizes: Mapping[str, int]) -> Self:
        """With the shape that it has in a call of these sizes."""
        return type(self)(self.name, shape_at(self.shape, sizes), self.dtype, memory=self.memory) if sizes else self

    def to_json(self) -> list[Any]:
        return [self.name, self.shape, self.dtype, self.memory, *[self.offset] * bool(self.offset)]

    @classmethod
    def from_json(cls, data: Any) -> Self:
        name, shape, dtype, memory, *offset = data
        return cls(name, tuple(shape), dtype, memory=memory, offset=offset[0] if offset else 0)


@dataclass(frozen=True)
class Step:
    """A call of one function. `library` names the archive's constant that holds the machine code."""

    library: str
    function: str
    arguments: tuple[TensorSlot, ...]
    # For people: name, op, workload, schedule, origin, checked and scratch_bytes.
    about: dict[str, Any]
    # The sizes that the function takes at call time, by its own names for them, and in its order.
    sizes: dict[str, Extent] = field(default_factory=dict)

    @property
    def on_host(self) -> bool:
        return self.function in ON_HOST


@dataclass(frozen=True)
class ExecutionPlan:
    name: str
    target: str
    # "cpu" or "cuda".
    device: str
    threads: int
    # Sizes in bytes.
    buffers: dict[str, int]
    inputs: tuple[TensorSlot, ...]
    outputs: tuple[TensorSlot, ...]
    # Checked after each run: a tensor of indices, named after its node, and the length of the axis that it indexes.
    guards: tuple[tuple[TensorSlot, Extent], ...]
    # Run once, on loading, to pack the weights that the compiling machine could not.
    setup: tuple[Step, ...]
    steps: tuple[Step, ...]
    # How the model was checked whole, if it was.
    checked: str | None = None
    # What a call's sizes must meet beside their ranges: a size that must not be negative, and that in words.
    conditions: tuple[tuple[Extent, str], ...] = ()
    # The inputs that a session keeps, each with the tensor that is copied to it after a call. For a cache that grows in
    # place the two have one memory.
    state: tuple[tuple[TensorSlot, TensorSlot], ...] = ()
    # For each dimension along which the state grows from 0, its size after a call.
    growth: dict[str, Extent] = field(default_factory=dict)
    # The packages that its steps call.
    needs: Sequence[str] = ()
    # The sizes that the data decide, each with its highest value. A step reads each in the course of a call.
    measured: dict[str, int] = field(default_factory=dict)
    # The outputs that come straight from ONNX Runtime, since their shapes are not known, each with its type.
    kept_outputs: dict[str, str] = field(default_factory=dict)

    @property
    def own_buffers(self) -> dict[str, int]:
        """Those that each session has for itself. The others hold the weights that `setup` packs."""
        packed = {step.arguments[-1].memory for step in self.setup}
        return {name: size for name, size in self.buffers.items() if name not in packed}

    def to_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, TensorSlot):
                return value.to_json()
            if dataclasses.is_dataclass(value):
                return {name: plain(each) for name, each in vars(value).items() if each or name not in _FORMAT_3}
            return list(map(plain, value)) if isinstance(value, tuple) else value

        return plain(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        def slots(entries: list[Any]) -> tuple[TensorSlot, ...]:
            return tuple(map(TensorSlot.from_json, entries))

        parts: dict[str, Any] = {name: slots(data[name]) for name in ("inputs", "outputs")}
        for name in ("setup", "steps"):
            parts[name] = tuple(Step(**each | {"arguments": slots(each["arguments"])}) for each in data[name])
        parts["guards"] = tuple((TensorSlot.from_json(slot), extent) for slot, extent in data["guards"])
        parts["state"] = tuple(map(slots, data.get("state", ())))
        parts["conditions"] = tuple(map(tuple, data.get("conditions", ())))
        return cls(**{each.name: data[each.name] for each in dataclasses.fields(cls) if each.name in data} | parts)
