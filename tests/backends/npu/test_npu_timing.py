"""The timing model, against arithmetic that can be done by hand."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tvm.s_tir import Schedule

import tilescout as ts
from tilescout.backends.npu.estimate import placement
from tilescout.backends.npu.model.pipeline import Pipeline
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.model.timing import time_program
from tilescout.family import Family, register
from tilescout.intrinsics import npu
from tilescout.logs.store import Store
from tilescout.search.build import choose
from tilescout.search.space import Space

CUBE = "matmul:m=1024,n=1024,k=1024,dtype=float16,out_dtype=float32"
ONE_TILE = {"m_block": 1, "n_block": 1, "k_block": 1, "order": "output", "sharding": "block", "sums": "accumulator"}
ONE_TILE |= {"out_depth": 1}


def machine(**changes):
    return dataclasses.replace(ts.target("npu"), **changes)


def program(work, target, family, knobs):
    space = Space(work, target)
    return space.families[family].schedule(work, target, space.exact(family, knobs).knobs).module


def timed(text, target=None, family="blocked", **knobs):
    work, target = ts.workload(text), target or machine()
    return time_program(program(work, target, family, knobs), work, target)


def test_the_worked_example():
    single, double = (ts.explain(CUBE, "npu", family="blocked", knobs=ONE_TILE | {"depth": each}) for each in (1, 2))
    assert single.buffers == {"matmul_a": 2048, "matmul_b": 2048, "matmul_sums": 4096}
    assert (single.peak_local_bytes, double.peak_local_bytes) == (8192, 12288)
    assert (double.cores, double.waves, double.k_blocks) == (64, 16, 32)
    assert double.unit_calls == 1024 * 32
    assert double.checked.startswith("all 1,048,576 elements against the NumPy reference; guard bytes")


@pytest.mark.parametrize("load", [8, 31, 32, 33, 80])
def test_double_buffering_hides_a_load_that_is_no_longer_than_the_compute(load):
    """Here a load is all latency, and a call takes 32 cycles."""
    free = dict.fromkeys(("dram_gb_per_s", "noc_bytes_per_cycle", "accumulator_bytes_per_cycle"), 1e15)
    target = machine(launch_cycles=0, hop_cycles=0, dram_latency_cycles=load, **free)
    single, double = (timed(CUBE, target, **ONE_TILE, depth=depth, out_in="l1") for depth in (1, 2))
    steps = 16 * 32
    assert single["cycles"] == steps * (load + 32)
    assert double["cycles"] == steps * max(load, 32) + min(load, 32)
    assert (double["stalls"]["dram"] == load) == (load <= 32)
    assert double["bottleneck"] == ("compute" if load <= 32 else "dram")


def test_bytes_follow_multicast_order_and_placement():
    def dram(**knobs):
        return timed(CUBE, **ONE_TILE | knobs)["bytes_moved"]["dram"] / 2**20

    # Each operand is 2 MiB and the result 4. A tile is read for each of 32 blocks, shared by 8 cores, or kept for 4.
    assert dram(multicast=0) == 64 + 64 + 4
    assert dram() == 8 + 8 + 4
    assert dram(order="weight") == dram(order="input") == 8 + 2 + 4
    assert dram(input_in="l1", out_in="l1") == 8


def test_masks_skip_what_padding_moves_and_multiplies():
    work = "matmul:m=130,n=96,k=70,dtype=int8"
    masked, padded = (timed(work, **ONE_TILE | {"m_block": 4, "k_block": 2}, edges=each) for each in ("mask", "pad"))
    assert (masked["unit_calls"], padded["unit_calls"]) == (5 * 3 * 3, 8 * 3 * 4)
    assert masked["padding_waste"] == pytest.approx(1 - 130 * 70 / (160 * 96))
    assert masked["bytes_moved"]["dram"] == 130 * 70 + 70 * 96 + 4 * 130 * 96
    assert masked["stalls"]["layout"] == 0 < padded["stalls"]["layout"]


def test_fusing_saves_the_trips_through_dram():
    layer = "matmul:m=512,n=512,k=256,bias=1,act=gelu,dtype=float16"
    fused, separate = (timed(layer, epilogue=each) for each in ("fused", "separate"))
    assert separate["bytes_moved"]["dram"] - fused["bytes_moved"]["dram"] == pytest.approx(2 * 4 * 512**2, rel=0.01)
    attention = "attention:batch=2,heads=8,q_len=512,kv_len=512,dim=64,dtype=float16"
    fused, split = (timed(attention, family=each) for each in ("fused", "split"))
    assert fused["unit_calls"] == split["unit_calls"] == 2 * 16 * 16 * 16 * 2
    assert 4 * fused["bytes_moved"]["dram"] < split["bytes_moved"]["dram"]


def test_an_overflow_gives_the_bytes_needed_and_available():
    with pytest.raises(ts.Error, match=r"accumulator.*262144 bytes.*65536 are available"):
        ts.build(CUBE, "npu", family="blocked", knobs=ONE_TILE | {"m_block": 8, "n_block": 8})
    work = ts.workload(CUBE)
    with pytest.raises(ts.Error, match=r"L1.*8192 bytes.*8000 are available"):
        time_program(program(work, machine(), "blocked", ONE_TILE | {"depth": 2}), work, machine(l1_bytes=8000))


def register_mine(on_cores=False, scale=1):
    @register
    class Mine(Family):
        name, op, target = "mine", "matmul", "npu"

        def knobs(self, work, target):
            return {}

        def schedule(self, work, target, knobs):
            schedule = Schedule(work.replace(zero_point=scale - 1).definition())
            block = schedule.get_sblock("matmul")
            schedule.pad_einsum(block, [32, 32, 32])
            (m, row), (n, column), (k, term) = (schedule.split(each, [None, 32]) for each in schedule.get_loops(block))
            schedule.reorder(m, n, k, row, column, term)
            for operand in (0, 1):
                schedule.compute_at(schedule.cache_read(block, operand, npu.L1), k)
            schedule.reverse_compute_at(schedule.cache_write(block, 0, npu.ACCUMULATOR), n)
            schedule.decompose_reduction(block, k)
            schedule.tensorize(row, npu.intrinsic(work.replace(zero_point=scale - 1), target))
            if on_cores:
                schedule.annotate(schedule.fuse(m, n), npu.CORES, 1)
            return schedule


def test_a_users_own_schedule_is_timed_from_its_loops():
    work, facts = "matmul:m=300,n=250,k=45,dtype=int8", []
    for on_cores in (False, True):
        register_mine(on_cores)
        facts.append(ts.explain(work, "npu", family="mine"))
    assert [(each.cores, each.waves, each.unit_calls) for each in facts] == [(1, 80, 160), (64, 2, 160)]
    assert facts[0].peak_local_bytes == 1024 + 1024 + 4096
    assert facts[0].cycles > 5 * facts[1].cycles


def test_a_users_wrong_schedule_is_refused():
    register_mine(scale=2)
    with pytest.raises(ts.Error, match="elements are wrong"):
        ts.build("matmul:m=64,n=64,k=64,dtype=int8", "npu", family="mine")


@given(st.data(), st.sampled_from(["npu", "npu:wormhole", "npu:blackhole", "npu:ascend910", "npu:gemmini"]))
def test_any_schedule_respects_the_roofs_and_extrapolates_faithfully(data, name):
    target = ts.target(name)
    work = ts.matmul(**{side: data.draw(st.integers(1, 900), label=side) for side in "mnk"}, dtype="int8")
    space = Space(work, target)
    wanted = {knob: data.draw(st.sampled_from(values), label=knob) for knob, values in space.ranges["blocked"].items()}
    knobs = (space.nearest("blocked", wanted) or space.nearest("blocked", {})).knobs
    module = program(work, target, "blocked", knobs)
    figures = time_program(module, work, target)
    assert 0 < figures["utilisation"] <= 1
    assert figures["cycles"] >= figures["bytes_moved"]["dram"] / target.dram_bytes_per_cycle
    if "l1" not in (knobs["input_in"], knobs["weight_in"], knobs["out_in"]):
        assert figures["bytes_moved"]["dram"] >= work.bytes
    unit = figures["unit_cycles"] - figures["stalls"]["fill"]
    assert unit + sum(figures["stalls"].values()) == pytest.approx(figures["cycles"], abs=8)
    in_full = Pipeline(read(module["main"], work, target), target, in_full=20_000)
    assert figures["cycles"] == pytest.approx(in_full.cycles, rel=0.01)


def test_explain_has_a_timeline_without_overlaps():
    facts = ts.explain("matmul:m=16384,n=16384,k=16384,dtype=bfloat16", "npu:wormhole").to_json()
    assert facts["unit_calls"] == 512**3
    assert "too large to run whole, so the same knobs ran on matmul:" in facts["checked"]
    events = facts["timeline"]["traceEvents"]
    tracks = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    assert list(tracks) == ["reader 0", "reader 1", "compute", "writer", "launch"]
    assert [each["tid"] for each in events if each["name"] == "launch"] == [tracks.pop("launch")]
    for track in tracks.values():
        slices = [
            (each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X" and each["tid"] == track
        ]
        assert all(first[1] <= second[0] + 1e-6 for first, second in itertools.pairwise(slices))
        assert slices[-1][1] == pytest.approx(facts["seconds"] * 1e6, rel=0.01)


def test_the_search_runs_on_the_model():
    work = ts.workload("matmul:m=200,n=300,k=100,dtype=int8")
    result = ts.tune(work, "npu", trials=8)
    assert all(record.ok and record.modelled and record.checked for record in result.records)
    assert result.best.checked.startswith("all 60,000 elements")
    assert any(record.checked.startswith("not run") for record in result.records)
    assert result.best.seconds == result.best.details["cycles"] / 1e9
    kernel, (a, b) = ts.build(work, "npu", require="tuned"), work.sample_inputs().values()
    np.testing.assert_array_equal(kernel(a, b), a.astype(np.int32) @ b.astype(np.int32))


def test_a_placement_has_the_kernels_layout_sharding_and_time():
    work, target = ts.workload("conv2d:n=1,ic=64,h=56,w=56,oc=64,kernel=3,pad=1,dtype=float16"), machine()
    choice = choose(work, target, Store(None), None, "direct")
    family = choice.space.families["direct"]
    knobs = family.guess(work, target, (("sharding", "width"),))
    free, held = placement(choice), placement(choose(work, target, Store(None), None, "direct", knobs))
    assert (free["layout"], held["sharding"]) == ("nc1hwc0", "width")
    assert 0 < free["layout_seconds"] < free["seconds"] < held["seconds"]
