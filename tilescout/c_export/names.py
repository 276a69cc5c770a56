"""A model's names as C, in which they can only ever be names or text."""

import re
from collections.abc import Iterable

# Each of an export's files holds it, so that a later one knows what it may replace.
MARK = "Written by tilescout export."
TVM_PREFIX = "__tvm_ffi_"
_MOST_CHARACTERS = 100


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text)[:_MOST_CHARACTERS]


def library_name(text: str) -> str:
    """The prefix keeps a model that is called `m` or `math` from taking the place of the system's."""
    return f"ts_{identifier(text).lower()}"


def constants(prefix: str, names: Iterable[str]) -> list[str]:
    """Each is different, though the names may differ only in what C does not allow."""
    found: list[str] = []
    for name in names:
        constant = f"{prefix}_{identifier(name)}".upper()
        while constant in found:
            constant += "_"
        found.append(constant)
    return found


def quoted(text: str) -> str:
    escaped = re.sub(rb"[^\w .,:=-]", lambda match: b"\\%03o" % match[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def commented(text: str) -> str:
    """With nothing that could end a comment or a line."""
    return re.sub(r"[^\w .,:=()\[\]*+-]", "_", text, flags=re.ASCII)


def symbol_prefix(number: int) -> str:
    """For one object's functions, since each has a `main`. As long as TVM's, so it is changed in place."""
    return f"k{number}_".rjust(len(TVM_PREFIX), "_")
