"""Run an execution plan on the CPU, in one native call."""

from collections.abc import Callable, Sequence

import numpy as np

from tilescout.deploy import arrays
from tilescout.deploy.archive import Archive
from tilescout.deploy.cpu import runtime
from tilescout.deploy.execution_plan import ExecutionPlan, Step, TensorSlot
from tilescout.ir.dtypes import numpy_type

# The size of a TVMFFIAny, in which graph/lower/run_steps.c keeps a call's length, its function and each argument.
_ENTRY_BYTES = 16


class CpuExecutor:
    def __init__(self, plan: ExecutionPlan, archive: Archive, threads: int) -> None:
        self._threads = threads
        self._memories = archive.constants | {
            name: arrays.aligned_empty((size,), "uint8") for name, size in plan.buffers.items()
        }
        names = dict.fromkeys(step.library for step in (*plan.setup, *plan.steps))
        self._libraries = {name: runtime.load_library(archive.constants[name].tobytes()) for name in names}
        self._runner = runtime.load_library(archive.library)
        self._views: dict[TensorSlot, np.ndarray] = {}
        self.sequence(plan.setup)()

    def write(self, slot: TensorSlot, array: np.ndarray) -> None:
        self._view(slot)[...] = array

    def read(self, slot: TensorSlot) -> np.ndarray:
        return self._view(slot).copy()

    def sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that runs these steps in order. Their arguments are packed here, once."""
        calls = [
            (self._libraries[step.library][step.function], *(arrays.as_tensor(self._view(x)) for x in step.arguments))
            for step in steps
        ]
        table = np.zeros(_ENTRY_BYTES * (1 + sum(1 + len(call) for call in calls)), np.uint8)
        end = table.ctypes.data
        for call in calls:
            end = self._runner["record_step"](end, *call)
        run_steps, start = self._runner["run_steps"], table.ctypes.data

        # The table points into `calls`, so the function keeps both alive.
        def run(kept: object = (table, calls)) -> None:
            runtime.use_threads(self._threads)
            run_steps(start)

        return run

    def _view(self, slot: TensorSlot) -> np.ndarray:
        if (view := self._views.get(slot)) is None:
            raw = self._memories[slot.memory].reshape(-1).view(np.uint8)
            view = self._views[slot] = raw[: slot.bytes].view(numpy_type(slot.dtype)).reshape(slot.shape)
        return view
