"""A kind of target is a backend, its schedules and one line in the registry."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from onnx_models import model

import tilescout as ts
from tilescout.backends import BACKENDS
from tilescout.deploy import load

WORK = "matmul:m=4,n=6,k=8"


@pytest.fixture
def toy():
    BACKENDS["toy"] = importlib.import_module("toy_backend").ToyBackend()
    yield "toy"
    del BACKENDS["toy"]


def test_a_new_backend_tunes_builds_and_explains(toy, tmp_path):
    assert ts.list_targets()[-1] == {"name": "toy", "status": "modelled", "hertz": 1e6}
    assert ts.build(WORK, toy).origin == "default"

    result = ts.tune(WORK, toy)
    assert sorted((each.knobs["unroll"], each.seconds) for each in result.records) == [
        (1, 192e-6),
        (2, 96e-6),
        (4, 48e-6),
    ]

    kernel = ts.build(WORK, toy, require="tuned")
    assert kernel.knobs == {"unroll": 4}
    kernel.export(tmp_path / "toy.tsk")
    a, b = np.arange(32, dtype="f").reshape(4, 8), np.arange(48, dtype="f").reshape(8, 6)
    np.testing.assert_array_equal(load(tmp_path / "toy.tsk")(a, b), a @ b)

    explanation = ts.explain(WORK, toy)
    assert (explanation.origin, explanation.trials) == ("tuned", 3)
    assert "It takes 48 cycles." in repr(explanation)
    with pytest.raises(ts.TargetError, match="profile"):
        ts.explain(WORK, toy, profile=True)


def test_a_new_backend_takes_a_models_kernels_and_its_host_the_rest(toy, tmp_path):
    source = model("(float[4, 4] x) => (float[4, 4] y)", "product = MatMul(x, x) y = Softmax(product)")
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    compiled = ts.compile(tmp_path / "model.onnx", toy)
    assert [layer["schedule"].startswith("unrolled") for layer in compiled.layers] == [True, False]
    x = np.arange(16, dtype="f").reshape(4, 4) / 16
    np.testing.assert_allclose(compiled(x)["y"], np.exp(x @ x) / np.exp(x @ x).sum(1, keepdims=True), rtol=1e-5)
    explanation = ts.explain(tmp_path / "model.onnx", toy)
    assert "unrolled" in repr(explanation)
    assert [layer["op"] for layer in explanation.to_json()["layers"]] == ["matmul", "softmax"]


def test_tuning_starts_and_kernels_are_timed_without_the_compiler():
    script = """
import sys
import tilescout.exploration.tune, tilescout.measure.jobs
from tilescout.backends import BACKENDS

for backend in BACKENDS.values():
    backend.names(), backend.runner_class()
assert not {"tvm", "xgboost", "tilescout.schedules"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
