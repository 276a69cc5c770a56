"""The schedule that every family shares: one batched GEMM through L1, the unit and the accumulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.intrinsics import npu
from tilescout.ir.dtypes import BLOCK_FLOATS
from tilescout.ops import Workload
from tilescout.schedules.npu.blocking import NpuBlocking


@dataclass(frozen=True)
class TiledGemm:
    """The handles that a family may need afterwards."""

    # The loops over cores and then waves, outermost first.
    outer: list[Any]
    store: Any


def tile(schedule: Any, name: str, plan: NpuBlocking, work: Workload, *, a_from: str | None = None) -> TiledGemm:
    """Schedule the four stages that `Stages.as_gemm` made.

    `a_from` says that NAME_a is a stage in its own right, which leaves its result in "dram" or in the core's "l1".
    """
    unit, shape, padded = plan.unit, plan.shape, plan.padded
    scope = npu.ACCUMULATOR if plan.sums == "accumulator" else npu.L1
    block = schedule.get_sblock(name)
    loads = {"b": schedule.cache_read(block, 1, npu.L1, [block])}
    if a_from != "l1":
        loads["a"] = schedule.cache_read(block, 0, npu.L1, [block])
    tilize = schedule.cache_read(block, 0, npu.L1, [block]) if plan.gather else None
    store = schedule.cache_write(block, 0, scope)

    # A masked copy reads or writes the operand itself. Padding keeps a padded copy in DRAM.
    ragged = {side for side in "mnk" if plan.edges == "pad" and getattr(shape, side) < getattr(padded, side)}
    for operand, sides in (("a", {"m", "k"}), ("b", {"k", "n"})):
        if not ragged & sides and not (operand == "a" and a_from):
            schedule.compute_inline(schedule.get_sblock(f"{name}_{operand}"))
    if not ragged & {"m", "n"}:
        schedule.compute_inline(store)
        store = schedule.get_sblock(f"{name}_out")

    batch, *matrix = schedule.get_loops(block)
    (m, row), (n, column), (k, k_index) = (
        schedule.split(loop, [None, size]) for loop, size in zip(matrix, (unit.m, unit.n, unit.k), strict=True)
    )
    schedule.reorder(m, n, k, row, column, k_index)
    block = schedule.blockize(row)

    height, width = plan.sub_block
    outer, (sub_m, m), (sub_n, n) = _split_over_cores(
        schedule, plan, (batch, m, n), [plan.m_block // height, height], [plan.n_block // width, width]
    )
    step, k = schedule.split(k, [None, plan.k_block])
    # What streams through a systolic array goes innermost, so that one fold serves many tiles.
    inner = {"ws": [k, n, m], "os": [m, n, k]}.get(unit.dataflow, [k, m, n])
    schedule.reorder(*outer, step, sub_m, sub_n, *inner)

    # `reverse_compute_at` refuses a store that also reads an earlier stage, so it gets the same loops and joins them.
    sizes = [plan.m_block * unit.m], [plan.n_block * unit.n]
    store_outer, rows, columns = _split_over_cores(schedule, plan, schedule.get_loops(store), *sizes)
    schedule.reorder(*store_outer, *rows, *columns)
    schedule.merge(outer[-1], store_outer[-1])
    *outer, step = schedule.get_loops(block)[:7]

    for operand in sorted(loads):
        stationary = plan.order == {"a": "input", "b": "weight"}[operand]
        if operand == "a" and tilize is not None:
            schedule.compute_at(tilize, outer[4] if stationary else step)
            schedule.annotate(tilize, npu.TILIZE, plan.cores[2] if plan.multicast else 1)
            schedule.annotate(loads[operand], npu.GATHER, plan.gather)
        depth = (operand == "b" and plan.given_weight_depth) or plan.depth
        schedule.compute_at(loads[operand], outer[4] if stationary else step)
        schedule.annotate(loads[operand], npu.DEPTH, 1 if stationary else depth)
        schedule.annotate(loads[operand], npu.MULTICAST, plan.multicast)
        if unit.dtype in BLOCK_FLOATS:
            schedule.annotate(loads[operand], npu.FORMAT, unit.dtype)
    schedule.decompose_reduction(block, step)
    block = schedule.get_sblock(f"{name}_o_update")
    # By its loops, since `tensorize` cannot match a block whose predicate skips the tiles past the edge.
    schedule.tensorize(schedule.get_loops(schedule.get_sblock(name))[0], npu.intrinsic(work, plan.target, scope))
    schedule.annotate(block, npu.DEPTH, plan.out_depth)
    if plan.edges == "mask":
        schedule.annotate(block, npu.MASKED, [shape.m, shape.n, shape.k])
    return TiledGemm(outer, store)


def map_to_cores(schedule: Any, loops: Sequence[Any]) -> None:
    """Run these loops' iterations on different cores."""
    for loop in loops:
        schedule.annotate(loop, npu.CORES, 1)


def _split_over_cores(
    schedule: Any, plan: NpuBlocking, loops: Sequence[Any], m_block: list[int], n_block: list[int]
) -> tuple[list[Any], list[Any], list[Any]]:
    """Split the batch, m and n into the loops over cores and waves, and those within a block along m and along n."""
    (core_b, wave_b), (core_m, wave_m, *rows), (core_n, wave_n, *columns) = (
        schedule.split(loop, [cores, waves, *block])
        for loop, cores, waves, block in zip(loops, plan.cores, plan.waves, ([], m_block, n_block), strict=True)
    )
    waves = [wave_n, wave_m] if plan.order == "weight" else [wave_m, wave_n]
    return [core_b, core_m, core_n, wave_b, *waves], rows, columns
