"""A rough time for a product on the wgmma pipeline. It picks the default knobs, and its terms feed the cost model.

The constants are rounded from a fit to timings on an H100 with a cold L2.
"""

import functools
import itertools
import math
from abc import abstractmethod
from typing import Any

from tilescout.errors import ScheduleError
from tilescout.intrinsics import wgmma
from tilescout.schedules.cuda.hopper_blocking import Blocking, Product
from tilescout.schedules.cuda.hopper_pipeline import HALF_BYTES, MULTIPLY_ADDS, PANEL, REGISTERS
from tilescout.schedules.writer import ceil_div
from tilescout.space import Family, Knobs, Ranges, WorkloadT
from tilescout.targets.cuda import Cuda

# Bytes for each multiprocessor and clock: from shared memory, from L2, and from device memory.
_SHARED_RATE, _L2_RATE, _MEMORY_RATE = 140, 52, 16
# Clocks: to refill a stage, to launch a kernel, to start a later block, and to form a cluster and leave it.
_REFILL, _LAUNCH, _NEW_BLOCK, _CLUSTER = 1500, 8500, 3300, 1400
# Multiprocessors come in groups of 16 or 18, which a cluster cannot straddle. The share that each size can use:
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.88, 6: 0.73, 8: 0.85}


def _overlapped(*times: float, sharpness: int) -> float:
    """A little more than the longest."""
    return sum(each**sharpness for each in times) ** (1 / sharpness)


def _term_clocks(blocking: Blocking) -> dict[str, float]:
    """For one term of one tile, by what could limit it."""
    # Multicast does not halve the cost, since L2 already merges some of what neighbours ask for.
    shares = [0.7 if blocking.multicast == operand else 1 for operand in "ab"]
    fetched = (blocking.fetched_rows * shares[0] + blocking.columns * shares[1]) * HALF_BYTES
    straddling = 1.7 if blocking.product.pitch * HALF_BYTES % 64 else 1
    return {
        "arithmetic": blocking.tile_rows * blocking.columns / MULTIPLY_ADDS,
        "shared": blocking.tile_rows * (1 + blocking.columns / wgmma.ROWS) * HALF_BYTES / _SHARED_RATE,
        "l2": fetched * straddling / _L2_RATE,
        "latency": _REFILL / ((blocking.stages - 1) * blocking.depth * blocking.resident),
    }


def _epilogue_clocks(blocking: Blocking) -> float:
    storing = 1.5 / math.gcd(blocking.columns, PANEL) if blocking.store == "tma" else 1.0
    return 350 + blocking.tile_rows * blocking.columns * (0.02 + storing + 0.06 * (blocking.product.work.act == "gelu"))


def figures(blocking: Blocking) -> dict[str, float]:
    """All are relative to the machine."""
    product, target, turns = blocking.product, blocking.product.target, blocking.schedule == "turns"
    blocks, steps = blocking.patches * blocking.cluster, ceil_div(blocking.steps, blocking.splits)
    waves = math.ceil(blocks / (target.multiprocessors * _USABLE[blocking.cluster]))
    term, epilogue = _term_clocks(blocking), _epilogue_clocks(blocking)
    # A lone consumer leaves the tensor cores idle while it waits on a barrier.
    products = steps * (blocking.depth * _overlapped(*term.values(), sharpness=5) + 12 * (blocking.consumers == 1))
    # Blocks that share their stages wait for each other, and widths that are odd multiples of 16 run a little slower.
    products *= 1 + 0.03 * (blocking.multicast != "none") + 0.04 * (blocking.columns % 32 > 0)
    exposed = epilogue + _NEW_BLOCK * (blocking.schedule == "once")
    if turns:
        exposed = max(0.0, epilogue - products * (1 - 1 / blocking.consumers))
    streaming = product.work.bytes / (_MEMORY_RATE * min(target.multiprocessors, 2 * blocks))
    clocks = _overlapped(waves * products + (waves - 1) * exposed, streaming, sharpness=2)
    clocks += epilogue * (1 + turns) + _LAUNCH + _CLUSTER * (blocking.cluster > 1)
    if blocking.splits > 1:
        clocks += _CLUSTER + 0.075 * blocking.splits * blocking.fetched_rows * blocking.columns
    useful = product.work.flops / 2 / (MULTIPLY_ADDS * target.multiprocessors)
    return {f"{name}_pressure": term[name] / term["arithmetic"] for name in ("shared", "l2", "latency")} | {
        "estimated_efficiency": max(useful, product.work.bytes / (_MEMORY_RATE * target.multiprocessors)) / clocks,
        "waves": blocks / target.multiprocessors,
        "wave_fill": useful / (waves * steps * blocking.depth * term["arithmetic"]),
        "shared_used": blocking.shared_bytes / target.shared_bytes,
        "registers_used": blocking.registers / REGISTERS[blocking.consumers][1],
        "epilogue_share": exposed / products,
    }


@functools.lru_cache(maxsize=64)
def _best(product: Product) -> Knobs:
    ranges = product.ranges()
    varied = ("rows", "columns", "consumers", "schedule", "multicast", "splits")
    fixed = {"depth": PANEL, "band": min(8, ranges["band"][-1]), "store": ranges["store"][0]}
    estimates = []
    for values in itertools.product(*(ranges[name] for name in varied)):
        knobs: dict[str, Any] = dict(zip(varied, values, strict=True)) | fixed
        shallow = Blocking(product, stages=3, **knobs)
        if shallow.problem():
            continue
        # As many stages as fit: they help more than buffers for the output do.
        most = 3 + (product.target.shared_bytes - shallow.least_shared_bytes) // shallow.stage_bytes
        knobs["stages"] = max(count for count in ranges["stages"] if count <= most)
        if not (blocking := Blocking(product, **knobs)).problem():
            estimates.append((figures(blocking)["estimated_efficiency"], knobs))
    return max(estimates, key=lambda each: each[0])[1]


class ProductFamily(Family[WorkloadT, Cuda]):
    """A family that computes its workload as a product."""

    target = "cuda"

    @abstractmethod
    def product(self, work: WorkloadT, target: Cuda) -> Product:
        """Raise ScheduleError to decline."""

    def knobs(self, work: WorkloadT, target: Cuda) -> Ranges:
        return self.product(work, target).ranges()

    def default(self, work: WorkloadT, target: Cuda) -> Knobs:
        return dict(_best(self.product(work, target)))

    def check(self, work: WorkloadT, target: Cuda, knobs: Knobs) -> None:
        if problem := Blocking(self.product(work, target), **knobs).problem():
            raise ScheduleError(f"{self.name}: {problem}")

    def priority(self, work: WorkloadT, target: Cuda) -> float:
        return 5

    def features(self, work: WorkloadT, target: Cuda, knobs: Knobs) -> dict[str, float]:
        return figures(Blocking(self.product(work, target), **knobs))
