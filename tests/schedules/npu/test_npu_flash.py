"""Attention with an online softmax, and pooling: the work that their programs do, and the defaults that are picked."""

import dataclasses
import itertools
import math

import kernels
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout.backends.npu.model.timing import time_program
from tilescout.backends.npu.selection import fastest
from tilescout.ops.pooling import Pool
from tilescout.schedules.npu.flash import program
from tilescout.schedules.npu.flash.plan import FlashPlan

CHIPS = ["npu", "npu:wormhole", "npu:blackhole", "npu:ascend910"]
RESOURCES = ("dram_gb_per_s", "noc_bytes_per_cycle", "l1_bytes", "rows", "columns")
fewer = settings(max_examples=max(2, settings().max_examples // 2))


def figures(fields, **plan):
    work, target = ts.workload(f"attention:batch=1,dim=32,dtype=float16,{fields}"), ts.target("npu")
    plan = FlashPlan(work=work, target=target, q_chunk=32, k_chunk=32, **plan)
    return time_program(program.write(plan, []), work, target)


def roofline(work, target):
    unit = target.unit(work.dtype)
    arithmetic = target.seconds(work.flops / (2 * unit.m * unit.n * unit.k * target.cores) * unit.call_cycles)
    return max(arithmetic, work.bytes / (target.dram_gb_per_s * 1e9))


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize(("mask", "chunks"), [("causal=0", 32 * 32), ("causal=1", 32 * 33 // 2), ("window=65", 93)])
def test_hidden_chunks_are_skipped_and_the_rest_dealt_evenly(mask, chunks, in_pairs):
    found = figures(f"heads=8,q_len=1024,kv_len=1024,{mask}", in_pairs=in_pairs)
    assert found["unit_calls"] == 2 * 8 * chunks
    assert found["unit_cycles"] == pytest.approx(found["unit_calls"] * 32 / 64, rel=0.04)


def test_cores_share_one_read_of_the_keys():
    alone, shared = (figures("heads=8,q_len=256,kv_len=512", sharers=each)["bytes_moved"]["dram"] for each in (1, 8))
    queries, keys = 2 * 8 * 256 * 32 * 2, 2 * 8 * 512 * 32 * 2
    assert (alone, shared) == (queries + 8 * keys, queries + keys)


def test_long_causal_attention_is_near_its_roofline():
    work = ts.workload("attention:batch=1,heads=32,q_len=8192,kv_len=8192,dim=128,causal=1,dtype=bfloat16")
    target = ts.target("npu:wormhole")
    assert 1 < fastest(work, target).figures["seconds"] / roofline(work, target) < 1.5


def test_decoding_splits_the_keys_of_one_head():
    work = ts.workload("attention:batch=1,heads=8,kv_heads=1,q_len=1,kv_len=32768,dim=128,dtype=float16")
    target = ts.target("npu")
    best = fastest(work, target)
    assert best.candidate.knobs["splits"] > 1
    assert best.figures["seconds"] < 1.3 * roofline(work, target)


def test_splits_merge_scores_far_apart_and_splits_with_no_key():
    work = ts.workload("attention:batch=3,heads=2,kv_heads=1,q_len=1,kv_len=200,dim=2,scale=1,lengths=1,dtype=float16")
    inputs = work.sample_inputs()
    inputs["q"][..., 0], inputs["k"][..., 0], inputs["lengths"][:] = 20, np.arange(200) // 50 * 30 - 60, [200, 40, 0]
    actual = ts.build(work, "npu", family="flash", knobs={"k_chunk": 32, "splits": 4})(**inputs)
    np.testing.assert_allclose(actual, kernels.attention(work, inputs), atol=2e-3, equal_nan=False)


@fewer
@given(st.data(), st.sampled_from(CHIPS))
def test_more_of_a_resource_costs_nothing_and_nothing_beats_the_roofline(data, chip):
    draw, target = data.draw, ts.target(chip)
    length, kv_heads = draw(st.sampled_from([50, 197, 512, 1500, 4096])), draw(st.sampled_from([1, 3, 8]))
    work = ts.attention(
        batch=draw(st.sampled_from([1, 4])),
        heads=kv_heads * draw(st.sampled_from([1, 4])),
        kv_heads=kv_heads,
        q_len=draw(st.sampled_from([length, 1])),
        kv_len=length,
        dim=draw(st.sampled_from([64, 128])),
        causal=draw(st.booleans()),
        dtype="float16",
    )
    seconds = fastest(work, target).figures["seconds"]
    assert seconds >= roofline(work, target)
    for resource in RESOURCES:
        more = math.ceil(getattr(target, resource) * draw(st.sampled_from([1.1, 1.5, 2, 4]), label=resource))
        assert fastest(work, dataclasses.replace(target, **{resource: more})).figures["seconds"] <= 1.02 * seconds


@pytest.mark.parametrize(
    ("kind", "dtype", "side", "kernel", "stride", "pad", "knobs"),
    [
        ("max", "bfloat16", 13, 3, 2, 1, {"rows": 2, "channels": 4}),
        ("sum", "float32", 9, 2, 1, 1, {"rows": 1, "channels": 1}),
        ("sum", "float16", 7, 7, 1, 0, {}),
    ],
)
def test_pooling(kind, dtype, side, kernel, stride, pad, knobs):
    out = (side + 2 * pad - kernel) // stride + 1
    pairs = {"size": side, "out_size": out, "kernel": kernel, "stride": stride, "dilation": 1, "pad_before": pad}
    work = Pool(kind=kind, images=2, channels=10, dtype=dtype, **{name: (each,) * 2 for name, each in pairs.items()})
    x = work.sample_inputs()["x"]
    margins, reduce = ((0, 0), (pad, pad), (pad, pad), (0, 0)), {"max": np.nanmax, "sum": np.nansum}[kind]
    image = np.pad(kernels.wide(x).reshape(2, side, side, 10), margins, constant_values=np.nan)
    expected = np.empty((2, out, out, 10))
    for row, column in itertools.product(range(out), repeat=2):
        expected[:, row, column] = reduce(image[:, row * stride :, column * stride :][:, :kernel, :kernel], (1, 2))
    actual = ts.build(work, "npu", family="pool", knobs=knobs)(x)
    np.testing.assert_allclose(kernels.wide(actual), expected.ravel(), rtol=2e-3, atol=1e-5)


def test_the_best_plan_is_found_where_many_estimates_are_too_low():
    work = ts.workload("attention:batch=2,heads=40,kv_heads=2,q_len=140,kv_len=140,dim=256,causal=1,dtype=float16")
    eight, nine = (fastest(work, ts.target(f"npu:grid.rows={rows}")).figures["cycles"] for rows in (8, 9))
    assert nine <= 1.02 * eight
