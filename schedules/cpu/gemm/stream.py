"""Matmul with 1 to 8 rows, where memory is the limit: b is read once, in order, and never packed."""

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.ir.builder import round_up
from tilescout.ops import Matmul
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.packed import gemm_of, runs_along_n, write_matmul

MOST_ROWS = 8


@register
class StreamMatmul(Family[Matmul, Cpu]):
    name = "stream"
    op = "matmul"
    other_ops = ("einsum",)
    target = "cpu"
    takes_ranges = True

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        if work.m > MOST_ROWS:
            raise ScheduleError(f"it is for m up to {MOST_ROWS}; with more rows, arithmetic is the limit.")
        if work.quantised:
            raise ScheduleError("it is for floats.")
        if not (work.const_b or runs_along_n(work)):
            raise ScheduleError("b changes and runs along k, which suits the family dot.")
        return gemm_of(work, target).tiles.ranges() | {
            "n_block": sizes_up_to(work.n, 64, 8192),
            # A b in rows is read k_block rows at once, and hardware prefetchers follow about sixteen streams.
            "k_block": sizes_up_to(work.k, 32, 8192) if work.const_b else sizes_up_to(work.k, 4, 64),
            "unroll": [1, 2, 4],
            "prefetch": [0, 8, 16, 32, 64, 128] if work.const_b else [0],
            # Each vector of columns is then a stream of its own, and memory serves several faster than one.
            "apart": [0, 1] if work.const_b else [0],
        }

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        gemm = gemm_of(work, target)
        tile = gemm.tiles.default()
        if work.const_b:
            # A narrower tile costs nothing here, and may share the columns more evenly among the threads.
            widths = range(tile["vectors"], min(tile["vectors"], 4) - 1, -1)
            tile["vectors"] = min(widths, key=lambda each: round_up(work.n, each * target.lanes * gemm.threads))
            whole_k = self.knobs(work, target)["k_block"][-1]
            return tile | {"n_block": 256, "k_block": whole_k, "unroll": 1, "prefetch": 32, "apart": 1}
        # The partial sums of a block stay in L1.
        return tile | {"n_block": target.l1_bytes // 8 // max(work.m * work.products, 1), "k_block": 8, "unroll": 1}

    def check(self, work: Matmul, target: Cpu, knobs: Knobs) -> None:
        gemm_of(work, target).tiles.check(knobs)

    def features(self, work: Matmul, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return gemm_of(work, target).features(self._as_packed(work, knobs))

    def priority(self, work: Matmul, target: Cpu) -> float:
        return 2

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        return write_matmul(work, target, self._as_packed(work, knobs))

    @staticmethod
    def _as_packed(work: Matmul, knobs: Knobs) -> Knobs:
        return knobs | {"m_block": MOST_ROWS, "order": "columns", "pack_a": int(work.dtype != "float32"), "pack_b": 0}
