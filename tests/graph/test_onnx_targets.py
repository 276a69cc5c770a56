"""Models on a GPU, on an NPU, and on another CPU."""

import numpy as np
import onnx_models
import pytest
from onnx_models import agrees, encoder
from onnx_models import setup_function as setup_function

import tilescout as ts
from tilescout.backends.cuda.toolchain import find_tool
from tilescout.deploy import load
from tilescout.exploration.models.explain import explain_model
from tilescout.graph.tasks import model_tasks


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["encoder", "classifier", "dynamically_quantised", "long_tail", "upsampler"])
def test_a_model_runs_on_the_gpu(name, tmp_path):
    try:
        ts.target("cuda")
    except ts.TargetError as error:
        pytest.skip(str(error))
    proto, inputs = getattr(onnx_models, name)()
    compiled = agrees(proto, inputs, {"long_tail": 1e-3, "upsampler": 5e-3}.get(name, 2e-5), target="cuda")
    compiled.export(tmp_path / "model.tsk")
    np.testing.assert_equal(load(tmp_path / "model.tsk")(**inputs), compiled(**inputs))


@pytest.mark.skipif(find_tool("nvcc") is None, reason="needs nvcc")
def test_a_model_compiles_for_a_gpu_that_is_not_here(tmp_path):
    if ts.target("cuda:sm_80").runnable:
        pytest.skip("this machine has that GPU")
    proto, inputs = onnx_models.dynamically_quantised()
    compiled = ts.compile(proto, "cuda:sm_80")
    assert {"extremes", "quantise", "matmul"} <= {*onnx_models.operators(compiled)}
    compiled.export(tmp_path / "model.tsk")
    with pytest.raises(ts.TargetError, match="Export it, and run it there"):
        compiled(**inputs)


def test_an_older_instruction_set_gives_the_same_values():
    if not ts.target("cpu:sse2").runnable:
        pytest.skip("needs x86")
    agrees(*onnx_models.dynamically_quantised(), target="cpu:sse2")


def test_an_npu_takes_the_kernels_in_its_own_type():
    compiled = agrees(*encoder(), 1e-2, target="npu")
    assert {work.dtype for work in onnx_models.workloads(compiled)} == {"float16"}


def test_what_an_npu_cannot_multiply_stays_on_the_cpu_with_the_reason():
    proto = onnx_models.model("(float[8, 8] x) => (float[8, 8] y)", "y = MatMul(x, x)")
    assert model_tasks(proto, "npu:gemmini", []).workloads == {}
    (region,) = explain_model(proto, "npu:gemmini").to_json()["regions"]
    assert region["device"] == "cpu"
    assert "int8" in region["reason"]
