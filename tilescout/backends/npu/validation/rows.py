"""What the kinds of measurement share: a row with its program, and reading its cells."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilescout import tables
from tilescout.backends.npu.keys import Unit
from tilescout.backends.npu.model.pipeline import Pipeline
from tilescout.backends.npu.model.timing import figures
from tilescout.backends.npu.target import Npu
from tilescout.errors import suggest
from tilescout.ops import Workload

TYPE_NAMES = {"bfloat8_b": "bfp8", "bfloat4_b": "bfp4", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Measured:
    line: int
    work: Workload
    # A CoreProgram, unless a subclass times the row in its own way.
    program: Any
    # How the machine was set up for this row, as changes to its description.
    setup: dict[str, Any]
    # Nanoseconds, or for a row of a systolic array's cycles, those. None if the row only asks for a prediction.
    value: float | None
    counts_cycles: bool = False
    # What it shares with the rows that differ from it only in chunk sizes, if its kind has them.
    problem: tuple[Any, ...] | None = None

    @property
    def fold(self) -> tuple[Any, ...]:
        """What it shares with the rows that cross-validation leaves out with it."""
        return self.work.flops, self.work.output.shape

    def cycles(self, target: Npu) -> float:
        return Pipeline(self.program, self.machine(target)).cycles

    def machine(self, target: Npu) -> Npu:
        return dataclasses.replace(target, **self.setup)

    def predict(self, target: Npu) -> dict[str, Any]:
        return figures(self.program, self.work, self.machine(target))


@dataclass(frozen=True)
class Kind:
    """One kind of file."""

    # A file is of the first kind whose required columns it has.
    required: Sequence[str]
    optional: Sequence[str]
    # Builds the schedule that a row describes. It raises ValueError for a bad cell.
    read: Callable[[tables.Row, Npu], Measured]
    # The keys that --fit moves for it, if they are not the description's `fitted`.
    constants: Sequence[str] = ()


def type_in(cells: dict[str, str], column: str, target: Npu, default: str = "") -> str:
    """One of the unit's types, by tilescout's name for it or Tenstorrent's."""
    dtype = choice(cells, column, [*target.types, *TYPE_NAMES], default or target.types[0])
    return target.unit(TYPE_NAMES.get(dtype, dtype)).dtype


def unit_in(cells: dict[str, str], dtype: str, target: Npu) -> Unit:
    """The unit for this type, at the row's math_fidelity if it has one."""
    if "math_fidelity" not in cells:
        return target.unit(dtype)
    modes = {name.lower(): cycles for name, cycles in target.modes}
    if not modes:
        raise ValueError(f"math_fidelity names a mode, and {target} has no [unit.modes]. Add them, or drop it.")
    return dataclasses.replace(target.unit(dtype), cycles=modes[choice(cells, "math_fidelity", list(modes))])


def flag(cells: dict[str, str], column: str, default: bool = False) -> bool:
    return choice(cells, column, ["0", "1", "false", "true"], str(default)) in ("1", "true")


def choice(cells: dict[str, str], column: str, names: list[str], default: str = "") -> str:
    word = cells.get(column, default).lower().rpartition(".")[2]
    if word not in names:
        raise ValueError(f"{column}={cells.get(column, '')[:40]} is unknown. {suggest(word, names)}")
    return word


def whole_number(cells: dict[str, str], column: str, default: int | None = None, highest: int = 2**24) -> int:
    number = positive_number(cells, column) or default
    if number is None:
        raise ValueError(f"{column} is empty.")
    if number != int(number) or number > highest:
        raise ValueError(f"{column}={cells[column][:40]} must be a whole number up to {highest}.")
    return int(number)


def positive_number(cells: dict[str, str], column: str) -> float | None:
    if column not in cells:
        return None
    try:
        number = float(cells[column])
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{column}={cells[column][:40]} must be a number above 0.")
    return number
