"""Several chips: collectives and sharded workloads, run on the host and timed."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout.backends.npu.model.chips import estimate, timing, topology
from tilescout.backends.npu.model.chips.tasks import TaskList
from tilescout.backends.npu.selection import estimated
from tilescout.errors import TargetError, WorkloadError
from tilescout.search.space import Space

OPERATORS = ["all_gather", "reduce_scatter", "all_reduce"]
SHAPES = [(2, "line"), (3, "ring"), (4, "line"), (4, "ring"), (4, "mesh"), (5, "ring"), (6, "mesh"), (9, "mesh")]
fewer = settings(max_examples=max(2, settings().max_examples // 2))


def box(count, shape="ring", base="npu:wormhole", **links):
    changes = {"count": count, "topology": shape, **links}
    return ts.target(base, changes={"chips": changes})


def drawn_kernel(work, target, family, seed, **pinned):
    """`build` has compared it with the workload's reference, on edge cases too."""
    knobs = Space(work, target, family, pinned or None).sample(family, random.Random(seed)).knobs
    kernel = ts.build(work, target, family=family, knobs=knobs)
    assert kernel.checked.startswith("all ")
    return kernel


def seconds(text, target, **pinned):
    return estimated(ts.workload(text), target, pinned)[1]


def test_a_machines_links_identify_it_only_if_it_has_several_chips():
    one = ts.target("npu:wormhole")
    machines = [ts.target(f"npu:{name}") for name in ("n300", "t3000", "galaxy")]
    assert [each.chip_grid for each in machines] == [(1, 2), (2, 4), (4, 8)]
    assert all(each.chip.identity == one.identity for each in machines)
    assert box(1, links=4).identity == one.identity
    others = [one, *machines, box(8), box(8, "line"), box(8, links=2), box(8, hop_ns=1)]
    assert len({each.identity["features"][0] for each in others}) == len(others)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"count": 0}, "chips.count"), ({"topology": "rign"}, "ring"), ({"rows": 3}, "does not divide")],
)
def test_a_bad_table_of_chips_names_its_key(changes, message):
    with pytest.raises(TargetError, match=message):
        ts.target("npu:t3000", changes={"chips": changes})


@pytest.mark.parametrize(("count", "shape"), [*SHAPES, (12, "mesh"), (32, "mesh")])
def test_a_chain_visits_every_chip_by_neighbours(count, shape):
    order, closed = topology.chain(target := box(count, shape))
    assert sorted(order) == list(range(count))
    assert closed == (shape == "ring" or (shape == "mesh" and count % 2 == 0))
    assert all(topology.route(target, *pair) == [pair[1]] for pair in itertools.pairwise(order + order[:closed]))


@pytest.mark.parametrize(("count", "shape", "rows"), [*((*x, 0) for x in SHAPES), (12, "mesh", 6), (7, "mesh", 7)])
def test_the_loads_are_those_of_the_routes(count, shape, rows):
    target, pairs = box(count, shape, rows=rows), itertools.permutations(range(count), 2)
    routes = [[pair[0], *topology.route(target, *pair)] for pair in pairs]
    uses = [(link, each[0]) for each in routes for link in itertools.pairwise(each)]
    busiest = (max(Counter(link for link, _ in each).values()) for each in (set(uses), uses))
    assert topology.loads(target) == (*busiest, max(map(len, routes)) - 1)


@settings(max_examples=2 * settings().max_examples)
@given(st.sampled_from(OPERATORS), st.sampled_from(SHAPES), st.sampled_from([1, 3, 17, 64, 1001]), st.integers(0, 999))
def test_collectives_give_every_chip_its_result(op, shape, elements, seed):
    count, shard = shape[0], math.ceil(elements / shape[0])
    kernel = drawn_kernel(ts.workload(f"{op}:bytes={4 * elements},dtype=int32"), box(*shape), "collective", seed)
    x = np.random.default_rng(seed).integers(-999, 999, (count, shard if op == "all_gather" else elements), np.int32)
    tensor = x.ravel()[:elements] if op == "all_gather" else x.sum(axis=0)
    if op == "reduce_scatter":
        assert kernel(x).ravel().tolist() == [*tensor, *[0] * (count * shard - elements)]
    else:
        assert kernel(x).tolist() == [tensor.tolist()] * count


def test_a_transfer_that_goes_astray_fails_the_check(monkeypatch):
    send = TaskList.send

    def astray(tasks, data, *rest):
        return send(tasks, data._replace(start=0), *rest)

    monkeypatch.setattr(TaskList, "send", astray)
    with pytest.raises(ts.Error, match="elements are wrong"):
        ts.build("all_reduce:bytes=4000,dtype=bfloat16", box(4), family="collective", knobs={"algorithm": "ring"})


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("all_reduce:bytes=3,dtype=bfloat16", "npu:n300", "multiple of 2"),
        ("all_reduce:bytes=64,dtype=int8", "npu:n300", "overflow"),
        ("all_reduce:bytes=64,chips=3", "npu:n300", "has 2"),
        ("all_reduce:bytes=64", "cpu", "NPU of several chips"),
    ],
)
def test_a_bad_collective_says_why(text, target, message):
    with pytest.raises(WorkloadError, match=message):
        ts.build(text, target)


def test_a_links_time_is_its_share_of_the_bytes():
    """With everything else free, the textbook's times."""
    free = {"hop_ns": 0, "payload_share": 1, "ring_efficiency": 1, "copy_share": 1e6, "add_share": 1e6}
    ideal = "npu:wormhole,dram.gb_per_s=1e9"
    text, one_way = "all_gather:bytes=1073741824", 2**30 * 7 / 8 / 12.5e9
    ring, line = box(8, "ring", ideal, **free), box(8, "line", ideal, **free)
    assert seconds(text, line) == pytest.approx(one_way, rel=0.01)
    assert seconds(text, ring, directions=1) == pytest.approx(one_way, rel=0.01)
    assert seconds(text, ring) == pytest.approx(one_way / 2, rel=0.01)
    assert seconds(text, box(8, "ring", ideal, links=2, **free)) == pytest.approx(one_way / 4, rel=0.01)
    assert seconds("all_reduce:bytes=1073741824", ring) == pytest.approx(one_way, rel=0.01)
    # Each of the four chips on one side sends a shard to each of the four on the other, over one link.
    assert seconds("reduce_scatter:bytes=1073741824", line, algorithm="direct", chunks=32) == pytest.approx(
        one_way * 16 / 7, rel=0.01
    )


@given(st.sampled_from(OPERATORS), st.sampled_from([*SHAPES, (8, "line"), (8, "ring")]), st.integers(10, 28))
def test_the_closed_form_is_near_the_transfers_time(op, shape, power):
    target = box(*shape)
    expected = seconds(f"{op}:bytes={2**power}", target)
    assert estimate.collective_seconds(target, op, 2**power) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("algorithm", estimate.ALGORITHMS)
@pytest.mark.parametrize(("count", "shape", "chunks"), [(3, "line", 1), (7, "line", 4), (6, "mesh", 1), (9, "mesh", 1)])
def test_the_closed_form_of_a_reduction_waits_for_the_farthest_shard(count, shape, chunks, algorithm):
    target, size, method = box(count, shape), count << 20, estimate.Method(algorithm, chunks)
    expected = seconds(f"reduce_scatter:bytes={size}", target, **method._asdict())
    assert estimate.seconds(target, "reduce_scatter", size, method) == pytest.approx(expected, rel=0.01)


def test_groups_that_interleave_share_their_links():
    def pair(target, stride):
        return estimate.collective_seconds(target, "reduce_scatter", 2**26, 2, stride)

    assert pair(box(8), 1) == estimate.collective_seconds(box(2), "reduce_scatter", 2**26)
    assert pair(box(8), 2) > 1.5 * pair(box(8), 1)
    assert pair(box(8, "mesh"), 4) == pair(box(8, "mesh"), 1)


def test_a_collective_is_tuned_logged_and_explained():
    text, target = "all_reduce:bytes=65536,dtype=bfloat16", box(4)
    result = ts.tune(text, target, trials=4)
    why = ts.explain(text, target)
    assert why.origin == "tuned" and why.seconds == result.best.seconds
    assert len(ts.records(text)) == 4
    assert why.bytes_moved["links"] >= 2 * 3 * 65536
    slices = [each for each in why.timeline["traceEvents"] if each["name"] == "send"]
    assert len(slices) == why.transfers
    for first, second in itertools.pairwise(sorted(slices, key=lambda each: (each["tid"], each["ts"]))):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 1e-6
    assert "all_reduce" in str(why)


def test_a_large_collective_is_timed_whole_and_checked_small():
    why = ts.explain("all_gather:bytes=8589934592,dtype=bfloat16", box(8))
    assert "the same knobs ran on" in why.checked and why.bottleneck == "link"
    with pytest.raises(ts.Error, match="overflows DRAM"):
        ts.explain("all_gather:bytes=17179869184", box(8))


@pytest.mark.parametrize(
    ("count", "size", "words"), [(7, 2**20, "the busiest link"), (7, 4096, "launches, hops"), (1, 4096, "is one chip")]
)
def test_the_verdict_on_a_line_names_the_limit(count, size, words):
    """The two halves of an all-reduce load different links most, so no link is busy for even half of the time."""
    assert words in ts.explain(f"all_reduce:bytes={size}", box(count, "line")).verdict["sentence"]


MATMULS = [
    "m=2,n=3,k=1,dtype=int8",
    "m=70,n=131,k=200,dtype=bfloat16,bias=1,act=gelu,residual=1",
    "batch=2,m=150,n=5,k=37,dtype=uint8,zero_point=3,out_dtype=int8,bias=1,trans_b=1",
    "m=9,n=50,k=70,dtype=bfp8,const_b=1",
]


@pytest.mark.parametrize("family", ["shard_rows", "shard_columns", "shard_k"])
@fewer
@given(fields=st.sampled_from(MATMULS), shape=st.sampled_from(SHAPES[:6]), seed=st.integers(0, 999))
def test_a_sharded_matmul_is_the_single_chips(family, fields, shape, seed):
    target, work = box(*shape, "npu:wormhole,unit.types.uint8.cycles=64"), ts.workload(f"matmul:{fields}")
    kernel = drawn_kernel(work, target, family, seed, out_in=["dram", "shards"][seed % 2])
    arrays = work.sample_inputs(seed)
    expected = work.reference(arrays)
    assert (np.abs(kernel(**arrays).astype(np.float64) - expected) <= work.tolerance(expected)).all()


ATTENTIONS = [
    "batch=2,heads=6,kv_heads=2,q_len=19,kv_len=19,causal=1",
    "batch=1,heads=2,q_len=2,kv_len=41,v_dim=8,layout=blhd,mask=1,mask_heads=1",
    "batch=1,heads=3,kv_heads=1,q_len=12,kv_len=20,window=6",
    "batch=1,heads=1,q_len=9,kv_len=2,causal=1,softcap=3",
]
WAYS = [("shard_heads", {}), ("shard_sequence", {"passes": "keys"}), ("shard_sequence", {"passes": "states"})]


@pytest.mark.parametrize(("family", "pinned"), WAYS)
@fewer
@given(fields=st.sampled_from(ATTENTIONS), shape=st.sampled_from(SHAPES[:4]), seed=st.integers(0, 999))
def test_sharded_attention_is_the_single_chips(family, pinned, fields, shape, seed):
    work = ts.workload(f"attention:dim=16,dtype=bfloat16,{fields}")
    kernel = drawn_kernel(work, box(*shape), family, seed, **pinned)
    arrays = work.sample_inputs(seed)
    # Scores in the hundreds overflow any merge that does not take the row max out.
    arrays["q"] = (arrays["q"].astype(np.float32) * 128).astype(arrays["q"].dtype)
    np.testing.assert_allclose(kernel(**arrays).astype(np.float64), work.reference(arrays), atol=0.02)


def test_a_paged_cache_is_sharded_by_heads():
    work = ts.workload("attention:batch=2,heads=6,kv_heads=3,q_len=1,kv_len=40,dim=16,page=16,dtype=bfloat16")
    drawn_kernel(work, box(2), "shard_heads", 0)
    assert "no pages" in Space(work, box(2)).declined["shard_sequence"]


def test_a_second_buffer_hides_the_collective_if_dram_has_room():
    text, target = "matmul:m=2048,n=2048,k=16384,dtype=bfloat16", box(4)
    work, held = ts.workload(text), {"pieces": 4, "algorithm": "ring", "chunks": 4}
    family = (space := Space(work, target)).families["shard_rows"]
    in_turn, overlapped = (
        timing.figures(family.tasks(work, target, space.exact("shard_rows", held | {"depth": depth}).knobs), {})
        for depth in (1, 2)
    )
    assert overlapped["exposed_seconds"] == pytest.approx(in_turn["exposed_seconds"] / 4, rel=0.05)
    needed = family.dram_bytes(work, target, held | {"depth": 1, "out_in": "dram"})
    tight = Space(work, target.changed({"dram.bytes": needed}))
    assert tight.exact("shard_rows", held).knobs["depth"] == 1


def test_the_default_shards_what_is_worth_sharding():
    large, small = (ts.workload(f"matmul:m={size},n={size},k={4 * size},dtype=bfloat16") for size in (2048, 64))
    (chosen, on_four), (_, on_one) = estimated(large, box(4)), estimated(large, ts.target("npu:wormhole"))
    assert chosen.family.startswith("shard_") and on_one / 4.4 < on_four < on_one / 1.5
    assert estimated(large, box(4), {"out_in": "shards"})[1] < on_four
    assert estimated(small, box(4))[0].family == "blocked"


def test_a_zigzag_balances_causal_attention():
    text = "attention:batch=1,heads=16,kv_heads=2,q_len=8192,kv_len=8192,dim=64,causal=1,dtype=bfloat16"
    plain, zigzag = (seconds(text, box(2), passes="keys", zigzag=each, out_in="shards") for each in (0, 1))
    assert zigzag < 0.85 * plain
