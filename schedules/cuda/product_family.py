"""The knobs, limits and launches that the tiled matmul and convolution families share."""

import itertools
import math
from abc import abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

from tilescout.errors import ScheduleError
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.epilogue import write_reduction
from tilescout.schedules.cuda.product import Product
from tilescout.schedules.cuda.resources import Footprint
from tilescout.schedules.cuda.tiling import FEWEST_STEPS, Block, Tiling
from tilescout.schedules.cuda.writer import Call
from tilescout.space import Family, Knobs, Program, Ranges
from tilescout.targets.cuda import Cuda

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LAUNCH_SECONDS = 3e-6


class Tiled(Family[Contraction, Cuda]):
    """A subclass gives the knobs and the code of one block."""

    target = "cuda"
    algo: ClassVar[str | None] = "direct"
    # Whether its arithmetic takes 32-bit factors.
    widened: ClassVar[bool]
    # The multiply-adds for each loaded element at which loading takes half of the time.
    half_speed_reuse: ClassVar[int]

    @abstractmethod
    def tile_knobs(self, product: Product, target: Cuda) -> Ranges: ...

    @abstractmethod
    def starting_points(self, product: Product) -> list[Knobs]:
        """Good tiles of several sizes."""

    @abstractmethod
    def footprint(self, product: Product, knobs: Knobs) -> Footprint:
        """Raises ScheduleError for a tile that its threads cannot share out."""

    @abstractmethod
    def write_block(self, block: Block) -> None: ...

    def product(self, work: Contraction) -> Product:
        return Product(work, self.widened, self.algo == "im2col")

    def knobs(self, work: Contraction, target: Cuda) -> Ranges:
        product = self.product(work)
        product.require_indexable()
        splits = [each for each in _SPLITS if each == 1 or each * FEWEST_STEPS * 8 <= product.sizes[3]]
        groups = [1, 4, 8, 16] if min(product.sizes[1:3]) > 1024 else [1]
        return self.tile_knobs(product, target) | {"split": splits, "group": groups}

    def default(self, work: Contraction, target: Cuda) -> Knobs:
        """The starting point and split with the least estimated time, among the portable ones."""
        product, ranges, timed = self.product(work), self.knobs(work, target), []
        for point, split in itertools.product(self.starting_points(product), ranges["split"]):
            fitted = {name: value if value in ranges[name] else ranges[name][-1] for name, value in point.items()}
            with suppress(ScheduleError):
                self.check(work, target, knobs := fitted | {"split": split, "group": 8})
                too_large = not self.footprint(product, knobs).portable(target)
                timed.append(((too_large, self._estimate(work, target, knobs)), knobs))
        return min(timed, key=lambda pair: pair[0])[1]

    def _estimate(self, work: Contraction, target: Cuda, knobs: Knobs) -> float:
        """Seconds, roughly: good enough to rank a few tiles."""
        product, features, split = self.product(work), self.features(work, target, knobs), knobs["split"]
        tiling, reuse, warps = Tiling(product, knobs), features["reuse"], features["resident_warps"]
        # Few warps leave latency unhidden, and the pipeline takes about two steps to fill and drain.
        efficiency = reuse / (reuse + self.half_speed_reuse) * warps / (warps + 2) * features["balance"]
        flops = 2 * tiling.blocks * knobs["rows"] * knobs["columns"] * knobs["depth"] * (tiling.steps + 2)
        seconds = flops / (efficiency * target.peak_flops("float32" if self.widened else work.dtype))
        merging = (split > 1) * (_LAUNCH_SECONDS + 4 * split * work.output.size / target.bytes_per_second)
        return max(seconds, work.bytes / target.bytes_per_second) + merging

    def check(self, work: Contraction, target: Cuda, knobs: Knobs) -> None:
        product = self.product(work)
        self.footprint(product, knobs).check(target)
        Tiling(product, knobs).check(target)

    def features(self, work: Contraction, target: Cuda, knobs: Knobs) -> dict[str, float]:
        product = self.product(work)
        tiling, area = Tiling(product, knobs), knobs["rows"] * knobs["columns"]
        return self.footprint(product, knobs).features(target, tiling.blocks) | {
            "tile_use": product.sizes[1] * product.sizes[2] / max(1, math.prod(tiling.counts) * area),
            "reuse": area / (knobs["rows"] + knobs["columns"]),
            "steps": tiling.steps,
        }

    def schedule(self, work: Contraction, target: Cuda, knobs: Knobs) -> Program:
        call, product = Call(work), self.product(work)
        if work.output.size:
            tiling, split, sides = Tiling(product, knobs), knobs["split"], product.sides(call)
            partial = call.workspace("partial", split * work.output.size, work.sum_dtype) if split > 1 else None
            footprint = self.footprint(product, knobs)
            writer = call.kernel(self.name, tiling.blocks, footprint.threads, footprint.launch_bound(target))
            self.write_block(Block(writer, tiling, sides, partial))
            if partial:
                write_reduction(call, work, partial, split, overlaps=target.capability >= 90)
        return call.program()


def variants(base: type[Tiled]) -> list[type[Any]]:
    """The family for each operator: implicit GEMM under its own name, and explicit im2col beside it."""

    class Explicit(base):  # type: ignore[valid-type,misc]
        name = f"im2col_{base.name}"
        op = "conv2d"
        algo = "im2col"

        def priority(self, work: Any, target: Cuda) -> float:
            # With very few channels, padding each tap to a chunk wastes more than the column matrix costs.
            sparse = 2 * work.group_ic <= self.product(work).chunk
            return super().priority(work, target) + (0.1 if sparse else -0.5)

    implicit = [type(base.__name__, (base,), {"op": op}) for op in ("matmul", "conv2d", "conv2d_transpose")]
    for family in (*implicit, Explicit):
        family.__module__, family.__doc__ = base.__module__, base.__doc__
    return [*implicit, Explicit]
