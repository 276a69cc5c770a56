"""The knobs, limits and launches that the `simt` and `mma` GEMM families share."""

import itertools
from abc import abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges
from tilescout.ops.contraction import Contraction
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.common.epilogue import write_reduction
from tilescout.schedules.cuda.common.gemm_block import ThreadBlock, scheduler_for
from tilescout.schedules.cuda.common.gemm_chunked import ChunkedGemm
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.writer import Call

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
# A split with fewer k tiles than this spends its time filling the pipeline.
_FEWEST_K_TILES = 4
_LAUNCH_SECONDS = 3e-6


class ChunkedGemmFamily(Family[Contraction, Cuda]):
    """A subclass gives the knobs and the mainloop of one thread block."""

    target = "cuda"
    takes_ranges = True
    algo: ClassVar[str | None] = "direct"
    # Whether its arithmetic takes 32-bit operands.
    widened: ClassVar[bool]
    # The multiply-adds for each loaded element at which loading takes half of the time.
    half_speed_reuse: ClassVar[int]

    @abstractmethod
    def tile_knobs(self, gemm: ChunkedGemm, target: Cuda) -> Ranges: ...

    @abstractmethod
    def starting_points(self, gemm: ChunkedGemm) -> list[Knobs]:
        """Good tiles of several sizes."""

    @abstractmethod
    def footprint(self, gemm: ChunkedGemm, knobs: Knobs) -> Footprint:
        """Raises ScheduleError for a tile that its threads cannot share out."""

    @abstractmethod
    def write_block(self, block: ThreadBlock) -> None: ...

    def gemm(self, work: Contraction) -> ChunkedGemm:
        return ChunkedGemm(work, self.widened, self.algo == "im2col")

    def knobs(self, work: Contraction, target: Cuda) -> Ranges:
        gemm = self.gemm(work)
        gemm.require_indexable()
        splits = [each for each in _SPLITS if each == 1 or each * _FEWEST_K_TILES * 8 <= gemm.k]
        groups = [1, 4, 8, 16] if min(gemm.m, gemm.n) > 1024 else [1]
        return self.tile_knobs(gemm, target) | {"split": splits, "group": groups}

    def default(self, work: Contraction, target: Cuda) -> Knobs:
        """The starting point and split with the least estimated time, among the portable ones."""
        gemm, ranges, timed = self.gemm(work), self.knobs(work, target), []
        for point, split in itertools.product(self.starting_points(gemm), ranges["split"]):
            fitted = {name: value if value in ranges[name] else ranges[name][-1] for name, value in point.items()}
            with suppress(ScheduleError):
                self.check(work, target, knobs := fitted | {"split": split, "group": 8})
                too_large = not self.footprint(gemm, knobs).portable(target)
                timed.append(((too_large, self._estimate(work, target, knobs)), knobs))
        return min(timed, key=lambda pair: pair[0])[1]

    def _estimate(self, work: Contraction, target: Cuda, knobs: Knobs) -> float:
        """Seconds, roughly: good enough to rank a few tiles."""
        gemm, features, split = self.gemm(work), self.features(work, target, knobs), knobs["split"]
        scheduler, reuse, warps = scheduler_for(gemm, knobs), features["reuse"], features["resident_warps"]
        # Few warps leave latency unhidden, and the pipeline takes about two k tiles to fill and drain.
        efficiency = reuse / (reuse + self.half_speed_reuse) * warps / (warps + 2) * features["balance"]
        k_tiles = scheduler.tiles * split * (scheduler.k_tiles_per_split + 2)
        flops = 2 * k_tiles * knobs["rows"] * knobs["columns"] * knobs["depth"]
        seconds = flops / (efficiency * target.peak_flops("float32" if self.widened else work.dtype))
        reduction = (split > 1) * (_LAUNCH_SECONDS + 4 * split * work.output.size / target.bytes_per_second)
        return max(seconds, work.bytes / target.bytes_per_second) + reduction

    def check(self, work: Contraction, target: Cuda, knobs: Knobs) -> None:
        gemm, split = self.gemm(work), knobs["split"]
        self.footprint(gemm, knobs).check(target)
        scheduler = scheduler_for(gemm, knobs)
        if split > 1 and scheduler.k_tiles_per_split < _FEWEST_K_TILES:
            raise ScheduleError(f"split={split} leaves each block fewer than {_FEWEST_K_TILES} k tiles.")
        if split > 1 and scheduler.tiles * split > 8 * target.multiprocessors:
            raise ScheduleError(f"there are blocks enough without split={split}.")
        if split * work.products * work.output.size > MOST_ELEMENTS:
            raise ScheduleError(f"split={split} makes too large a workspace of partial results.")

    def features(self, work: Contraction, target: Cuda, knobs: Knobs) -> dict[str, float]:
        gemm = self.gemm(work)
        scheduler, area = scheduler_for(gemm, knobs), knobs["rows"] * knobs["columns"]
        return self.footprint(gemm, knobs).features(target, scheduler.tiles * knobs["split"]) | {
            "tile_use": gemm.m * gemm.n * gemm.products / max(1, scheduler.down * scheduler.across * area),
            "reuse": area / (knobs["rows"] + knobs["columns"]),
            "steps": scheduler.k_tiles_per_split,
        }

    def schedule(self, work: Contraction, target: Cuda, knobs: Knobs) -> Program:
        call, gemm, split = Call(work), self.gemm(work), knobs["split"]
        if work.output.size:
            operands, footprint = gemm.operands(call), self.footprint(gemm, knobs)
            size = split * work.products * work.output.size
            partial = call.workspace("partial", size, work.sum_dtype) if split > 1 else None
            blocks = scheduler_for(gemm, knobs).tiles * split
            writer = call.kernel(self.name, blocks, footprint.threads, footprint.launch_bound(target))
            self.write_block(ThreadBlock(writer, gemm, knobs, operands, partial))
            if partial:
                write_reduction(call, work, partial, split, overlaps=target.capability >= 90)
        return call.program()


def variants(base: type[ChunkedGemmFamily]) -> list[type[Any]]:
    """The family for each operator: implicit GEMM under its own name, and explicit im2col beside it."""

    class Explicit(base):  # type: ignore[valid-type,misc]
        name = f"im2col_{base.name}"
        op = "conv2d"
        other_ops = ("conv",)
        algo = "im2col"

        def priority(self, work: Any, target: Cuda) -> float:
            # With very few channels, padding each tap to a chunk wastes more than the column matrix costs.
            sparse = 2 * work.group_ic <= self.gemm(work).chunk
            return super().priority(work, target) + (0.1 if sparse else -0.5)

    operators = {"matmul": ("einsum",), "conv2d": ("conv",), "conv2d_transpose": ()}
    implicit = [type(base.__name__, (base,), {"op": op, "other_ops": others}) for op, others in operators.items()]
    for family in (*implicit, Explicit):
        family.__module__, family.__doc__ = base.__module__, base.__doc__
    return [*implicit, Explicit]
