"""Everything that a user can get wrong raises one of these, with the cause and the remedy."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that tilescout raises on purpose."""


class WorkloadError(Error, ValueError):
    """A workload is misspelt, impossible or too large."""


class TargetError(Error, ValueError):
    """A target is unknown, or cannot be used on this machine."""


class OperandError(Error, ValueError):
    """An array does not match what the kernel was built for."""


class ScheduleError(Error, ValueError):
    """A family or its knobs do not apply. A family raises it to decline, with its reason."""


class BuildError(Error):
    """A kernel did not compile, or gave a wrong result."""


class TuningError(Error):
    """A search cannot start, or found nothing that works."""


class LogError(Error):
    """A tuning log cannot be read or written."""


class ModelError(Error, ValueError):
    """A model cannot be read, lacks a shape, or uses something unsupported."""


class ArchiveError(Error):
    """A .tsk file cannot be written, is damaged, or is for another machine."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, then all of them."""
    names = list(choices)
    near = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    return (f"Did you mean {near[0]}? " if near else "") + f"Choose from: {', '.join(names)}."
