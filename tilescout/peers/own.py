"""`tilescout.baseline`: a user's own callable as a library to compare with."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from tilescout.backends import backend_of
from tilescout.errors import Error
from tilescout.measure.runner import Runner
from tilescout.measure.timing import Call


@dataclass(frozen=True)
class Baseline:
    function: Callable[..., Any]
    convert: Callable[[Any], Any] | None

    @contextmanager
    def prepare(self, runner: Runner) -> Iterator[Call]:
        on_host = backend_of(runner.target).uses_host_cpu
        # Our own arrays on a GPU have no arithmetic, and PyTorch's are what a function there is written for.
        if not on_host and "torch" in sys.modules:
            from tilescout.peers.torch_calls import as_torch

            inputs = [as_torch(runner.inputs[each.name]).cuda() for each in runner.work.inputs]
        else:
            inputs = runner.copied_inputs()
        with threadpool_limits(runner.target.threads if on_host else None):
            yield functools.partial(self.function, *(map(self.convert, inputs) if self.convert else inputs))


def baseline(function: Callable[..., Any], *, convert: Callable[[Any], Any] | None = None) -> Baseline:
    """A contender for `compare`, which checks and times it like a library.

    Parameters
    ----------
    function : callable
        Takes the workload's inputs in order, and returns its output, or a tuple of them. On a CPU it gets NumPy
        arrays. On a GPU it gets PyTorch's tensors if PyTorch has been imported, and otherwise arrays that have
        `__cuda_array_interface__`.
    convert : callable, optional
        Applied once to each input, outside the timing: `torch.from_dlpack`, for one.
    """
    for name, value in {"function": function, "convert": convert or function}.items():
        if not callable(value):
            raise Error(f"A baseline's {name} must be callable, not {value!r:.60}.")
    return Baseline(function, convert)
