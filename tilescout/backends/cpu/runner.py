"""Check and time kernels on this machine's CPU, where the device's arrays are NumPy's."""

import numpy as np

from tilescout.deploy.cpu import runtime
from tilescout.ir.operand import Operand
from tilescout.measure import guards
from tilescout.measure.runner import Runner


class CpuRunner(Runner):
    def warm_up(self) -> None:
        super().warm_up()
        # Loading TVM's runtime takes a second, which must not count against the first candidate's time limit.
        runtime.ffi()

    def _upload(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def _hand_over(self, array: np.ndarray) -> np.ndarray:
        return array

    def _download(self, uploaded: np.ndarray) -> np.ndarray:
        return uploaded

    def _inside(self, operand: Operand, uploaded: np.ndarray) -> np.ndarray:
        return guards.contents(operand, uploaded)
