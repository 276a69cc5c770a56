"""The libraries that kernels are compared with.

A backend lists its peers. Each has a context manager of `(work, inputs, threads)` that gives a call, or raises
Unsupported. It may lay out constant operands first; the call does everything else.
"""

import importlib.util
import pkgutil
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from tilescout.backends import Target, backend_of
from tilescout.errors import Error, suggest
from tilescout.measure.timing import Call
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function


class Unsupported(Exception):
    """The library has no kernel for this workload."""


def failure(error: Exception) -> str:
    """A library's release may lack an operator or a type, and each has its own exceptions for that."""
    return f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def prepare_peers(
    stack: ExitStack, work: Workload, target: Target, inputs: dict[str, np.ndarray], names: Iterable[str] | None
) -> tuple[dict[str, Call], dict[str, str]]:
    """A call for each peer that can do the work, and the reason for each that cannot."""
    known = backend_of(target).peers
    calls, absent = {}, {}
    for name in known if names is None else names:
        if name not in known:
            raise Error(f"There is no peer {name} for {target}. {suggest(name, known)}")
        try:
            if isinstance(work, Function):
                raise Unsupported("it has no call for a definition of your own: compare with a baseline")
            if work.has_coded_weights and not known[name].decodes_weights:
                raise Unsupported("it has no kernel for weights of this format")
            if getattr(work, "rescaled", False):
                raise Unsupported("it has no kernel that requantises twice")
            if not all(map(importlib.util.find_spec, known[name].packages)):
                raise Unsupported("not installed")
            prepare = pkgutil.resolve_name(known[name].prepare)
            calls[name] = stack.enter_context(prepare(work, inputs, target.threads))
        except Unsupported as reason:
            absent[name] = str(reason)
        except Exception as error:
            absent[name] = failure(error)
    return calls, absent
