"""The `stream` family. Its defaults follow timings on an H100 and an H200."""

import itertools
from contextlib import suppress

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.ir.builder import ceil_div
from tilescout.ops import Matmul
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.common.coded_weights import STEP, coded_weights
from tilescout.schedules.cuda.common.tile_scheduler import sizes_for
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm80.coded.config import StreamConfig
from tilescout.schedules.cuda.sm80.coded.kernel import write_stream
from tilescout.schedules.cuda.sm80.gemm import require_mma

# With more rows, decoding the weights once for a plain GEMM is faster.
_MOST_ROWS = 128
# Loads that are marked as read once pay where memory is the limit: on an H100, which gives each multiprocessor
# 25 GB/s, and not on an H200, which gives it 36.
_SCARCE_BANDWIDTH = 30e9
_TILE = ("warp_columns", "column_warps", "k_warps", "depth", "split")


def _starting_points(work: Matmul, target: Cuda) -> list[tuple[int, int, int, int, int]]:
    """`warp_columns`, `column_warps`, `k_warps`, `depth` and `split`, the most promising first."""
    multiprocessors = target.multiprocessors
    # Wide blocks read the activations less often, and need split-K to fill the GPU.
    wide_blocks = ceil_div(work.m, 64) * ceil_div(work.n, 128)
    wide = (32, 4, 2, 256, max(1, multiprocessors // wide_blocks))
    narrow = [(32, 1, 4, 256, 1), (32, 1, 2, 128, 1), (32, 2, 1, 64, 1)]
    if work.m > 16:
        # Where a last wave would leave most multiprocessors idle, blocks of half the width spread better.
        waves, left_over = divmod(wide_blocks, multiprocessors)
        first = (32, 2, 2, 128, 1) if waves and 0 < left_over < multiprocessors / 2 else wide
        if work.m <= 32 and wide[-1] == 1 and ceil_div(work.n, 112) <= multiprocessors:
            first = (16, 7, 1, 256, 1)
        return [first, (32, 4, 1, 64, wide[-1]), *narrow]
    if ceil_div(work.n, 32) >= 2 * multiprocessors:
        return narrow
    # The second launch of split-K pays only for a long k.
    return [wide if work.k > 8192 else (16 if work.n <= 32 * multiprocessors else 32, 1, 8, 512, 1), *narrow]


@register
class Stream(Family[Matmul, Cuda]):
    """Warps share a block's columns and its k, while `stages` - 1 k tiles of codes are in flight."""

    name = "stream"
    op = "matmul"
    target = "cuda"
    decodes_weights = takes_ranges = True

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
            "codes_in": ["shared", "registers"],
            "stages": [2, 3, 4, 6, 8],
            "split": [each for each in (1, 2, 3, 4, 6, 8, 12, 16) if each == 1 or each * 256 <= work.k],
        }

    def default(self, work: Matmul, target: Cuda) -> Knobs:
        ranges, legal = self.knobs(work, target), []
        scarce = target.bytes_per_second < _SCARCE_BANDWIDTH * target.multiprocessors
        for point, stages in itertools.product(_starting_points(work, target), (4, 3)):
            wanted = dict(zip(_TILE, point, strict=True)) | {"rows": ranges["rows"][-1], "stages": stages}
            knobs = {name: max(each for each in ranges[name] if each <= value) for name, value in wanted.items()}
            knobs["codes_in"] = "registers" if scarce and knobs["rows"] <= 16 else "shared"
            with suppress(ScheduleError):
                self.check(work, target, knobs)
                legal.append(knobs)
        return max(legal, key=lambda knobs: StreamConfig(work, coded_weights(work), **knobs).footprint.portable(target))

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
            "activations_per_weight": config.rows / config.columns,
            "bytes_in_flight": (config.stages - 1) * config.stage_bytes / target.shared_bytes,
            "steps": config.k_tiles,
        }

    def schedule(self, work: Matmul, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        write_stream(call, StreamConfig(work, coded_weights(work), **knobs), target)
        return call.program()
