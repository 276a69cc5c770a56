"""Models whose sizes are read at call time, against ONNX Runtime at each size."""

import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import classifier, dynamically_quantised, encoder, model, normal, random, reference, workloads
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.deploy import load
from tilescout.graph.onnx.reader import OnnxFile
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.graph.tasks import model_tasks

RANGES = {"batch": "1..3", "length": "1..40"}
SIGNATURE = "(float[batch, length, 6] x) => (float[a, b, c] y)"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "back": [-1], "back3": [-3], "end": [2**63 - 1], "front": [-(2**63)]}
NUMBERS |= {"first": 0, "step": 1, "pads": [0, 2, 0, 0, 1, 0], "tiles": [1, 2, 1]}
# Each takes {x} of three axes to {y} of three, with the shape arithmetic that exporters write. {t} starts other names.
STEPS = (
    "{y} = Transpose<perm=[1, 0, 2]>({x})",
    "{y} = Transpose<perm=[0, 2, 1]>({x})",
    "{y} = Slice({x}, zero, two, one)",
    "{y} = Slice({x}, back3, end, one)",
    "{y} = Slice({x}, zero, end, one, two)",
    "{y} = Slice({x}, back, front, one, back)",
    "{y} = Concat<axis=1>({x}, {x})",
    "{y} = Pad({x}, pads)",
    "{y} = Tile({x}, tiles)",
    "{y} = Softmax<axis=1>({x})",
    "{t}m = ReduceMean({x}, one) {y} = Sub({x}, {t}m)",
    "{t}m = ReduceMax({x}, zero) {t}s = Shape({x}) {t}e = Expand({t}m, {t}s) {y} = Add({t}e, {x})",
    "{t}s = Shape<end=1>({x}) {t}c = Concat<axis=0>(one, {t}s, back) {y} = Reshape({x}, {t}c)",
    "{t}s = Shape({x}) {t}n = Gather({t}s, step) {t}r = Range(first, {t}n, step) {t}f = Cast<to=1>({t}r) "
    "{t}u = Unsqueeze({t}f, one) {y} = Add({x}, {t}u)",
    "{t}n = Size({x}) {t}f = Cast<to=1>({t}n) {t}r = Sqrt({t}f) {y} = Div({x}, {t}r)",
    "{t}s = Shape({x}) {t}c = ConstantOfShape<value=float[1] {{2}}>({t}s) {t}l = Trilu({t}c) {y} = Mul({x}, {t}l)",
    "{t}g = Gather<axis=1>({x}, back) {y} = Mul({x}, {t}g)",
    "{y} = CumSum({x}, step)",
    "{t}i = ArgMax<axis=1>({x}) {t}g = GatherElements<axis=1>({x}, {t}i) {y} = Sub({x}, {t}g)",
    "{t}i = ArgMin<axis=1>({x}) {t}m = ReduceMax({x}, one) {y} = ScatterElements<axis=1>({x}, {t}i, {t}m)",
    "{t}c = Concat<axis=1>({x}, {x}) {t}a, {t}b = Split<axis=1, num_outputs=2>({t}c) {y} = Add({t}a, {t}b)",
    "{y} = LogSoftmax<axis=0>({x})",
    "{t}t = Transpose<perm=[0, 2, 1]>({x}) {t}h = Tanh({t}t) {y} = MatMul({x}, {t}h)",
)


def assert_agrees(compiled, proto, inputs, tolerance=2e-5):
    actual = compiled(**inputs)
    for name, expected in reference(proto, inputs).items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name
        np.testing.assert_allclose(actual[name], expected, 0, tolerance * max(1, np.abs(expected).max(initial=0)))


def sentences(batch, length):
    mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    return {"ids": random.integers(0, 50, (batch, length)), "mask": mask.astype(np.int64)}


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.sampled_from(STEPS), min_size=2, max_size=4, unique=True),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 40)), min_size=3, max_size=3),
)
def test_chains_of_shape_arithmetic(steps, calls):
    names = ["x", *(f"x{number}" for number in range(len(steps) - 1)), "y"]
    body = " ".join(step.format(x=names[n], y=names[n + 1], t=f"t{n}") for n, step in enumerate(steps))
    proto = model(SIGNATURE, body, 18, **NUMBERS)
    compiled = ts.compile(proto, shapes=RANGES, threads=1, check=False)
    for batch, length in calls:
        assert_agrees(compiled, proto, {"x": normal(batch, length, 6)})


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    proto, folder = encoder()[0], tmp_path_factory.mktemp("bert")
    ts.compile(proto, shapes=RANGES, logs=folder).export(folder / "bert.tsk")
    return proto, load(folder / "bert.tsk"), folder / "bert.tsk"


def test_one_file_serves_the_whole_range(bert):
    proto, compiled, path = bert
    assert compiled.ranges == {"batch": (1, 3), "length": (1, 40)}
    assert compiled.outputs == {"y": (("batch", "length", 70), "float32")}
    assert "every layer" in compiled.checked
    assert "3 sizes" in compiled.checked
    for shape in ((3, 40), (1, 1), (2, 17), (3, 1), (1, 37), (2, 17)):
        assert_agrees(compiled, proto, sentences(*shape))
    manifest = json.loads(zipfile.ZipFile(path).read("manifest.json"))
    stored = sum(4 * np.prod(each["shape"]) for each in manifest["constants"] if each["dtype"] == "float32")
    assert manifest["format"] == 3
    assert stored < 1.2 * sum(len(each.raw_data) for each in proto.graph.initializer)


def test_a_range_gets_the_fusions_of_a_fixed_size():
    def layers(shapes):
        graph = optimised_graph(OnnxFile.read(encoder()[0]), shapes, ts.target("cpu"), None)
        works = [each["work"].largest for each in graph.computed()]
        return [each if each.op in ("matmul", "attention", "layer_norm") else each.label for each in works]

    assert layers(RANGES) == layers({"batch": 3, "length": 40})


def test_tuning_a_model_serves_its_range():
    proto, shapes = model("(float[n, 8] x) => (float[n, 8] y)", "y = MatMul(x, w)", w=normal(8, 8)), {"n": "1..2"}
    result = ts.tune(proto, shapes=shapes, trials=1, threads=1)
    assert [each.workload.m for each in result.samples] == [1, 2]
    compiled = ts.compile(proto, shapes=shapes, threads=1, require="tuned", check=False)
    assert_agrees(compiled, proto, {"x": normal(2, 8)})


def test_attention_over_fewer_keys_than_a_block():
    signature = "(float[1, 2, n, 8] q) => (float[1, 2, n, 8] y)"
    proto = model(signature, "k = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, q)")
    assert_agrees(ts.compile(proto, shapes={"n": "3..6"}, threads=1, check=False), proto, {"q": normal(1, 2, 5, 8)})


def test_equal_layers_are_one_ranged_workload():
    counts = {str(work): runs for work, runs in model_tasks(encoder()[0], "cpu", ["ids=1..3x1..40"]).workloads.items()}
    assert counts["matmul:m=1..120,n=48,k=48,const_b=1,bias=1"] == 3


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ((1, 41), (1, 41), "length is 41 in ids, but this model was compiled for 1..40. Split"),
        ((0, 4), (0, 4), "batch is 0 in ids, but this model was compiled for 1..3. Compile"),
        ((2, 4), (2, 5), "length is 4 in ids, but 5 in mask"),
        ((4,), (1, 4), r"ids has shape \(4,\), but this model was compiled for \(batch, length\)"),
    ],
)
def test_sizes_that_do_not_fit(bert, ids, mask, message):
    with pytest.raises(ts.OperandError, match=message):
        bert[1](ids=np.zeros(ids, np.int64), mask=np.ones(mask, np.int64))


def test_a_batch_of_images():
    proto = classifier()[0]
    compiled = ts.compile(proto, shapes={"x": "1..3x3x18x22"}, threads=1, check=False)
    for images in (3, 1):
        assert_agrees(compiled, proto, {"x": normal(images, 3, 18, 22)})


def test_dynamic_quantisation_sees_only_the_rows_of_the_call():
    proto, inputs = dynamically_quantised()
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "length"
    compiled = ts.compile(proto, shapes={"length": "9..33"}, threads=1, check=False)
    assert_agrees(compiled, proto, {"x": inputs["x"] * 100})
    assert_agrees(compiled, proto, {"x": inputs["x"][:, :11]})


def test_sizes_that_must_be_equal_are_checked_at_each_call():
    proto = model(
        "(float[a] x, float[b] z, float[c] w) => (float[c] y, int64[1] n)",
        "j = Concat<axis=0>(x, z) y = Add(j, w) n = Shape(y)",
    )
    compiled = ts.compile(proto, shapes={"a": "0..8", "b": "1..8", "c": "1..10"})
    assert_agrees(compiled, proto, {"x": normal(0), "z": normal(3), "w": normal(3)})
    with pytest.raises(ts.OperandError, match=r"w has shape \(1,\).*\(a\+b\), which in this call is \(5\)"):
        compiled(normal(2), normal(3), normal(1))
    with pytest.raises(ts.OperandError, match=r"needs c, which is a\+b, to be from 1 to 10, but a is 6, b is 5"):
        compiled(normal(6), normal(5), normal(11))


@pytest.mark.parametrize("name", ["a + b", "a + 1"])
def test_a_dimension_that_is_named_by_a_formula_needs_no_size(name):
    proto = model("(float[a] x, float[b] z, float[c] w) => (float[d] y)", "j = Concat<axis=0>(x, z) y = Add(j, w)")
    proto.graph.input[2].type.tensor_type.shape.dim[0].dim_param = name
    graph = optimised_graph(OnnxFile.read(proto), {"a": "0..8", "b": "1..8"}, ts.target("cpu"), None)
    assert list(map(str, graph.inputs["w"].shape)) == ["a+b"]


def test_indices_that_follow_from_the_sizes_are_checked_before_the_call():
    body = "n = Size(x) places = Range(first, n, step) y = Gather(w, places)"
    proto = model("(float[a] x, float[b] w) => (float[a] y)", body, first=0, step=1)
    compiled = ts.compile(proto, shapes={"a": "1..8", "b": "1..8"})
    assert_agrees(compiled, proto, {"x": normal(3), "w": normal(5)})
    with pytest.raises(ts.OperandError, match="needs a to be at most b for the node y, but a is 4, b is 3"):
        compiled(normal(4), normal(3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Squeeze(x)", "Squeeze node y .* depends on whether a size is 1. Give batch or length one size"),
        ("y = Add(x, table)", "Add node y .* length and 32 to be equal"),
        ("n = Shape<start=1, end=2>(x) t = Slice(table, zero, n) y = Add(x, t)", r"Add node y .*min\(length, 32\)"),
        ('y = Pad<mode="reflect">(x, pads)', "Pad node y .* cannot take a size that is read at call time"),
        ('y = Einsum<equation="abc->bac">(x)', "Einsum node y .* only fixed sizes"),
        ("t = Transpose<perm=[0, 2, 1]>(x) y = MaxPool<kernel_shape=[1]>(t)", "MaxPool node y .* not their size"),
    ],
)
def test_what_cannot_take_a_range_is_refused_by_name(body, message):
    file = OnnxFile.read(model(SIGNATURE, body, 18, table=normal(32, 6), **NUMBERS))
    with pytest.raises(ts.ModelError, match=message):
        optimised_graph(file, RANGES, ts.target("cpu"), None)


@pytest.mark.parametrize("text", ["5..1", "1..", "..4", "1...4", "-1..4", "1..99999999999"])
def test_a_malformed_range(text):
    with pytest.raises(ts.ModelError, match=r"rising ranges, as in 1\.\.512"):
        ts.compile(encoder()[0], shapes={"batch": 1, "length": text})


def test_a_pair_of_sizes_is_not_a_range():
    with pytest.raises(ts.ModelError, match="length takes one size, or a range as text"):
        ts.compile(encoder()[0], shapes={"batch": 1, "length": (1, 40)})


def test_a_dimension_that_is_left_out_beside_a_range_is_offered_one():
    with pytest.raises(ts.ModelError, match=r"no size for length: give --shape length=1\.\.512"):
        ts.compile(encoder()[0], shapes={"batch": "1..3"})


def test_an_npu_needs_fixed_sizes():
    with pytest.raises(ts.ModelError, match=r"needs fixed shapes\. Give batch and length one size"):
        ts.compile(encoder()[0], "npu:wormhole", shapes=RANGES)


def test_a_softcap_that_is_spelt_out_joins_its_attention():
    body = """turned = Transpose<perm=[0, 1, 3, 2]>(k) s0 = MatMul(q, turned) s1 = Mul(s0, scale) s2 = Div(s1, cap)
        s3 = Tanh(s2) s4 = Mul(s3, cap) s5 = Add(s4, bias) p = Softmax(s5) y = MatMul(p, v)"""
    heads = ", ".join(f"float[1, 2, n, 16] {name}" for name in "qkv")
    proto = model(f"({heads}, float[n] bias) => (float[1, 2, n, 16] y)", body, scale=0.7, cap=1.5)
    compiled = ts.compile(proto, shapes={"n": "5..7"}, threads=1, check=False)
    assert [(work.op, work.softcap) for work in workloads(compiled)] == [("attention", 1.5)]
    assert_agrees(compiled, proto, {name: normal(1, 2, 7, 16) for name in "qkv"} | {"bias": normal(7)})


def test_an_einsum_of_two_tensors_takes_ranges():
    cases = {
        "bnd,de->enb": ("x", "w"),
        "...d, ed": ("x", "w"),
        "...nd,...md->...mn": ("x", "single"),
        "bnd,bnd->": ("x", "x"),
        "bnd,ed->dneb": ("x", "w"),
    }
    body = " ".join(f'y{n} = Einsum<equation="{text}">({a}, {b})' for n, (text, (a, b)) in enumerate(cases.items()))
    outputs = "float[a, b, c] y0, float[d, e, f] y1, float[g, h, i] y2, float y3, float[j, k, l, m] y4"
    constants = {"w": normal(6, 6), "single": normal(1, 5, 6)}
    proto = model(f"(float[batch, length, 6] x) => ({outputs})", body, **constants)
    compiled = ts.compile(proto, shapes={"batch": 2, "length": "5..7"}, threads=1, check=False)
    values = constants | {"x": normal(2, 7, 6)}
    for actual, (text, names) in zip(compiled(values["x"]).values(), cases.items(), strict=True):
        np.testing.assert_allclose(actual, np.einsum(text, *map(values.get, names)), atol=1e-4, strict=True)
