"""Changes to a description's keys, and their spelling in a target's name: `npu:wormhole,l1.bytes=1048576`."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescout.backends.npu.keys import UnknownKeyError, flatten
from tilescout.errors import TargetError

_NEXT_CHANGE = re.compile(r"(?:^|,)\s*(?=[\w.]+\s*=)")


def split(variant: str) -> tuple[str, dict[str, Any]]:
    """The description that a variant starts from, and its changes."""
    if variant.lower().endswith(".toml"):
        return variant, {}
    file, suffix, rest = variant.rpartition(".toml,")
    base, *pairs = _NEXT_CHANGE.split(f",{rest}" if suffix else variant)
    changes = {}
    for pair in pairs:
        name, value = (part.strip() for part in pair.split("=", 1))
        if name in changes:
            raise TargetError(f"The key {name[:80]} is changed twice.")
        changes[name] = read_value(value)
    return (file + suffix[:-1] + base).strip(), changes


def read_value(text: str) -> Any:
    """A number, a word, or a list of words in brackets."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        listed = text.startswith("[") and text.endswith("]")
        return [word.strip() for word in text[1:-1].split(",")] if listed else text


def spell(base: str, changes: Mapping[str, Any]) -> str:
    pairs = (f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in changes.items())
    return "npu:" + ",".join(filter(None, (base, *(re.sub(r'"([a-z]\w*)"', r"\1", pair) for pair in pairs))))


def checked(changes: Any) -> dict[str, Any]:
    """A user's changes, with dotted keys and the values that TOML has."""
    if not isinstance(changes, Mapping):
        raise TargetError(f'changes must be a dict, as in {{"l1.bytes": 1048576}}, not {repr(changes)[:40]}.')
    result = {}
    for name, given in flatten({str(name): value for name, value in changes.items()}):
        value = given.tolist() if isinstance(given, np.generic | np.ndarray) else given
        value = list(value) if isinstance(value, tuple) else value
        if not re.fullmatch(r"\w+(\.\w+){0,3}", name):
            raise UnknownKeyError(f"{name[:80]!r} is not a key. Write it as the description does, as in l1.bytes.")
        if not all(isinstance(each, int | float | str) for each in (value if isinstance(value, list) else [value])):
            raise TargetError(f"{name} must be a number, a word or a list of words, not {repr(given)[:40]}.")
        result[name] = value
    return result


def apply(source: str, changes: Mapping[str, Any]) -> str:
    """A description's text with these changes. Its comments and order are kept."""
    import tomlkit

    document = tomlkit.parse(source)
    for name, value in changes.items():
        *tables, last = name.split(".")
        table: Any = document
        for depth, part in enumerate(tables, 1):
            if part not in table or (tables[:depth] == ["unit", "types"] and isinstance(table[part], list)):
                names = table.get(part, ())
                table[part] = tomlkit.inline_table()
                table[part].update({str(each): tomlkit.inline_table() for each in names})
            table = table[part]
            if not isinstance(table, Mapping):
                raise UnknownKeyError(f"The key {name[:80]} is unknown: {'.'.join(tables[:depth])} is not a table.")
        if name == "unit.types" and isinstance(value, list) and isinstance(own := table.get(last), Mapping):
            # The types that stay keep their own shapes and cycles.
            value = {each: own.get(each, tomlkit.inline_table()) for each in map(str, value)}
        table[last] = value
    _require_effect(document.unwrap().get("unit"), changes)
    return tomlkit.dumps(document)


def _require_effect(unit: Any, changes: Mapping[str, Any]) -> None:
    """A change to the unit that every type overrides would give the same machine without a word."""
    types = unit.get("types") if isinstance(unit, dict) else None
    if not (isinstance(types, dict) and types):
        return
    for part in ("m", "n", "k", "cycles"):
        if f"unit.{part}" in changes and all(isinstance(own, dict) and part in own for own in types.values()):
            raise UnknownKeyError(
                f"unit.{part} would change nothing, since each type has its own. "
                f"Change unit.types.{next(iter(types))}.{part} and the like."
            )
