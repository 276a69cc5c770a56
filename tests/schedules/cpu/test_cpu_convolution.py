import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernels import RUNNABLE, assert_matches, build_drawn, convolution, types_and_epilogue

import tilescout as ts


def pairs(highest):
    return st.tuples(st.integers(1, highest), st.integers(1, highest))


@st.composite
def workloads(draw, family):
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    fields = {
        "n": draw(st.integers(1, 2)),
        "h": draw(st.integers(1, 14)),
        "w": draw(st.integers(1, 40)),
        "groups": groups,
        "ic": groups * draw(st.integers(1, 20)),
        "oc": groups * draw(st.integers(1, 40)),
        "kernel": draw(pairs(4)),
        "stride": draw(pairs(3)),
        "dilation": draw(pairs(2)),
        "pad": draw(st.tuples(*[st.integers(0, 3)] * 4)),
        "layout": draw(st.sampled_from(["nchw", "nhwc"])),
        **draw(types_and_epilogue(False if family == "planes" else None)),
    }
    fields |= {
        "depthwise": {"groups": fields["oc"], "ic": fields["oc"]},
        "planes": {"layout": "nchw"},
        "pointwise": {"kernel": 1, "stride": 1, "pad": 0, "groups": 1},
        "winograd": {"kernel": 3, "stride": 1, "groups": 1, "ic": fields["ic"] + 7},
        "shares": {"output_pad": (0, fields["stride"][1] - 1)},
    }.get(family, {})
    try:
        return (ts.conv2d_transpose if family == "shares" else ts.conv2d)(**fields)
    except ts.WorkloadError:
        assume(False)


@pytest.mark.parametrize("family", ["direct", "im2col", "pointwise", "planes", "depthwise", "winograd", "shares"])
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_each_family_is_right_for_any_shape_and_knobs(family, data):
    kernel = build_drawn(data.draw, data.draw(workloads(family)), family)
    assume(kernel)
    assert_matches(kernel, convolution)


def test_same_padding_puts_the_odd_pixel_after():
    x = np.arange(36, dtype="f").reshape(1, 1, 6, 6)
    result = ts.build("conv2d:n=1,ic=1,h=6,w=6,oc=1,kernel=3,stride=2,pad=same")(x, np.ones((1, 1, 3, 3), "f"))
    expected = [[x[0, 0, row : row + 3, column : column + 3].sum() for column in (0, 2, 4)] for row in (0, 2, 4)]
    np.testing.assert_array_equal(result[0, 0], expected)


@pytest.mark.parametrize("algo", ["im2col", "direct", "winograd"])
def test_algo_narrows_the_choice(algo):
    assert ts.build(f"conv2d:n=1,ic=32,h=6,w=6,oc=32,kernel=3,layout=nhwc,algo={algo}").family == algo


@pytest.mark.parametrize(("dtype", "left", "right"), [("uint8", 255, 127), ("int8", -128, -128)])
def test_bytes_at_their_extremes_sum_exactly(dtype, left, right):
    kernel = ts.build(f"conv2d:n=1,ic=65,h=4,w=4,oc=3,kernel=3,dtype={dtype}")
    result = kernel(np.full((1, 65, 4, 4), left, dtype), np.full((3, 65, 3, 3), right, np.int8))
    assert (result == 9 * 65 * left * right).all()


@pytest.mark.skipif("cpu:sse2" not in RUNNABLE, reason="it is for x86")
def test_winograd_sums_bytes_exactly_with_the_most_channels_that_it_takes():
    work = ts.workload("conv2d:n=1,ic=1827,h=4,w=4,oc=3,kernel=3,dtype=uint8")
    kernel = ts.build(work, "cpu:sse2", family="winograd")
    result = kernel(np.full((1, 1827, 4, 4), 255, np.uint8), np.full((3, 1827, 3, 3), -128, np.int8))
    assert (result == 9 * 1827 * 255 * -128).all()
    with pytest.raises(ts.ScheduleError, match="ic from 8 to 1827"):
        ts.build(work.replace(ic=1828), "cpu:sse2", family="winograd")


def test_the_result_names_each_family_with_its_time_and_scratch():
    result = ts.tune("conv2d:n=1,ic=16,h=12,w=12,oc=16,kernel=3,layout=nhwc", trials=6, threads=1)
    by_family = {record.family: record for record in result.records if record.ok}
    assert by_family["im2col"].details["scratch_bytes"] > by_family["direct"].details["scratch_bytes"]
    assert by_family["im2col"].seconds > 0
