"""A compiled kernel as plain data: machine code, and what a caller must know to run it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


def numpy_type(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@dataclass(frozen=True)
class Bounds:
    """The values that an integer operand may hold."""

    lowest: int
    highest: int
    # For a block table: entry j of a row is read only while j * step is below that row's value of operand `upto`.
    upto: str | None = None
    step: int = 1


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: str
    # A weight: a schedule may lay it out ahead of time.
    constant: bool = False
    bounds: Bounds | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        bounds = Bounds(**data["bounds"]) if data["bounds"] else None
        return cls(data["name"], tuple(data["shape"]), data["dtype"], data["constant"], bounds)


@dataclass(frozen=True)
class Artifact:
    """The library exports `main(*inputs, output)`, and `prepare_NAME(operand, laid_out)` for each of `prepared`."""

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

    def to_json(self) -> dict[str, Any]:
        """Everything but the library."""
        data = dataclasses.asdict(self)
        del data["library"]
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
        )
