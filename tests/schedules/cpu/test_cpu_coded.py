import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernels import RUNNABLE, assert_matches, build_drawn, fenced, matmul, types_and_epilogue

import tilescout as ts


@st.composite
def workloads(draw, family):
    sizes = {"m": draw(st.integers(1, 20)), "n": draw(st.integers(1, 100))}
    sizes["k"] = draw(st.sampled_from([64, 96, 640]) | st.integers(1, 300))
    coding = {
        "weights": draw(st.sampled_from(["int4", "int8"])),
        "group": draw(st.sampled_from([32, 0, 16, 128, 5, 44])),
        "weight_zeros": draw(st.booleans()),
        "activations": draw(st.sampled_from(["float", "int8"] if family == "coded_stream" else ["float"])),
    }
    return ts.matmul(**sizes, **coding, **draw(types_and_epilogue(False)))


@pytest.mark.parametrize("family", ["coded_stream", "coded_panels"])
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_coded_weights_are_right_for_any_shape_and_knobs(family, data):
    kernel = build_drawn(data.draw, data.draw(workloads(family)), family)
    assume(kernel)
    assert_matches(kernel, matmul)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("weights", "byte", "zero", "weight"), [("int4", 255, 0, 15), ("int8", 127, -128, 255)])
def test_the_largest_codes_and_activations_sum_exactly(target, weights, byte, zero, weight):
    work = ts.matmul(m=1, n=3, k=300, weights=weights, weight_zeros=1, activations="int8")
    values = {"a": -127, "b": byte, "scales": 1, "zeros": zero}
    inputs = {each.name: np.full(each.shape, values[each.name], each.dtype) for each in work.inputs}
    assert (ts.build(work, target)(**inputs) == -127 * weight * 300).all()


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_nan_reaches_only_its_own_row_and_zeros_give_zeros(activations):
    work = ts.matmul(m=3, n=5, k=70, weights="int4", group=32, activations=activations)
    inputs = work.sample_inputs()
    inputs["a"][0, 69], inputs["a"][1] = np.nan, 0
    result = ts.build(work)(**inputs)
    assert np.isnan(result[0]).all()
    assert (result[1] == 0).all()
    assert np.isfinite(result[2]).all()


@pytest.mark.parametrize("sizes", ["m=2,n=3,k=0,bias=1", "m=0,n=3,k=8", "m=20,n=0,k=8"])
def test_empty_operands(sizes):
    assert_matches(ts.build(f"matmul:{sizes},weights=int4,group=32"), matmul)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_one_kernel_and_one_copy_of_the_codes_serve_a_range_of_rows(activations):
    work = ts.matmul(m="6..45", n=21, k=40, weights="int4", group=32, activations=activations, residual=1)
    kernel = ts.build(work, ts.target("cpu", 2))
    for m in (6, 7, 9, 13, 45):
        fixed = work.at({"m": m})
        inputs, out = fixed.sample_inputs(), fenced(np.empty((m, 21), "f"))
        kernel(**{name: fenced(each) for name, each in inputs.items()}, out=out)
        np.testing.assert_allclose(out, matmul(fixed, inputs), atol=1e-4)
