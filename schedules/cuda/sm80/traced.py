"""An implicit GEMM on mma for matmul and convolution, made by schedule primitives and `tensorize` from the definition.

A block copies tiles of both operands to shared memory, and its warps multiply them. The sums go back through shared
memory, from where all the threads apply the epilogue.
"""

import math
from typing import Any

import tvm

from tilescout import intrinsics
from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics.ptx.warp_tile import SHARED, SQUARE, SUMS
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import HALVES
from tilescout.ops import Workload
from tilescout.schedules.layouts import LAYOUT
from tilescout.schedules.traced import Sum, TracedFamily, index_map

# Halves in 16 bytes: one thread's copy, and the padding that keeps ldmatrix's rows in different banks.
_VECTOR = 8
_LAYOUT_THREADS = 256


class Gemm:
    """The sum's axes, gathered as a batch, m, n and k."""

    def __init__(self, work: Workload) -> None:
        self.sum = total = Sum.of(work)
        self.groups = getattr(work, "groups", 1)
        self.rows = [axis for axis in total.spatial if axis != total.column and axis not in total.batch]
        # Channels that lie side by side in memory are neighbours along k too.
        channels_last = total.column == total.spatial[-1]
        self.terms = [*total.summed[1:], total.summed[0]] if channels_last else list(total.summed)
        self.batches = self.groups * math.prod(total.extents[axis] for axis in total.batch)
        self.m, self.n = (
            math.prod(total.extents[axis] for axis in self.rows),
            total.extents[total.column] // self.groups,
        )
        self.k = total.terms

    def indices(self, *index: Any) -> list[Any]:
        def fused(axes: list[int]) -> Any:
            extents = [self.sum.extents[axis] for axis in axes]
            return sum(index[axis] * math.prod(extents[place + 1 :]) for place, axis in enumerate(axes))

        channel = index[self.sum.column]
        batch, column = (channel // self.n, channel % self.n) if self.groups > 1 else (None, channel)
        batches = [fused(list(self.sum.batch))] if self.sum.batch else [batch] * (self.groups > 1)
        return [*batches, fused(self.rows), column, fused(self.terms)]


def _block(knobs: Knobs) -> tuple[int, int, int]:
    return knobs["warps_m"] * knobs["warp_m"], knobs["warps_n"] * knobs["warp_n"], knobs["block_k"]


def _shared_bytes(knobs: Knobs) -> int:
    """At most: TVM may let the sums reuse the operands' memory."""
    m, n, k = _block(knobs)
    return 2 * (m * (k + _VECTOR) + (n + _VECTOR) * (k + _VECTOR)) + 4 * m * (n + _VECTOR)


class CudaTraced(TracedFamily[Cuda]):
    target = "cuda"

    def knobs(self, work: Workload, target: Cuda) -> Ranges:
        if target.capability < 80:
            raise ScheduleError("its mma needs sm_80 or later.")
        gemm = Gemm(work)
        left, right = gemm.sum.factors
        if left.dtype not in HALVES or right.dtype != left.dtype:
            raise ScheduleError("its mma takes float16 or bfloat16.")
        # TVM drops a convolution's axes of length one, so they cannot be padded.
        if min(gemm.n, gemm.k) == 1 and not gemm.sum.is_einsum:
            raise ScheduleError("a group's weights are one row or column, and no matrix.")
        tiles, warps = [16, 32, 64], [1, 2, 4]
        return {"warp_m": tiles, "warp_n": tiles, "warps_m": warps, "warps_n": warps, "block_k": [16, 32, 64, 128]}

    def default(self, work: Workload, target: Cuda) -> Knobs:
        gemm = Gemm(work)
        large = gemm.batches * ceil_div(gemm.m, 128) * ceil_div(gemm.n, 128) >= target.multiprocessors
        tile = {"warp_m": min(gemm.m, 64 if large else 32), "warp_n": min(gemm.n, 64 if large else 32)}
        return tile | {"warps_m": 1 + (gemm.m > 32), "warps_n": 1 + (gemm.n > 32), "block_k": min(gemm.k, 32)}

    def check(self, work: Workload, target: Cuda, knobs: Knobs) -> None:
        if (needed := _shared_bytes(knobs)) > target.shared_bytes:
            raise ScheduleError(f"It needs {needed:,} bytes of shared memory, and a block has {target.shared_bytes:,}.")
        if knobs["warps_m"] * knobs["warps_n"] > 8 and knobs["warp_m"] * knobs["warp_n"] // WARP > 64:
            raise ScheduleError("Sixteen warps have too few registers for these accumulators.")

    def features(self, work: Workload, target: Cuda, knobs: Knobs) -> dict[str, float]:
        gemm, (m, n, _) = Gemm(work), _block(knobs)
        blocks = gemm.batches * ceil_div(gemm.m, m) * ceil_div(gemm.n, n)
        return {
            "waves": blocks / target.multiprocessors,
            "tile_efficiency": gemm.batches * gemm.m * gemm.n / (blocks * m * n),
            "shared_share": _shared_bytes(knobs) / target.shared_per_multiprocessor,
            "block_reuse": m * n / (m + n),
        }

    def schedule(self, work: Workload, target: Cuda, knobs: Knobs) -> Any:
        return _Steps(work, Gemm(work), knobs).schedule


class _Steps:
    def __init__(self, work: Workload, gemm: Gemm, knobs: Knobs) -> None:
        self.work, self.gemm, self.knobs = work, gemm, knobs
        self.warps = knobs["warps_m"] * knobs["warps_n"]
        self.schedule = schedule = tvm.s_tir.Schedule(work.definition())
        self.block = schedule.get_sblock(gemm.sum.name)
        # Weights that change are copied in the order that they have, so that the copy is of whole vectors.
        total = gemm.sum
        self.layout = "kn" if not total.factors[1].constant and total.weight_column == total.weight_rank - 1 else "nk"
        left, right, store = self._as_gemm()
        blocks, warp, k_outer, row = self._tile()
        for copy in (left, self._weights(right)):
            schedule.set_scope(copy, 0, SHARED)
            schedule.compute_at(copy, k_outer, preserve_unit_loops=True)
            self._cooperate(copy, _VECTOR)
            self._pad_rows(copy)
        schedule.set_scope(self.block, 0, SHARED)
        spill = schedule.cache_write(self.block, 0, SUMS)
        schedule.reverse_compute_at(spill, warp, preserve_unit_loops=True)
        schedule.reverse_compute_at(store, blocks, preserve_unit_loops=True)
        self._cooperate(store, 1)
        fill = schedule.decompose_reduction(self.block, k_outer)
        shape = f"{knobs['warp_m']}x{knobs['warp_n']}"
        schedule.tensorize(schedule.get_loops(fill)[-2], intrinsics.register(f"mma_fill_{shape}"))
        schedule.tensorize(row, intrinsics.register(f"mma_multiply_{shape}_{total.factors[0].dtype}_{self.layout}"))
        spilled = schedule.blockize(schedule.get_loops(spill)[-2])
        schedule.tensorize(spilled, intrinsics.register(f"mma_store_{shape}"))
        self._pad_rows(spilled)

    def _as_gemm(self) -> tuple[Any, Any, Any]:
        """Make the block a padded GEMM. Gives the blocks that gather its two operands, and that write the output."""
        schedule, block, rank = self.schedule, self.block, len(self.gemm.sum.extents)
        if not self.gemm.sum.is_einsum:
            schedule.transform_block_layout(block, index_map(self.gemm.indices, rank))
        axes = [axis.var for axis in schedule.get(block).iter_vars]
        for side in (("write", 0), ("read", 0), ("read", 1)):
            schedule.reindex(block, side)
        if self.layout == "kn":
            swapped = index_map(
                lambda *index: [*index[:-2], index[-1], index[-2]], len(schedule.get(block).reads[1].region)
            )
            schedule.transform_layout(block, ("read", 1), swapped)
            schedule.transform_block_layout(self._writer(1), swapped)
        schedule.pad_einsum(block, [*[1] * (len(axes) - 3), *_block(self.knobs)])
        left, right, [store] = self._writer(0), self._writer(1), schedule.get_consumers(block)
        for copy in (left, right):
            while producers := schedule.get_producers(copy):
                schedule.compute_inline(producers[0])
        while consumers := schedule.get_consumers(store):
            schedule.reverse_compute_inline(consumers[0])
        return left, right, store

    def _writer(self, operand: int) -> Any:
        """The block that writes one of the GEMM's operands."""
        schedule = self.schedule
        buffer = schedule.get(self.block).reads[operand].source
        producers = schedule.get_producers(self.block)
        return next(each for each in producers if schedule.get(each).writes[0].source.same_as(buffer))

    def _weights(self, gather: Any) -> Any:
        """The block that copies the weights to shared memory. Constant ones are gathered and padded ahead of time."""
        schedule = self.schedule
        if not self.gemm.sum.factors[1].constant:
            return gather
        blocks, thread = schedule.split(schedule.fuse(*schedule.get_loops(gather)), [None, _LAYOUT_THREADS])
        schedule.bind(blocks, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        schedule.annotate(gather, LAYOUT, 1)
        return schedule.cache_read(self.block, 1, SHARED)

    def _tile(self) -> tuple[Any, Any, Any, Any]:
        """Gives the loops over blocks, over warps, over blocks of k, and over the rows of a warp's tile."""
        schedule, knobs = self.schedule, self.knobs
        *batch, m, n, k = schedule.get_loops(self.block)
        m_block, m_warp, row = schedule.split(m, [None, knobs["warps_m"], knobs["warp_m"]])
        n_block, n_warp, column = schedule.split(n, [None, knobs["warps_n"], knobs["warp_n"]])
        k_outer, k_step, term = schedule.split(k, [None, knobs["block_k"] // SQUARE, SQUARE])
        schedule.reorder(m_block, n_block, m_warp, n_warp, k_outer, k_step, row, column, term)
        blocks, warp = schedule.fuse(*batch, m_block, n_block), schedule.fuse(m_warp, n_warp)
        schedule.bind(blocks, "blockIdx.x")
        schedule.bind(warp, "threadIdx.y")
        schedule.unroll(k_step)
        return blocks, warp, k_outer, row

    def _cooperate(self, copy: Any, vector: int) -> None:
        """Share a copy of a tile among the block's threads."""
        schedule = self.schedule
        elements = schedule.fuse(*schedule.get_loops(copy)[-2:])
        _, warp, lane, element = schedule.split(elements, [None, self.warps, WARP, vector])
        schedule.bind(warp, "threadIdx.y")
        schedule.bind(lane, "threadIdx.x")
        schedule.vectorize(element)

    def _pad_rows(self, writer: Any) -> None:
        rank = len(self.schedule.get(writer).writes[0].region)
        self.schedule.storage_align(writer, 0, rank - 2, SQUARE, _VECTOR)


@register
class TracedMatmul(CudaTraced):
    op = "matmul"


@register
class TracedConv2d(CudaTraced):
    op, algo = "conv2d", "direct"


@register
class TracedFunction(CudaTraced):
    op = "function"
