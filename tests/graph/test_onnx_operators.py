"""Single operators: a sample of ONNX's node tests, the inputs that other compilers get wrong, and random shapes."""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.runner import Runner
from onnx_models import agrees, long_tail, model, normal, operators, random
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout import onnx_backend

few = settings(max_examples=settings.default.max_examples // 2)


def node_tests(module, step):
    """Every `step`th of one operator's tests. benchmarks/node_tests.py runs them all."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"onnx.backend.test.case.node.{module}")
    nodes = ((case, case.model.graph.node) for case in node_cases._NodeTestCases if "_expanded" not in case.name)
    return [case for case, (first, *_) in nodes if first.op_type.lower() == module][::step]


SAMPLE = {"attention": 7, "gemm": 4, "matmul": 3, "conv": 3, "convtranspose": 3, "softmax": 3}
SAMPLE |= {"matmulinteger": 1, "convinteger": 1, "qlinearmatmul": 4, "qlinearconv": 1}


@pytest.mark.parametrize("case", [x for entry in SAMPLE.items() for x in node_tests(*entry)], ids=lambda x: x.name)
def test_onnx_node_test(case):
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(expected, onnx_backend.prepare(case.model).run(inputs), case.rtol, case.atol)


def test_the_backend_runs_a_node_and_follows_changing_shapes():
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])])
    assert y.tolist() == [0, 2]
    prepared = onnx_backend.prepare(model("(float[N] x) => (float[N] y)", "y = Neg(x)"))
    assert [prepared.run([np.ones(size, np.float32)])["y"].sum() for size in (2, 5)] == [-2, -5]
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA")
    assert not onnx_backend.is_compatible(model("(float[2] x) => (int64[1, N] y)", "y = NonZero(x)"))


def attend(q, k, v, mask=None, **attributes):
    inputs = [each for each in (q, k, v, mask) if each is not None]
    node = onnx.helper.make_node("Attention", ["q", "k", "v", "mask"][: len(inputs)], ["y"], **attributes)
    return onnx_backend.run_node(node, inputs, opset_version=23)[0]


def test_causal_attention_without_a_past_starts_at_the_first_key():
    v = normal(1, 2, 5, 4)
    np.testing.assert_allclose(attend(normal(1, 2, 1, 8), normal(1, 2, 5, 8), v, is_causal=1), v[:, :, :1], 1e-6)


@pytest.mark.parametrize("attributes", [{}, {"softcap": 3.0}])
def test_a_query_that_sees_nothing_gives_zeros(attributes):
    mask = np.arange(3)[:, None] + np.zeros(4) != 1
    y = attend(normal(1, 1, 3, 8), normal(1, 1, 4, 8), normal(1, 1, 4, 8), mask, **attributes)
    assert not y[0, 0, 1].any()
    assert np.isfinite(y).all()
    assert y[0, 0, 0].any()


def test_causal_scores_far_below_zero():
    q, k, v = normal(1, 1, 6, 8), normal(1, 1, 6, 8), normal(1, 1, 6, 8)
    far, near = (attend(q, k, v, np.full((6, 6), shift, np.float32), is_causal=1) for shift in (-200, 0))
    np.testing.assert_allclose(far, near, atol=1e-4)


def test_a_vector_times_a_constant_column():
    proto = model("(float[3] x) => (float[1] y)", "y = MatMul(x, w)", w=normal(3, 1))
    assert agrees(proto, {"x": normal(3)}).outputs["y"][0] == (1,)


def test_gemm_with_beta_then_batch_normalization():
    body = "g = Gemm<alpha=1.5, beta=0.5>(x, w, c) y = BatchNormalization(g, scale, shift, mean, variance)"
    weights = {name: normal(6) for name in ("c", "scale", "shift", "mean")} | {"variance": 1 + normal(6) ** 2}
    compiled = agrees(model("(float[4, 5] x) => (float[4, 6] y)", body, w=normal(5, 6), **weights), {"x": normal(4, 5)})
    assert operators(compiled) == ["matmul"]


def test_an_empty_sum_gives_the_bias():
    proto = model("(float[4, 0] x) => (float[4, 4] y)", "y = Gemm(x, w, c)", w=normal(0, 4), c=np.float32([1, 2, 3, 4]))
    assert ts.compile(proto)(normal(4, 0))["y"].tolist() == [[1, 2, 3, 4]] * 4


@pytest.mark.parametrize("rule", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_a_stride(rule):
    body = f'y = Conv<auto_pad="{rule}", strides=[2, 2]>(x, w)'
    proto = model("(float[1, 1, 6, 6] x) => (float[1, 1, 3, 3] y)", body, w=normal(1, 1, 3, 3))
    agrees(proto, {"x": normal(1, 1, 6, 6)})


def test_the_long_tail():
    schedules = {layer["schedule"] for layer in agrees(*long_tail(), 1e-3).layers}
    assert schedules == {"from Relax", "built in"}


@pytest.mark.parametrize(
    "body",
    [
        'y = Resize<mode="linear">(x, , scales)',
        'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , scales)',
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , scales)',
        'y = Pad<mode="reflect">(x, pads)',
        "y = Pad(x, pads, one)",
        "y = CumSum<reverse=1, exclusive=1>(x, axis)",
        "y = Tile(x, repeats)",
        "y = InstanceNormalization(x, gains, gains)",
        "y = RMSNormalization<axis=-1>(x, row)",
    ],
)
def test_rearranging_and_normalising(body):
    weights = {"scales": np.float32([1, 1, 0.6, 1.7]), "pads": [0, 0, 2, 1, 0, 0, 0, 3], "one": 1.0, "axis": 3}
    weights |= {"repeats": [1, 2, 1, 3], "gains": normal(3), "row": normal(7)}
    agrees(model("(float[2, 3, 8, 7] x) => (float[a, b, c, d] y)", body, 23, **weights), {"x": normal(2, 3, 8, 7)})


def test_integer_division_by_zero_does_not_trap():
    proto = model("(int32[4] a, int32[4] b) => (int32[4] y)", "y = Div(a, b)")
    assert ts.compile(proto)(np.int32([-7, 7, -(2**31), 1]), np.int32([2, -1, -1, 0]))["y"][:2].tolist() == [-3, -7]


@few
@given(st.lists(st.integers(1, 40), min_size=3, max_size=3), st.permutations(range(3)), st.sampled_from([1, 2, -1, -3]))
def test_views_broadcasts_and_formulas(shape, order, step):
    body = f"""
        t = Transpose<perm={order}>(x) s = Slice(t, start, end, axis, step) m = ReduceMax<axes=[1]>(s) d = Sub(s, m)
        g = Sigmoid(d) h = Tanh(s) c = Less(g, half) w = Where(c, h, g) y = Concat<axis=-1>(w, s)
        z = ReduceMean<axes=[0, 2], keepdims=0>(x)"""
    ends = {"start": [0 if step > 0 else -1], "end": [99 if step > 0 else -99], "axis": [2], "step": [step]}
    proto = model("(float[a, b, c] x) => (float[d, e, f] y, float[b] z)", body, half=0.3, **ends)
    agrees(proto, {"x": normal(*shape) + 1})


@few
@given(st.integers(1, 300), st.integers(1, 200), st.sampled_from([0.0, 100.0]))
def test_layer_norm_softmax_and_gather(rows, width, offset):
    body = "g = Gather(x, picks) n = LayerNormalization(g, scale, shift) s = Softmax(g) t = Softmax<axis=0>(x)"
    signature = "(float[a, b] x, int32[c] picks) => (float[c, b] n, float[c, b] s, float[a, b] t)"
    inputs = {"x": normal(9, width, scale=5) + offset, "picks": random.integers(-9, 9, rows, np.int32)}
    agrees(model(signature, body, scale=normal(width), shift=normal(width)), inputs, 1e-4)


@few
@given(st.integers(1, 90), st.integers(5, 12), st.integers(2, 4), st.integers(1, 3), st.booleans(), st.booleans())
def test_pooling(channels, size, kernel, stride, padded, ceiling):
    window = f"kernel_shape=[{kernel}, 3], strides=[{stride}, 2], pads=[{padded:d}, 0, 0, 1], ceil_mode={ceiling:d}"
    body = f"most = MaxPool<{window}>(x) mean = AveragePool<{window}, count_include_pad={size % 2}>(x)"
    proto = model("(float[a, b, c, d] x) => (float[a, b, e, f] most, float[a, b, e, f] mean)", body, 22)
    agrees(proto, {"x": normal(2, channels, size, 7) - 3})
