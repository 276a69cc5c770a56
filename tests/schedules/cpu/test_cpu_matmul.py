import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernels import RUNNABLE, assert_matches, build_drawn, matmul, types_and_epilogue

import tilescout as ts


@st.composite
def workloads(draw, family):
    sizes = {
        "m": draw(st.integers(1, 70 if family == "packed" else 8)),
        "n": draw(st.integers(1, 150)),
        "k": draw(st.integers(1, 300)),
        "batch": draw(st.sampled_from([None, None, 1, 3])),
    }
    layout = {"trans_b": family == "dot" or draw(st.booleans()), "const_b": draw(st.booleans())}
    return ts.matmul(**sizes, **layout, **draw(types_and_epilogue(None if family == "packed" else False)))


@given(st.data())
def test_packed_is_right_for_any_shape_and_knobs(data):
    assert_matches(build_drawn(data.draw, data.draw(workloads("packed")), "packed"), matmul)


@pytest.mark.parametrize("family", ["stream", "dot"])
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_thin_families_are_right_for_any_shape_and_knobs(family, data):
    kernel = build_drawn(data.draw, data.draw(workloads(family)), family)
    assume(kernel)
    assert_matches(kernel, matmul)


@pytest.mark.parametrize("sizes", ["m=64,n=64,k=24", "m=16,n=104,k=24", "m=4,n=768,k=2048", "m=1000,n=1,k=512"])
def test_a_tile_that_does_not_divide_the_shape(sizes):
    assert_matches(ts.build(f"matmul:{sizes},dtype=float16"), matmul)


@pytest.mark.parametrize("const_b", [0, 1])
def test_an_empty_sum_gives_zeros_or_the_bias(const_b):
    a, b, bias = np.zeros((4, 0), "f"), np.zeros((0, 4), "f"), np.arange(4, dtype="f")
    np.testing.assert_array_equal(ts.build(ts.matmul(m=4, n=4, k=0, const_b=const_b))(a, b), np.zeros((4, 4)))
    np.testing.assert_array_equal(ts.build(ts.matmul(m=4, n=4, k=0, const_b=const_b, bias=1))(a, b, bias), [bias] * 4)


@pytest.mark.parametrize("sizes", ["m=0,n=5,k=3", "m=20,n=0,k=3,const_b=1", "batch=0,m=20,n=5,k=3"])
def test_an_empty_result(sizes):
    assert_matches(ts.build(f"matmul:{sizes}"), matmul)


def test_float32_is_not_rounded_on_the_way():
    b = np.arange(46 * 46, dtype="f").reshape(46, 46)
    np.testing.assert_array_equal(ts.build("matmul:m=46,n=46,k=46")(np.eye(46, dtype="f"), b), b)


def test_nan_and_infinity_reach_only_their_own_rows():
    a, b = np.ones((19, 21), "f"), np.ones((21, 23), "f")
    a[3, 20], a[18, 0] = np.nan, np.inf
    result = ts.build("matmul:m=19,n=23,k=21,act=relu")(a, b)
    assert np.isnan(result[3]).all()
    assert np.isposinf(result[18]).all()
    assert (np.delete(result, [3, 18], axis=0) == 21).all()


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("dtype", "left", "right"), [("uint8", 255, 127), ("int8", -128, -128)])
def test_bytes_at_their_extremes_sum_exactly(target, dtype, left, right):
    kernel = ts.build(f"matmul:m=5,n=19,k=1027,dtype={dtype}", target)
    result = kernel(np.full((5, 1027), left, dtype), np.full((1027, 19), right, np.int8))
    assert (result == 1027 * left * right).all()


def test_narrow_weights_are_exact_at_their_limit_and_refused_past_it():
    target = "cpu:avx2" if "cpu:avx2" in RUNNABLE else "cpu"
    kernel = ts.build("matmul:m=3,n=8,k=64,dtype=uint8,const_b=1,narrow_weights=1", target)
    a, b = np.full((3, 64), 255, np.uint8), np.full((64, 8), 64, np.int8)
    assert (kernel.bind(b=b)(a) == 64 * 255 * 64).all()
    for use in (lambda: kernel.bind(b=b + 1), lambda: kernel(a, b + 1)):
        with pytest.raises(ts.OperandError, match="b holds 65"):
            use()


@pytest.mark.parametrize("shift", [3, 16, 17, 24])
def test_requantising_is_exact_for_sums_that_float32_cannot_hold(shift):
    kernel = ts.build("matmul:m=1,n=48,k=4,dtype=uint8,out_dtype=uint8,bias=1")
    ties = (2 * np.resize([0, 1, 126, 127, 128, 129, 254, 255], 48) + 1) << (shift - 1)
    sums = np.clip(ties + np.repeat([-1, 0, 1], 16), 0, 2**31 - 1).astype(np.int32)
    zeros = {"a": np.zeros((1, 4), np.uint8), "b": np.zeros((4, 48), np.int8)}
    result = kernel(**zeros, bias=sums, scale=np.full(48, 2.0**-shift, np.float32))
    np.testing.assert_array_equal(result[0], np.minimum(np.rint(sums / 2.0**shift), 255))


def test_requantising_rounds_ties_to_even_and_clips():
    kernel = ts.build("matmul:m=6,n=2,k=1,dtype=int8,out_dtype=int8")
    a = np.array([[1], [3], [5], [-1], [-3], [127]], np.int8)
    result = kernel(a, np.array([[1, -100]], np.int8), np.full(2, 0.5, "f"))
    assert result.T.tolist() == [[0, 2, 2, 0, -2, 64], [-50, -128, -128, 50, 127, -128]]
