"""The simt, mma, decode and depthwise families, run without a GPU."""

import cuda_cases
import cuda_emulator
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import types_and_epilogue

import tilescout as ts
from tilescout.search.space import Space

# The last target without Hopper's own instructions.
TARGET = ts.target("cuda:sm_80")


def emulate(space, candidate, inputs):
    program = space.families[candidate.family].schedule(space.work, space.target, candidate.knobs)
    return cuda_emulator.run(program, space.work, inputs)


def assert_emulates(space, candidate):
    inputs = space.work.sample_inputs(seed=3)
    cuda_cases.assert_right(space.work, emulate(space, candidate, inputs), cuda_cases.reference(space.work, inputs))


def assert_drawn_knobs_work(draw, work, family=None):
    space = Space(work, TARGET)
    family = family or draw(st.sampled_from(list(space.families)))
    wanted = {name: draw(st.sampled_from(values), label=name) for name, values in space.ranges[family].items()}
    assert_emulates(space, space.nearest(family, wanted) or space.nearest(family, {}))


@pytest.mark.parametrize("text", cuda_cases.ALL)
def test_every_family_is_right_by_default(text):
    space = Space(ts.workload(text), TARGET)
    assert len(space.defaults()) == len(space.families) > 0
    for candidate in space.defaults():
        assert_emulates(space, candidate)


@pytest.mark.parametrize(("text", "inputs", "expected"), list(cuda_cases.hard_inputs()))
def test_hard_inputs_are_exact(text, inputs, expected):
    space = Space(ts.workload(text), TARGET)
    for candidate in space.defaults():
        np.testing.assert_array_equal(emulate(space, candidate, inputs), expected, str(candidate))


@pytest.mark.parametrize("fields", ["dtype=float16", "dtype=bfloat16", "dtype=uint8,zero_point=200"])
def test_rows_shorter_than_a_chunk_are_padded(fields):
    space = Space(ts.workload(f"matmul:m=1,n=5,k=3,{fields}"), TARGET)
    for candidate in space.defaults():
        assert_emulates(space, candidate)


def test_tiles_in_groups_cover_a_ragged_grid():
    space = Space(ts.workload("matmul:m=1030,n=1032,k=8,dtype=float16"), TARGET)
    assert_emulates(space, space.nearest("simt", {"rows": 128, "columns": 128, "group": 4}))


@given(st.data(), types_and_epilogue())
def test_matmul(data, fields):
    sizes = {name: data.draw(st.sampled_from([1, 7, 16, 40, 72, 133]), label=name) for name in "mnk"}
    flags = {name: data.draw(st.booleans(), label=name) for name in ("trans_b", "const_b")}
    assert_drawn_knobs_work(
        data.draw, ts.matmul(batch=data.draw(st.sampled_from([None, 2])), **sizes, **flags, **fields)
    )


@given(st.data())
def test_coded_weights(data):
    choices = {
        "m": [1, 9, 70],
        "n": [1, 16, 50],
        "k": [5, 64, 200, 520],
        "dtype": ["float16", "bfloat16"],
        "weights": ["int4", "int8"],
        "group": [0, 32, 64, 128],
        "weight_zeros": [False, True],
    }
    work = ts.matmul(**{name: data.draw(st.sampled_from(values), label=name) for name, values in choices.items()})
    assert_drawn_knobs_work(data.draw, work, "stream")


@given(st.data(), types_and_epilogue(), st.sampled_from([ts.conv2d, ts.conv2d_transpose]))
def test_convolution(data, fields, make):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    groups = pick(1, 2, 4)
    channels = {"ic": groups * pick(1, 3, 8), "oc": groups * pick(1, 2, 12), "groups": groups}
    window = {"kernel": pick(1, 3, "2x3"), "stride": pick(1, 2), "dilation": pick(1, 2), "pad": pick(0, 1, "1x0x0x2")}
    work = make(n=pick(1, 2), h=pick(5, 8), w=6, layout=pick("nchw", "nhwc"), **channels, **window, **fields)
    assert_drawn_knobs_work(data.draw, work)


@settings(max_examples=settings.default.max_examples * 3 // 2)
@given(st.data())
def test_attention(data):
    choices = {
        "kv_heads": [1, 2, 4],
        "q_len": [1, 5, 37],
        "kv_len": [3, 64, 270],
        "dim": [8, 10, 32],
        "v_dim": [8, 24],
        "causal": [0, 1],
        "mask": [0, 1, "add"],
        "window": [0, 0, 1, 40, 150],
        "softcap": [0, 0, 1.5],
        "page": [0, 0, 16, 7],
        "lengths": [None, 1],
        "layout": ["bhld", "blhd"],
        "dtype": ["float16", "bfloat16", "float32"],
    }
    fields = {name: data.draw(st.sampled_from(values), label=name) for name, values in choices.items()}
    fields["mask_heads"] = bool(fields["mask"]) and data.draw(st.booleans())
    assert_drawn_knobs_work(data.draw, ts.attention(batch=2, heads=4, **fields))


def test_indices_that_were_not_checked_stay_inside_the_cache():
    work = ts.workload("attention:batch=2,heads=1,q_len=1,kv_len=32,dim=16,page=8,dtype=float16")
    inputs = work.sample_inputs() | {"lengths": np.array([99, -4], np.int32), "table": np.full((2, 4), 500, np.int32)}
    clamped = inputs | {"lengths": np.array([32, 0], np.int32), "table": np.full((2, 4), 7, np.int32)}
    space = Space(work, TARGET)
    for candidate in space.defaults():
        cuda_cases.assert_right(work, emulate(space, candidate, inputs), cuda_cases.reference(work, clamped))
