"""Nodes that cannot be compiled, run in ONNX Runtime."""

import json
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx_models import agrees, model, normal, operators, reference

import tilescout as ts
from tilescout.cli.export import export
from tilescout.deploy import load

OPTIONS = {"fallback": "onnxruntime", "threads": 1}


def determinants(batch=4):
    """Three nodes need the fallback. Only the matmul is worth a boundary."""
    body = """a = Det(x) half = Mul(a, factor) square = Reshape(half, shape) b = Det(square) beside = Det(square)
        both = Add(b, beside) row = Unsqueeze(both, one) p = MatMul(row, w) last = Reshape(p, shape) c = Det(last)
        y = Add(c, both)"""
    weights = {"factor": 0.5, "shape": [-1, 2, 2], "one": [1], "w": normal(1, 4)}
    return model(f"(float[{batch}, 4, 3, 3] x) => (float[n] y)", body, **weights)


def test_the_refusal_names_the_option():
    with pytest.raises(ts.ModelError, match=r"(?s)Det.*--fallback onnxruntime"):
        ts.compile(determinants())
    with pytest.raises(ts.ModelError, match="The only fallback"):
        ts.compile(determinants(), fallback="torch")
    with pytest.raises(ts.ModelError, match="ONNX Runtime cannot run it either"):
        ts.compile(model("(float[2] x) => (float[2] y)", "y = Unheard(x)"), **OPTIONS)


def test_regions_are_as_few_as_the_kernels_allow_and_the_file_says_what_it_needs(tmp_path, monkeypatch):
    inputs, path = {"x": normal(4, 4, 3, 3)}, tmp_path / "model.tsk"
    compiled = agrees(determinants(), inputs, **OPTIONS)
    assert (operators(compiled).count("onnxruntime"), operators(compiled).count("matmul")) == (2, 1)
    assert compiled.checked.startswith("every layer")
    compiled.export(path)
    manifest = json.loads(zipfile.ZipFile(path).read("manifest.json"))
    assert (manifest["format"], manifest["content"]["needs"]) == (3, ["onnxruntime"])
    np.testing.assert_array_equal(load(path).session()(**inputs)["y"], compiled(**inputs)["y"])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ts.TargetError, match="pip install onnxruntime"):
        load(path)


def test_values_whose_shapes_depend_on_data_stay_with_onnx_runtime():
    body = """r = Relu(x) where = NonZero(r) floats = Cast<to=1>(where) total = ReduceSum(floats)
        y = Add(total, r) parts = SplitToSequence(r) z = ConcatFromSequence<axis=0>(parts)"""
    proto = model("(float[n, 3] x) => (int64[2, m] where, float[n, 3] y, float[n, 3] z)", body)
    compiled = ts.compile(proto, shapes={"n": "1..6"}, **OPTIONS)
    assert compiled.outputs["where"] == (None, "int64")
    for inputs in ({"x": normal(5, 3)}, {"x": -np.ones((1, 3), np.float32)}):
        actual = compiled(**inputs)
        for name, expected in reference(proto, inputs).items():
            np.testing.assert_allclose(actual[name], expected, 1e-6, strict=True)


def test_a_loop_reads_the_tensors_around_it():
    body = """e = Exp(x)
        looped = Loop(trips, , x) <body = step (int64 i, bool go, float[3] v) => (bool on, float[3] u) {
        on = Identity(go) u = Add(v, e) }> y = Sigmoid(looped)"""
    agrees(model("(float[3] x) => (float[3] y)", body, trips=3), {"x": normal(3)}, **OPTIONS)


def test_explain_shows_each_boundary_and_export_warns(tmp_path, capsys):
    proto = model("(float[20, 150, 150] x) => (float[20] y)", "d = Det(x) y = Relu(d)")
    explained = ts.explain(proto, **OPTIONS)
    moves = [(each["op"], each["bytes"]) for each in explained.facts["layers"] if "bytes" in each and each["seconds"]]
    assert moves == [("to_onnxruntime", 1_800_000), ("from_onnxruntime", 80)]
    assert "It needs ONNX Runtime, for 1 region." in str(explained)
    onnx.save(proto, tmp_path / "model.onnx")
    export(str(tmp_path / "model.onnx"), tmp_path / "model.tsk", check=False, **OPTIONS)
    printed = capsys.readouterr()
    assert "needs ONNX Runtime" in printed.out
    assert "the generic layer region 1 (onnxruntime, 1 Det)" in printed.err
