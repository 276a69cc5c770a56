"""Run an execution plan on the CPU, in one native call."""

import contextlib
import copy
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.archive import Archive
from tilescout.deploy.cpu import runtime
from tilescout.deploy.execution_plan import ExecutionPlan, Step, TensorSlot
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import highest, shape_at

# The size of a TVMFFIAny, in which graph/lower/run_steps.c keeps a call's length, its function and each argument.
_ENTRY_BYTES = 16
_IN_ORDER = contextlib.nullcontext()


class CpuExecutor:
    """A buffer is as large as the highest sizes need. The system gives it pages as they are first written."""

    # Those that the vectors hold.
    _sizes: Mapping[str, int] | None

    def __init__(self, plan: ExecutionPlan, archive: Archive, threads: int) -> None:
        self._plan, own = plan, plan.own_buffers
        names = dict.fromkeys(step.library for step in (*plan.setup, *plan.steps) if not step.on_host)
        self._libraries = {name: runtime.load_library(archive.constants[name].tobytes()) for name in names}
        self._runner = runtime.load_library(archive.library)
        self._weights = {name: array.reshape(-1).view(np.uint8) for name, array in archive.constants.items()}
        self._weights |= {name: _buffer(size) for name, size in plan.buffers.items() if name not in own}
        self._allocate(threads)
        self.sequence(plan.setup)()

    def fork(self, threads: int) -> Self:
        """Another executor over the same code and weights."""
        other = copy.copy(self)
        other._allocate(threads)
        return other

    as_operand = staticmethod(arrays.as_array)

    def ordered_with(self, operands: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return _IN_ORDER

    def resize(self, sizes: Mapping[str, int]) -> None:
        if sizes != self._sizes:
            # Unset first, so that an interrupted call does not leave half of them for the next one.
            self._sizes = None
            for formulas, vector in self._vectors.items():
                vector[:] = shape_at(formulas, sizes)
            self._sizes = sizes

    def write(self, slot: TensorSlot, array: np.ndarray) -> None:
        view = self._view(slot)
        view[...] = array if array.dtype == view.dtype else arrays.as_numpy(array, slot)

    def read(self, slot: TensorSlot) -> np.ndarray:
        return self._view(slot).copy()

    def writer(self, slot: TensorSlot, out: Any, inputs: Iterable[Any]) -> Callable[[], Any]:
        """Check `out`, if there is one, and give a function that delivers an output."""
        if out is None:
            return self._view(slot).copy
        destination = arrays.as_destination(out, slot)

        def deliver() -> Any:
            destination[...] = self._view(slot)
            return out

        return deliver

    def clear(self, slot: TensorSlot) -> None:
        self._memories[slot.memory][: slot.bytes] = 0

    def copy(self, slot: TensorSlot, memory: str) -> None:
        self._memories[memory][: slot.bytes] = self._memories[slot.memory][: slot.bytes]

    def sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that runs these steps in order. Their arguments are packed here, once."""
        calls = [(self._libraries[step.library][step.function], *self._arguments(step)) for step in steps]
        table = np.zeros(_ENTRY_BYTES * (1 + sum(1 + len(call) for call in calls)), np.uint8)
        end = table.ctypes.data
        for call in calls:
            end = self._runner["record_step"](end, *call)
        run_steps, start, threads = self._runner["run_steps"], table.ctypes.data, self._threads

        # The table points into `calls`, so the function keeps both alive.
        def run(kept: object = (table, calls)) -> None:
            runtime.use_threads(threads)
            run_steps(start)

        return run

    def _allocate(self, threads: int) -> None:
        self._threads, caches = threads, {before.memory for before, _ in self._plan.state}
        own = self._plan.own_buffers.items()
        self._memories = self._weights | {name: (_sparse if name in caches else _buffer)(size) for name, size in own}
        # Steps read their sizes from these vectors, so a new size rewrites nothing else.
        formulas = dict.fromkeys(tuple(step.sizes.values()) for step in self._plan.steps if step.sizes)
        self._vectors = {each: np.zeros(len(each), np.int64) for each in formulas}
        self._sizes = None

    def _arguments(self, step: Step) -> list[Any]:
        views = [self._view(slot, tuple(map(highest, slot.shape))) for slot in step.arguments]
        views += [self._vectors[tuple(step.sizes.values())]] if step.sizes else []
        return list(map(arrays.as_tensor, views))

    def _view(self, slot: TensorSlot, shape: tuple[int, ...] | None = None) -> np.ndarray:
        return np.ndarray(shape or slot.shape, numpy_type(slot.dtype), self._memories[slot.memory])


def _buffer(size: int) -> np.ndarray:
    return arrays.aligned_empty((size,), "uint8")


def _sparse(size: int) -> np.ndarray:
    """In small pages. Only the start of each head of a cache is in use, and huge pages would hold all of it."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)
