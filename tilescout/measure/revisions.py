"""Name the code that a family runs, so that a failure is tried again once any of it has changed."""

import dis
import functools
import hashlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PACKAGES = ("tilescout", "tilescout.schedules", "tilescout.intrinsics")
# Libraries are known by where they are installed, except these, which may be checkouts.
_LIBRARIES = {"tilescout", "tvm", "tvm_ffi", "numpy", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}
# Where wrappers keep the functions that they call.
_WRAPPED = ("__func__", "__wrapped__", "fget", "func", "args", "keywords")


def revision(family: Any) -> str:
    """A hash of tilescout's source and of the user's code that the family reaches, wherever in its file that is."""
    import tvm
    import tvm_ffi

    parts = [part for part in _Walk(family).parts() if not isinstance(part, Path)]
    # A family names its intrinsics only in text.
    named = (
        tvm.s_tir.TensorIntrin.get(part, allow_missing=True) for part in parts if type(part) is str and part.isascii()
    )
    intrinsics = [tvm_ffi.structural_hash([each.desc, each.impl]) for each in named if each is not None]
    return hashlib.sha256(_own_source() + repr((parts, intrinsics)).encode()).hexdigest()[:12]


def source_files(family: Any) -> set[Path]:
    """The user's files that hold the family's code."""
    return {part for part in _Walk(family).parts() if isinstance(part, Path) and part.is_file()}


@functools.cache
def _own_source() -> bytes:
    folders = (Path(str(importlib.import_module(name).__file__)).parent for name in _PACKAGES)
    files = (path for folder in folders for path in sorted(folder.rglob("*.[pc]*")) if path.suffix in (".py", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


class _Walk:
    """From a family to its methods, the helpers and constants that those name, and so on. It stops at libraries."""

    def __init__(self, family: Any) -> None:
        self._package = type(family).__module__.partition(".")[0]
        # Each value, with the names that the code which led to it uses: all that it can take from a module.
        self._pending: list[tuple[Any, tuple[str, ...]]] = [(family, ())]

    def parts(self) -> Iterator[object]:
        # The values are kept so that no other takes their id.
        seen: dict[object, object] = {}
        while self._pending:
            value, names = self._pending.pop()
            if isinstance(value, str | bytes | int | float | range | Path | None):
                yield value
            elif (key := (id(value), names if isinstance(value, types.ModuleType) else ())) not in seen:
                seen[key] = value
                if isinstance(value, types.FunctionType):
                    names = tuple(_names(value.__code__))
                self._pending += [(member, names) for member in self._members(value, names)]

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
            yield from self._function(value, names)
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

    def _function(self, function: types.FunctionType, names: tuple[str, ...]) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if self._is_users(module := function.__globals__.get("__name__", "")):
            yield from self._file_of(module)
            yield function.__code__, function.__defaults__, function.__kwdefaults__
            yield [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
            yield [function.__globals__.get(name) for name in names]

    def _imported(self, code: types.CodeType) -> Iterator[object]:
        """A module that is imported inside a function may be loaded only in the builders, so its text stands for it."""
        for name in (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"):
            if (top := name.partition(".")[0]) and self._is_users(top):
                for path in self._file_of(name):
                    yield from (path, path.read_bytes())

    def _is_users(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in _LIBRARIES:
            return False
        return top == self._package or not any(_INSTALLED.intersection(path.parts) for path in self._file_of(module))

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
