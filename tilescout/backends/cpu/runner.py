"""Check and time kernels on this machine's CPU, where the device's arrays are NumPy's."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilescout.backends.cpu.target import Cpu
from tilescout.deploy import arrays
from tilescout.deploy.cpu import runtime
from tilescout.deploy.kernel import Kernel
from tilescout.ir.operand import Operand
from tilescout.measure import guards
from tilescout.measure.runner import Runner

# Twice the last cache is enough to empty it. Weights so small that they need more copies take no time to fetch.
_CACHES_TO_EMPTY, _MOST_COPIES = 2, 512
_MOST_COPIED_BYTES = 256 << 20


class CpuRunner(Runner):
    target: Cpu

    def warm_up(self) -> None:
        super().warm_up()
        # Loading TVM's runtime takes a second, which must not count against the first candidate's time limit.
        runtime.ffi()

    def _cooled(self, bound: Kernel) -> Callable[..., Any]:
        """Each call reads the next of several copies of the weights, while the activations stay warm."""
        own = sum(each.nbytes for each in bound._constants.values())
        between = min(self.footprint, _CACHES_TO_EMPTY * self.target.l3_bytes, _MOST_COPIED_BYTES)
        if not 0 < own < between:
            return bound
        copies = [copy.copy(bound) for _ in range(min(_MOST_COPIES, round(between / own)))]
        for each in copies:
            each._set_constants({name: arrays.aligned_copy(array) for name, array in bound._constants.items()})
        ring = itertools.cycle(copies)
        return lambda *operands, out: next(ring)(*operands, out=out)

    def _upload(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def _hand_over(self, array: np.ndarray) -> np.ndarray:
        return array

    def _download(self, uploaded: np.ndarray) -> np.ndarray:
        return uploaded

    def _inside(self, operand: Operand, uploaded: np.ndarray) -> np.ndarray:
        return guards.contents(operand, uploaded)
