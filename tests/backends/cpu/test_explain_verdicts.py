"""Each schedule here is built to have one fault. The machine is given as figures, so no clock is involved."""

import dataclasses

import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cpu.explanation.counting import count_runs, lower
from tilescout.backends.cpu.explanation.demand import demand_of
from tilescout.backends.cpu.explanation.verdict import Limits, judge
from tilescout.family import Candidate
from tilescout.logs.record import Record
from tilescout.search.space import Space
from tilescout.search.trials import FunctionFamily

CPU = dataclasses.replace(ts.target("cpu", 1), threads=2, l1_bytes=32 << 10, l2_bytes=512 << 10)
LANES = CPU.lanes
# Two cores at 2.5 GHz, each starting two multiply-adds in a cycle.
LIMITS = Limits(
    flops_per_second=2 * LANES * 10e9,
    flops_per_instruction=2 * LANES,
    bytes_per_second=20e9,
    l2_bytes_per_second=LANES * 10e9,
    launch_seconds=2e-6,
    dispatch_seconds=3e-6,
)


def counted(text, schedule, **knobs):
    work = ts.workload(text)
    space = Space(work, CPU)
    if callable(schedule):
        space.admit(FunctionFamily("mine", schedule))
    candidate = Candidate("mine", {}) if callable(schedule) else space.exact(schedule, knobs)
    program = write_program(space.families[candidate.family], work, CPU, candidate.knobs)
    lowered, _ = lower(program.module, CPU)
    return space, candidate, count_runs(lowered, compile_program(program, work, CPU), CPU, work.sample_inputs())


def verdict_of(text, schedule, seconds=1.0, records=(), **knobs):
    space, candidate, nest = counted(text, schedule, **knobs)
    return judge(space, candidate, demand_of(nest, CPU), LIMITS, seconds, records)


def tiled(schedule):
    """A register tile of 4 by 2 vectors. Gives the loops over tiles, down and across."""
    m, n, k = schedule.get_loops(schedule.get_sblock("matmul"))
    down, row = schedule.split(m, [None, 4])
    across, vector, lane = schedule.split(n, [None, 2, LANES])
    schedule.reorder(down, across, k, row, vector, lane)
    schedule.unroll(row)
    schedule.unroll(vector)
    schedule.vectorize(lane)
    return down, across, k


def sound(schedule, parallel=0):
    loops = tiled(schedule)
    if parallel is not None:
        schedule.parallel(loops[parallel])
    schedule.decompose_reduction(schedule.get_sblock("matmul"), loops[2])


def test_a_sound_tile_is_limited_by_compute_and_near_the_peak_needs_no_knob():
    work = ts.workload("matmul:m=256,n=256,k=64")
    verdict = verdict_of(str(work), sound, seconds=work.flops / LIMITS.flops_per_second / 0.9)
    assert verdict.limit == "compute"
    assert "90% of the measured peak" in verdict.sentence
    assert verdict.advice == "No knob has much to gain."


def test_the_same_tile_on_one_thread_leaves_cores_idle():
    verdict = verdict_of("matmul:m=256,n=256,k=64", lambda schedule: sound(schedule, None))
    assert verdict.limit == "idle cores"
    assert "1.0 of 2 threads" in verdict.sentence
    assert "parallel" in verdict.advice


def test_the_same_tile_with_an_inner_parallel_loop_is_limited_by_synchronisation():
    verdict = verdict_of("matmul:m=1024,n=128,k=16", lambda schedule: sound(schedule, 1))
    assert verdict.limit == "synchronisation"
    assert "256 times" in verdict.sentence


def test_a_walk_down_columns_is_limited_by_layout():
    def columns(schedule):
        schedule.parallel(schedule.get_loops(schedule.get_sblock("matmul"))[0])

    verdict = verdict_of("matmul:m=8,n=1024,k=256", columns)
    assert verdict.limit == "layout"
    assert "crosses b in steps of 4 KiB, and uses 6% of each cache line" in verdict.sentence
    assert "reorder" in verdict.advice


def test_copies_that_outweigh_the_arithmetic_are_limited_by_layout():
    def copy_for_every_tile(schedule):
        down, across, k = tiled(schedule)
        schedule.parallel(down)
        schedule.compute_at(schedule.cache_read(schedule.get_sblock("matmul"), 1, "global"), across)
        schedule.decompose_reduction(schedule.get_sblock("matmul"), k)

    verdict = verdict_of("matmul:m=256,n=64,k=64", copy_for_every_tile)
    assert verdict.limit == "layout"
    assert "it copies 1 MiB" in verdict.sentence


def test_a_vector_by_a_large_matrix_is_limited_by_bandwidth():
    work = ts.workload("matmul:m=1,n=1024,k=1024,const_b=1")
    verdict = verdict_of(str(work), "stream", seconds=2 * work.bytes / LIMITS.bytes_per_second, prefetch=0)
    assert verdict.limit == "bandwidth"
    assert "50% of the measured 20 GB/s" in verdict.sentence
    assert verdict.knobs == {"prefetch": 8}


def test_a_tile_without_cache_blocks_is_limited_by_bandwidth():
    space, candidate, nest = counted("matmul:m=64,n=1024,k=512", sound)
    verdict = judge(space, candidate, demand := demand_of(nest, CPU), LIMITS, 1.0)
    assert verdict.limit == "bandwidth"
    # b is 2 MiB, and each of the 16 strips of rows reads it all.
    assert demand.l2_traffic == pytest.approx(32 << 20, rel=0.02)
    assert "times its operands" in verdict.sentence


def test_a_tiny_workload_is_limited_by_dispatch():
    assert verdict_of("matmul:m=8,n=16,k=8", "packed").limit == "dispatch"


def test_scalar_arithmetic_is_named():
    def scalar(schedule):
        schedule.parallel(schedule.get_loops(schedule.get_sblock("matmul"))[0])

    verdict = verdict_of("matmul:m=64,n=64,k=64,trans_b=1", scalar)
    assert verdict.limit == "compute"
    assert f"1 of {LANES} lanes" in verdict.sentence
    assert "vectorize" in verdict.advice


def test_following_the_advice_for_a_small_tile_lowers_its_cost():
    work, knobs = "matmul:m=128,n=128,k=32,const_b=1", {"rows": 2, "vectors": 1}
    before = verdict_of(work, "packed", **knobs)
    assert (before.limit, before.knobs) == ("compute", {"vectors": 2})
    assert "8 independent accumulators and get 2" in before.sentence
    assert verdict_of(work, "packed", **knobs | before.knobs).seconds["compute"] < 0.6 * before.seconds["compute"]


def test_a_faster_schedule_in_the_log_is_advised_before_any_rule():
    work = ts.workload("matmul:m=128,n=128,k=32,const_b=1")
    knobs = Space(work, CPU).exact("packed", {"rows": 2, "vectors": 1}).knobs
    slow = Record(workload=work.key, target=CPU.identity, family="packed", knobs=knobs, outcome="ok", seconds=2e-3)
    records = [slow, dataclasses.replace(slow, knobs=knobs | {"rows": 7}, seconds=1e-3)]
    assert verdict_of(str(work), "packed", records=records, **knobs).advice == "Try rows=7, which the log has at 1 ms."


@settings(max_examples=6)
@given(st.integers(9, 70), st.integers(1, 5), st.integers(1, 150), st.integers(1, 4), st.sampled_from([1, 2, 4]))
def test_the_counted_multiplies_are_the_workloads(m, vectors, k, rows, unroll):
    _, _, nest = counted(f"matmul:m={m},n={vectors * LANES},k={k}", "packed", rows=rows, vectors=1, unroll=unroll)
    assert demand_of(nest, CPU).multiplied_lanes == m * vectors * LANES * k


@pytest.mark.parametrize("order", ["mnk", "knm"])
def test_working_sets_are_the_cache_lines_that_the_loops_touch(order):
    sizes = {"m": 24, "n": 48, "k": 32}

    def reordered(schedule: tvm.s_tir.Schedule):
        loops = dict(zip("mnk", schedule.get_loops(schedule.get_sblock("matmul")), strict=True))
        schedule.reorder(*(loops[name] for name in order))

    _, _, nest = counted("matmul:m=24,n=48,k=32", reordered)
    for depth, found in enumerate(demand_of(nest, CPU).working_sets, 1):
        m, n, k = (range(sizes[name] if name in order[-depth:] else 1) for name in "mnk")
        lines = {
            "a": {(row * 32 + term) // 16 for row in m for term in k},
            "b": {(term * 48 + column) // 16 for term in k for column in n},
            "matmul": {(row * 48 + column) // 16 for row in m for column in n},
        }
        assert found.arrays == {name: 64 * len(each) for name, each in lines.items()}
    assert depth == 3
