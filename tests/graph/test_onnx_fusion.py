"""What the passes make of a graph, with every result compared with ONNX Runtime's."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_models import (
    agrees,
    classifier,
    dynamically_quantised,
    encoder,
    model,
    normal,
    operators,
    random,
    upsampler,
    workloads,
)
from onnx_models import setup_function as setup_function
from onnxruntime import quantization

import tilescout as ts
from tilescout.exploration.models.check import check_model
from tilescout.graph.tasks import model_tasks
from tilescout.logs.store import Store


def test_an_encoder_becomes_a_few_fused_kernels():
    compiled = agrees(*encoder())
    *projections, attention, dense, up = workloads(compiled)
    assert set(projections) == {ts.workload("matmul:m=42,n=48,k=48,const_b=1,bias=1")}
    assert attention == ts.workload("attention:batch=2,heads=3,q_len=21,kv_len=21,dim=16,mask=add,layout=blhd")
    assert (dense.residual, up.act) == (True, "gelu")
    # The embedding, the mask's arithmetic and its broadcast, and the LayerNorm.
    assert len(compiled.layers) == 6 + 4
    assert "layer_norm" in operators(compiled)


def test_equal_workloads_are_counted_once():
    counts = model_tasks(encoder()[0], "cpu", ["batch=1", "length=8"]).workloads
    assert sorted(counts.values()) == [1, 1, 1, 1, 3]


def test_tuning_a_model_can_rule_winograd_out(cli_process, tmp_path):
    proto = model("(float[1, 16, 8, 8] x) => (float[] y)", "y = Conv(x, w)", w=normal(16, 16, 3, 3))
    onnx.save(proto, tmp_path / "conv.onnx")
    [result] = cli_process("tune", "conv.onnx", "--no-winograd", "--trials", 1, "--threads", 1, "--json").json
    assert ts.workload(result["workload"]).algo == "no_winograd"


def test_images_stay_channels_last_and_batch_norm_folds():
    compiled = agrees(*classifier())
    assert operators(compiled) == ["copy", "conv2d", "max_pool", "conv2d", "concat", "mean", "matmul", "softmax"]
    stem, block, _ = workloads(compiled)
    assert (stem.layout, stem.bias, stem.act, block.residual, block.act) == ("nhwc", True, "relu", True, "relu")


def test_a_model_of_halves():
    convolution, transposed, product = workloads(agrees(*upsampler(), 5e-3))
    assert {convolution.dtype, transposed.dtype, product.dtype} == {"float16"}


def test_a_transposed_operand_is_read_in_place():
    proto = model("(float[5, 9] a, float[7, 9] b) => (float[5, 7] y)", "y = Gemm<transB=1>(a, b)")
    compiled = agrees(proto, {"a": normal(5, 9), "b": normal(7, 9)})
    assert [layer["workload"] for layer in compiled.layers] == ["matmul:m=5,n=7,k=9,trans_b=1"]


def test_a_value_that_is_also_an_output_is_not_fused_away():
    signature = "(float[5, 9] x) => (float[5, 9] product, float[5, 9] y, float[5, 9] same, float[9, 9] w_again)"
    body = "product = MatMul(x, w) y = Relu(product) same = Identity(x) w_again = Identity(w)"
    assert operators(agrees(model(signature, body, w=normal(9, 9)), {"x": normal(5, 9)})) == ["matmul", "relu"]


@pytest.mark.parametrize(
    "body",
    [
        "a = Relu(p) y = Add(a, columns)",
        "a = Add(p, x) y = Mul(a, columns)",
        "a = Add(p, rows) y = Relu(a)",
        "a = Sub(columns, p) y = Mul(a, rows)",
        "y = Add(p, p)",
        "a = Div(p, two) b = Erf(a) c = Add(b, one) d = Mul(p, c) y = Div(d, two)",
    ],
)
def test_what_only_resembles_an_epilogue_keeps_its_meaning(body):
    weights = {"w": normal(9, 9), "columns": normal(9), "rows": normal(9, 1), "one": 1.0, "two": 2.0}
    agrees(model("(float[9, 9] x) => (float[9, 9] y)", f"p = MatMul(x, w) {body}", **weights), {"x": normal(9, 9)})


def test_a_scale_folds_into_grouped_transposed_weights():
    body = "c = ConvTranspose<group=2, strides=[2, 1]>(x, w, b) y = Mul(c, s)"
    weights = {"w": normal(4, 3, 2, 3), "b": normal(6), "s": normal(6, 1, 1)}
    compiled = agrees(
        model("(float[1, 4, 5, 6] x) => (float[1, 6, 10, 8] y)", body, **weights), {"x": normal(1, 4, 5, 6)}
    )
    assert operators(compiled) == ["copy", "conv2d_transpose", "copy"]


def test_attention_with_prescaled_operands_and_a_where_mask():
    body = """
        a = Mul(q, s) t = Transpose<perm=[0, 2, 1]>(k) b = Mul(t, s) scores = MatMul(a, b)
        masked = Where(visible, scores, lowest) p = Softmax(masked) bad = IsNaN(p) safe = Where(bad, zero, p)
        y = MatMul(safe, k)"""
    signature = "(float[3, 5, 8] q, float[3, 7, 8] k, bool[3, 5, 7] visible) => (float[3, 5, 8] y)"
    visible = random.random((3, 5, 7)) < 0.6
    visible[1, 2] = False
    proto = model(signature, body, s=0.7, zero=0.0, lowest=-np.inf)
    compiled = agrees(proto, {"q": normal(3, 5, 8), "k": normal(3, 7, 8), "visible": visible})
    assert [work.op for work in workloads(compiled)] == ["attention"]


def test_buffers_are_reused():
    body = " ".join(f"x{number + 1} = Softmax(x{number})" for number in range(10))
    compiled = agrees(model("(float[4, 32] x0) => (float[4, 32] x10)", body), {"x0": normal(4, 32)})
    assert list(compiled._plan.buffers.values()) == [512, 512]


def test_dynamic_quantisation_runs_on_the_integer_kernel():
    proto, inputs = dynamically_quantised()
    compiled = agrees(proto, inputs)
    (work,) = workloads(compiled)
    assert (work.dtype, work.out_dtype, work.bias, work.act, work.narrow_weights) == ("uint8", "float32", 1, "relu", 1)
    bias = next(each for each in proto.graph.initializer if each.name == "bias")
    expected = np.maximum(np.frombuffer(bias.raw_data, np.float32), 0)
    np.testing.assert_array_equal(compiled(x=np.zeros_like(inputs["x"]))["y"][0, 0], expected)


@pytest.mark.parametrize(("kind", "weight_zero"), [(np.int8, 0), (np.uint8, 120)])
def test_quantise_and_dequantise_around_a_convolution(kind, weight_zero):
    body = """
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) w = DequantizeLinear<axis=0>(wq, ws, wz)
        b = DequantizeLinear<axis=0>(bq, bs) c = Conv<pads=[1, 0, 1, 2]>(a, w, b) r = Relu(c)
        y = QuantizeLinear(r, ys, yz)"""
    limits, scales = np.iinfo(kind), random.uniform(0.002, 0.004, 6).astype(np.float32)
    weights = {"wq": random.integers(limits.min, limits.max, (6, 5, 3, 3), kind), "wz": np.full(6, weight_zero, kind)}
    weights |= {"ws": scales, "bq": random.integers(-9000, 9000, 6, np.int32), "bs": scales * np.float32(0.02)}
    signature = "(float[1, 5, 8, 9] x) => (uint8[1, 6, 8, 9] y)"
    proto = model(signature, body, s=0.02, z=np.uint8(117), ys=0.015, yz=np.uint8(3), **weights)
    # ONNX Runtime rounds in float32 here, which moves a tie by one step.
    work = workloads(agrees(proto, {"x": normal(1, 5, 8, 9)}, 1.5 / 200))[0]
    assert (work.dtype, work.zero_point) == ("uint8", 117)
    assert weight_zero or (work.out_dtype, work.out_zero_point, work.act) == ("uint8", 3, "relu")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_what_onnx_runtimes_quantiser_writes(form, tmp_path):
    proto, inputs = classifier()
    onnx.save(proto, tmp_path / "float.onnx")
    calibration = SimpleNamespace(get_next=iter([inputs, None]).__next__)
    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", calibration, **settings)
    # Two steps of the output's scale.
    compiled = agrees(onnx.load(tmp_path / "int8.onnx"), inputs, 0.03)
    assert [(work.dtype, work.out_dtype) for work in workloads(compiled)] == [("uint8", "uint8")] * 3
    result = check_model(tmp_path / "int8.onnx", tmp_path / "float.onnx", inputs=inputs)
    assert len(result.layers) > 6
    assert all(25 < each.sqnr < 70 for each in result.layers)


def test_the_extremes_of_bytes_are_exact():
    weights = {"w": np.full((300, 5), 127, np.int8), "zero": np.uint8(0)}
    proto = model("(uint8[3, 300] x) => (int32[3, 5] y)", "y = MatMulInteger(x, w, zero)", **weights)
    assert (ts.compile(proto)(np.full((3, 300), 255, np.uint8))["y"] == 300 * 255 * 127).all()


@pytest.mark.parametrize("producer", ["MatMul(x, w)", "LayerNormalization(x, ones)"])
def test_an_infinite_factor_is_not_distributed_over_a_sum(producer):
    weights = {"w": normal(3, 3), "ones": np.ones(3, np.float32), "factor": np.float32([1, np.inf, 2])}
    proto = model("(float[4, 3] x) => (float[4, 3] y)", f"p = {producer} y = Mul(p, factor)", **weights)
    agrees(proto, {"x": normal(4, 3)})


def test_a_bias_between_two_steps_of_the_sum_is_not_rounded():
    body = "s = MatMulInteger(x, w) f = Cast<to=1>(s) b = Add(f, bias) y = QuantizeLinear(b, step)"
    proto = model("(uint8[1, 1] x) => (uint8[1, 1] y)", body, w=np.int8([[1]]), bias=0.04, step=0.01)
    assert ts.compile(proto)(np.uint8([[1]]))["y"] == 104


def test_a_sum_that_overflows_only_around_the_weights_zero_point_stays_in_floats():
    body = "a = DequantizeLinear(x, one) b = DequantizeLinear(w, one, zero) y = MatMul(a, b)"
    weights = {"w": np.full((40000, 1), 127, np.int8), "zero": np.int8(-128), "one": 1.0}
    compiled = ts.compile(model("(uint8[1, 40000] x) => (float[1, 1] y)", body, **weights))
    assert compiled(np.full((1, 40000), 255, np.uint8))["y"] == pytest.approx(40000 * 255 * 255, rel=1e-3)


def test_the_log_is_read_once_for_equal_layers(monkeypatch):
    reads, right = [], Store.paths
    monkeypatch.setattr(Store, "paths", lambda store: reads.append(store) or right(store))
    counts = []
    for depth in (1, 40):
        body = " ".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Relu(p{n})" for n in range(depth))
        ts.compile(model(f"(float[4, 8] x0) => (float[4, 8] x{depth})", body, w=normal(8, 8, scale=0.4)))
        counts.append(len(reads))
        reads.clear()
    assert 0 < counts[1] <= counts[0]


def test_a_layer_that_no_family_takes_cannot_be_tuned(monkeypatch):
    monkeypatch.setattr("tilescout.graph.lower.code.has_family", lambda work, target: False)
    proto = model("(float[4, 4] x) => (float[4, 4] y)", "[square] y = MatMul(x, x)")
    assert agrees(proto, {"x": normal(4, 4)}).layers[0]["schedule"] == "plain loops"
    with pytest.raises(ts.TuningError, match="square cannot be tuned: no schedule family takes matmul"):
        ts.compile(proto, require="tuned")


def test_without_winograd_an_infinity_spoils_only_its_window():
    signature = "(float[1, 64, 28, 28] x) => (float[1, 64, 28, 28] y)"
    proto = model(signature, "y = Conv<pads=[1, 1, 1, 1]>(x, w)", w=normal(64, 64, 3, 3))
    x = normal(1, 64, 28, 28)
    x[0, 0, 9, 9] = np.inf
    spoilt = [np.count_nonzero(~np.isfinite(ts.compile(proto, winograd=each)(x)["y"][0, 0])) for each in (True, False)]
    assert spoilt[0] > spoilt[1] == 9


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_quantised_residual_block_stays_in_bytes(dtype):
    def through(name, scale, zero):
        return f"{name}q = QuantizeLinear({name}, {scale}, {zero}) {name}d = DequantizeLinear({name}q, {scale}, {zero})"

    body = f"""{through("x", "s0", "z0")} w = DequantizeLinear(codes, sw)
        p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(xd) {through("p", "s0", "z0")}
        c = Conv(pd, w) {through("c", "s1", "z1")}
        n = BatchNormalization(cd, gamma, beta, beta, variance) {through("n", "s2", "z0")}
        e = Conv(nd, w) {through("e", "s1", "z1")}
        sum = Add(pd, ed) r = Relu(sum) y = QuantizeLinear(r, s0, z1)"""
    lowest = np.iinfo(dtype).min
    weights = {"s0": 0.031, "s1": 0.047, "s2": 0.039, "sw": 0.003, "z0": dtype(lowest + 121), "z1": dtype(lowest + 99)}
    weights |= {"codes": random.integers(-64, 65, (72, 72, 1, 1), np.int8), "variance": 1 + normal(72) ** 2}
    signature = f"(float[1, 72, 5, 7] x) => ({np.dtype(dtype)}[1, 72, 5, 7] y)"
    proto = model(signature, body, gamma=normal(72), beta=normal(72), **weights)
    compiled = agrees(proto, {"x": normal(1, 72, 5, 7)}, tolerance=0.01, threads=1)
    assert operators(compiled) == ["quantise", "max_pool", "conv2d", "conv2d", "copy"]
    assert [(work.rescaled, work.residual) for work in workloads(compiled)] == [(True, False), (True, True)]


@pytest.mark.parametrize(("axis", "fused"), [(3, True), (2, False)])
def test_attention_whose_softmax_was_flattened_by_the_version_converter(axis, fused):
    body = f"""scores = MatMul(q, k)  shape = Shape(scores)  flat = Flatten<axis = {axis}>(scores)
        rows = Softmax(flat)  p = Reshape(rows, shape)  y = MatMul(p, v)"""
    proto = model("(float[1, 2, 5, 8] q, float[1, 2, 8, 7] k, float[1, 2, 7, 8] v) => (float[1, 2, 5, 8] y)", body)
    compiled = agrees(proto, {"q": normal(1, 2, 5, 8), "k": normal(1, 2, 8, 7), "v": normal(1, 2, 7, 8)})
    assert ("attention" in operators(compiled)) == fused
