"""A model's execution plan: the buffers and the calls of one inference. docs/models.md has the format."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from tilescout.ir.operand import Operand


@dataclass(frozen=True)
class TensorSlot(Operand):
    """A tensor that is stored at offset 0 of `memory`: a buffer's name, or a constant's in the archive."""

    memory: str = ""

    def to_json(self) -> list[Any]:
        return [self.name, self.shape, self.dtype, self.memory]

    @classmethod
    def from_json(cls, data: Any) -> Self:
        name, shape, dtype, memory = data
        return cls(name, tuple(shape), dtype, memory=memory)


@dataclass(frozen=True)
class Step:
    """A call of one function. `library` names the archive's constant that holds the machine code."""

    library: str
    function: str
    arguments: tuple[TensorSlot, ...]
    # For people: name, op, workload, schedule, origin, checked and scratch_bytes.
    about: dict[str, Any]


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
    guards: tuple[tuple[TensorSlot, int], ...]
    # Run once, on loading, to pack the weights that the compiling machine could not.
    setup: tuple[Step, ...]
    steps: tuple[Step, ...]
    # How the model was checked whole, if it was.
    checked: str | None = None

    def to_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, TensorSlot):
                return value.to_json()
            if dataclasses.is_dataclass(value):
                return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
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
        data = {"checked": None} | data
        return cls(**{field.name: parts.get(field.name, data[field.name]) for field in dataclasses.fields(cls)})
