"""What a block takes of a multiprocessor, known before anything is built."""

import math
from dataclasses import dataclass

from tilescout.backends.cuda.target import MOST_REGISTERS, WARP, Cuda
from tilescout.errors import ScheduleError

# More resident blocks than this hide no more latency, and would only squeeze the registers.
_ENOUGH_THREADS = 512


@dataclass(frozen=True)
class Footprint:
    threads: int
    # An estimate for one thread: its accumulators and fragments, and some for addresses.
    registers: int
    shared_bytes: int

    def resident(self, target: Cuda) -> int:
        return target.resident_blocks(self.threads, self.registers, self.shared_bytes)

    def portable(self, target: Cuda) -> bool:
        """Whether it also fits the later GPUs that can run the target's code."""
        return self.shared_bytes <= target.portable_shared_bytes

    def launch_bound(self, target: Cuda) -> int:
        """The resident blocks that nvcc is told to leave registers for."""
        return max(1, min(self.resident(target), _ENOUGH_THREADS // self.threads))

    def check(self, target: Cuda) -> None:
        if not WARP <= self.threads <= _ENOUGH_THREADS:
            raise ScheduleError(f"a block would have {self.threads} threads, not from {WARP} to {_ENOUGH_THREADS}.")
        if self.shared_bytes > target.shared_bytes:
            raise ScheduleError(
                f"it needs {self.shared_bytes:,} bytes of shared memory, and a block has {target.shared_bytes:,}."
            )
        if not self.resident(target):
            raise ScheduleError(f"its {self.threads} threads need about {self.registers} registers each: too many.")

    def features(self, target: Cuda, blocks: int) -> dict[str, float]:
        resident = max(1, self.resident(target))
        each = max(1, blocks) / target.multiprocessors
        return {
            "shared_share": self.shared_bytes / target.shared_bytes,
            "register_share": self.registers / MOST_REGISTERS,
            "resident_warps": min(resident, math.ceil(each)) * self.threads / WARP,
            "waves": each / resident,
            "balance": each / math.ceil(each),
        }
