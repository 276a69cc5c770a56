"""Attention written as plain TE is recognised, and every family computes what the definition says."""

import dataclasses
import math
import pickle
import random
from types import SimpleNamespace

import cuda_emulator
import hopper_emulator
import ml_dtypes
import numpy as np
import pytest
from attention_definitions import MASKS, SCORES, Spelling
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernels import build_drawn, fenced, wide
from tvm import relax, te, tirx, topi

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.backends.cuda.target import TYPICAL
from tilescout.ops import Attention
from tilescout.ops.attention.key_range import KeyRange
from tilescout.ops.corner import corner_of
from tilescout.ops.recognise import recognise
from tilescout.search.space import Space

SIZES = "attention:batch=2,heads=4,q_len=24,kv_len=40,dim=16"
HOPPER = dataclasses.replace(TYPICAL["sm_90"], multiprocessors=4)


def parts_of(tensors):
    return recognise(te.create_prim_func(tensors))


def only_part(spelling):
    """The workload, its operands, and the definition's value."""
    [part], inputs = parts_of(spelling.tensors()), spelling.inputs()
    assert isinstance(part.workload, Attention)
    names = zip(part.workload.inputs, part.reads, strict=True)
    operands = {own.name: inputs[buffer.name].reshape(own.shape) for own, buffer in names}
    return part.workload, operands, spelling.reference(inputs).reshape(part.workload.output.shape)


def assert_close(actual, expected, dtype):
    np.testing.assert_allclose(wide(actual), expected, atol=max(1e-5, 1.5 * float(ml_dtypes.finfo(dtype).eps)))


@st.composite
def spellings(draw, dtypes, most_queries=90):
    def either(*choices):
        return draw(st.sampled_from(choices))

    sizes = {"batch": either(1, 2), "heads": 2, "group": either(1, 2), "dim": either(8, 24)}
    sizes |= {"q_len": draw(st.integers(3, most_queries)), "kv_len": either(9, 64, 100, 270), "reach": either(1, 7, 64)}
    ways = {name: draw(st.booleans()) for name in ("added", "row_max", "divides_first")}
    ways |= {"fill": either(-math.inf, -1e30), "scaled": either("q", "term", "product")}
    return Spelling(
        either(*SCORES), either(*MASKS), dtype=either(*dtypes), layout=either("bhld", "blhd"), **sizes, **ways
    )


@pytest.mark.parametrize("family", ["fused", "decode", "plain"])
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_cpu_families_compute_the_definition(family, data):
    spelling = data.draw(spellings(["float32", "float32", "bfloat16"], 5 if family == "decode" else 90))
    work, operands, expected = only_part(spelling)
    np.testing.assert_allclose(work.reference(operands), expected, atol=1e-6)
    kernel = build_drawn(data.draw, work, family)
    assert_close(kernel(**{name: fenced(array) for name, array in operands.items()}), expected, work.dtype)


@pytest.mark.parametrize("family", ["simt", "mma", "decode", "wgmma"])
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data(), seed=st.integers(0, 1000))
def test_cuda_families_compute_the_definition_on_the_emulators(family, data, seed):
    work, operands, expected = only_part(data.draw(spellings(["float16"], 9 if family == "decode" else 140)))
    target, emulator = (HOPPER, hopper_emulator) if family == "wgmma" else (TYPICAL["sm_80"], cuda_emulator)
    space = Space(work, target, family)
    candidate = space.sample(family, random.Random(seed))
    assume(candidate)
    program = write_program(space.families[family], work, target, candidate.knobs)
    assert_close(emulator.run(program, work, operands), expected, work.dtype)


@pytest.mark.parametrize("family", ["fused", "wgmma"])
@pytest.mark.parametrize("mask", ["documents", "sinks", "tiles", "spans"])
def test_blocks_that_a_mask_hides_in_mid_range_are_never_read(family, mask):
    spelling = Spelling(mask=mask, heads=2, q_len=60, kv_len=500, reach=40, dtype="float16")
    [part], inputs = parts_of(spelling.tensors()), spelling.inputs()
    if "gains" in inputs:
        inputs["gains"][:, :400] = 0
    if "bias" in inputs:
        inputs["bias"][:, 0, 3:10] = 0
    expected = spelling.reference(inputs)
    # A weight of zero would not hide these.
    inputs["v"][:, :, 170:200] = np.nan
    work, names = part.workload, zip(part.workload.inputs, part.reads, strict=True)
    operands = {own.name: inputs[buffer.name] for own, buffer in names}
    if family == "fused":
        actual = ts.build(work, family=family, knobs={"key_block": 32})(**operands)
    else:
        family = Space(work, HOPPER, family).families[family]
        program = write_program(family, work, HOPPER, family.default(work, HOPPER) | {"keys": 32})
        actual = hopper_emulator.run(program, work, operands)
    assert_close(actual, expected, work.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("score", "mask"), list(zip([*SCORES, *SCORES], reversed(MASKS), strict=False)))
def test_cuda_families_compute_the_definition_on_a_gpu(score, mask):
    if not ts.target("cuda:sm_90").runnable:
        pytest.skip("needs a Hopper GPU")
    spelling = Spelling(score, mask, group=2, q_len=300, kv_len=420, dim=64, reach=150, dtype="float16", fill=-1e30)
    work, operands, expected = only_part(spelling)
    for family in Space(work, ts.target("cuda")).families:
        assert_close(ts.build(work, "cuda", family=family)(**operands), expected, work.dtype)


@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_the_npus_online_softmax_computes_the_definition(data):
    work, operands, expected = only_part(data.draw(spellings(["float16", "bfloat16"])))
    ranges = Space(work, ts.target("npu")).ranges["flash"]
    knobs = {name: data.draw(st.sampled_from(values[:2]), label=name) for name, values in ranges.items()}
    assert_close(ts.build(work, "npu", family="flash", knobs=knobs)(**operands), expected, work.dtype)


@pytest.mark.parametrize("family", ["flash", "fused", "split"])
def test_the_npu_computes_the_definition(family):
    work, operands, expected = only_part(Spelling("alibi", "documents", group=2, dtype="bfloat16"))
    assert_close(ts.build(work, "npu", family=family)(**operands), expected, work.dtype)


@pytest.mark.parametrize(
    ("spelling", "fields"),
    [
        (Spelling(row_max=False, scaled="q"), ""),
        (Spelling(mask="causal", fill=-1e9, added=True, group=2), ",kv_heads=2,causal=1"),
        (Spelling(mask="causal", fill=-1e4, row_max=False, group=4, layout="blhd"), ",kv_heads=1,causal=1,layout=blhd"),
        (Spelling(mask="causal", fill=-65504, dtype="float16"), ",causal=1,dtype=float16"),
        (Spelling("softcap", "window", dtype="float16", divides_first=True), ",dtype=float16,window=7,softcap=2.5"),
    ],
)
def test_what_the_fields_can_say_is_the_built_in_operator(spelling, fields):
    assert only_part(spelling)[0] == ts.workload(SIZES + fields)


@pytest.mark.parametrize("fields", ["", ",causal=1,layout=blhd", ",mask=1,mask_heads=1", ",mask=add,window=9"])
def test_the_operators_own_definition_is_recognised(fields):
    work = ts.workload(f"{SIZES},kv_heads=2{fields}")
    assert [part.workload for part in recognise(work.definition())] == [work]


@pytest.mark.parametrize(("fill", "mean"), [(-math.inf, False), (-1e30, True), (float(np.finfo("f").min), True)])
def test_a_row_that_is_hidden_whole_has_the_definitions_value(fill, mean):
    spelling = Spelling(mask="causal", q_len=30, kv_len=20, fill=fill)
    work, operands, expected = only_part(spelling)
    assert np.isfinite(expected[:, :, :10]).all() == mean
    assert_close(ts.build(work)(**operands), expected, "float32")


@pytest.mark.parametrize("fault", ["max by key", "sigmoid", "another row's sum", "short sum", "sum of other weights"])
def test_a_near_miss_is_not_attention(fault):
    for divides_first in (False, True):
        parts = parts_of(Spelling(mask="causal", fault=fault, divides_first=divides_first).tensors())
        assert not any(isinstance(part.workload, Attention) for part in parts)


def test_a_low_fill_stays_where_an_added_operand_may_be_lower():
    spelling = Spelling("bias", "causal", q_len=4, kv_len=4, fill=-1e9)
    [part], inputs = parts_of(spelling.tensors()), spelling.inputs()
    inputs["bias"][..., 0] = -1e30
    operands = dict(zip((each.name for each in part.workload.inputs), inputs.values(), strict=True))
    # The first query's one key is then lower than the keys that are filled.
    np.testing.assert_allclose(
        part.workload.reference(operands)[:, :, 0], inputs["v"][:, :, 1:].mean(axis=2), atol=1e-6
    )


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_a_table_by_distance_may_hide_a_whole_row(fill):
    spelling = Spelling("table", "causal", q_len=4, kv_len=4, fill=fill)
    tensors, inputs = spelling.tensors(), spelling.inputs()
    inputs["table"][...] = -math.inf
    with np.errstate(invalid="ignore"):
        expected = spelling.reference(inputs)
    assert np.isfinite(expected[:, :, 0]).all() == math.isfinite(fill)
    assert_close(ts.build(tensors)(**inputs), expected, "float32")


def test_few_queries_are_told_from_the_heads_that_share_their_keys():
    work = only_part(Spelling(mask="causal", q_len=2, heads=8, group=8, layout="blhd"))[0]
    assert (work.heads, work.q_len, work.causal) == (8, 2, True)


def test_the_check_allows_for_the_rounding_of_long_distances():
    work, operands, expected = only_part(Spelling("alibi", batch=1, q_len=16, kv_len=20000, dim=8))
    np.testing.assert_allclose(ts.build(work, family="fused")(**operands), expected, atol=1e-3)


def test_a_whole_definition_builds_with_what_follows_its_attention():
    spelling = Spelling("alibi", "window", group=2, transposed_k=True)
    *given, out = spelling.tensors()
    kernel, inputs = ts.build([*given, topi.nn.relu(topi.transpose(out, (0, 2, 1, 3)))]), spelling.inputs()
    assert "fused" in kernel.family
    assert_close(kernel(**inputs), spelling.reference(inputs).swapaxes(1, 2).clip(0), "float32")


@pytest.mark.parametrize("index", ["clamped", "logarithmic", "looked up"])
def test_a_table_of_buckets_by_distance_is_fused(index):
    heads, tokens, dim = 3, 40, 8
    q, k, v = (te.placeholder((heads, tokens, dim), name=name) for name in "qkv")
    table, listed = te.placeholder((16, heads), "float16", "table"), te.placeholder((2 * tokens,), "int32", "listed")

    def bucket(i, j, x, listed):
        far = 3 + (x.log(x.maximum(x.abs(j - i), 3).astype("float32") / 3) * 1.7).astype("int32")
        return {
            "clamped": x.minimum(x.maximum(j - i, -7), 8) + 7,
            "logarithmic": x.where(j > i, 8, 0) + x.where(x.abs(j - i) < 3, x.abs(j - i), x.minimum(far, 7)),
            "looked up": listed[i - j + tokens],
        }[index]

    in_te = SimpleNamespace(log=te.log, abs=te.abs, maximum=tirx.max, minimum=tirx.min, where=te.if_then_else)
    buckets = te.compute((tokens, tokens), lambda i, j: bucket(i, j, in_te, listed), "buckets")
    bias = te.compute((heads, tokens, tokens), lambda h, i, j: table[buckets[i, j], h].astype("float32"), "bias")
    out = topi.nn.batch_matmul(topi.nn.softmax(topi.nn.batch_matmul(q, k) + bias), v, transpose_b=False)
    work = ts.workload([q, k, v, table, listed, out])
    assert [(part.writes[0].size, type(part.workload).__name__) for part in work.parts] == [
        (heads * (2 * tokens - 1), "NoneType"),
        (heads * tokens * dim, "ScoredAttention"),
    ]
    inputs = work.sample_inputs() | {"listed": np.arange(2 * tokens, dtype="int32") // 5}
    looked_up = inputs["table"][bucket(*np.ogrid[:tokens, :tokens], np, inputs["listed"])].transpose(2, 0, 1)
    weights = np.exp(wide(inputs["q"]) @ inputs["k"].swapaxes(1, 2) + looked_up)
    kernel = ts.build(work)
    assert kernel.family == "stock+fused"
    assert_close(kernel(**inputs), weights @ inputs["v"] / weights.sum(axis=2, keepdims=True), "float32")


def test_a_transposed_k_is_laid_out_by_a_part_of_its_own():
    *before, last = parts_of(Spelling(transposed_k=True).tensors())
    assert last.workload == ts.workload(SIZES)
    assert [(part.reads[0].name, part.writes) for part in before] == [("k", last.reads[1:2])]


def test_topis_operators_are_recognised():
    q, k, v = (te.placeholder((6, length, 16), name=name) for name, length in zip("qkv", (24, 40, 40), strict=True))
    weights = topi.nn.softmax(topi.nn.batch_matmul(q, k) / 4.0)
    [part] = parts_of([q, k, v, topi.nn.batch_matmul(weights, v, transpose_b=False)])
    assert part.workload == ts.workload("attention:batch=1,heads=6,q_len=24,kv_len=40,dim=16")


@pytest.mark.parametrize(("causal", "fields"), [("BottomRight", ",causal=1"), ("TopLeft", None)])
def test_relaxs_attention_is_recognised(causal, fields):
    builder = relax.BlockBuilder()
    shapes = {"q": (2, 24, 4, 16), "k": (2, 40, 4, 16), "v": (2, 40, 4, 16)}
    given = [relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in shapes.items()]
    with builder.function("main", given):
        builder.emit_func_output(builder.emit(relax.op.nn.attention(*given, causal_mask=causal)))
    function = relax.transform.LegalizeOps()(builder.get())["attention"]
    [part] = recognise(function)
    assert fields is None or part.workload == ts.workload(f"{SIZES},layout=blhd{fields}")
    inputs = part.workload.sample_inputs()
    q, k, v = (wide(inputs[name]).swapaxes(1, 2) for name in "qkv")
    shown = np.tri(24, 40, {"BottomRight": 16, "TopLeft": 0}[causal])
    weights = np.exp(q @ k.swapaxes(2, 3) / 4) * shown
    expected = (weights @ v / weights.sum(axis=3, keepdims=True)).swapaxes(1, 2)
    np.testing.assert_allclose(part.workload.reference(inputs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("mask", "seen", "shown"), [("band", (448, 640), (511, 577)), ("blocks", (512, 576), (512, 576))]
)
def test_a_tile_visits_only_the_keys_that_its_mask_leaves(mask, seen, shown):
    [part] = parts_of(Spelling(mask=mask, q_len=1024, kv_len=1024, reach=64).tensors())
    keys = KeyRange(part.workload, 1024)
    assert (keys.first_seen(512), keys.end_seen(575, 1024)) == seen
    assert keys.shown(512, 575) == shown


def test_a_corner_keeps_its_positions():
    work, operands, expected = only_part(Spelling("table", "ahead", q_len=200, kv_len=700, dim=32))
    part, places = corner_of(pickle.loads(pickle.dumps(work)))
    assert part.q_len < work.q_len
    actual = part.reference({name: array[places.get(name, ...)] for name, array in operands.items()})
    np.testing.assert_allclose(actual, expected[places["out"]], atol=1e-6)
