"""The kinds of value that a workload's fields take, each read from text or from a Python value."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, dataclass_transform

import numpy as np

from tilescout.errors import suggest
from tilescout.ir.sizes import Extent, Size, highest, lowest, symbol

# A reader returns the canonical value, or raises ValueError with the end of a sentence about the field.
Reader = Callable[[Any], Any]
# Kernels and exported files count elements in 32 bits.
MOST_ELEMENTS = 2**31 - 1


Given = TypeVar("Given")
Stored = TypeVar("Stored")
Class = TypeVar("Class", bound=type)


class Converted(Generic[Given, Stored]):
    """The annotation of a field that is given as one type and stored as another. Type checkers see a descriptor."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> Stored: ...
        def __set__(self, instance: object, value: Given) -> None: ...


Flag = Converted[bool | int, bool]
Pair = Converted[int | Sequence[int] | str, tuple[int, int]]
# It is stored as a Size if it is a range. Type checkers see the int that a Size stands in for.
Ranged = Converted[int | str | Size, int]
TypeName = Converted[str | type | np.dtype | None, str]


def field(read: Reader, doc: str, *, default: Any = dataclasses.MISSING) -> Any:
    """`doc` is shown by `help()`. A default of None is one that follows from the other fields."""
    if isinstance(read, _OneOf):
        doc += f" One of {', '.join(read.names)}."
    return dataclasses.field(default=default, metadata={"read": read, "doc": doc})


# Not declared frozen: mypy would then read an inherited `Converted` field as the type that it is given as.
@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
def workload_class(cls: Class) -> Class:
    """A frozen dataclass whose `field`s type checkers understand."""
    dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)
    return cls


def whole(lowest: int, highest: int = MOST_ELEMENTS) -> Reader:
    def read(value: Any) -> int:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (number.is_integer() and lowest <= number <= highest):
            raise ValueError(f"must be a whole number from {lowest} to {highest}.")
        return int(number)

    return read


def extent(name: str, least: int) -> Reader:
    """A whole number, or a range such as 1..512, which is read as the symbol `name`."""

    def read(value: Any) -> Extent:
        if isinstance(value, Size):
            return value
        first, dots, last = str(value).partition("..")
        if not dots:
            return whole(least)(value)
        try:
            return symbol(name, start := whole(1)(first), whole(start)(last))
        except ValueError:
            raise ValueError("is no range. Write the least size, at least 1, and then the greatest: 1..512.") from None

    return read


def real(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("must be a finite number.")
    return number


def flag(value: Any) -> bool:
    word = str(value).strip().lower().removesuffix(".0")
    if word not in ("0", "1", "false", "true", "no", "yes"):
        raise ValueError("must be 0 or 1.")
    return word in ("1", "true", "yes")


@dataclasses.dataclass(frozen=True)
class _OneOf:
    names: tuple[str, ...]

    def __call__(self, value: Any) -> str:
        # NumPy's scalar types stand for their names.
        word = str(getattr(value, "__name__", value)).strip().lower()
        if word not in self.names:
            raise ValueError(f"is unknown. {suggest(word, self.names)}")
        return word


def choice(*names: str) -> Reader:
    return _OneOf(names)


def sizes(lowest: int, count: int = 2) -> Reader:
    """One number for every side, or HxW, or for `count` 4 also TOPxLEFTxBOTTOMxRIGHT."""
    forms = "one number or HxW" if count == 2 else "one number, HxW, TOPxLEFTxBOTTOMxRIGHT or same"

    def read(value: Any) -> tuple[int, ...]:
        parts = list(value) if isinstance(value, tuple | list) else re.split("[xX\N{MULTIPLICATION SIGN}]", str(value))
        try:
            if len(parts) in (1, 2, count):
                return tuple(map(whole(lowest), parts)) * (count // len(parts))
        except ValueError:
            pass
        raise ValueError(f"must be {forms}, in whole numbers of at least {lowest}.")

    return read


def spell(value: Any) -> str:
    """The shortest text that reads back as the value."""
    if isinstance(value, Size):
        return f"{lowest(value)}..{highest(value)}"
    if isinstance(value, tuple):
        while len(value) > 1 and value[: len(value) // 2] * 2 == value:
            value = value[: len(value) // 2]
        return "x".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)
