"""A compiled model is checked whole: planted faults are caught and named, and rounding raises no alarm."""

import dataclasses
import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx_models import classifier, dynamically_quantised, encoder, long_tail, model, normal, random
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.deploy import load
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.check import reference
from tilescout.graph.lower import assemble
from tilescout.graph.onnx.converters import resize
from tilescout.graph.onnx.node import CONVERTERS
from tilescout.graph.passes import attention as attention_pass
from tilescout.graph.passes import epilogues
from tilescout.graph.tensor import constant


def compiled(example, target="cpu", **options):
    proto, inputs = example
    return ts.compile(proto, target, shapes={name: x.shape for name, x in inputs.items()}, threads=1, **options)


def spoil(monkeypatch, op, change):
    right = CONVERTERS[op]
    monkeypatch.setitem(CONVERTERS, op, lambda node: change(right(node)))


def test_every_layer_says_that_it_was_checked_and_the_file_keeps_that(tmp_path):
    compiled(long_tail()).export(tmp_path / "model.tsk")
    loaded = load(tmp_path / "model.tsk")
    assert loaded.checked == "every layer, against ONNX Runtime, on sample inputs"
    assert "from Relax" in {layer["schedule"] for layer in loaded.layers}
    assert all(layer["checked"].startswith("in the model, against") for layer in loaded.layers)


def test_export_says_what_was_checked(cli, tmp_path):
    onnx.save(model("(float[3] x) => (float[3] y)", "y = Tanh(x)"), tmp_path / "small.onnx")
    assert "Checked: every layer, against ONNX Runtime" in cli("export", "small.onnx").stdout
    assert cli("export", "small.onnx", "--no-check", "--no-winograd", "--json").json["checked"] is None


OTHER_CPU, ITS_ARCHITECTURE = ("cpu:neon", "aarch64") if ts.target("cpu:sse2").runnable else ("cpu:sse2", "x86_64")
cross_compiles = pytest.mark.skipif(not shutil.which(f"{ITS_ARCHITECTURE}-linux-gnu-gcc"), reason="no cross compiler")


@pytest.mark.parametrize("target", ["cpu", "npu", pytest.param(OTHER_CPU, marks=cross_compiles)])
def test_a_rewrite_that_drops_the_mask(target, monkeypatch):
    monkeypatch.setattr(attention_pass, "_combined_mask", lambda *arguments: None)
    with pytest.raises(ts.BuildError, match="first layer that differs is p: the result c1 of the Transpose"):
        compiled(encoder(), target)


def test_the_check_can_be_skipped(monkeypatch):
    spoil(monkeypatch, "Tanh", lambda y: apply("multiply", y, 2))
    unchecked = ts.compile(model("(float[3] x) => (float[3] y)", "y = Tanh(x)"), check=False)
    assert (unchecked.checked, unchecked.layers[0]["checked"]) == (None, None)


@pytest.mark.parametrize(("example", "layer"), [(classifier, "c0"), (dynamically_quantised, "sums")])
def test_an_epilogue_that_is_one_percent_off(example, layer, monkeypatch):
    right = epilogues._biased
    monkeypatch.setattr(epilogues, "_biased", lambda x, op, bias: right(x, op, apply("multiply", bias, 1.01)))
    with pytest.raises(ts.BuildError, match=f"first layer that differs is {layer}:"):
        compiled(example())


def test_a_layer_in_the_middle_is_named(monkeypatch):
    spoil(monkeypatch, "MaxPool", lambda y: apply("minimum", y, 3))
    with pytest.raises(ts.BuildError, match=r"first layer that differs is pooled: .* it is 3.0, and should be"):
        compiled(classifier())


def test_a_quantiser_that_is_one_step_off(monkeypatch):
    spoil(monkeypatch, "QuantizeLinear", lambda y: apply("maximum", y, 1))
    with pytest.raises(ts.BuildError, match="it is 1, and should be 0"):
        ts.compile(model("(float[999] x) => (uint8[999] y)", "y = QuantizeLinear(x, step)", step=0.02))


def test_a_wrong_scalar(monkeypatch):
    spoil(monkeypatch, "Tanh", lambda y: apply("add", y, 0.01))
    with pytest.raises(ts.BuildError, match="wrong in 1 of 1 values"):
        ts.compile(model("(float x) => (float y)", "y = Tanh(x)"))


def test_a_constant_that_was_folded_wrongly(monkeypatch):
    spoil(monkeypatch, "Sqrt", lambda y: apply("add", y, 0.1))
    with pytest.raises(ts.BuildError, match="first layer that differs is root"):
        ts.compile(model("(float[3] x) => (float[3] y)", "root = Sqrt(two) y = Mul(x, root)", two=2.0))


@pytest.mark.parametrize(
    ("change", "form"),
    [(lambda y: cast(y, "float64"), r"float64\[2, 3\]"), (lambda y: reshape(y, (3, 2)), r"float32\[3, 2\]")],
)
def test_a_type_or_shape_that_onnx_does_not_infer(change, form, monkeypatch):
    spoil(monkeypatch, "Tanh", change)
    with pytest.raises(ts.Error, match=rf"is {form}, and ONNX infers float32\[2, 3\]"):
        ts.compile(model("(float[2, 3] x) => (float[2, 3] y)", "y = Tanh(x)"))


def test_an_output_whose_buffer_is_reused(monkeypatch):
    right = assemble.assign_buffers
    monkeypatch.setattr(assemble, "assign_buffers", lambda inputs, steps, kept: right(inputs, steps, []))
    with pytest.raises(ts.BuildError, match=r"the result a .* is overwritten"):
        ts.compile(model("(float[9] x) => (float[9] a, float[9] c)", "a = Softmax(x) b = Softmax(a) c = Softmax(b)"))


@cross_compiles
def test_a_model_for_another_machine_says_what_could_not_be_run():
    checked = ts.compile(model("(float[3] x) => (float[3] y)", "y = Tanh(x)"), OTHER_CPU).checked
    assert f"only as built for this CPU, since this machine cannot run {OTHER_CPU}" in checked


def test_onnx_alone_is_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert compiled(dynamically_quantised()).checked.startswith("every layer, against onnx.reference")


def test_a_layer_that_no_reference_runs_is_owned_up_to(monkeypatch):
    right = reference._canonical

    def unknown_softmax(node, given):
        single, feeds = right(node, given)
        single.op_type = single.op_type.replace("Softmax", "Unheard")
        return single, feeds

    monkeypatch.setattr(reference, "_canonical", unknown_softmax)
    result = ts.compile(model("(float[9] x) => (float[9] y)", "p = Softmax(x) y = Tanh(p)"))
    assert result.checked.startswith("1 of 2 layers")
    assert "no reference can run the Softmax node p" in result.checked
    assert [layer["checked"].startswith("not checked") for layer in result.layers] == [True, False]


def test_a_fault_behind_nan_is_found_on_milder_inputs(monkeypatch):
    spoil(monkeypatch, "Softmax", lambda y: apply("multiply", y, 2))
    with pytest.raises(ts.BuildError, match="first layer that differs is y"):
        ts.compile(model("(float[40] x) => (float[40] y)", "root = Sqrt(x) y = Softmax(root)"))


QUANTISED = "q, step, zero = DynamicQuantizeLinear(X) s = MatMulInteger(q, bytes, zero) f = Cast<to=1>(s) "
ROUNDING = {
    "a chaotic chain": "p = MatMul(X, w) g = Mul(p, thousand) Y = Sin(g)",
    "dynamic quantisation": QUANTISED + "g = Mul(f, step) Y = LayerNormalization(g, ones)",
    "steps": "t = Tanh(X) g = Mul(t, million) r = Floor(g) h = Sub(g, r) Y = Add(h, X)",
    "a sum that cancels": "p = MatMul(X, w) g = Add(p, million) Y = Sub(g, million)",
    "halves": "h = Cast<to=10>(X) t = Transpose(h) p = MatMul(h, t) s = Softmax(p) c = MatMul(s, h) Y = Cast<to=1>(c)",
    "bfloat16": "h = Cast<to=16>(X) p = MatMul(h, h) s = Softmax(p) c = MatMul(s, h) Y = Cast<to=1>(c)",
    "a sharp softmax": "a = Add(X, thousand) t = Transpose(X) p = MatMul(a, t) s = Softmax(p) Y = MatMul(s, X)",
}


@pytest.mark.parametrize("kind", ROUNDING)
def test_rounding_raises_no_alarm(kind):
    weights = {"w": normal(64, 64), "bytes": random.integers(-128, 128, (64, 64), np.int8), "ones": normal(64)}
    layer = model("(float[64, 64] X) => (float[64, 64] Y)", ROUNDING[kind]).graph.node
    proto = model("(float[64, 64] X0) => (float[64, 64] X4)", "", thousand=1e3, million=1e6, **weights)
    own = {name for node in layer for name in node.output} | {"X"}
    for number in range(4):
        for node in layer:
            proto.graph.node.append(node)
            for names in (proto.graph.node[-1].input, proto.graph.node[-1].output):
                names[:] = [f"X{number + 1}" if x == "Y" else f"{x}{number}" if x in own else x for x in names]
    assert ts.compile(proto, threads=1).checked.startswith("every layer")


def test_values_too_small_for_an_npus_halves_raise_no_alarm():
    body = "small = Mul(x, tiny) p = MatMul(small, w) y = MatMul(p, w)"
    proto = model("(float[32, 32] x) => (float[32, 32] y)", body, tiny=3e-7, w=normal(32, 32))
    assert ts.compile(proto, "npu").checked.startswith("every layer")


def test_a_pixel_within_a_rounding_of_an_edge_raises_no_alarm():
    proto = model("(float[1, 1, 1, 14] x) => (float[] y)", "y = Resize(x, , s)", s=np.float32([1, 1, 1, 19 / 14]))
    assert ts.compile(proto)(np.arange(14, dtype=np.float32).reshape(1, 1, 1, 14))["y"][0, 0, 0, 9] == 7


def test_a_fault_is_found_among_values_that_round_either_way(monkeypatch):
    spoil(monkeypatch, "Floor", lambda y: dataclasses.replace(y, op="round"))
    with pytest.raises(ts.BuildError):
        ts.compile(model("(float[9999] x) => (float[9999] y)", "t = Tanh(x) g = Mul(t, many) y = Floor(g)", many=1e3))


@pytest.mark.parametrize(("ratio", "operands"), [("floats = [1.0, 1.3]", "x, , c"), ("ints = [2, 19]", "x, , , c")])
def test_an_uneven_ratio_excuses_only_the_pixels_at_an_edge(ratio, operands, monkeypatch):
    proto = model("(float[2, 14] x) => (float[2, n] y)", f"c = Constant<value_{ratio}>() y = Resize({operands})")
    ts.compile(proto)
    monkeypatch.setitem(resize._ROUNDINGS, "round_prefer_floor", np.floor)
    with pytest.raises(ts.BuildError, match="the Resize node y is wrong"):
        ts.compile(proto)


def test_a_fault_that_only_left_padding_shows(monkeypatch):
    right, first = attention_pass._combined_mask, np.arange(8) == 0
    monkeypatch.setattr(attention_pass, "_combined_mask", lambda *given: apply("or", right(*given), constant(first)))
    body = "s = MatMul(q, k) h = Where(mask, s, hidden) p = Softmax(h) y = MatMul(p, v)"
    signature = "(float[8, 4] q, float[4, 8] k, float[8, 4] v, bool[1, 8] mask) => (float[8, 4] y)"
    with pytest.raises(ts.BuildError, match="first layer that differs"):
        ts.compile(model(signature, body, hidden=-np.inf), threads=1)


def test_a_causal_row_that_left_padding_blinds_raises_no_alarm():
    signature = "(float[1, 2, 8, 4] x, bool[1, 1, 1, 8] mask) => (float[1, 2, 8, 4] y)"
    proto = model(signature, "y = Attention<is_causal=1>(x, x, x, mask)", 23)
    assert ts.compile(proto, threads=1).checked.startswith("every layer")


def test_the_mean_of_no_integers_raises_no_alarm():
    proto = model("(int32[2, 0] x) => (int32[2, 1] y)", "y = ReduceMean<axes=[1]>(x)")
    assert ts.compile(proto)(np.zeros((2, 0), np.int32))["y"].tolist() == [[0], [0]]


def test_a_threshold_after_a_resize_is_not_taken_for_its_rounding(monkeypatch):
    body = 'wide = Resize<mode="linear">(x, , scales) y = Greater(wide, zero)'
    proto = model("(float[8, 14] x) => (bool[8, 28] y)", body, scales=np.float32([1, 2]), zero=0.0)
    ts.compile(proto)
    spoil(monkeypatch, "Greater", lambda y: apply("not", y))
    with pytest.raises(ts.BuildError, match="the Greater node y is wrong"):
        ts.compile(proto)


@pytest.mark.parametrize(
    ("last", "dtype", "change"),
    [
        ("Greater(wide, level)", "bool", lambda y: apply("not", y)),
        ("Max(wide, level)", "uint8", lambda y: apply("maximum", y, 101)),
        ("Cast<to=1>(wide)", "float", lambda y: apply("add", y, 1)),
    ],
)
def test_a_resize_of_integers_excuses_only_its_own_rounding(last, dtype, change, monkeypatch):
    body = f'wide = Resize<mode="linear">(x, , scales) y = {last}'
    signature = f"(uint8[8, 14] x) => ({dtype}[16, 42] y)"
    proto = model(signature, body, scales=np.float32([2, 3]), level=np.uint8(100))
    assert ts.compile(proto).checked.startswith("every layer")
    spoil(monkeypatch, last.split("(")[0].split("<")[0], change)
    with pytest.raises(ts.BuildError, match="node y is wrong"):
        ts.compile(proto)
