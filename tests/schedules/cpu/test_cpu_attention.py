import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernels import FLOATS, assert_matches, attention, build_drawn

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.search.space import Space

FAMILIES = ["fused", "decode", "plain"]


@st.composite
def workloads(draw, family):
    kv_heads = draw(st.integers(1, 2))
    cache = {} if family == "plain" else draw(st.sampled_from([{}, {"lengths": 1}, {"page": 5}, {"page": 16}]))
    return ts.attention(
        batch=draw(st.integers(1, 2)),
        kv_heads=kv_heads,
        heads=kv_heads * draw(st.integers(1, 4)),
        q_len=draw(st.integers(1, 5 if family == "decode" else 90)),
        kv_len=draw(st.integers(1, 300)),
        dim=draw(st.integers(1, 40)),
        v_dim=draw(st.integers(1, 40)),
        scale=draw(st.sampled_from([None, 0.5, -0.25])),
        causal=draw(st.booleans()),
        mask=(mask := draw(st.sampled_from([0, 1, "add"]))),
        mask_heads=bool(mask) and draw(st.booleans()),
        window=draw(st.sampled_from([0, 0, 1, 7, 70])),
        softcap=draw(st.sampled_from([0, 0, 1.5])),
        dtype=draw(st.sampled_from(FLOATS)),
        layout=draw(st.sampled_from(["bhld", "blhd"])),
        **cache,
    )


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=settings().max_examples * 2 // 3)
@given(data=st.data())
def test_each_family_is_right_for_any_shape_and_knobs(family, data):
    kernel = build_drawn(data.draw, data.draw(workloads(family)), family)
    assume(kernel)
    assert_matches(kernel, attention)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_with_nothing_to_attend_to_gives_zeros(family):
    work = ts.workload("attention:batch=1,heads=2,q_len=5,kv_len=70,dim=8,mask=1")
    inputs = work.sample_inputs()
    inputs["mask"][0, 0, 3] = False
    result = ts.build(work, family=family)(**inputs)
    assert (result[:, :, 3] == 0).all()
    assert np.isfinite(result).all()


def test_blocks_that_a_boolean_mask_hides_whole_are_skipped():
    work = ts.workload("attention:batch=2,heads=2,q_len=21,kv_len=100,dim=8,mask=1")
    inputs = work.sample_inputs()
    inputs["mask"][..., 32:64], inputs["mask"][1, ..., 64:] = False, False
    inputs["mask"][1, 0, 20, 99] = True
    expected = attention(work, inputs)
    # A block that ran would multiply these by zero.
    inputs["v"][:, :, 32:64] = np.nan
    np.testing.assert_allclose(ts.build(work, family="fused", knobs={"key_block": 32})(**inputs), expected, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fill_replaces_a_score_that_is_nan(family):
    work = ts.workload("attention:batch=1,heads=2,q_len=5,kv_len=70,dim=8,mask=fill")
    inputs = work.sample_inputs()
    inputs["k"][:, :, [3, 69]] = np.nan
    inputs["mask"][..., 3], inputs["mask"][..., 69], inputs["mask"][0, 0, 1] = -np.inf, -1e31, np.finfo("f").min
    result = ts.build(work, family=family)(**inputs)
    np.testing.assert_allclose(result[0, :, 1], inputs["v"][0].mean(axis=1), atol=1e-6)
    inputs["k"][:, :, [3, 69]] = 0
    np.testing.assert_allclose(result, attention(work, inputs), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_added_masks_at_the_ends_of_the_range(family):
    work = ts.workload("attention:batch=1,heads=1,q_len=3,kv_len=70,dim=8,mask=add")
    inputs = work.sample_inputs()
    inputs["mask"][0, 0] = np.array([-np.inf, np.finfo("f").min, -np.inf])[:, None]
    inputs["mask"][0, 0, 2, 69] = 0
    values = inputs["v"][0, 0]
    result = ts.build(work, family=family)(**inputs)[0, 0]
    np.testing.assert_allclose(result, [np.zeros(8), values.mean(axis=0), values[69]], atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_far_from_zero_change_nothing(family):
    work = ts.workload("attention:batch=1,heads=1,q_len=40,kv_len=40,dim=8,causal=1,scale=1")
    kernel, inputs = ts.build(work, family=family), work.sample_inputs()
    inputs["k"][..., 0], inputs["q"][..., 0] = 1, 0
    near = kernel(**inputs)
    inputs["q"][..., 0] = -200
    np.testing.assert_allclose(kernel(**inputs), near, atol=1e-4)


@pytest.mark.parametrize("family", ["fused", "decode"])
def test_one_kernel_serves_a_growing_cache_and_reads_nothing_past_it(family):
    work = ts.workload("attention:batch=2,heads=4,kv_heads=2,q_len=1,kv_len=200,dim=16,lengths=1")
    kernel = ts.build(work, family=family)
    for lengths in ([0, 1], [17, 200], [129, 64]):
        inputs = work.sample_inputs() | {"lengths": np.array(lengths, np.int32)}
        for sequence, length in enumerate(lengths):
            inputs["k"][sequence, :, length:] = inputs["v"][sequence, :, length:] = np.nan
        assert_matches(kernel, attention, inputs)


def test_a_bad_table_or_length_is_an_error():
    work = ts.workload("attention:batch=1,heads=1,q_len=1,kv_len=32,dim=8,page=8")
    kernel, inputs = ts.build(work), work.sample_inputs()
    for name, values in (("table", [[0, 4, 1, 2]]), ("table", [[0, 1, -1, 2]]), ("lengths", [33])):
        with pytest.raises(ts.OperandError, match=f"Operand {name} holds"):
            kernel(**inputs | {name: np.array(values, np.int32)})
    # Entries past a sequence's end are never read.
    short = inputs | {"lengths": np.array([9], np.int32), "table": np.array([[3, 1, -1, -1]], np.int32)}
    assert_matches(kernel, attention, short)


def test_memory_grows_linearly_with_length():
    work, target = ts.workload("attention:batch=1,heads=8,q_len=16384,kv_len=16384,dim=64"), ts.target("cpu", 2)
    space = Space(work, target)
    assert "plain" in space.declined
    default = space.defaults()[0]
    assert write_program(space.families[default.family], work, target, default.knobs).details["scratch_bytes"] < 1 << 20
