"""`ts.quantize`, judged by ONNX Runtime without its optimisations."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx_models import agrees, model, normal, operators, reference, workloads
from onnx_models import setup_function as setup_function
from typer.testing import CliRunner

import tilescout as ts
from tilescout.cli import app
from tilescout.exploration.models.check import check_model
from tilescout.exploration.quantisation import quantize as quantize_module
from tilescout.exploration.quantisation.search import Search
from tilescout.exploration.quantisation.speed import Times
from tilescout.graph.onnx.reader import OnnxFile
from tilescout.graph.passes.optimise import optimised_graph


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the target: a layer takes 2 s in float, and in int8 1 s or what this dict has for it.

    A model with both kinds of layer takes "converting" more.
    """
    int8_seconds = {}

    def times_of(writer, *others):
        integer = {step for name, steps in writer.owners.items() if "_weight" in name for step in steps}
        every = {step for steps in writer.owners.values() for step in steps if hasattr(step, "weight")}
        layers = {each: int8_seconds.get(each.name, 1.0) if each in integer else 2.0 for each in every}
        converting = int8_seconds.get("converting", 0) if set() < integer < every else 0
        return Times(sum(layers.values()) + converting, layers, True)

    monkeypatch.setattr(quantize_module, "times_of", times_of)
    return int8_seconds


def samples(*shape, count=12):
    return [{"x": normal(*shape)} for _ in range(count)]


def sqnr(path, proto, inputs):
    models = onnx.load(path), proto
    actual, expected = (np.concatenate([reference(each, x)["y"].ravel() for x in inputs]) for each in models)
    return 20 * np.log10(np.linalg.norm(expected) / (np.linalg.norm(actual - expected) + 1e-20))


def node_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def perceptron(body="a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  y = Add(c, bias)", **more):
    weights = {"u": normal(16, 16, scale=0.25), "v": normal(16, 16, scale=0.25), "bias": normal(16)}
    return model("(float[n, 16] x) => (float[n, 16] y)", body, **weights | more)


def with_a_fragile_layer():
    """`d` takes the difference of two large and nearly equal halves, which rounding its input destroys."""
    common, same = normal(16, 16, scale=25), np.eye(16, dtype=np.float32)
    body = """a = MatMul(x, u)  b = Tanh(a)  large = MatMul(b, common)  sum = Add(large, b)
    c = Concat<axis = 1>(sum, large)  d = MatMul(c, difference)  e = Tanh(d)  y = MatMul(e, v)"""
    return perceptron(body, common=common, difference=np.concatenate([same, -same]))


def residual_network(opset=17):
    body = """a = Conv<pads = [1, 1, 1, 1]>(x, stem)  b = BatchNormalization(a, gamma, beta, mean, variance)
    c = Relu(b)  d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    e = Conv<pads = [1, 1, 1, 1], group = 8>(d, depthwise, beta)  f = Clip(e, zero, six)
    g = Conv(f, pointwise)  h = Add(g, d)  i = Relu(h)  j = GlobalAveragePool(i)  k = Flatten(j)
    y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(k, head, offset)"""
    shapes = {"stem": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "pointwise": (8, 8, 1, 1), "head": (5, 8), "offset": [5]}
    weights = {name: normal(*shape, scale=0.3) for name, shape in (shapes | {"beta": [8], "mean": [8]}).items()}
    weights |= {"gamma": 1 + normal(8, scale=0.3), "variance": 1 + normal(8) ** 2, "zero": 0.0, "six": 6.0}
    return model("(float[1, 3, 8, 8] x) => (float[1, 5] y)", body, opset, **weights)


@pytest.mark.filterwarnings("ignore:.*no faster")
def test_a_residual_network_is_standard_qdq_and_stays_in_bytes():
    proto, inputs = residual_network(opset=11), samples(1, 3, 8, 8, count=24)
    before = proto.SerializeToString()
    result = ts.quantize(proto, iter(inputs), "int8.onnx", threads=1)
    written = onnx.load("int8.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert proto.SerializeToString() == before
    assert (result.calibration_samples, result.set_aside_samples, result.float_layers) == (18, 6, [])
    assert 25 < result.sqnr == pytest.approx(sqnr("int8.onnx", proto, inputs), abs=6)
    assert all(each.float_seconds > 0 and each.int8_seconds > 0 for each in result.layers)

    assert {node.domain for node in written.graph.node} == {""} and "BatchNormalization" not in node_types("int8.onnx")
    stored = {each.name: each for each in written.graph.initializer}
    for node in (node for node in written.graph.node if node.op_type == "DequantizeLinear"):
        weight, scale = stored.get(node.input[0]), stored[node.input[1]]
        assert scale.dims == ([weight.dims[node.attribute[0].i]] if weight else [])
    compiled = agrees(written, inputs[0], 0.02, threads=1)
    assert operators(compiled)[1:5] == ["conv2d", "max_pool", "conv2d", "conv2d"]
    types = [(work.dtype, work.out_dtype) for work in workloads(compiled)]
    assert types == [("uint8", "uint8")] * 3 + [("uint8", "float32")]


@pytest.mark.parametrize(("target", "largest"), [("cpu:avx2", 64), ("cpu:avx512vnni", 127), ("npu", 127)])
def test_weights_are_narrow_where_the_fast_product_would_saturate(clock, monkeypatch, target, largest):
    monkeypatch.setattr(type(ts.target(target)), "runnable", True)
    ts.quantize(perceptron(), samples(8, 16), "int8.onnx", target=target)
    stored = (onnx.numpy_helper.to_array(each) for each in onnx.load("int8.onnx").graph.initializer)
    assert [np.abs(each).max(0).tolist() for each in stored if each.ndim == 2] == [[largest] * 16] * 2


@pytest.mark.parametrize("min_sqnr", [42, 48, 54])
def test_any_mixture_of_float_and_integer_layers_keeps_its_promise(clock, min_sqnr):
    proto, inputs = residual_network(), samples(1, 3, 8, 8, count=24)
    result = ts.quantize(proto, inputs, "int8.onnx", min_sqnr=min_sqnr)
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert result.sqnr >= min_sqnr and sqnr("int8.onnx", proto, inputs) > min_sqnr - 2


def test_the_layer_that_breaks_a_model_is_kept_in_float(clock):
    proto, inputs = with_a_fragile_layer(), samples(32, 16)
    broken = ts.quantize(proto, inputs, "broken.onnx", min_sqnr=-20)
    assert not broken.float_layers and broken.layers[0].name == "d" and sqnr("broken.onnx", proto, inputs) < 10
    mended = ts.quantize(proto, inputs, "mended.onnx", min_sqnr=25)
    assert mended.float_layers == ["d"] and sqnr("mended.onnx", proto, samples(32, 16)) > 25
    assert "3 of 4 layers in int8" in str(mended) and "float32, for accuracy" in str(mended)
    assert list(mended.to_pandas().query("dtype == 'float32'")["name"]) == ["d"]
    assert mended.to_pandas("trials").query("chosen")[["float_layers", "seconds"]].values.tolist() == [[1, 5]]
    assert mended.plot().axes.get_ylabel().startswith("error") and len(mended.plot("layers").axes.patches) == 4


def test_a_layer_that_is_slower_in_int8_stays_in_float(clock):
    clock["c"] = 3.0
    result = ts.quantize(perceptron(), samples(8, 16), "int8.onnx")
    assert {each.name: each.reason for each in result.layers} == {"a": None, "c": "speed"}
    clock["a"] = 3.0
    with pytest.warns(UserWarning, match=r"no faster than the float model on cpu: 6 s against 4 s.*the float model\.$"):
        assert not ts.quantize(perceptron(), samples(8, 16), "int8.onnx").float_layers


def test_a_mixture_that_is_slower_than_float_says_so(clock):
    clock["converting"] = 4
    with pytest.warns(UserWarning, match="no faster.*9 s against 8 s.*lower min_sqnr: all in int8 it takes 4 s"):
        result = ts.quantize(with_a_fragile_layer(), samples(32, 16), "int8.onnx", min_sqnr=25)
    assert result.float_layers == ["d"] and "in float: no faster" in str(result)


def test_a_mixture_gives_way_to_all_int8_if_that_is_faster(clock):
    clock.update(a=0.5, c=3.0, converting=2)
    result = ts.quantize(perceptron(), samples(8, 16), "int8.onnx")
    assert (result.float_layers, result.seconds, node_types("int8.onnx").count("QuantizeLinear")) == ([], 3.5, 2)
    assert [each.float_layers for each in result.trials if each.chosen] == [0] and "no faster" not in str(result)


@pytest.mark.parametrize(("between", "passes"), [("b = Relu(a)", 0), ("t = Mul(a, a)  b = Div(t, uneven)", 1)])
def test_uneven_channels_are_equalised(clock, between, passes):
    uneven = np.geomspace(1, 30, 16, dtype=np.float32)
    weights = {"u": normal(16, 16) * uneven, "v": normal(16, 16) / uneven[:, None], "uneven": uneven}
    proto, inputs = perceptron(f"a = MatMul(x, u)  {between}  y = MatMul(b, v)", **weights), samples(512, 16)
    ts.quantize(proto, inputs, "int8.onnx", min_sqnr=0)
    assert sqnr("int8.onnx", proto, inputs) > 28
    assert node_types("int8.onnx").count("Mul") == 2 * passes


def test_concatenated_branches_stay_in_bytes_and_check_pairs_only_equal_tensors(clock):
    body = """a = Conv(x, u)  b = Relu(a)  c = Conv(b, v)  d = Relu(c)  e = Conv(b, w)  f = Concat<axis = 1>(d, e)
    y = Conv(f, last)"""
    uneven = np.geomspace(1, 30, 8, dtype=np.float32).reshape(8, 1, 1)
    weights = {name: normal(8, 8, 1, 1) / uneven for name in "vw"} | {"u": normal(8, 8, 1, 1) * uneven[..., None]}
    proto = model("(float[1, 8, 16, 16] x) => (float[1, 8, 16, 16] y)", body, **weights, last=normal(8, 16, 1, 1))
    ts.quantize(proto, inputs := samples(1, 8, 16, 16), "int8.onnx")
    checked = check_model("int8.onnx", proto, inputs=inputs[0], least_sqnr=20, threads=1)
    assert checked.first_divergent is None and len(checked.layers) > 3
    graph = optimised_graph(OnnxFile.read("int8.onnx"), None, None, None)
    steps = [(each["work"].op, each.dtype) for each in graph.computed()][1:-1]
    assert steps == [("conv2d", "uint8")] * 3 + [("concat", "uint8"), ("conv2d", "float32")]


STEPS = (
    *("Conv({a}, w{n})", "Conv({a}, w{n}, vector)", "Conv<group = 2>({a}, grouped)", "MatMul({a}, matrix)"),
    *("Relu({a})", "Relu({a})", "Clip({a}, zero, one)", "Tanh({a})", "Add({a}, {b})", "Add({b}, {a})"),
    *("Mul({a}, column)", "Add({a}, vector)", "MaxPool<kernel_shape = [3], pads = [1, 1]>({a})"),
    "BatchNormalization({a}, vector, vector, vector, variance)",
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), max_size=10), st.sampled_from([15, 35, 42]))
@pytest.mark.filterwarnings("ignore:No layer")
def test_any_graph_keeps_its_meaning(clock, steps, min_sqnr):
    setup_function()
    lines = [
        f"t{n + 1} = " + text.format(a=f"t{n}", b=f"t{other % (n + 1)}", n=n) for n, (text, other) in enumerate(steps)
    ]
    uneven = np.float32([0.1, 0.5, 1, 2])
    weights = {f"w{n}": normal(4, 4, 1) * uneven[:, None, None] for n in range(11)}
    weights |= {"vector": uneven, "column": -uneven[:, None], "variance": uneven, "zero": 0.0, "one": 1.0}
    weights |= {"grouped": normal(4, 2, 1), "matrix": normal(4, 4)}
    body = f"t0 = Conv(x, w10)  {'  '.join(lines)}  y = Conv(t{len(steps)}, w10, vector)  z = Neg(t0)"
    proto = model("(float[n, 4, 4] x) => (float[n, 4, 4] y, float[n, 4, 4] z)", body, **weights)
    ts.quantize(proto, inputs := samples(64, 4, 4, count=8), "int8.onnx", min_sqnr=min_sqnr)
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert sqnr("int8.onnx", proto, inputs) > min_sqnr - 3


def test_biases_cancel_the_mean_error(clock):
    proto, inputs = perceptron("y = MatMul(x, u)"), [{"x": 5 + normal(256, 16)} for _ in range(8)]
    ts.quantize(proto, inputs, "int8.onnx")
    x = {"x": np.concatenate([each["x"] for each in inputs])}
    error = reference(onnx.load("int8.onnx"), x)["y"] - reference(proto, x)["y"]
    assert np.abs(error.mean(0)).max() < 0.15 * error.std(0).mean()


def test_a_float_model_is_written_with_a_warning_and_the_unreachable_is_refused(clock, tmp_path):
    proto, inputs = residual_network(), samples(1, 3, 8, 8)
    with pytest.warns(UserWarning, match="is a float model"):
        ts.quantize(proto, inputs, "out.onnx", min_sqnr=100)
    assert sqnr("out.onnx", proto, inputs) > 100
    before = (tmp_path / "out.onnx").read_bytes()
    with pytest.raises(ts.ModelError, match="cannot reach min_sqnr=250"):
        ts.quantize(proto, inputs, "out.onnx", min_sqnr=250)
    assert (tmp_path / "out.onnx").read_bytes() == before


def test_dead_channels_ragged_samples_and_external_weights(clock):
    proto = perceptron(v=normal(16, 16) * np.float32([0, 1e-30, *[1] * 14]))
    inputs = [{"x": normal(rows, 16)} for rows in range(20, 32)]
    onnx.save(
        onnx.ModelProto.FromString(proto.SerializeToString()),
        "float.onnx",
        save_as_external_data=True,
        size_threshold=0,
    )
    assert not ts.quantize("float.onnx", inputs, "int8.onnx").float_layers
    assert sqnr("int8.onnx", proto, inputs) > 30


@pytest.mark.filterwarnings("ignore:.*no faster")
def test_the_command_uses_the_types_and_the_model_of_an_npu(tmp_path):
    onnx.save(perceptron(), "float.onnx")
    for number, sample in enumerate(samples(16, 16, count=4)):
        np.savez(f"{number}.npz", **sample)
    arguments = "quantize float.onnx . -o int8.onnx --target npu:gemmini --plot error.png --json"
    done = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    result = json.loads(done.stdout)
    assert result["modelled"] and result["activations"] == "int8" and result["sqnr"] > 20
    assert "QuantizeLinear" in node_types("int8.onnx") and (tmp_path / "error.png").stat().st_size
    np.savez("10.npz", x=np.full((16, 16), np.nan, np.float32))
    assert "Sample 10.npz: x has NaN" in str(CliRunner().invoke(app, arguments.split()).exception)
    (tmp_path / "0.npz").write_text("no archive")
    assert "Cannot read the sample 0.npz" in str(CliRunner().invoke(app, arguments.split()).exception)


GOOD = [{"x": np.full((2, 16), number + 1, np.float32)} for number in range(4)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": []}, "Too few samples: 0 given"),
        ({"samples": GOOD[:1] * 9}, "9 given, of which 1 distinct"),
        ({"samples": GOOD[0]}, "must be a list"),
        ({"samples": [GOOD[0]["x"]]}, "Sample 0 is a ndarray, and must be a dict"),
        ({"samples": [*GOOD, {"z": 1}]}, "Sample 4 has z, and model takes x"),
        ({"samples": [*GOOD, {"x": np.ones((2, 16))}]}, "Sample 4: x is float64"),
        ({"samples": [*GOOD, {"x": np.ones((2, 15), np.float32)}]}, r"Sample 4 does not fit.*\(n, 16\)"),
        ({"samples": [*GOOD, {"x": np.ones((0, 16), np.float32)}]}, "Sample 4 is empty"),
        ({"samples": [{"x": GOOD[0]["x"] * np.nan}, *GOOD]}, "Sample 0: x has NaN"),
        ({"samples": iter(lambda: GOOD[0], None)}, "more than 10,000"),
        ({"model": perceptron("a = MatMul(x, u)  y = Log(a)")}, "gives NaN or infinity in y on sample 0"),
        ({"model": perceptron("a = MatMul(x, u)  y = Sub(a, a)")}, "only zeros"),
        ({"model": perceptron("y = Relu(x)")}, "nothing to quantise"),
        ({"model": perceptron("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", s=1.0)}, "quantised already"),
        ({"model": perceptron("a = MatMul(x, u)  y = com.example.Odd(a)")}, "Odd: y\nQuantising times the whole"),
        ({"min_sqnr": float("nan")}, "min_sqnr must be a number"),
        ({"output": "missing/int8.onnx"}, "folder missing is missing"),
        ({"model": "int8.onnx"}, "would replace the float model"),
        ({"target": ts.target("npu:gemmini", changes={"unit.types": ["float16"]})}, "no 8-bit integer type"),
    ],
)
def test_a_mistake_is_named_and_the_output_is_kept(changes, message, tmp_path):
    onnx.save(proto := perceptron(), "int8.onnx")
    with pytest.raises(ts.Error, match=message):
        ts.quantize(**{"model": proto, "samples": GOOD, "output": "int8.onnx"} | changes)
    assert (tmp_path / "int8.onnx").read_bytes() == proto.SerializeToString()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(1e-6, 1), st.floats(-1, 1)), min_size=1, max_size=60), st.floats(0, 1))
def test_the_search_meets_its_bound_in_few_measurements(layers, share):
    noises, gains = (dict(enumerate(each)) for each in zip(*layers, strict=True))
    # Noises that do not simply add up, as a real model's do not.
    search = Search(noises, gains, lambda floats: sum(noises[each] for each in noises if each not in floats) ** 1.1)
    bound = share * search.noise(frozenset())
    assert search.noise(search.float_layers(bound, frozenset())) <= bound and len(search.tried) <= 14


def test_the_search_gives_up_the_least_time():
    noises, gains = {"dear": 4, "cheap": 3, "harmless": 0.1}, {"dear": 10, "cheap": 1, "harmless": 0.01}
    search = Search(noises, gains, lambda floats: sum(noises[each] for each in noises if each not in floats))
    assert search.float_layers(5, frozenset()) == {"cheap"}
    np.testing.assert_allclose(search.forecast(), [(0, 7.1), (1, 4.1), (1.01, 4), (11.01, 0)])
