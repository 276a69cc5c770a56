"""A transposed convolution on the ordinary cores, made by schedule primitives from the definition.

The definition tests inside its sum whether a tap meets a pixel. No primitive moves that test out to a copy, so the sum
cannot be tensorized.
"""

from typing import Any

import tvm

from tilescout.backends.cuda.target import Cuda
from tilescout.family import Knobs, Ranges, register
from tilescout.ops import Workload
from tilescout.schedules.traced import Sum, TracedFamily, divisors


@register
class TracedConv2dTranspose(TracedFamily[Cuda]):
    op, target = "conv2d_transpose", "cuda"

    def knobs(self, work: Workload, target: Cuda) -> Ranges:
        total = Sum.of(work)
        channels = [each for each in divisors(total.extents[total.column]) if each <= 16]
        return {"threads": [64, 128, 256], "channels": channels}

    def default(self, work: Workload, target: Cuda) -> Knobs:
        return {"threads": 128, "channels": 4}

    def schedule(self, work: Workload, target: Cuda, knobs: Knobs) -> Any:
        """A thread sums a few channels of one pixel in registers."""
        total, schedule = Sum.of(work), tvm.s_tir.Schedule(work.definition())
        block = schedule.get_sblock(total.name)
        consumers = schedule.get_consumers(block)
        store = consumers[0] if consumers else schedule.cache_write(block, 0, "local")
        schedule.set_scope(block, 0, "local")
        loops = schedule.get_loops(block)
        spatial, summed = list(loops[: len(total.spatial)]), loops[len(total.spatial) :]
        spatial[total.column], channel = schedule.split(spatial[total.column], [None, knobs["channels"]])
        schedule.reorder(*spatial, *summed, channel)
        schedule.unroll(channel)
        schedule.reverse_compute_at(store, spatial[-1], preserve_unit_loops=True)
        blocks, thread = schedule.split(schedule.fuse(*spatial), [None, knobs["threads"]])
        schedule.bind(blocks, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        return schedule
