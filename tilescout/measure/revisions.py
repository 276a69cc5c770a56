"""Name the code that a family runs, so that a failure is tried again once any of it has changed."""

import dis
import functools
import hashlib
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PACKAGES = ("tilescout", "tilescout.schedules", "tilescout.intrinsics")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
# Where wrappers keep the functions that they call.
_WRAPPED = ("__func__", "__wrapped__", "fget", "func", "args", "keywords")


def revision(family: Any) -> str:
    """A hash of tilescout's source and of the user's code that the family reaches, wherever in its file that is."""
    parts = [part for part in _Walk(family).parts(family) if not isinstance(part, Path)]
    return hashlib.sha256(_own_source() + repr(parts).encode()).hexdigest()[:12]


def source_files(family: Any) -> set[Path]:
    """The user's files that hold the family's code."""
    return {part for part in _Walk(family).parts(family) if isinstance(part, Path) and part.is_file()}


@functools.cache
def _own_source() -> bytes:
    folders = (Path(str(importlib.import_module(name).__file__)).parent for name in _PACKAGES)
    files = (path for folder in folders for path in sorted(folder.rglob("*.[pc]*")) if path.suffix in (".py", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


class _Walk:
    """From a family to its methods, the helpers and constants that those name, and so on. It stops at libraries."""

    def __init__(self, family: Any) -> None:
        self._package = type(family).__module__.partition(".")[0]
        # The values are kept so that no other takes their id.
        self._seen: dict[object, object] = {}

    def parts(self, value: Any, names: tuple[str, ...] = ()) -> Iterator[object]:
        """`names` are those that the calling code uses, and so all that it can take from a module."""
        if isinstance(value, str | bytes | int | float | range | None):
            yield value
        elif (key := (id(value), names if isinstance(value, types.ModuleType) else ())) not in self._seen:
            self._seen[key] = value
            for member in self._members(value, names):
                yield from [member] if isinstance(member, Path) else self.parts(member, names)

    def _members(self, value: Any, names: tuple[str, ...]) -> Iterator[object]:
        if isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, dict):
            yield from list(value.items())
        elif isinstance(value, set | frozenset):
            yield sorted(repr(each) for each in value if isinstance(each, str | int | float))
        elif isinstance(value, types.CodeType):
            yield value.co_code, value.co_names, value.co_consts
            yield from self._imported(value)
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.ModuleType):
            if self._is_users(value.__name__):
                yield from self._file_of(value.__name__)
                yield [vars(value).get(name) for name in names]
        elif isinstance(value, type):
            for owner in (each for each in value.__mro__ if self._is_users(each.__module__)):
                yield from self._file_of(owner.__module__)
                yield [each for name, each in vars(owner).items() if callable(each) or not name.startswith("__")]
        elif type(value).__module__ in ("builtins", "functools"):
            yield [getattr(value, name, None) for name in _WRAPPED]
        elif self._is_users(type(value).__module__) or type(value).__module__.startswith("tilescout."):
            yield type(value), getattr(value, "__dict__", None)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if self._is_users(module := function.__globals__.get("__name__", "")):
            yield from self._file_of(module)
            names = tuple(_names(function.__code__))
            cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
            used = [function.__globals__.get(name) for name in names]
            yield from self.parts(
                [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used], names
            )

    def _imported(self, code: types.CodeType) -> Iterator[object]:
        """A module that is imported inside a function may be loaded only in the builders, so its text stands for it."""
        for name in (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"):
            if (top := name.partition(".")[0]) and self._is_users(top):
                for path in self._file_of(name):
                    yield from (path, path.read_bytes())

    def _is_users(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top == "tilescout" or top in sys.stdlib_module_names:
            return False
        return top == self._package or not any(str(path).startswith(_INSTALLED) for path in self._file_of(module))

    @staticmethod
    def _file_of(module: str) -> list[Path]:
        file = getattr(sys.modules.get(module), "__file__", None)
        if module.isidentifier() and module not in sys.modules and (spec := importlib.util.find_spec(module)):
            file = spec.origin
        return [Path(file)] if file and Path(file).is_file() else []


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
