"""Attention as two GEMMs around a softmax: in one pass with a block of scores in L1, or in three through DRAM."""

import dataclasses
import math
from typing import Any

from tvm import tirx

from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics import npu
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import TYPES
from tilescout.ops import Attention
from tilescout.schedules.npu.blocking import NpuBlocking
from tilescout.schedules.npu.family import NpuFamily, beyond_one_block
from tilescout.schedules.npu.stages import GemmShape, GemmView, Stage, Stages, replace_loads, spatial_axes
from tilescout.schedules.npu.tiling import map_to_cores, tile

# The softmax's stages, in order. mixed_a holds the weights in the unit's type.
_SOFTMAX = ("peak", "mixed_a", "total")


class AttentionFamily(NpuFamily[Attention]):
    """The unit's rows are all the queries of the heads that share keys, so that decoding fills more of a tile."""

    op = "attention"
    last_resort = True

    def shapes(self, work: Attention, target: Npu) -> list[GemmShape]:
        batches, rows = work.batch * work.kv_heads, work.group * work.q_len
        return [GemmShape(batches, rows, work.kv_len, work.dim), GemmShape(batches, rows, work.v_dim, work.kv_len)]

    def knobs(self, work: Attention, target: Npu) -> Ranges:
        return super().knobs(work, target) | {"edges": ["mask"]}

    def resident(self, work: Attention, target: Npu, knobs: Knobs) -> dict[str, float]:
        q, k, v = work.inputs[:3]
        operands = [("input_in", q), ("weight_in", k), ("weight_in", v), ("out_in", work.output)]
        return {operand.name: operand.bytes for knob, operand in operands if knobs[knob] == "l1"}

    def sample(self, work: Attention, target: Npu, knobs: Knobs) -> Attention:
        unit, kv_heads = target.unit(work.dtype), min(work.kv_heads, 2)
        return work.replace(
            batch=1,
            kv_heads=kv_heads,
            heads=kv_heads * min(work.group, 2),
            q_len=beyond_one_block(work.q_len, knobs["m_block"] * unit.m),
            kv_len=beyond_one_block(work.kv_len, max(knobs["n_block"] * unit.n, knobs["k_block"] * unit.k)),
        )

    def start(self, work: Attention, target: Npu, knobs: Knobs, plans: list[NpuBlocking]) -> Any:
        """The definition in terms of the two GEMMs' batches and rows, not yet scheduled."""
        stages, types = Stages(work), npu.instruction_for(work, target).types
        shape = plans[0].shape

        def indices(batch: Any, row: Any, *rest: Any) -> tuple[Any, ...]:
            head = batch % work.kv_heads * work.group + row // work.q_len
            return batch // work.kv_heads, head, row % work.q_len, *rest

        for name, plan in zip(("scores", "mixed"), plans, strict=True):
            stages.as_gemm(name, GemmView(plan.shape, indices), plan.padded, types)
        stages.fuse_consumer("scores_out", "masked")
        stages.fuse_consumer("mixed_out", "attention", work.in_layout)
        for name in ("peak", "total"):
            old = stages[name]
            axes = [*spatial_axes((shape.batches, shape.m)), old.axes[-1]]
            stages[name] = dataclasses.replace(old, axes=axes, value=old.at(indices(*(a.var for a in axes)), old.value))

        # The sum is of the weights as the unit sees them, rounded to its type.
        weights, rounded, row_sum = stages["weights"].buffer, stages["mixed_a"].buffer, stages.pop("total")
        batch, row, _ = (axis.var for axis in row_sum.axes)
        row_sum.value = replace_loads(row_sum.value, weights, lambda at: rounded[batch, row, at[3]].astype("float32"))
        stages.inline("weights", "mixed_a")
        stages.replace("mixed_a", {"mixed_a": stages["mixed_a"], "total": row_sum})
        for name in ("scores_out", "peak", "total"):
            _store_by_row(stages, stages[name], shape)
        return stages.schedule(**{npu.RESIDENT: list(self.resident(work, target, knobs))})


@register
class NpuFusedAttention(AttentionFamily):
    """A core keeps a block of queries' scores against every key, so no score reaches DRAM."""

    name = "fused"

    def knobs(self, work: Attention, target: Npu) -> Ranges:
        # A softmax needs whole rows, and each query is read once.
        return super().knobs(work, target) | {"order": ["input"], "sharding": ["height"]}

    def plans(self, work: Attention, target: Npu, knobs: Knobs) -> list[NpuBlocking]:
        return super().plans(work, target, knobs | {"order": "input", "sharding": "height"})

    def l1_bytes(self, work: Attention, plans: list[NpuBlocking]) -> int:
        first = plans[0]
        rows, columns = first.m_block * first.unit.m, first.blocks.n * first.n_block * first.unit.n
        # Beside the GEMMs' own buffers: the scores, and each row's max and sum.
        return sum(plan.l1_bytes for plan in plans) + 4 * rows * (columns + 2)

    def priority(self, work: Attention, target: Npu) -> float:
        return 2

    def write(self, work: Attention, target: Npu, knobs: Knobs) -> Any:
        first, second = plans = self.plans(work, target, knobs)
        schedule = self.start(work, target, knobs, plans)
        for name in ("scores_out", *_SOFTMAX):
            schedule.set_scope(schedule.get_sblock(name), 0, npu.L1)
        rows = first.m_block * first.unit.m
        nests = [
            tile(schedule, "scores", first, work).outer[4],
            *(_by_rows(schedule, name, first.cores, first.waves, rows) for name in _SOFTMAX),
            tile(schedule, "mixed", second, work, a_from="l1").outer[4],
        ]
        schedule.merge(*nests)
        map_to_cores(schedule, schedule.get_loops(schedule.get_sblock("peak"))[:3])
        return schedule


@register
class NpuSplitAttention(AttentionFamily):
    """QK^T, softmax and PV are three passes over the grid, which fits any length."""

    name = "split"

    def l1_bytes(self, work: Attention, plans: list[NpuBlocking]) -> int:
        rows, row_bytes = _softmax_rows(plans[1])
        return max(super().l1_bytes(work, plans), rows * row_bytes)

    def write(self, work: Attention, target: Npu, knobs: Knobs) -> Any:
        first, second = plans = self.plans(work, target, knobs)
        schedule = self.start(work, target, knobs, plans)
        map_to_cores(schedule, tile(schedule, "scores", first, work).outer[:3])
        map_to_cores(schedule, tile(schedule, "mixed", second, work, a_from="dram").outer[:3])
        # Where not even one row fits L1, the softmax's stages stay separate passes.
        if rows := _softmax_rows(second)[0]:
            self._softmax(schedule, second, rows)
        return schedule

    @staticmethod
    def _softmax(schedule: Any, plan: NpuBlocking, rows: int) -> None:
        row_max, weights, row_sum = map(schedule.get_sblock, _SOFTMAX)
        schedule.set_scope(row_max, 0, npu.L1)
        load = schedule.cache_read(row_max, 0, npu.L1, [row_max, weights])
        stores = schedule.cache_write(weights, 0, npu.L1, [row_sum]), schedule.cache_write(row_sum, 0, npu.L1)
        batches, blocks, grid = plan.shape.batches, ceil_div(plan.padded.m, rows), plan.target.cores
        waves_m = ceil_div(blocks, max(1, grid // batches))
        waves_b = ceil_div(batches, grid // ceil_div(blocks, waves_m))
        cores, waves = (ceil_div(batches, waves_b), ceil_div(blocks, waves_m)), (waves_b, waves_m)
        blocks_in_order = (load, row_max, weights, row_sum, *stores)
        schedule.merge(*(_by_rows(schedule, block, cores, waves, rows) for block in blocks_in_order))
        for copy in (load, *stores):
            schedule.annotate(copy, npu.DEPTH, 2)
        map_to_cores(schedule, schedule.get_loops(row_max)[:3])


def _softmax_rows(plan: NpuBlocking) -> tuple[int, int]:
    """The rows that a core takes at once, and each one's bytes: scores, weights and sum twice, and the max."""
    row_bytes = round(2 * (4 * plan.shape.k + TYPES[plan.unit.dtype].bytes * plan.padded.k + 4) + 4)
    even = ceil_div(plan.shape.batches * plan.padded.m, 4 * plan.target.cores)
    return min(plan.target.l1_bytes // 2 // row_bytes, even, math.gcd(plan.unit.m, 8)), row_bytes


def _by_rows(schedule: Any, block: Any, cores: tuple[int, ...], waves: tuple[int, ...], rows: int) -> Any:
    """Give a row-wise stage the outer loops that `tile` gives a GEMM, and return the innermost of them."""
    batch, row, *_ = schedule.get_loops(schedule.get_sblock(block) if isinstance(block, str) else block)
    core_b, wave_b = schedule.split(batch, [cores[0], waves[0]])
    core_m, core_n, wave_m, _ = schedule.split(row, [cores[1], 1, waves[1], rows])
    schedule.reorder(core_b, core_m, core_n, wave_b, wave_m)
    return wave_m


def _store_by_row(stages: Stages, writer: Stage, shape: GemmShape) -> None:
    """Index an intermediate by batch and row, not by sequence, head and query, so that a block of rows is a box."""
    old = writer.buffer
    new = tirx.decl_buffer((shape.batches, shape.m, *old.ty.shape[3:]), old.ty.dtype, old.name)

    def by_row(stage: Stage, indices: list[Any]) -> tuple[Any, ...]:
        return stage.axes[0].var, stage.axes[1].var, *indices[3:]

    def rewritten(stage: Stage) -> Any:
        return replace_loads(stage.value, old, lambda indices: new[by_row(stage, indices)])

    for stage in stages.values():
        stage.value = rewritten(stage)
    writer.buffer, writer.indices = new, list(by_row(writer, writer.indices))
