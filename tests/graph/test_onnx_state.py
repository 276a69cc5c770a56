"""Models that keep outputs as their next inputs, against ONNX Runtime with those passed by hand."""

import itertools
import json
import runpy
import zipfile

import numpy as np
import onnx
import pytest
from folders import FIXTURES, ROOT
from onnx_models import decoder, model, normal, operators, random, reference, workloads
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.deploy import host, load
from tilescout.graph.onnx.reader import OnnxFile
from tilescout.graph.onnx.state import state_names

SHAPES = {"batch": "1..2", "length": "1..8", "past": "1..23", "total": "1..20"}


class Twin:
    """A session, and the reference with the same tokens."""

    def __init__(self, proto, session, batch, tolerance=2e-5):
        self.proto, self.session, self.tolerance = proto, session, tolerance
        dtype = session.outputs["logits"][1]
        self.caches = {f"past_{x}": np.zeros((batch, 2, 0, 16), dtype) for x in "kv"}

    def inputs(self, length):
        batch, _, past, _ = self.caches["past_k"].shape
        mask = np.ones((batch, past + length), bool)
        mask[-1, 1:2] = False
        return {"ids": random.integers(0, 50, (batch, length)), "mask": mask}

    def step(self, length):
        expected = reference(self.proto, (inputs := self.inputs(length)) | self.caches)
        self.caches = {f"past_{x}": expected[f"present_{x}"] for x in "kv"}
        (actual,) = self.session(**inputs).values()
        np.testing.assert_allclose(actual, expected["logits"], 0, self.tolerance * np.abs(expected["logits"]).max())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    proto, folder = decoder(), tmp_path_factory.mktemp("llama")
    ts.compile(proto, shapes=SHAPES, state="auto", logs=folder).export(folder / "llama.tsk")
    return proto, load(folder / "llama.tsk"), folder / "llama.tsk"


def test_prefill_and_decode_are_one_file(llama):
    proto, compiled, _ = llama
    assert (list(compiled.inputs), list(compiled.outputs)) == (["ids", "mask"], ["logits"])
    assert "every layer" in compiled.checked
    first, second = Twin(proto, compiled.session(), 2), Twin(proto, compiled.session(threads=1), 1)
    for length in (5, 1, 1, 8, 1):
        first.step(length)
        second.step(9 - length if length > 1 else 1)


def test_the_cache_is_not_copied_and_weights_are_read_once(llama):
    _, compiled, path = llama
    merged, attention, logits = workloads(compiled)
    assert "concat" not in operators(compiled)
    assert operators(compiled).count("multiply+add") == 2
    assert (merged.n, attention.heads, attention.kv_heads, attention.lengths, logits.n) == (128, 4, 2, True, 50)
    constants = json.loads(zipfile.ZipFile(path).read("manifest.json"))["constants"]
    assert sum(np.prod(each["shape"]) >= 50 * 64 and each["dtype"] == "float32" for each in constants) == 2


def test_a_call_that_fails_loses_nothing(llama):
    twin = Twin(llama[0], llama[1].session(), 2)
    twin.step(8)
    twin.step(8)
    wrong = {
        "total, which is .* to be from 1 to 20, but length is 5, past is 16. The state is as it was": twin.inputs(5),
        "index 50": twin.inputs(2) | {"ids": np.full((2, 2), 50)},
        "batch is 2 in the state, but 1 in ids. Call reset": {name: x[:1] for name, x in twin.inputs(1).items()},
        r"mask has shape \(2, 1\).* in this call is \(2, 17\)": twin.inputs(1) | {"mask": np.ones((2, 1), bool)},
        "past_k is state": twin.inputs(1) | twin.caches,
    }
    for message, inputs in wrong.items():
        with pytest.raises(ts.OperandError, match=message):
            twin.session(**inputs)
    twin.step(4)


def test_reset_hides_what_the_buffers_hold(llama):
    twin = Twin(llama[0], session := llama[1].session(), 2)
    twin.step(8)
    session.reset()
    for name in session._plan.own_buffers:
        session._executor._memories[name][:] = 255
    twin = Twin(llama[0], session, 1)
    for length in (3, 1, 7):
        twin.step(length)


def test_state_that_does_not_grow(cli, tmp_path):
    """`older` takes what `h` was, so the order of the updates matters."""
    body = "s = Add(x, h) t = Tanh(s) hn = Sub(t, older) y = Neg(hn) kept = Identity(h)"
    proto = model("(float[3] x, float[3] h, float[3] older) => (float[3] y, float[3] hn, float[3] kept)", body)
    onnx.save(proto, tmp_path / "rnn.onnx")
    cli("export", "rnn.onnx", "--state", "hn=h", "--state", "kept=older")
    assert json.loads(zipfile.ZipFile(tmp_path / "rnn.tsk").read("manifest.json"))["format"] == 3
    compiled = load(tmp_path / "rnn.tsk")
    for _ in range(2):
        h = older = np.zeros(3, np.float32)
        for x in normal(4, 3):
            h, older = np.tanh(x + h) - older, h
            np.testing.assert_allclose(compiled(x)["y"], -h, atol=1e-5)
        compiled.reset()


def test_check_takes_state(cli, tmp_path):
    body = "new = Tanh(x) present = Concat<axis=0>(past, new) y = ReduceSum(present)"
    onnx.save(model("(float[n] x, float[p] past) => (float[1] y, float[q] present)", body), tmp_path / "sum.onnx")
    shown = cli("check", "sum.onnx", "--state", "auto", "--shape", "n=1..5", "--shape", "p=0..9", "--json")
    assert {"new", "y"} <= {each["tensor"] for each in shown.json["layers"]}


def test_a_sliding_window_is_copied():
    body = "all = Concat<axis=0>(past, x) y = ReduceSum(all) present = Slice(all, back, end)"
    proto = model("(float[n] x, float[p] past) => (float[1] y, float[q] present)", body, back=[-4], end=[99])
    compiled, seen = ts.compile(proto, shapes={"n": "1..3", "p": "0..4"}, state="auto"), []
    for length in (2, 1, 3, 1, 2):
        seen = [*seen[-4:], *(x := normal(length))]
        np.testing.assert_allclose(compiled(x)["y"], [sum(seen)], atol=1e-5)


def test_copied_state_may_outgrow_its_range_once():
    body = "older = Neg(past) present = Concat<axis=0>(older, x) y = ReduceSum(present)"
    proto = model("(float[n] x, float[p] past) => (float[1] y, float[q] present)", body)
    compiled = ts.compile(proto, shapes={"n": "1..64", "p": "0..2"}, state="auto", check=False)
    assert [compiled(np.ones(length, np.float32))["y"] for length in (2, 64)] == [2, 62]
    with pytest.raises(ts.OperandError, match=r"p is 66 in the state, but this model was compiled for 0\.\.2"):
        compiled(np.ones(1, np.float32))


def test_format_3_still_opens():
    """y is the sum of everything that it has been given."""
    if host.architecture() != "x86_64":
        pytest.skip("the file was made for x86_64")
    session = load(FIXTURES / "model-format-3-x86_64.tsk").session()
    assert [session(np.float32(x))["y"].item() for x in ([1, 2], [3], [4, 5, 6])] == [3, 6, 21]
    with pytest.raises(ts.OperandError, match="p is 6 in the state"):
        session(np.float32([1]))


def test_the_example_generates_the_references_tokens():
    generate = runpy.run_path(str(ROOT / "examples/generate_text.py"))["generate"]
    body = """present = Concat<axis=1>(past, input_ids) total = ReduceSum(present, one)
        token = Mod(total, seven) logits = OneHot(token, seven, hot)"""
    signature = "(int64[1, n] input_ids, int64[1, p] past) => (float[1, 1, 7] logits, int64[1, t] present)"
    proto = model(signature, body, one=[1], seven=7, hot=np.float32([0, 1]))
    compiled, tokens = ts.compile(proto, shapes={"n": "1..2", "p": "0..20"}, state="auto"), [3, 1, 4, 1, 6]
    for token in itertools.islice(generate(compiled, tokens), 6):
        assert token == sum(tokens) % 7
        tokens.append(token)


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("present.11.key", "past_key_values.11.key"),
        ("present.0.decoder.value", "past_key_values.0.decoder.value"),
        ("present.0.key", "past.0.key"),
        ("present_key_3", "past_key_3"),
        ("present_0", "past_0"),
        ("new_state", "state"),
        ("state_out", "state_in"),
        ("hn", "h0"),
    ],
)
def test_the_usual_names(output, name):
    proto = model("(float[1] input, float[1] a) => (float[1] output, float[1] b)", "output = Neg(a)")
    proto.graph.input[1].name, proto.graph.output[1].name = name, output
    assert state_names(OnnxFile.read(proto), "auto") == {output: name}


@pytest.mark.parametrize(
    ("state", "shapes", "message"),
    [
        ({"present_q": "past_k"}, {}, "no output present_q to keep as state"),
        ({"past_k": "present_k"}, {}, "no output past_k"),
        ({"present_k": "past_k", "present_v": "past_k"}, {}, "past_k is given as the state of two outputs"),
        ({"logits": "past_k"}, {}, "logits is .* cannot be kept as the input past_k"),
        ("auto", {"past": 4}, "If it grows, give that dimension a range"),
        ("yes", {}, 'state is "auto", or a dict'),
    ],
)
def test_state_that_cannot_be_kept(state, shapes, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.compile(decoder(), shapes=SHAPES | shapes, state=state)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-3), (np.float16, 2e-2)])
def test_decoding_on_a_gpu(dtype, tolerance):
    try:
        target = ts.target("cuda")
    except ts.TargetError as error:
        pytest.skip(str(error))
    compiled = ts.compile(proto := decoder(dtype), target, shapes=SHAPES, state="auto")
    # Sizes that come again run as a graph.
    for _ in range(3):
        compiled.reset()
        twins = Twin(proto, compiled, 2, tolerance), Twin(proto, compiled.session(), 1, tolerance)
        for length in (5, 1, 1, 8, 1):
            for twin in twins:
                twin.step(length)
