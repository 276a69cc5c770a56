"""Build, check and time candidates, in workers that stay alive."""

import importlib
from types import ModuleType

from tilescout.backends import Target


def backend(target: Target) -> ModuleType:
    """The module for a kind of target. It has `compile_program(program, work, target)` and a class `Rig`."""
    return importlib.import_module(f"tilescout.backends.{target.kind}.compiler")
