"""The wgmma GEMM family. Its default is the point with the least estimated time."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import ceil_div
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig, TmaGemm
from tilescout.schedules.cuda.sm90.gemm.estimate import Estimate
from tilescout.schedules.cuda.sm90.gemm.kernel import GemmKernel
from tilescout.schedules.cuda.sm90.pipeline import REGISTERS

# Only this many tiles, the fastest of each schedule, are tried with multicast.
_TILES_TRIED = 6
# Up to this many k tiles, these numbers of stages are also tried, one panel deep and two.
_SHORT_K, _LIGHT_STAGES = 32, (8, 6)


def _config(gemm: TmaGemm, ranges: Ranges, chosen: Knobs) -> GemmConfig | None:
    """With as many stages as fit: they help more than buffers for the output do. None if it cannot work."""
    store = ranges["store"][-1 if gemm.swapped and chosen["splits"] > 1 else 0]
    band = min(ranges["band"], key=lambda each: abs(each - 8))
    knobs: Knobs = chosen | {"depth": ranges["depth"][0], "band": band, "store": store}
    shallow = GemmConfig(gemm, **dict[str, Any](knobs, stages=2))
    most = 2 + (gemm.target.shared_bytes - shallow.least_shared_bytes) // shallow.stage_bytes
    stages = max((count for count in ranges["stages"] if count <= most), default=ranges["stages"][0])
    config = GemmConfig(gemm, **dict(knobs, stages=stages))
    return None if config.problem() else config


def _lighter(config: GemmConfig, ranges: Ranges) -> Iterator[GemmConfig]:
    """Itself, and for a small tile with a short k, fewer and deeper stages: such a kernel starts and ends sooner."""
    yield config
    if config.stages > max(_LIGHT_STAGES) and not config.stream and config.scheduler.k_tiles_per_split <= _SHORT_K:
        for panels, stages in enumerate(_LIGHT_STAGES, 1):
            if (depth := panels * config.gemm.panel) in ranges["depth"] and stages in ranges["stages"]:
                light = replace(config, depth=depth, stages=stages)
                yield from () if light.problem() else (light,)


def _candidates(gemm: TmaGemm, ranges: Ranges, count: int = _TILES_TRIED) -> Iterator[GemmConfig]:
    # An odd multiple of 8 is of no use if a narrower tile needs no more of them.
    narrowest = {ceil_div(gemm.n, width): width for width in reversed(ranges["columns"])}
    widths = [each for each in ranges["columns"] if each in narrowest.values() or each % 16 == 0]
    tiles = [
        {"rows": rows, "columns": columns, "consumers": consumers, "multicast": ranges["multicast"][0]}
        for rows, columns, consumers in itertools.product(ranges["rows"], widths, ranges["consumers"])
        if rows * columns * gemm.products < REGISTERS[consumers][1] * wgmma.THREADS
    ]
    for schedule, splits in itertools.product(ranges["schedule"], ranges["splits"]):
        knobs = {"schedule": schedule, "splits": splits}
        configs = (_config(gemm, ranges, tile | knobs) for tile in tiles if splits == 1 or schedule == "once")
        variants = (each for config in filter(None, configs) for each in _lighter(config, ranges))
        for config in sorted(variants, key=_clocks)[:count]:
            yield config
            shared = (config.knobs | {"multicast": each} for each in ranges["multicast"][1:])
            yield from filter(None, (_config(gemm, ranges, each) for each in shared))


def _clocks(config: GemmConfig) -> float:
    return Estimate(config).clocks


@functools.lru_cache(maxsize=256)
def _best(
    kind: type[TmaGemm], work: Contraction, target: Cuda, given: tuple[tuple[str, Any], ...] = ()
) -> Knobs | None:
    gemm = kind(work, target)
    best = min(_candidates(gemm, gemm.ranges() | {name: [value] for name, value in given}), key=_clocks, default=None)
    return best.knobs if best else None


class TmaGemmFamily(Family[Contraction, Cuda]):
    """A subclass names its operator, and says how TMA reads that operator's A and B."""

    name = "wgmma"
    target = "cuda"
    takes_ranges = True
    gemm: ClassVar[type[TmaGemm]]

    def knobs(self, work: Contraction, target: Cuda) -> Ranges:
        return self.gemm(work, target).ranges()

    def default(self, work: Contraction, target: Cuda) -> Knobs:
        return dict(_best(self.gemm, work, target) or {})

    def complete(self, work: Contraction, target: Cuda, given: Knobs) -> Knobs | None:
        """The default's other knobs may not suit those that are given."""
        if not GemmConfig(self.gemm(work, target), **self.default(work, target) | given).problem():
            return None
        best = _best(self.gemm, work, target, tuple(given.items()))
        return best and dict(best)

    def check(self, work: Contraction, target: Cuda, knobs: Knobs) -> None:
        if problem := GemmConfig(self.gemm(work, target), **knobs).problem():
            raise ScheduleError(f"{self.name}: {problem}")

    def priority(self, work: Contraction, target: Cuda) -> float:
        return 5

    def features(self, work: Contraction, target: Cuda, knobs: Knobs) -> dict[str, float]:
        """All are relative to the machine."""
        config = GemmConfig(self.gemm(work, target), **knobs)
        estimate = Estimate(config)
        limits = estimate.limits
        return {f"{name}_pressure": limits[name] / limits["arithmetic"] for name in ("shared", "l2", "latency")} | {
            "estimated_efficiency": max(estimate.least_arithmetic, estimate.least_memory) / estimate.clocks,
            "waves": estimate.blocks / target.multiprocessors,
            "wave_fill": estimate.wave_fill,
            "shared_used": config.shared_bytes / target.shared_bytes,
            "registers_used": config.registers / REGISTERS[config.consumers][1],
            "epilogue_share": estimate.exposed / estimate.mainloop,
        }

    def schedule(self, work: Contraction, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        GemmKernel(call, GemmConfig(self.gemm(work, target), **knobs)).write()
        return call.program()
