"""Reading an NPU's TOML description, so that every mistake names its key."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilescout import toml
from tilescout.errors import TargetError, suggest
from tilescout.ir.dtypes import BLOCK_FLOATS, BYTES, FLOATS, TYPES

_UNIT_TYPES = (*BYTES, *FLOATS, *BLOCK_FLOATS)
# The axis that streams through a systolic array while the other two stay.
STREAMED = {"ws": "m", "os": "k", "is": "n"}
DATAFLOWS = ("tile", *STREAMED)
# `tensorize` cannot match a loop of length 1, and the host's model of the unit keeps its tiles on the stack.
SHORTEST_SIDE, LONGEST_SIDE = 2, 256
_SMALLEST, _LARGEST = 1e-6, 1e15


class UnknownKeyError(TargetError):
    """No value would make this key right."""


@dataclass(frozen=True)
class Unit:
    """One call adds an m by k tile times a k by n tile to an m by n accumulator tile."""

    dtype: str
    m: int
    n: int
    k: int
    dataflow: str = "tile"
    # For a systolic array, the cycles follow from its shape.
    cycles: float = 0.0

    @property
    def sum_dtype(self) -> str:
        return TYPES[self.dtype].accumulator

    @property
    def call_cycles(self) -> float:
        """With the unit kept full."""
        return self.cycles if self.dataflow == "tile" else getattr(self, STREAMED[self.dataflow])

    @property
    def fill_cycles(self) -> int:
        """What a systolic array adds to a fold: loading what stays, if that is an operand, and the skew."""
        return {
            "tile": 0,
            "ws": 2 * self.k + self.n - 2,
            "is": 2 * self.k + self.m - 2,
            "os": self.m + self.n - 2,
        }[self.dataflow]


def key(name: str, default: Any = dataclasses.MISSING, lowest: float = _SMALLEST, highest: float = _LARGEST) -> Any:
    return dataclasses.field(default=default, metadata={"key": name, "lowest": lowest, "highest": highest})


def optional_key(
    name: str, default: Any, lowest: float = _SMALLEST, highest: float = _LARGEST, identifies: bool = True
) -> Any:
    """A key that leaves a machine's identity alone at its default, so that adding one orphans no tuning record.

    One that cannot change a kernel's time never `identifies`.
    """
    metadata = {"key": name, "lowest": lowest, "highest": highest, "optional": True, "identifies": identifies}
    return dataclasses.field(default=default, metadata=metadata)


def system_key(name: str, default: Any, lowest: float = 0, highest: float = _LARGEST) -> Any:
    """A key for what lies around the kernels, such as the host. Tuning records hold whatever its value is."""
    return optional_key(name, default, lowest, highest, identifies=False)


def choice_key(name: str, *choices: str) -> Any:
    """A `system_key` whose value is a word. The first is the default."""
    return dataclasses.field(default=choices[0], metadata=system_key(name, None).metadata | {"choices": choices})


def identifying(machine: Any) -> list[Any]:
    """The figures that tell one machine from another in a tuning log."""
    figures = []
    for name, field in keyed(machine).items():
        value = getattr(machine, field.name)
        if "optional" not in field.metadata:
            figures.append(value)
        elif field.metadata["identifies"] and value != field.default:
            figures.append((name, value))
    return figures


def keyed(machine: Any) -> dict[str, dataclasses.Field[Any]]:
    """A dataclass's fields by their dotted keys."""
    return {field.metadata["key"]: field for field in dataclasses.fields(machine) if field.metadata}


def read(text: str, path: Path, machine: type, label: str = "") -> dict[str, Any]:
    """The fields of `machine` from the text of a description. Errors start with `label`, or else the path."""
    document = toml.parse(text, path, TargetError)
    try:
        return _fields(document, keyed(machine), path.stem)
    except ValueError as problem:
        kind = UnknownKeyError if isinstance(problem, UnknownKeyError) else TargetError
        raise kind(f"{label or path}: {problem}") from None


def _fields(document: dict[str, Any], fields: dict[str, dataclasses.Field[Any]], stem: str) -> dict[str, Any]:
    given = dict(flatten(document))
    types = [f"unit.types.{dtype}{part}" for dtype in _UNIT_TYPES for part in ("", ".m", ".n", ".k", ".cycles")]
    modes = [name for name in given if name.startswith("unit.modes.")]
    plain = ["name", "assumed", "fitted", *fields, "unit.m", "unit.n", "unit.k", "unit.dataflow", "unit.cycles"]
    known = {*plain, *types, *modes}
    for name, value in given.items():
        if name.startswith("unit.types.") and name not in types:
            listed = types[1::5] + types[2::5] + types[3::5] + types[4::5] if name.count(".") > 2 else types[::5]
            near = [each for each in listed if each.startswith(name.rpartition(".")[0])] or types[::5]
            raise UnknownKeyError(f"the key {name[:80]} is unknown. {suggest(name, near)}")
        if name not in known and name != "unit.types" and value != {}:
            raise UnknownKeyError(
                f"the key {name[:80]} is unknown. {suggest(name, [*plain, 'unit.types', 'unit.modes'])}"
            )

    result: dict[str, Any] = {"device": given.get("name", stem)}
    if not isinstance(result["device"], str):
        raise ValueError("name must be text in quotes.")
    for name, field in fields.items():
        if choices := field.metadata.get("choices"):
            result[field.name] = word = given.get(name, field.default)
            if word not in choices:
                raise ValueError(f"{name}={repr(word)[:40]} is unknown. {suggest(word, choices)}")
        elif name in given or field.default is dataclasses.MISSING:
            limits = field.metadata["lowest"], field.metadata["highest"]
            result[field.name] = _number(given, name, field.type is int, *limits)
    for mark in ("assumed", "fitted"):
        marked = given.get(mark, [])
        if not isinstance(marked, list):
            raise ValueError(f'{mark} must be a list of keys, as in {mark} = ["dram.latency_cycles"].')
        if unknown := [name for name in marked if not isinstance(name, str) or name not in known]:
            raise ValueError(f"{mark} lists {unknown[0]!r}, which is not a key. {suggest(unknown[0], fields)}")
        result[mark] = tuple(marked)
    result["modes"] = tuple((name.removeprefix("unit.modes."), _number(given, name, False)) for name in modes)
    result["units"] = tuple(_unit(given, dtype) for dtype in _type_names(document, given))
    if bool(result.get("l0a_bytes")) != bool(result.get("l0b_bytes")):
        raise ValueError("l0a.bytes and l0b.bytes go together. Set both, or neither.")
    if (rows := result.get("mesh_rows")) and result["topology"] == "mesh" and result.get("chips", 1) % rows:
        raise ValueError(f"chips.rows={rows} does not divide chips.count={result.get('chips', 1)}.")
    for unit in result["units"]:
        a, b = (round(side * unit.k * TYPES[unit.dtype].bytes) for side in (unit.m, unit.n))
        sums = 4 * unit.m * unit.n
        least = {"l1": a + b, "l0a": 2 * a, "l0b": 2 * b, "accumulator": sums, "unified_buffer": sums}
        for memory, needed in least.items():
            if 0 < (available := result.get(f"{memory}_bytes", 0)) < needed:
                raise ValueError(
                    f"{memory}.bytes is too small: one {unit.dtype} call needs {needed} bytes, "
                    f"and {available} are available."
                )
    return result


def _type_names(document: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """`types` is a list of names, or a table that gives some of them their own shape or cycles."""
    types = document.get("unit", {}).get("types")
    if not isinstance(types, list | dict) or not types:
        raise ValueError(f'unit.types must list the types, as in types = ["int8"], from: {", ".join(_UNIT_TYPES)}.')
    for dtype in types:
        if not isinstance(dtype, str) or dtype not in _UNIT_TYPES:
            raise ValueError(f"unit.types has the unknown type {dtype!r}. {suggest(dtype, _UNIT_TYPES)}")
        if given.get(f"unit.types.{dtype}", {}) != {}:
            raise ValueError(f"unit.types.{dtype} must be a table, as in {dtype} = {{ cycles = 32 }}.")
    return list(dict.fromkeys(types))


def _unit(given: dict[str, Any], dtype: str) -> Unit:
    def own(part: str) -> str:
        return name if (name := f"unit.types.{dtype}.{part}") in given else f"unit.{part}"

    dataflow = given.get("unit.dataflow", "tile")
    if dataflow not in DATAFLOWS:
        raise ValueError(f"unit.dataflow={dataflow!r} is unknown. {suggest(dataflow, DATAFLOWS)}")
    m, n, k = (_number(given, own(side), True, SHORTEST_SIDE, LONGEST_SIDE) for side in "mnk")
    if (block := TYPES[dtype].block) and (n % block or k % block):
        side = own("n" if n % block else "k")
        raise ValueError(f"{side} must be a multiple of {block}, the elements that share an exponent in {dtype}.")
    if dataflow != "tile" and own("cycles") in given:
        raise ValueError(f"{own('cycles')} has no place beside dataflow={dataflow}, which sets the cycles. Remove one.")
    return Unit(dtype, m, n, k, dataflow, _number(given, own("cycles"), False) if dataflow == "tile" else 0.0)


def _number(given: dict[str, Any], name: str, whole: bool, lowest: float = _SMALLEST, highest: float = _LARGEST) -> Any:
    if name not in given:
        table, _, last = name.rpartition(".")
        raise ValueError(f"the key {name} is missing. Set {last} {f'under [{table}]' if table else 'at the top'}.")
    value = given[name]
    if type(value) not in (int, float) or not lowest <= value <= highest or (whole and value != int(value)):
        limits = ("above 0" if lowest == _SMALLEST else f"from {lowest}") + (
            f", up to {highest:g}" if highest < _LARGEST else ""
        )
        raise ValueError(f"{name} must be a {'whole ' * whole}number {limits}, not {repr(value)[:40]}.")
    return int(value) if whole else float(value)


def flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
