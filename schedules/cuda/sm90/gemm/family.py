"""The wgmma GEMM family, with the rough time that picks its default knobs and gives the cost model its features.

The constants are rounded from a fit to timings on an H100 with a cold L2.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.elementwise import operation
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig, TmaGemm
from tilescout.schedules.cuda.sm90.gemm.kernel import GemmKernel
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, MULTIPLY_ADDS, PANEL, REGISTERS

# Bytes for each multiprocessor and clock: from shared memory, from L2, and from device memory.
_SHARED_RATE, _L2_RATE, _MEMORY_RATE = 140, 52, 16
# Clocks: to refill a stage, to launch a kernel, to start a later block, and to form a cluster and leave it.
_REFILL, _LAUNCH, _NEW_BLOCK, _CLUSTER = 1500, 8500, 3300, 1400
# Clocks for each element of a tile, and each instruction of its epilogue.
_PER_INSTRUCTION = 0.00316
# Multiprocessors come in groups of 16 or 18, which a cluster cannot straddle. The share that each size can use:
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.88, 6: 0.73, 8: 0.85}


def _overlapped(*times: float, sharpness: int) -> float:
    """A little more than the longest."""
    return sum(each**sharpness for each in times) ** (1 / sharpness)


def _mainloop_clocks(config: GemmConfig) -> dict[str, float]:
    """For one step of k in one block's tile, by what could limit it."""
    # Multicast does not halve the cost, since L2 already merges some of what neighbours ask for.
    shares = [0.7 if config.multicast == operand else 1 for operand in "ab"]
    loaded = (config.loaded_rows * shares[0] + config.width * shares[1]) * HALF_BYTES
    straddling = 1.7 if config.gemm.pitch * HALF_BYTES % 64 else 1
    return {
        "arithmetic": config.block_rows * config.width / MULTIPLY_ADDS,
        "shared": config.block_rows * (1 + config.width / wgmma.ROWS) * HALF_BYTES / _SHARED_RATE,
        "l2": loaded * straddling / _L2_RATE,
        "latency": _REFILL / ((config.stages - 1) * config.depth * config.resident),
    }


def _epilogue_clocks(config: GemmConfig) -> float:
    storing = 1.5 / math.gcd(config.columns, PANEL) if config.store == "tma" else 1.0
    # Single instructions hide behind the stores.
    costs = (operation(name).cost for name in config.gemm.work.epilogue.expression.operations)
    arithmetic = _PER_INSTRUCTION * sum(cost for cost in costs if cost > 1)
    return 350 + config.block_rows * config.columns * (0.02 + storing + arithmetic)


def _features(config: GemmConfig) -> dict[str, float]:
    """All are relative to the machine."""
    gemm, target, ping_pong = config.gemm, config.gemm.target, config.ping_pong
    blocks, k_tiles = config.scheduler.tiles * config.cluster, config.scheduler.k_tiles_per_split
    waves: float = math.ceil(blocks / (target.multiprocessors * _USABLE[config.cluster]))
    if cut := config.stream:
        waves = cut.waves + (cut.owner_length + cut.contributions * config.exchange) / k_tiles
    per_k, epilogue = _mainloop_clocks(config), _epilogue_clocks(config)
    # The rates are for halves, and twice as many bytes take the same time.
    depth = config.depth * gemm.itemsize / HALF_BYTES
    # A lone consumer leaves the tensor cores idle while it waits on a barrier.
    mainloop = k_tiles * (depth * _overlapped(*per_k.values(), sharpness=5) + 12 * (config.consumers == 1))
    # Blocks that share their stages wait for each other, and widths that are odd multiples of 16 run a little slower.
    mainloop *= 1 + 0.03 * (config.multicast != "none") + 0.04 * (config.width % 32 > 0)
    exposed = epilogue + _NEW_BLOCK * (config.schedule == "once")
    if ping_pong:
        exposed = max(0.0, epilogue - mainloop * (1 - 1 / config.consumers))
    streaming = gemm.work.bytes / (_MEMORY_RATE * min(target.multiprocessors, 2 * blocks))
    clocks = _overlapped(waves * mainloop + math.ceil(waves - 1) * exposed, streaming, sharpness=2)
    clocks += epilogue * (1 + ping_pong) + _LAUNCH + _CLUSTER * (config.cluster > 1)
    if config.splits > 1:
        clocks += _CLUSTER + 0.075 * config.splits * config.loaded_rows * config.width
    useful = gemm.work.flops / 2 / (MULTIPLY_ADDS * target.multiprocessors)
    return {f"{name}_pressure": per_k[name] / per_k["arithmetic"] for name in ("shared", "l2", "latency")} | {
        "estimated_efficiency": max(useful, gemm.work.bytes / (_MEMORY_RATE * target.multiprocessors)) / clocks,
        "waves": blocks / target.multiprocessors,
        "wave_fill": useful / (waves * k_tiles * config.depth * per_k["arithmetic"]),
        "shared_used": config.shared_bytes / target.shared_bytes,
        "registers_used": config.registers / REGISTERS[config.consumers][1],
        "epilogue_share": exposed / mainloop,
    }


def _candidates(gemm: TmaGemm) -> Iterator[tuple[Knobs, GemmConfig]]:
    ranges, target = gemm.ranges(), gemm.target
    varied = ("rows", "columns", "consumers", "schedule", "multicast", "splits")
    fixed = {"depth": gemm.panel, "band": min(8, ranges["band"][-1]), "store": ranges["store"][0]}
    for values in itertools.product(*(ranges[name] for name in varied)):
        knobs: dict[str, Any] = dict(zip(varied, values, strict=True)) | fixed
        if gemm.swapped and knobs["splits"] > 1:
            knobs["store"] = "direct"
        shallow = GemmConfig(gemm, stages=3, **knobs)
        if shallow.problem():
            continue
        # As many stages as fit: they help more than buffers for the output do.
        most = 3 + (target.shared_bytes - shallow.least_shared_bytes) // shallow.stage_bytes
        knobs["stages"] = max(count for count in ranges["stages"] if count <= most)
        if not (config := GemmConfig(gemm, **knobs)).problem():
            yield knobs, config


@functools.lru_cache(maxsize=64)
def _best(kind: type[TmaGemm], work: Contraction, target: Cuda) -> Knobs:
    return max(_candidates(kind(work, target)), key=lambda each: _features(each[1])["estimated_efficiency"])[0]


class TmaGemmFamily(Family[Contraction, Cuda]):
    """A subclass names its operator, and says how TMA reads that operator's A and B."""

    name = "wgmma"
    target = "cuda"
    takes_ranges = True
    gemm: ClassVar[type[TmaGemm]]

    def knobs(self, work: Contraction, target: Cuda) -> Ranges:
        return self.gemm(work, target).ranges()

    def default(self, work: Contraction, target: Cuda) -> Knobs:
        return dict(_best(self.gemm, work, target))

    def check(self, work: Contraction, target: Cuda, knobs: Knobs) -> None:
        if problem := GemmConfig(self.gemm(work, target), **knobs).problem():
            raise ScheduleError(f"{self.name}: {problem}")

    def priority(self, work: Contraction, target: Cuda) -> float:
        return 5 - self.gemm.swapped

    def features(self, work: Contraction, target: Cuda, knobs: Knobs) -> dict[str, float]:
        return _features(GemmConfig(self.gemm(work, target), **knobs))

    def schedule(self, work: Contraction, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        GemmKernel(call, GemmConfig(self.gemm(work, target), **knobs)).write()
        return call.program()
