"""Building for a GPU with NVRTC, as on a machine without nvcc."""

import cuda_cases
import onnx_models
import pytest
import tvm
from onnx_models import setup_function as setup_function
from test_cuda_compile import HOPPER, SAMPLES, every_family
from tvm.backend.cuda.codegen.header import header_generator as generate_header

import tilescout as ts
from tilescout.backends.cuda import toolchain
from tilescout.backends.cuda.target import TYPICAL
from tilescout.deploy import load
from tilescout.deploy.archive import Archive
from tilescout.deploy.cuda import launch_plan
from tilescout.logs.store import Store
from tilescout.search.build import choose
from tilescout.search.space import Space

MODELS = {"encoder": 2e-5, "long_tail": 1e-3}


@pytest.fixture(autouse=True)
def _without_nvcc(monkeypatch):
    monkeypatch.setattr(toolchain, "find_tool", lambda name: None)
    if not toolchain.find_compiler():
        pytest.skip("the extra cuda is not installed")


@pytest.fixture
def gpu():
    try:
        return ts.target("cuda")
    except ts.TargetError as error:
        pytest.skip(str(error))


def images(library):
    return launch_plan.unpack(library)[1].split(launch_plan.IMAGE_SEPARATOR)


@pytest.mark.parametrize(("op", "family"), every_family())
def test_every_family_compiles_with_its_figures(op, family):
    artifact = choose(every_family()[op, family], HOPPER, Store(), family=family).artifact
    [cubin] = images(artifact.library)
    assert cubin.startswith(b"\x7fELF")
    assert (artifact.details["spill_bytes"], "serialised" in artifact.details) == (0, False)
    assert 0 < artifact.details["registers"] <= 255


def test_spills_and_errors_are_reported():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
        float held[64];
        _Pragma("unroll") for (int i = 0; i < 64; i++) held[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
    }"""
    compiler = toolchain.find_compiler()
    usage = toolchain.compile_source(compiler, source, HOPPER)[1]["crowded"]
    assert (usage["registers"], usage["spill_bytes"] > 0) == (32, True)
    with pytest.raises(ts.BuildError, match=r"NVRTC.*missing"):
        toolchain.compile_source(compiler, source.replace("= x[i]", "= missing"), HOPPER)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_code_carries_ptx_for_later_gpus(architecture):
    work = ts.workload("matmul:m=8,n=7,k=8,dtype=bfloat16")
    _, ptx = images(choose(work, TYPICAL[architecture], Store()).artifact.library)
    assert f".target {architecture}".encode() in ptx


@pytest.mark.parametrize(("dtype", "header"), [("float16", "cuda_fp16.h"), ("bfloat16", "cuda_bf16.h")])
def test_a_users_schedule_finds_cudas_headers(dtype, header):
    work = ts.workload(f"matmul:m=8,n=32,k=4,dtype={dtype}")
    schedule = tvm.s_tir.Schedule(work.definition().with_attr("global_symbol", "main"))
    for block in ("matmul", "epilogue"):
        rows, columns, *_ = schedule.get_loops(schedule.get_sblock(block))
        schedule.bind(rows, "blockIdx.x")
        schedule.bind(columns, "threadIdx.x")
    source, plan = toolchain.generate(schedule.mod, work, HOPPER)
    assert header in source
    _, usage = toolchain.compile_source(toolchain.find_compiler(), source, HOPPER)
    assert all(usage[launch.kernel]["registers"] for launch in plan.stages["main"])


def test_tvms_other_headers_and_vector_types_compile():
    source = generate_header({"cuda", "fp16", "bf16", "fp8", "int8", "math_constants", "mma"})
    source += 'extern "C" __global__ void copy(half4* x, nv_bfloat164* y) { x[0] = x[1], y[0] = y[1]; }'
    assert toolchain.compile_source(toolchain.find_compiler(), source, HOPPER)[1]["copy"]["registers"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles(name, tmp_path):
    proto, inputs = getattr(onnx_models, name)()
    shapes = {key: array.shape for key, array in inputs.items()}
    ts.compile(proto, TYPICAL["sm_80"], shapes=shapes).export(tmp_path / "model.tsk")
    archive = Archive.read(tmp_path / "model.tsk")
    libraries = {step["library"] for step in archive.content["steps"]}
    assert {len(images(archive.constants[each].tobytes())) for each in libraries} == {2}


@pytest.mark.gpu
@pytest.mark.parametrize("text", SAMPLES)
def test_every_family_is_right_on_the_gpu(gpu, text):
    work = ts.workload(text)
    inputs = work.sample_inputs(seed=3)
    expected = work.reference(inputs)
    for family in Space(work, gpu).families:
        cuda_cases.assert_right(work, ts.build(work, gpu, family=family)(**inputs), expected)


@pytest.mark.gpu
def test_the_ptx_runs_on_a_later_gpu(gpu, tmp_path):
    work = ts.workload("matmul:m=64,n=96,k=128,dtype=float16,bias=1")
    inputs = work.sample_inputs(seed=3)
    ts.build(work, TYPICAL["sm_75"]).export(tmp_path / "layer.tsk")
    cuda_cases.assert_right(work, load(tmp_path / "layer.tsk")(**inputs), cuda_cases.reference(work, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tolerance"), MODELS.items())
def test_a_model_is_right_on_the_gpu(gpu, name, tolerance):
    onnx_models.agrees(*getattr(onnx_models, name)(), tolerance, target=gpu)
