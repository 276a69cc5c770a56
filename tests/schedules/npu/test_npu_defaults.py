"""The schedules that the model picks: times that a chip could reach, and that more of a chip does not make worse."""

import dataclasses
import math
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout import backends
from tilescout.backends.npu.model.timing import time_program
from tilescout.backends.npu.selection import fastest
from tilescout.logs.store import Store
from tilescout.logs.upkeep import summarise
from tilescout.search.space import Space

CHIPS = [name for name in backends.names() if name.startswith("npu") and backends.resolve(name).chips == 1]
RESOURCES = ("dram_gb_per_s", "noc_bytes_per_cycle", "l1_bytes", "rows", "columns")
GEMV = "matmul:m=1,n=1024,k=1024,const_b=1,dtype=bfloat16"
# Each chip has its own run, so each takes a share of the profile's examples.
fewer = settings(max_examples=max(2, settings().max_examples // 5))
sizes = st.integers(0, 12).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))


def draw_workload(draw, target):
    fields = {"dtype": draw(st.sampled_from([each for each in target.types if "bfp" not in each]))}
    fields["bias"] = draw(st.booleans())
    if draw(st.integers(0, 3)):
        return ts.matmul(**{side: draw(sizes) for side in "mnk"}, batch=draw(st.sampled_from([None, 3])), **fields)
    channels = {name: draw(st.integers(1, 300)) for name in ("ic", "oc")}
    side, stride = draw(st.integers(3, 60)), draw(st.integers(1, 2))
    return ts.conv2d(n=draw(st.integers(1, 4)), h=side, w=side, kernel=3, pad=1, stride=stride, **channels, **fields)


@pytest.mark.parametrize("chip", CHIPS)
@fewer
@given(st.data())
def test_more_of_a_resource_costs_nothing_and_nothing_beats_the_roofline(chip, data):
    target = ts.target(chip)
    work = draw_workload(data.draw, target)
    unit, seconds = target.unit(work.dtype), fastest(work, target).figures["seconds"]
    arithmetic = target.seconds(work.flops / (2 * unit.m * unit.n * unit.k * target.cores) * unit.call_cycles)
    assert seconds >= max(arithmetic, work.bytes / (target.dram_gb_per_s * 1e9))
    for resource in RESOURCES:
        more = math.ceil(getattr(target, resource) * data.draw(st.sampled_from([1.1, 1.5, 2, 4]), label=resource))
        assert fastest(work, dataclasses.replace(target, **{resource: more})).figures["seconds"] <= 1.02 * seconds


def test_doubling_drams_bandwidth_pays():
    work, target = ts.workload("matmul:m=1000,n=3000,k=700,dtype=bfloat16"), ts.target("npu:wormhole")
    slow, fast = (fastest(work, dataclasses.replace(target, dram_gb_per_s=each)).figures for each in (400, 800))
    assert fast["seconds"] < slow["seconds"]


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.sampled_from(CHIPS))
def test_an_outline_takes_the_time_of_its_program(data, chip):
    target = ts.target(chip)
    work = draw_workload(data.draw, target)
    places = {name: data.draw(st.sampled_from(["dram", "dram", "l1"]), label=name) for name in ("input_in", "out_in")}
    space = Space(work, target, pinned=places)
    assume(defaults := space.defaults())
    for default in defaults:
        family = space.families[default.family]
        figures = time_program(family.schedule(work, target, default.knobs).module, work, target)
        assert family.estimate(work, target, default.knobs) == pytest.approx(figures["seconds"], 0.01, 3e-8)


def test_operands_are_in_dram_unless_pinned():
    work, pin = GEMV, {"weight_in": "l1"}
    reading_the_weights = 2 * 1024**2 / 288e9
    pinned = ts.tune(work, "npu:wormhole", trials=2, knobs=pin).best
    assert pinned.details["bytes_moved"]["dram"] < 1e5
    # The log's fastest record is now one with its weights in L1, and does not count.
    free = ts.tune(work, "npu:wormhole", trials=6)
    assert not any(record.placement for record in free.records)
    assert free.best.seconds > max(reading_the_weights, pinned.seconds)
    assert ts.explain(work, "npu:wormhole").seconds == free.best.seconds
    assert ts.build(work, "npu:wormhole", knobs=pin, require="tuned").knobs == pinned.knobs
    assert {each.best.seconds for each in summarise(Store(None))} == {pinned.seconds, free.best.seconds}


def test_operands_may_be_placed_by_hand():
    space = ts.explore("matmul:m=32,n=512,k=512,dtype=float16", "npu:grid.rows=1,grid.columns=1,l1.bytes=200000")
    assert space.families["blocked"]["weight_in"] == ["dram", "l1"]
    assert space.attempt("blocked", input_in="l1").kernel().knobs["input_in"] == "l1"
    in_dram, too_large = space.sweep("blocked", weight_in=...).records
    assert in_dram.ok and too_large is None


def test_a_near_shapes_knobs_do_not_displace_a_faster_default():
    near, work = (f"matmul:m={m},n=256,k=2048,dtype=bfloat16" for m in (256, 64))
    ts.explore(near, "npu:wormhole").attempt("blocked", m_block=8, n_block=8, k_block=1, depth=1)
    facts = ts.explain(work, "npu:wormhole")
    default = fastest(ts.workload(work), ts.target("npu:wormhole"))
    assert (facts.origin, facts.seconds) == ("transferred", default.figures["seconds"])


def test_knobs_from_before_k_split_mean_the_whole_of_k():
    space = Space(ts.workload("matmul:m=32,n=32,k=65536,dtype=bfloat16"), ts.target("npu:wormhole"))
    logged = {name: value for name, value in space.defaults()[0].knobs.items() if name != "k_split"}
    assert space.exact("blocked", logged).knobs == logged | {"k_split": 1}


def test_a_long_k_is_split_over_the_grid():
    work, target = ts.workload("matmul:m=32,n=32,k=65536,dtype=bfloat16"), ts.target("npu:wormhole")
    whole, best, widest = (fastest(work, target, pin).figures for pin in ({"k_split": 1}, None, {"k_split": 64}))
    assert (whole["cores"], widest["cores"]) == (1, 64) and best["cores"] >= 32
    assert best["bottleneck"] == "dram" and 3 * best["cycles"] < whole["cycles"]
    # Each core's tile of float32 sums crosses the NoC.
    assert widest["bytes_moved"]["noc"] - whole["bytes_moved"]["noc"] >= 64 * 4096


def test_only_halos_cross_the_noc_when_the_image_is_in_l1():
    work, target = ts.workload("conv2d:n=1,ic=32,h=64,w=32,oc=32,kernel=3,dtype=float16"), ts.target("npu")
    knobs = {"input_in": "l1", "weight_in": "l1", "out_in": "l1", "sharding": "height", "m_block": 8, "multicast": 1}
    facts = ts.explain(work, "npu", family="halo", knobs=knobs | {"order": "output"})
    # 1,860 output pixels make 8 shards of 256. Under each are 256 + 9 * 2 pixels, and 2 * 32 + 2 more for the window.
    shard = (256 + 9 * 2 + 2 * 32 + 2) * 64
    assert (facts.cores, facts.buffers["shard of halo"], facts.bytes_moved["dram"]) == (8, shard, 0)
    assert facts.bytes_moved["noc"] == 8 * shard - work.inputs[0].bytes + work.inputs[1].bytes
    assert fastest(work, target).candidate.family == "halo"


@pytest.mark.parametrize(("memory", "name"), [("l0a", "L0A"), ("l0b", "L0B"), ("unified_buffer", "unified buffer")])
def test_ascends_buffers_limit_the_schedule(memory, name):
    work, target = ts.workload("matmul:m=2048,n=2048,k=2048,dtype=float16"), ts.target("npu:ascend910")
    roomy, small = fastest(work, target), dataclasses.replace(target, **{f"{memory}_bytes": 1024})
    assert roomy.figures["memory"][memory]["needed"] > 1024
    with pytest.raises(ts.Error, match=f"{name}.* 1024 are available"):
        time_program(roomy.program.module, work, small)
    assert fastest(work, small).figures["cycles"] > 1.2 * roomy.figures["cycles"]


@pytest.mark.parametrize("path", ["l0a", "l0b", "accumulator"])
def test_ascends_transfers_take_time(path):
    work, target = ts.workload("matmul:m=64,n=32,k=64,dtype=float16"), ts.target("npu:ascend910")
    knobs = {"m_block": 4, "n_block": 2, "k_block": 4, "sums": "accumulator", "order": "output"}
    slow = dataclasses.replace(target, **{f"{path}_bytes_per_cycle": 1})
    fast, crawling = (fastest(work, each, knobs).figures["cycles"] for each in (target, slow))
    once = {"l0a": 64 * 64 * 2, "l0b": 64 * 32 * 2, "accumulator": 64 * 32 * 4}[path]
    assert crawling - fast == pytest.approx(once, abs=40)


@pytest.mark.parametrize(
    ("work", "family", "knobs", "expected"),
    [
        (GEMV, "blocked", {}, "weight_in=l1"),
        (GEMV, "blocked", {"weight_in": "l1"}, ""),
        ("matmul:m=512,n=512,k=2048,dtype=float16", "blocked", {"depth": 1}, "depth="),
        ("conv2d:n=1,ic=16,h=20,w=20,oc=16,kernel=3,dtype=float16", "im2col", {}, ""),
    ],
)
def test_advice_names_only_values_that_are_not_set(work, family, knobs, expected):
    facts = ts.explain(work, "npu:wormhole", family=family, knobs=knobs)
    assert expected in facts.verdict["advice"]
    named = re.findall(r"(\w+)=(\w+)", facts.verdict["advice"])
    assert all(str(facts.knobs[name]) != value for name, value in named)
