"""Recover what is lost when MetaSchedule's C++ calls a part: its exceptions, its Python class, and the caller."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tvm_ffi
from tvm.s_tir import meta_schedule

from tilescout.errors import LogError, TargetError, TuningError, WorkloadError

_raised = threading.local()
# An exception that crosses C++ is made again from its name and message, as a RuntimeError unless the name is known.
for _kind in (KeyboardInterrupt, LogError, TargetError, TuningError, WorkloadError):
    tvm_ffi.register_error(_kind.__name__, _kind)


def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the very exception, with its cause: MetaSchedule's thread pool passes on only its text."""

    @functools.wraps(method)
    def call(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BaseException as error:
            _raised.error = error
            raise

    return call


@contextmanager
def original_errors() -> Iterator[None]:
    """Raise what a guarded method raised. An error of TVM's own is the fault of a part that the user gave."""
    _raised.error = None
    try:
        yield
    except Exception as error:  # TVM's errors share no narrower base
        original = _raised.error or error
        if isinstance(original, RuntimeError) and "KeyboardInterrupt" in str(original):
            raise KeyboardInterrupt from None
        if isinstance(original, RuntimeError) and (crossed := getattr(original, "__tvm_ffi_error__", None)):
            raise TuningError(
                f"A part of the search failed: {crossed.kind}: {crossed.message.strip()[-500:]}"
            ) from error
        raise original from original.__cause__
    finally:
        _raised.error = None


class RunningSearch(NamedTuple):
    """The arguments of a call of TVM's `TaskScheduler.tune`."""

    scheduler: Any
    tasks: Any
    builder: Any
    runner: Any
    database: Any
    cost_model: Any


def running_search() -> RunningSearch | None:
    """The search of TVM's that is calling, if any.

    MetaSchedule gives a builder a scheduled module and nothing else, and a check needs the definition. It also tells
    no part which others it has been put with.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not meta_schedule.TaskScheduler.tune.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    return RunningSearch(*(frame.f_locals[name] for name in ("self", *RunningSearch._fields[1:])))
