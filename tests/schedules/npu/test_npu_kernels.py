"""The tensorized programs, run on the host against references that share no code with them."""

import kernels
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilescout as ts
from tilescout.deploy import load
from tilescout.search.space import Space

TARGETS = ["npu", "npu", "npu:wormhole", "npu:ascend910", "npu:gemmini"]
PLACEMENT = ("input_in", "weight_in", "out_in")
# Half of the profile's examples: each compiles a program and its unit.
fewer = settings(max_examples=settings().max_examples // 2)


def build_drawn(draw, work, target, family):
    space = Space(work, ts.target(target))
    wanted = {name: draw(st.sampled_from(values), label=name) for name, values in space.allowed[family].items()}
    space = Space(work, space.target, pinned={name: each for name, each in wanted.items() if name in PLACEMENT} or None)
    candidate = space.nearest(family, wanted) or space.nearest(family, {})
    assume(candidate)
    kernel = ts.build(work, target, family=family, knobs=candidate.knobs)
    # The family's quick sum must never admit what the program's own buffers would overflow.
    quick = space.families[family].memory(work, space.target, candidate.knobs)
    for memory, sizes in kernel._artifact.details["memory"].items():
        assert sizes["needed"] <= quick.get(memory, sizes["available"])
    return kernel


def draw_types(draw, target):
    dtype = draw(st.sampled_from([each for each in ts.target(target).types if "bfp" not in each]))
    fields = draw(kernels.types_and_epilogue(quantised=dtype == "int8"))
    return fields | {"dtype": dtype}


@given(st.data(), st.sampled_from(TARGETS))
def test_matmul(data, target):
    draw = data.draw
    sizes = {side: draw(st.integers(1, 300 if side != "k" else 130), label=side) for side in "mnk"}
    flags = {name: draw(st.booleans(), label=name) for name in ("trans_b", "const_b")}
    work = ts.matmul(**sizes, **flags, batch=draw(st.sampled_from([None, 1, 3])), **draw_types(draw, target))
    kernels.assert_matches(build_drawn(draw, work, target, "blocked"), kernels.matmul)


@pytest.mark.parametrize(
    ("text", "family", "reference"),
    [
        ("matmul:m=32,n=32,k=4096,dtype=int8", "blocked", kernels.matmul),
        ("matmul:batch=2,m=33,n=40,k=1001,bias=1,act=gelu,residual=1,dtype=float16", "blocked", kernels.matmul),
        ("matmul:m=5,n=7,k=900,dtype=int8,zero_point=3,out_dtype=int8", "blocked", kernels.matmul),
        ("conv2d:n=1,ic=100,h=5,w=5,oc=20,kernel=3,pad=1,dtype=int8", "direct", kernels.convolution),
    ],
)
def test_parts_of_k_are_added_up(text, family, reference):
    kernel = ts.build(text, "npu", family=family, knobs={"k_split": 3, "edges": "pad" if "m=5" in text else "mask"})
    assert kernel._artifact.details["cores"] % 3 == 0
    kernels.assert_matches(kernel, reference)


@pytest.mark.parametrize("sharding", ["height", "block"])
def test_halos_cross_rows_and_images(sharding):
    work = "conv2d:n=3,ic=5,h=17,w=13,oc=70,kernel=3x2,stride=2x1,dilation=2,pad=1,zero_point=9,dtype=int8"
    knobs = {"sharding": sharding, "m_block": 1, "n_block": 1, "input_in": "l1"}
    kernels.assert_matches(ts.build(work, "npu", family="halo", knobs=knobs), kernels.convolution)


@pytest.mark.parametrize(("columns", "row_in"), [(23315, "l1"), (16384, "dram")])
def test_a_long_row_keeps_its_mean(columns, row_in):
    work = f"layer_norm:rows=3,columns={columns},dtype=float16"
    kernel = ts.build(work, "npu", family="rows", knobs={"row_in": row_in})
    x = (1000 + np.random.default_rng(0).normal(size=(3, columns))).astype("float16")
    centred = x - x.mean(axis=1, keepdims=True, dtype=float)
    result = kernel(x, np.ones(columns, "float16"), np.zeros(columns, "float16"))
    np.testing.assert_allclose(result, centred / centred.std(axis=1, keepdims=True), 2e-3, 3e-4)


def test_a_shard_may_be_one_whole_row():
    work = "conv2d:n=1,ic=4,h=7,w=65,oc=8,kernel=5,stride=2,pad=1,dtype=int8"
    kernel = ts.build(work, "npu", family="halo", knobs={"sharding": "height", "m_block": 1})
    kernels.assert_matches(kernel, kernels.convolution)


@fewer
@given(st.data(), st.sampled_from(TARGETS), st.sampled_from(["direct", "im2col", "halo", "halo", "gather"]))
def test_convolution(data, target, family):
    draw = data.draw
    groups, pair = draw(st.sampled_from([1, 1, 2, 3])), st.tuples(st.integers(1, 3), st.integers(1, 3))
    fields = {
        "n": draw(st.integers(1, 2)),
        "ic": groups * draw(st.integers(1, 40)),
        "oc": groups * draw(st.integers(1, 40)),
        "h": draw(st.integers(7, 12)),
        "w": draw(st.integers(7, 12)),
        "groups": groups,
        "layout": draw(st.sampled_from(["nchw", "nhwc"])),
        "pad": draw(st.tuples(*[st.integers(0, 2)] * 4)),
        **{name: draw(pair) for name in ("kernel", "stride", "dilation")},
        **draw_types(draw, target),
    }
    assume(family != "halo" or fields["kernel"] != (1, 1))
    work = (ts.ops.Conv2dTranspose if family == "gather" else ts.ops.Conv2d).create(fields)
    kernels.assert_matches(build_drawn(draw, work, target, family), kernels.convolution)


@fewer
@given(st.data(), st.sampled_from(TARGETS[:4]), st.sampled_from(["flash", "flash", "fused", "split"]))
def test_attention(data, target, family):
    draw = data.draw
    kv_heads = draw(st.integers(1, 2))
    work = ts.attention(
        batch=draw(st.integers(1, 2)),
        kv_heads=kv_heads,
        heads=kv_heads * draw(st.integers(1, 3)),
        **{name: draw(st.integers(1, 90), label=name) for name in ("q_len", "kv_len", "dim", "v_dim")},
        causal=draw(st.booleans()),
        mask=draw(st.sampled_from([False, True, "add"])),
        layout=draw(st.sampled_from(["bhld", "blhd"])),
        window=draw(st.sampled_from([0, 0, 5, 40])),
        softcap=draw(st.sampled_from([0, 0, 3])),
        page=draw(st.sampled_from([0, 0, 16])),
        dtype=draw(st.sampled_from([each for each in ts.target(target).types if "float16" in each])),
    )
    inputs = work.sample_inputs(seed=7)
    actual = build_drawn(draw, work, target, family)(**inputs)
    # The unit takes the softmax's weights in the operands' type.
    error = 2 * float(ml_dtypes.finfo(actual.dtype).eps)
    np.testing.assert_allclose(kernels.wide(actual), kernels.attention(work, inputs), atol=error, equal_nan=False)


@pytest.mark.parametrize("family", ["flash", "fused", "split"])
def test_a_fill_replaces_a_score_that_is_nan(family):
    work = ts.workload("attention:batch=1,heads=1,q_len=9,kv_len=40,dim=8,mask=fill,dtype=float16")
    inputs = work.sample_inputs()
    inputs["mask"][..., 5] = -np.inf
    expected = kernels.attention(work, inputs)
    inputs["k"][:, :, 5] = np.nan
    np.testing.assert_allclose(ts.build(work, "npu", family=family)(**inputs), expected, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("family", ["flash", "fused", "split"])
def test_softmax_far_from_zero(family):
    work = ts.workload("attention:batch=1,heads=1,q_len=40,kv_len=40,dim=2,v_dim=8,scale=1,causal=1,dtype=float16")
    inputs = work.sample_inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 20, -10
    actual = ts.build(work, "npu", family=family)(**inputs)
    np.testing.assert_allclose(actual, kernels.attention(work, inputs), atol=2e-3)


def test_a_scale_of_zero_averages_the_values():
    work = ts.workload("attention:batch=1,heads=1,q_len=2,kv_len=8,dim=8,scale=0,dtype=float16")
    inputs = work.sample_inputs()
    np.testing.assert_allclose(ts.build(work, "npu")(**inputs), kernels.attention(work, inputs), atol=2e-3)


def test_attention_splits_where_a_row_of_scores_does_not_fit():
    def first_that_fits(length):
        work = ts.attention(batch=1, heads=1, q_len=64, kv_len=length, dim=32, dtype="float16")
        return Space(work, ts.target("npu"), pinned={"edges": "mask"}).defaults()[0].family

    assert [first_that_fits(length) for length in (512, 16384, 2**20)] == ["fused", "split", "split"]


def test_int8_extremes_are_exact():
    a, b = np.full((33, 4000), -128, np.int8), np.full((4000, 5), -128, np.int8)
    assert (ts.build("matmul:m=33,n=5,k=4000,dtype=int8", "npu:gemmini")(a, b) == 4000 * 128 * 128).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_floats_sum_in_float32_in_the_order_of_k(dtype):
    generator = np.random.default_rng(0)
    # From subnormal float16 upwards, so that the order of the sum shows in its bits.
    a, b = (
        (generator.normal(size=shape) * 10.0 ** generator.integers(-7, 3, shape)).astype(dtype)
        for shape in ((40, 100), (100, 50))
    )
    expected = np.zeros((40, 50), np.float32)
    for term in range(100):
        expected += np.outer(a[:, term].astype(np.float32), b[term].astype(np.float32))
    kernel = ts.build(ts.matmul(m=40, n=50, k=100, dtype=dtype, out_dtype="float32"), "npu")
    np.testing.assert_array_equal(kernel(a, b), expected)


@pytest.mark.parametrize(
    ("dtype", "kept"),
    [("bfp8", [7.9375, 1, 0.3125, -0.125, 0, 0.125, 2.5, 3.5]), ("bfp4", [7, 1, 0, 0, 0, 0, 2, 4])],
)
def test_block_floats_round_to_the_shared_exponent(dtype, kept):
    """The largest is under 8, so the step is 8 / 2**7 or 8 / 2**3. The next sixteen have an exponent of their own."""
    row = np.zeros((1, 32), np.float32)
    row[0, :8], row[0, 16] = [7.99, 1.01, 0.3, -0.1, 0.03125, 0.09375, 2.5, 3.5], 3 * 2.0**-20
    expected = [*kept, *[0] * 8, 3 * 2.0**-20, *[0] * 15]
    identity = np.eye(32, dtype=np.float32)
    kernel = ts.build(f"matmul:m=32,n=32,k=32,dtype={dtype}", "npu:wormhole")
    rows = row.repeat(32, axis=0)
    assert kernel(rows, identity)[0].tolist() == kernel(identity, rows)[0].tolist() == expected


def test_an_empty_sum_gives_the_bias():
    bias = np.arange(4, dtype=np.float16)
    kernel = ts.build("matmul:m=4,n=4,k=0,bias=1,dtype=float16", "npu")
    assert (kernel(np.zeros((4, 0), np.float16), np.zeros((0, 4), np.float16), bias) == bias).all()


def test_a_missing_type_lists_the_others():
    with pytest.raises(ts.Error, match=r"lacks float32.*int8, float16, bfloat16"):
        ts.build("matmul:m=8,n=8,k=8", "npu")
    with pytest.raises(ts.Error, match=r"bfp8.*npu:wormhole"):
        ts.build("matmul:m=8,n=8,k=8,dtype=bfp8", "cpu")


def test_it_exports_like_any_kernel(tmp_path):
    work = ts.workload("matmul:m=50,n=70,k=45,const_b=1,dtype=int8")
    a, b = work.sample_inputs().values()
    ts.build(work, "npu").bind(b=b).export(tmp_path / "layer.tsk")
    np.testing.assert_array_equal(load(tmp_path / "layer.tsk")(a), a.astype(np.int32) @ b.astype(np.int32))
