"""Reading models, their shapes and their weights; exporting, checking and explaining them."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from folders import FIXTURES
from onnx_models import classifier, encoder, model, normal, reference
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.deploy import host, load
from tilescout.exploration.models.check import check_model
from tilescout.exploration.models.explain import explain_model
from tilescout.graph.onnx.input_shapes import input_shapes
from tilescout.graph.onnx.reader import OnnxFile, parse_shape_options


@pytest.fixture
def linear():
    return model("(float[N, 40] x) => (float[N, 30] y)", "y = MatMul(x, w)", w=normal(40, 30))


@pytest.fixture(scope="module")
def lookup():
    return ts.compile(model("(int64[3] ids) => (float[3, 4] y)", "[embed] y = Gather(table, ids)", table=normal(10, 4)))


def test_a_missing_dimension_is_named_with_the_remedy():
    with pytest.raises(ts.ModelError, match=r"no size for N: give --shape N=1, or --shape x=1x3x18x22"):
        ts.compile(classifier()[0])


@pytest.mark.parametrize("options", [["ids=2x16"], ["batch=2", "length=16"], ["mask=2X16", "batch=2"], ["ids=(2, 16)"]])
def test_one_shape_sets_the_dimensions_that_inputs_share(options):
    shapes = input_shapes(OnnxFile.read(encoder()[0]), parse_shape_options(options))
    assert shapes == {"ids": (2, 16), "mask": (2, 16)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["idz=1x8"], "Did you mean ids"),
        (["ids=1x8", "mask=1x9"], "length is given as both 8 and 9"),
        (["ids=8"], r"\(batch, length\) in the model"),
        (["ids=1x-8"], "whole numbers"),
        (["1x8"], "--shape takes"),
        (["ids=2000000x2000000"], "too large"),
    ],
)
def test_a_wrong_shape_is_explained(options, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.compile(encoder()[0], shapes=parse_shape_options(options))


def test_every_unsupported_operator_is_listed_with_its_nodes():
    body = "[first] a = Det(x) [second] b = Det(x) [third] c = my.domain.Magic(a) y = Add(b, c)"
    with pytest.raises(ts.ModelError, match=r"Det: first, second\n  my.domain.Magic: third"):
        ts.compile(model("(float[N, 2, 2] x) => (float[N] y)", body))


def test_a_malformed_node_is_named():
    with pytest.raises(ts.ModelError, match=r"MatMul node bad .* \(2, 3\) and \(2, 3\)"):
        ts.compile(model("(float[2, 3] x) => (float[2, 3] y)", "[bad] y = MatMul(x, x)"))


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:-6], lambda x: b"", lambda x: b"PK\3\4"])
def test_a_truncated_or_foreign_file(linear, tmp_path, damage):
    (tmp_path / "model.onnx").write_bytes(damage(linear.SerializeToString()))
    with pytest.raises(ts.ModelError, match="truncated, or is not an ONNX model"):
        ts.compile(tmp_path / "model.onnx", shapes={"N": 1})


@pytest.fixture
def external(linear, tmp_path):
    """A model with its weights beside it, away from the working folder, and what it should give."""
    (tmp_path / "models").mkdir()
    x = normal(2, 40)
    expected = reference(linear, {"x": x})["y"]
    onnx.save(linear, tmp_path / "models/model.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "models/model.onnx", x, expected


def test_external_weights_are_found_from_any_folder(external, monkeypatch):
    path, x, expected = external
    monkeypatch.chdir(path.parents[1])
    np.testing.assert_allclose(ts.compile("models/model.onnx", shapes={"N": 2})(x)["y"], expected, atol=1e-4)
    assert check_model(path, shapes={"N": 2}).first_divergent is None


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_weights_must_be_inside_the_models_folder(external, way):
    path = external[0]
    outside = path.with_name("weights.bin").rename(path.parents[1] / "weights.bin")
    path.with_name("link.bin").symlink_to(outside)
    proto = onnx.load(path, load_external_data=False)
    location = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ts.ModelError, match="outside the model's folder"):
        ts.compile(path, shapes={"N": 2})


def test_external_weights_that_are_short_or_missing(external):
    path = external[0]
    path.with_name("weights.bin").write_bytes(bytes(100))
    with pytest.raises(ts.ModelError, match="truncated at 100 bytes"):
        ts.compile(path, shapes={"N": 2})
    path.with_name("weights.bin").unlink()
    with pytest.raises(ts.ModelError, match="missing"):
        ts.compile(path, shapes={"N": 2})


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_is_an_error(lookup, index):
    with pytest.raises(ts.OperandError, match=rf"embed got the index {index} at \[1\].*from -10 to 9"):
        lookup(ids=np.array([0, index, 1]))
    y = lookup(ids=np.array([9, -1, -10]))["y"]
    assert (y[0] == y[1]).all()


def test_a_computed_index_is_guarded_too():
    body = "twice = Add(ids, ids) y = GatherElements(x, twice)"
    compiled = ts.compile(model("(float[5] x, int64[2] ids) => (float[2] y)", body))
    x = np.arange(5, dtype=np.float32)
    assert compiled(x, np.array([2, -1]))["y"].tolist() == [4, 3]
    with pytest.raises(ts.OperandError, match="index 6"):
        compiled(x, np.array([0, 3]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "got no ids"),
        ({"idz": np.arange(3)}, "Did you mean ids"),
        ({"ids": np.arange(4)}, r"compiled for \(3,\)"),
        ({"ids": np.ones(3)}, "float64"),
        ({"ids": [1, 2, 3]}, "list"),
    ],
)
def test_a_wrong_input_is_explained(lookup, inputs, message):
    with pytest.raises(ts.OperandError, match=message):
        lookup(**inputs)


def test_results_belong_to_the_caller_even_across_threads(lookup):
    ids = [np.arange(10)[start : start + 6 : 2] for start in range(4)] * 50
    with ThreadPoolExecutor(4) as pool:
        results = [each["y"] for each in pool.map(lookup, ids)]
    for given, result in zip(ids, results, strict=True):
        np.testing.assert_array_equal(result, lookup(given)["y"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_threads_call_can_call(lookup, monkeypatch):
    ids, inside, forked, run = np.arange(3), threading.Event(), threading.Event(), lookup._run
    expected = lookup(ids)["y"]

    def pause_once():
        if not inside.is_set():
            inside.set()
            forked.wait(60)
        run()

    monkeypatch.setattr(lookup, "_run", pause_once)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(lookup(ids)["y"], expected), daemon=True
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lookup, ids)
        inside.wait(60)
        child.start()
        forked.set()
    child.join(30)
    assert child.exitcode == 0


def test_an_exported_model_runs_without_the_compiler(cli, tmp_path):
    proto, inputs = encoder()
    onnx.save(proto, tmp_path / "encoder.onnx")
    assert "no size for batch" in cli("export", "encoder.onnx", status=2).stderr
    assert cli("export", "encoder.onnx", "--shape", "ids=2x21", "--json").json["outputs"]["y"][0] == [2, 21, 70]
    np.savez(tmp_path / "inputs.npz", **inputs)
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "xgboost", "scipy"]))
import numpy as np
from tilescout.deploy import host, load
np.save("y.npy", load("encoder.tsk", threads=1)(**np.load("inputs.npz"))["y"])
assert "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), reference(proto, inputs)["y"], atol=5e-4)


def test_a_damaged_export_is_refused(lookup, tmp_path):
    lookup.export(tmp_path / "model.tsk")
    (tmp_path / "model.tsk").write_bytes((tmp_path / "model.tsk").read_bytes()[:-200])
    with pytest.raises(ts.ArchiveError, match="damaged"):
        load(tmp_path / "model.tsk")


def test_check_compares_channels_last_layers_with_onnx_runtime():
    result = check_model(classifier()[0], shapes={"N": 1})
    assert [each.tensor for each in result.layers] == ["r0", "pooled", "r1", "both", "average", "logits", "y"]
    assert min(each.sqnr for each in result.layers) > 100
    assert "No layer diverges" in str(result)


def test_check_names_the_layer_that_was_quantised_badly(cli, tmp_path):
    weights = {f"w{number}": normal(32, 32, scale=0.2) for number in (1, 2, 3)}
    signature = "(float[8, 32] x0) => (float[8, 32] x3)"
    floats = " ".join(f"x{n} = MatMul(x{n - 1}, w{n})" for n in (1, 2, 3))
    onnx.save(model(signature, floats, **weights), tmp_path / "float.onnx")
    body = " ".join(
        f"""q{n} = QuantizeLinear(x{n - 1}, step, zero) a{n} = DequantizeLinear(q{n}, step, zero)
        b{n} = DequantizeLinear(w{n}, {"wrong" if n == 2 else "right"}) [layer{n}] x{n} = MatMul(a{n}, b{n})"""
        for n in (1, 2, 3)
    )
    rounded = {name: np.rint(value / 0.01).astype(np.int8) for name, value in weights.items()}
    quantised = model(signature, body, step=0.05, zero=np.uint8(128), right=0.01, wrong=0.002, **rounded)
    onnx.save(quantised, tmp_path / "int8.onnx")
    result = cli("check", "int8.onnx", "--against", "float.onnx", "--json", status=1).json
    assert result["first_divergent"]["layer"] == "layer2"
    first = next(each for each in result["layers"] if each["layer"] == "layer1")
    assert first["sqnr"] > 25
    assert first["cosine"] > 0.99


def test_explain_gives_each_layer_and_the_memory(linear):
    facts = (explanation := explain_model(linear, shapes={"N": 16}, threads=1)).to_json()
    assert explanation.facts == facts and explanation.layers == facts["layers"]
    (layer,) = facts["layers"]
    assert (layer["workload"], layer["share"]) == ("matmul:m=16,n=30,k=40,const_b=1", 1)
    assert layer["origin"] in ("default", "transferred")
    assert facts["memory"]["activations"] == 4 * 16 * (40 + 30)
    assert facts["memory"]["peak"] > facts["memory"]["weights"] >= 4 * 40 * 30


def test_format_1_still_opens():
    compiled = load(FIXTURES / f"model-format-1-{host.architecture()}.tsk")
    assert compiled(ids=np.array([3, 1]))["y"].tolist() == [[6, 7, 0], [2, 3, 0]]
