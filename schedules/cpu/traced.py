"""A Goto/BLIS loop nest for matmul and convolution, made by schedule primitives from the definition.

The register tile's vectors run along the output's channels, and its rows along m or the output's width. LLVM keeps the
unrolled tile in registers across the innermost loops of the sum.
"""

import math
from typing import Any

import tvm

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, Ranges, register
from tilescout.ir.builder import ceil_div
from tilescout.ops import Workload
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.register_tile import TileSpace
from tilescout.schedules.cpu.tasks import useful_threads
from tilescout.schedules.layouts import LAYOUT
from tilescout.schedules.traced import Sum, TracedFamily, divisors, index_map, nearest_divisor

# L1 holds this many rows at once, whatever their stride.
_WAYS = 8


class Tiling:
    """The knobs as factors of the sum's loops. A matmul is padded to whole tiles, and a convolution's tile divides."""

    def __init__(self, work: Workload, target: Cpu, knobs: Knobs) -> None:
        self.sum = total = Sum.of(work)
        self.m, self.n, k = (total.extents[axis] for axis in (total.row, total.column, total.summed[0]))
        self.rows, self.vectors, self.lanes = knobs["rows"], knobs["vectors"], _lanes(work, target)
        self.width = self.vectors * self.lanes
        strips, panels = ceil_div(self.m, self.rows), ceil_div(self.n, self.width)
        self.strips = nearest_divisor(strips, knobs["m_block"] / self.rows)
        self.panels = nearest_divisor(panels, knobs["n_block"] / self.width)
        self.k_block = nearest_divisor(k, knobs["k_block"])
        self.k_blocks = k // self.k_block
        others = math.prod(total.extents[axis] for axis in total.spatial) // (self.m * self.n)
        self.tasks = others * (strips // self.strips) * (panels // self.panels)
        self.threads = useful_threads(target.threads, work.flops)


def _channels(work: Workload) -> int:
    """The run of output channels that a tile stays within: a group's, unless each group has only one."""
    channels = work.output.shape[Sum.of(work).column]
    in_group = channels // getattr(work, "groups", 1)
    return in_group if in_group > 1 else channels


def _lanes(work: Workload, target: Cpu) -> int:
    channels = _channels(work)
    if Sum.of(work).is_einsum:
        return min(target.lanes, channels)
    return max(each for each in divisors(channels) if each <= target.lanes)


def _tiles(work: Workload, target: Cpu) -> list[tuple[int, int]]:
    """Rows and vectors, best first. One that needs padding pays for the copies and for the padding's products."""
    total, lanes = Sum.of(work), _lanes(work, target)
    m, vectors = total.extents[total.row], ceil_div(_channels(work), lanes)
    space = TileSpace(target, m, vectors * target.lanes)

    def divides(tile: tuple[int, int]) -> bool:
        return m % tile[0] == 0 and vectors % tile[1] == 0

    def cost(tile: tuple[int, int]) -> float:
        padded = TileSpace(target, ceil_div(m, tile[0]) * tile[0], ceil_div(vectors, tile[1]) * tile[1] * target.lanes)
        return padded.cycles(*tile) * (1 if divides(tile) else 1.1) * (1.1 if space.may_spill(*tile) else 1)

    usable = (tile for tile in space.shapes() if total.is_einsum or divides(tile))
    # A panel of more than four vectors crowds L1, which only a tile of few rows repays.
    return sorted(usable, key=lambda tile: (tile[1] > 4 and m > 3, cost(tile)))


class CpuTraced(TracedFamily[Cpu]):
    target = "cpu"

    def knobs(self, work: Workload, target: Cpu) -> Ranges:
        total, tiles = Sum.of(work), _tiles(work, target)
        m, n, k = (total.extents[axis] for axis in (total.row, total.column, total.summed[0]))
        return {
            "rows": sorted({rows for rows, _ in tiles}),
            "vectors": sorted({vectors for _, vectors in tiles}),
            "m_block": sizes_up_to(m, 16, 2048),
            "n_block": sizes_up_to(n, 16, 2048),
            "k_block": sizes_up_to(k, 16, 8192),
            "order": ["rows", "columns"],
            "unroll": [1, 2, 4],
        }

    def default(self, work: Workload, target: Cpu) -> Knobs:
        total, (rows, vectors) = Sum.of(work), _tiles(work, target)[0]
        m, n, k = (total.extents[axis] for axis in (total.row, total.column, total.summed[0]))
        k_block = k if total.terms <= 384 or not total.is_einsum else 256
        if total.factors[1].constant:
            blocks = {"m_block": 256, "n_block": 256 if total.is_einsum else 64, "order": "columns"}
        else:
            blocks = {"m_block": 1024, "n_block": 256, "order": "rows"}
        knobs: Knobs = blocks | {"rows": rows, "vectors": vectors, "k_block": k_block, "unroll": 1 + total.is_einsum}
        knobs |= {"m_block": min(knobs["m_block"], m), "n_block": min(knobs["n_block"], n)}
        for block in ("n_block", "m_block"):
            while (tiling := Tiling(work, target, knobs)).tasks % tiling.threads and tiling.tasks < 4 * tiling.threads:
                if knobs[block] <= 32:
                    break
                knobs[block] //= 2
        return knobs

    def check(self, work: Workload, target: Cpu, knobs: Knobs) -> None:
        tiling = Tiling(work, target, knobs)
        TileSpace(target, tiling.m, tiling.n).check(knobs)

    def features(self, work: Workload, target: Cpu, knobs: Knobs) -> dict[str, float]:
        tiling = Tiling(work, target, knobs)
        rows, columns = tiling.strips * tiling.rows, tiling.panels * tiling.width
        resident, streamed = (tiling.rows, columns) if knobs["order"] == "rows" else (tiling.width, rows)
        steps = tiling.sum.terms // tiling.k_blocks
        return TileSpace(target, tiling.m, tiling.n).features(knobs) | {
            "padded": float(bool(tiling.m % tiling.rows or tiling.n % tiling.width)),
            "l1_share": 4 * resident * steps / target.l1_bytes,
            "l2_share": 4 * streamed * steps / target.l2_bytes,
            "left_reuse": columns,
            "right_reuse": rows,
            "step_blocks": tiling.k_blocks,
            "tasks_per_thread": tiling.tasks / tiling.threads,
        }

    def schedule(self, work: Workload, target: Cpu, knobs: Knobs) -> Any:
        return _Steps(work, Tiling(work, target, knobs), knobs).schedule


class _Steps:
    def __init__(self, work: Workload, tiling: Tiling, knobs: Knobs) -> None:
        self.work, self.tiling = work, tiling
        self.schedule = schedule = tvm.s_tir.Schedule(work.definition())
        self.block = schedule.get_sblock(tiling.sum.name)
        for border in [] if tiling.sum.is_einsum else schedule.get_producers(self.block):
            self._share(schedule.fuse(*schedule.get_loops(border)[:2]))
        self._join_epilogue()
        left = self._pad()
        packed = self._pack_weights()
        store = self._store()
        task, k_outer, tile = self._tile(knobs["order"], knobs["unroll"])
        # With blocks of k, a task's partial sums wait in memory. Without, a tile goes from registers to the output.
        copies, sums = (k_outer, task) if tiling.k_blocks > 1 else (task, tile)
        if left:
            schedule.compute_at(left, copies)
        self._place_weights(packed, copies)
        self._place_store(store, sums)
        self._share(task)
        schedule.decompose_reduction(self.block, k_outer)

    def _share(self, loop: Any) -> None:
        if self.tiling.threads > 1:
            self.schedule.parallel(loop)

    def _join_epilogue(self) -> None:
        """A user's may be several blocks, of which the last takes in the others."""
        schedule = self.schedule
        blocks = schedule.get_child_blocks(schedule.get_sblock("root")) if self.work.op == "function" else []
        for block in list(blocks)[1:-1]:
            schedule.compute_inline(block)

    def _pad(self) -> Any:
        """Pad to whole tiles. Gives the block that copies the left operand, if its rows need padding."""
        schedule, tiling, total = self.schedule, self.tiling, self.tiling.sum
        if not (tiling.m % tiling.rows or tiling.n % tiling.width):
            return None
        multiples = {total.row: tiling.rows, total.column: tiling.width}
        schedule.pad_einsum(self.block, [multiples.get(axis, 1) for axis in range(len(total.extents))])
        if total.has_epilogue:
            schedule.compute_inline(schedule.get_consumers(self.block)[0])
        return schedule.get_sblock(f"{total.factors[0].name}_pad") if tiling.m % tiling.rows else None

    def _pack_weights(self) -> Any:
        """Copy the weights into panels, so that a tile reads them in order."""
        schedule, tiling, total = self.schedule, self.tiling, self.tiling.sum
        padded = tiling.n % tiling.width
        name = f"{total.factors[1].name}_pad"
        packed = schedule.get_sblock(name) if padded else schedule.cache_read(self.block, 1, "global")
        width = math.gcd(tiling.width, int(schedule.get(packed).iter_vars[total.weight_column].dom.extent))

        def panels(*index: Any) -> list[Any]:
            column, lead = index[total.weight_column], len(total.batch)
            rest = [each for axis, each in enumerate(index) if axis != total.weight_column]
            return [*rest[:lead], column // width, *rest[lead:], column % width]

        layout = index_map(panels, total.weight_rank)
        schedule.transform_layout(packed, ("write", 0), layout)
        schedule.transform_block_layout(packed, layout)
        return packed

    def _store(self) -> Any:
        """The block that writes the output from the accumulators."""
        consumers = self.schedule.get_consumers(self.block)
        store = consumers[0] if consumers else self.schedule.cache_write(self.block, 0, "global")
        total = self.tiling.sum
        if total.column != total.spatial[-1]:
            order = [*(axis for axis in total.spatial if axis != total.column), total.column]
            channels_last = index_map(lambda *index: [index[axis] for axis in order], len(order))
            self.schedule.transform_layout(self.block, ("write", 0), channels_last)
        if self.tiling.k_blocks == 1:
            self.schedule.set_scope(self.block, 0, "local")
        return store

    def _tile(self, order: str, unroll: int) -> tuple[Any, Any, Any]:
        """Gives the loops over tasks, over blocks of k, and over a task's tiles."""
        schedule, tiling, total = self.schedule, self.tiling, self.tiling.sum
        loops = schedule.get_loops(self.block)
        m_outer, strip, row = schedule.split(loops[total.row], [None, tiling.strips, tiling.rows])
        factors = [None, tiling.panels, tiling.vectors, tiling.lanes]
        n_outer, panel, vector, lane = schedule.split(loops[total.column], factors)
        unroll = math.gcd(unroll, tiling.k_block)
        k_outer, k_inner, k_step = schedule.split(loops[total.summed[0]], [None, tiling.k_block // unroll, unroll])
        taps = [loops[axis] for axis in total.summed[1:]]
        others = [loops[axis] for axis in total.spatial if axis not in (total.row, total.column)]
        tasks = [*others[:1], n_outer, *others[1:], m_outer]
        tiles = [strip, panel] if order == "rows" else [panel, strip]
        blocks = [k_outer, *tiles] if tiling.k_blocks > 1 else [*tiles, k_outer]
        schedule.reorder(*tasks, *blocks, k_inner, *taps, k_step, row, vector, lane)
        # With the last axis of the filter unrolled, a transposed convolution's products with zero fold away.
        for loop in (*taps[-1:] * (self.work.op == "conv2d_transpose"), k_step, row, vector):
            schedule.unroll(loop)
        schedule.vectorize(lane)
        return schedule.fuse(*tasks), k_outer, tiles[-1]

    def _place_weights(self, packed: Any, loop: Any) -> None:
        schedule = self.schedule
        if self.tiling.sum.factors[1].constant:
            schedule.annotate(packed, LAYOUT, 1)
            return
        schedule.compute_at(packed, loop, preserve_unit_loops=True)
        *_, panel, k, lane = schedule.get_loops(packed)
        if self.tiling.sum.weight_column == self.tiling.sum.weight_rank - 1:
            schedule.reorder(k, panel)
            schedule.vectorize(lane)
        else:
            # A transpose, which uses up each cache line as it reads it. LLVM would make slow gathers of a plain loop.
            lines, word = schedule.split(k, [None, math.gcd(self.tiling.k_block, 16)])
            vector, lane = schedule.split(lane, [None, math.gcd(int(schedule.get(lane).extent), _WAYS)])
            schedule.reorder(vector, lines, word, lane)
            schedule.unroll(word)
            schedule.vectorize(lane)

    def _place_store(self, store: Any, loop: Any) -> None:
        schedule, total = self.schedule, self.tiling.sum
        schedule.reverse_compute_at(store, loop, preserve_unit_loops=True)
        if total.column == total.spatial[-1]:
            *_, row, column = schedule.get_loops(store)
            vector, lane = schedule.split(column, [None, self.tiling.lanes])
            schedule.vectorize(lane)
            # Registers cannot be indexed by a loop. A long epilogue is not worth repeating for that.
            if self.tiling.k_blocks == 1 and not total.is_curved:
                schedule.unroll(row)
                schedule.unroll(vector)
        else:
            # Along the output's width. LLVM would run vectors along the channels, and scatter them.
            *_, pixels = schedule.get_loops(store)
            schedule.vectorize(schedule.split(pixels, [None, self.tiling.rows])[1])


@register
class TracedMatmul(CpuTraced):
    op = "matmul"


@register
class TracedConv2d(CpuTraced):
    op, algo = "conv2d", "direct"


@register
class TracedConv2dTranspose(CpuTraced):
    op = "conv2d_transpose"


@register
class TracedFunction(CpuTraced):
    op = "function"
