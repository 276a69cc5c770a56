"""Machines as data. Each kind's module has `resolve(variant, threads)` and `names()`."""

import importlib
from types import ModuleType

from tilescout.backends.target import Target
from tilescout.errors import TargetError, suggest

KINDS = ("cpu", "cuda", "npu")


def resolve(target: str | Target = "cpu", threads: int | None = None) -> Target:
    """Read a target written `kind` or `kind:variant`."""
    if isinstance(target, Target):
        if threads not in (None, target.threads):
            raise TargetError(f"threads={threads} contradicts the target, which has {target.threads}. Leave it out.")
        return target
    kind, _, variant = str(target).strip().partition(":")
    if kind.lower() not in KINDS:
        raise TargetError(f"There is no target {str(target)[:80]!r}. {suggest(target, names())}")
    if kind.lower() == "cpu" and "@" in variant:
        return _module("board").resolve(variant, threads)
    return _module(kind.lower()).resolve(variant, threads)


def names() -> list[str]:
    return [name for kind in KINDS for name in _module(kind).names()]


def _module(kind: str) -> ModuleType:
    return importlib.import_module("tilescout.backends." + ("cpu.board" if kind == "board" else f"{kind}.target"))
