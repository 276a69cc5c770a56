"""Keep builders in step with a user's process: the intrinsics that it has registered, and the modules it has edited."""

import re
from pathlib import Path
from typing import Any

from tilescout.family import is_built_in
from tilescout.measure import revisions

_MISSING = re.compile(r"TensorIntrin '(.+?)' is not registered")
# The intrinsics that a builder has lacked, and when each file of a family's code had last been changed.
_wanted: set[str] = set()
_modified: dict[Path, int] = {}


def supplies(cause: str) -> bool:
    """Whether a build failed for an intrinsic that this process has. If so, every later build is sent it."""
    if not (found := _MISSING.search(cause)):
        return False
    import tvm

    if tvm.s_tir.TensorIntrin.get(found[1], allow_missing=True) is None:
        return False
    _wanted.add(found[1])
    return True


def intrinsics() -> dict[str, str]:
    """Their present descriptions and implementations, as JSON."""
    if not _wanted:
        return {}
    import tvm

    registered = {name: tvm.s_tir.TensorIntrin.get(name) for name in _wanted}
    return {name: tvm.ir.save_json([each.desc, each.impl]) for name, each in registered.items()}


def register(packed: dict[str, str]) -> None:
    """The builder's side of `intrinsics`."""
    import tvm

    for name, text in packed.items():
        tvm.s_tir.TensorIntrin.register(name, *tvm.ir.load_json(text), override=True)


def edited(family: Any) -> bool:
    """Whether a file of the family's code has changed since builders may have imported it."""
    files = () if is_built_in(family) else revisions.source_files(family)
    times = {file: file.stat().st_mtime_ns for file in files}
    changed = any(_modified.get(file, time) != time for file, time in times.items())
    _modified.update(times)
    return changed
