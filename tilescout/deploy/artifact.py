"""A compiled kernel as plain data: machine code, and what a caller must know to run it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, evaluate


@dataclass(frozen=True)
class Artifact:
    """The library exports `main(*inputs, *outputs)`, and `prepare_NAME(operand, laid_out)` for each of `prepared`."""

    library: bytes = field(repr=False)
    inputs: tuple[Operand, ...]
    output: Operand
    # The form in which `main` takes the operands that are laid out ahead.
    prepared: tuple[Operand, ...]
    # Where the operands live: "cpu" or "cuda".
    device: str
    architecture: str
    features: tuple[str, ...]
    threads: int
    # Figures from the compiler, such as scratch bytes or registers.
    details: dict[str, Any] = field(default_factory=dict)
    # The outputs after the first, of a user's function that has several.
    more_outputs: tuple[Operand, ...] = ()
    # The symbols that the operands' shapes hold, in the order in which `main` takes them. `at` gives them values.
    sizes: dict[str, Extent] = field(default_factory=dict)
    # What a CPU's library was linked from, for the export for C. A file does not hold it.
    object_code: bytes = field(default=b"", repr=False, compare=False, kw_only=True)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.output, *self.more_outputs

    def at(self, sizes: Mapping[str, int]) -> Self:
        """The same code, for calls at these sizes alone."""
        return evaluate(self, sizes)

    @property
    def main_parameters(self) -> tuple[Operand, ...]:
        forms = {each.name: each for each in self.prepared}
        return *(forms.get(each.name, each) for each in self.inputs), *self.outputs

    def to_json(self) -> dict[str, Any]:
        """Everything but the code."""
        data = dataclasses.asdict(self)
        del data["library"], data["object_code"]
        return {name: value for name, value in data.items() if value or name not in ("more_outputs", "sizes")}

    @classmethod
    def from_json(cls, data: dict[str, Any], library: bytes) -> Self:
        return cls(
            library,
            tuple(map(Operand.from_json, data["inputs"])),
            Operand.from_json(data["output"]),
            tuple(map(Operand.from_json, data["prepared"])),
            data["device"],
            data["architecture"],
            tuple(data["features"]),
            data["threads"],
            data["details"],
            tuple(map(Operand.from_json, data.get("more_outputs", ()))),
            data.get("sizes", {}),
        )
