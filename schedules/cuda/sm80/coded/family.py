"""The `stream` family, with the rough time that picks its default knobs."""

import functools
import itertools
import math
from contextlib import suppress

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.ops import Matmul
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.common.coded_weights import STEP, coded_weights
from tilescout.schedules.cuda.common.tile_scheduler import sizes_for
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm80.coded.config import StreamConfig
from tilescout.schedules.cuda.sm80.coded.kernel import write_stream
from tilescout.schedules.cuda.sm80.gemm import require_mma

# With more rows, decoding the weights once for a plain GEMM is faster.
_MOST_ROWS = 256


def _clocks(config: StreamConfig, target: Cuda) -> float:
    footprint, work = config.footprint, config.work
    each = math.ceil(config.blocks / target.multiprocessors)
    warps = min(each, footprint.resident(target)) * footprint.threads / 32
    words = each * config.k_tiles * config.depth * config.columns / 256
    issue = words * (14 * config.coded.format.bits / 4 + config.rows * (0.9 + 8 / config.warp_columns)) / 4
    loading = each * config.k_tiles * config.stage_bytes / 40
    memory = work.bytes / (13 * min(target.multiprocessors, 1.5 * config.blocks))
    reduction = (config.split > 1) * (2500 + 4 * config.split * work.output.size / (20 * target.multiprocessors))
    return math.hypot(issue * (1 + 3 / warps), loading, memory) + 150 * each * config.k_tiles / warps + reduction


@register
class Stream(Family[Matmul, Cuda]):
    """Warps share a block's columns and its k, while `stages` - 1 k tiles of codes are in flight."""

    name = "stream"
    op = "matmul"
    target = "cuda"
    decodes_weights = True

    def knobs(self, work: Matmul, target: Cuda) -> Ranges:
        coded = coded_weights(work)
        require_mma(work.dtype, work.dtype, target)
        if not work.output.size or not work.k:
            raise ScheduleError("there is nothing to stream.")
        if coded.groups > 1 and coded.group != STEP // 2 and coded.group % STEP:
            raise ScheduleError(f"its groups are {STEP // 2} or a multiple of {STEP}, not {coded.group}.")
        return {
            "rows": [size for size in (8, 16, 32, 64) if size == 8 or size < 2 * work.m],
            "warp_columns": sizes_for(work.n, (16, 32, 48, 64, 112)),
            "column_warps": sizes_for(work.n // 16, (1, 2, 3, 4, 5, 6, 7, 8)),
            "k_warps": sizes_for(work.k // STEP, (1, 2, 4, 8)),
            "depth": sizes_for(work.k, (64, 128, 256, 512)),
            "stages": [2, 3, 4, 6, 8],
            "split": [each for each in (1, 2, 3, 4, 6, 8, 12, 16) if each == 1 or each * 256 <= work.k],
            "eviction": ["normal", "first"],
        }

    def default(self, work: Matmul, target: Cuda) -> Knobs:
        return dict(self._best(work, target))

    def check(self, work: Matmul, target: Cuda, knobs: Knobs) -> None:
        (config := StreamConfig(work, coded_weights(work), **knobs)).check()
        config.footprint.check(target)
        if config.split * work.output.size > MOST_ELEMENTS:
            raise ScheduleError(f"split={config.split} makes too large a workspace of partial results.")

    def priority(self, work: Matmul, target: Cuda) -> float:
        return 6 if work.m <= _MOST_ROWS else 1.5

    def features(self, work: Matmul, target: Cuda, knobs: Knobs) -> dict[str, float]:
        config = StreamConfig(work, coded_weights(work), **knobs)
        return config.footprint.features(target, config.blocks) | {
            "estimated_efficiency": work.bytes / target.multiprocessors / _clocks(config, target),
            "bytes_in_flight": (config.stages - 1) * config.stage_bytes / target.shared_bytes,
            "steps": config.k_tiles,
        }

    def schedule(self, work: Matmul, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        write_stream(call, StreamConfig(work, coded_weights(work), **knobs), target)
        return call.program()

    @functools.lru_cache(maxsize=64)  # noqa: B019  (a family lives as long as the process)
    def _best(self, work: Matmul, target: Cuda) -> Knobs:
        ranges, timed = self.knobs(work, target), []
        fixed = {"rows": ranges["rows"][-1], "stages": 4, "eviction": "normal"}
        varied = [name for name in ranges if name not in fixed]
        for values in itertools.product(*(ranges[name] for name in varied)):
            with suppress(ScheduleError):
                self.check(work, target, knobs := dict(zip(varied, values, strict=True)) | fixed)
                config = StreamConfig(work, coded_weights(work), **knobs)
                timed.append(((not config.footprint.portable(target), _clocks(config, target)), knobs))
        return min(timed, key=lambda pair: pair[0])[1]
