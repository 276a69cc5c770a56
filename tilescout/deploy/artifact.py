"""A compiled kernel as plain data: machine code, and what a caller must know to run it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from tilescout.ir.operand import Operand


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

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.output, *self.more_outputs

    def to_json(self) -> dict[str, Any]:
        """Everything but the library."""
        data = dataclasses.asdict(self)
        del data["library"]
        if not self.more_outputs:
            del data["more_outputs"]
        return data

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
        )
