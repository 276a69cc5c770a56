"""Kernels on a real GPU."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cuda_cases
import definitions
import numpy as np
import pytest

import tilescout as ts
from tilescout.deploy import load
from tilescout.deploy.cuda import driver
from tilescout.deploy.cuda.device_arrays import DeviceArray
from tilescout.intrinsics.ptx import transfers
from tilescout.schedules.cuda.common.writer import Call
from tilescout.search.space import Space

try:
    TARGET = ts.target("cuda")
except ts.TargetError:
    TARGET = None
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(TARGET is None, reason="there is no CUDA GPU")]
LAYER = "matmul:m=128,n=192,k=1024,dtype=float16,const_b=1,bias=1"


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


def layer(**options):
    work = ts.workload(LAYER)
    inputs = work.sample_inputs(seed=5)
    kernel = ts.build(work, "cuda", **options).bind(b=inputs["b"], bias=inputs["bias"])
    return work, kernel, inputs["a"], cuda_cases.reference(work, inputs)


@pytest.mark.parametrize("text", cuda_cases.ALL + cuda_cases.LARGE)
def test_every_family_is_right(text):
    work = ts.workload(text)
    space, inputs, large = Space(work, TARGET), work.sample_inputs(seed=3), text in cuda_cases.LARGE
    expected = work.reference(inputs) if large else cuda_cases.reference(work, inputs)
    drawn = [space.sample(family, random.Random(text)) for family in space.families if large]
    for candidate in filter(None, space.defaults() + drawn):
        kernel = ts.build(work, TARGET, family=candidate.family, knobs=candidate.knobs)
        cuda_cases.assert_right(work, kernel(**inputs), expected)


@pytest.mark.parametrize(("text", "inputs", "expected"), list(cuda_cases.hard_inputs()))
def test_hard_inputs_are_exact(text, inputs, expected):
    for family in Space(ts.workload(text), TARGET).families:
        np.testing.assert_array_equal(ts.build(text, "cuda", family=family)(**inputs), expected, family)


def test_later_torch_calls_follow_their_tensors_in_a_new_thread_too(torch):
    work, kernel, a, expected = layer()
    given = torch.from_numpy(a).cuda()
    kernel(torch.zeros_like(given))
    out = torch.empty(work.output.shape, dtype=torch.float16, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(kernel, given, out=out).result() is out
    for result in (out, kernel(given), kernel(given.clone()), kernel(given.T.contiguous().T)):
        cuda_cases.assert_right(work, result.cpu().numpy(), expected)


def test_torch_tensors_are_used_in_place_on_the_current_stream(torch):
    work, kernel, a, expected = layer()
    source = torch.from_numpy(a).cuda()
    given, out = torch.zeros_like(source), torch.zeros(work.output.shape, dtype=torch.float16, device="cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        kernel(given)
        # On any other stream, the kernel would run before its input is there.
        torch.cuda._sleep(100_000_000)
        given.copy_(source)
        before = torch.cuda.memory_allocated()
        assert kernel(given, out=out) is out
        assert torch.cuda.memory_allocated() == before
        assert not stream.query()
    stream.synchronize()
    cuda_cases.assert_right(work, out.cpu().numpy(), expected)


@pytest.mark.parametrize("options", [{}, {"family": "simt", "knobs": {"split": 2}}])
def test_even_the_first_call_can_be_captured_in_a_graph(torch, options):
    work, kernel, a, expected = layer(**options)
    given, graph = torch.zeros(a.shape, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(given)
    graph.replay()
    given.copy_(torch.from_numpy(a))
    graph.replay()
    cuda_cases.assert_right(work, out.cpu().numpy(), expected)


def test_awkward_tensors_give_the_same_result(torch):
    kernel = ts.build("matmul:m=64,n=64,k=64,dtype=bfloat16", "cuda")
    a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    expected = kernel(a, b)
    torch.testing.assert_close(expected, (a.double() @ b.double()).bfloat16())
    shifted = torch.empty(64 * 64 + 1, dtype=a.dtype, device="cuda")[1:].view(64, 64).copy_(a)
    overwritten = a.clone()
    results = [
        kernel(a.T.contiguous().T, b),
        kernel(shifted, b),
        kernel(a.clone().requires_grad_(), b.cpu()),
        kernel(a, b, out=torch.empty_like(a).T),
        kernel(overwritten, b, out=overwritten),
        kernel.bind(b=b)(a),
    ]
    assert all(torch.equal(each, expected) for each in results)
    with pytest.raises(ts.OperandError, match="float32"):
        kernel(a.float(), b)


def test_an_empty_output_may_be_given(torch):
    a, b, out = (torch.empty(shape, device="cuda") for shape in ((3, 4), (4, 0), (3, 0)))
    assert ts.build("matmul:m=3,n=0,k=4", "cuda")(a, b, out=out) is out


def test_other_libraries_stay_on_the_gpu():
    work, kernel, a, expected = layer()
    cuda_cases.assert_right(work, kernel(DeviceArray.from_numpy(a)).numpy(), expected)
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        cuda_cases.assert_right(work, kernel(cupy.asarray(a)).get(), expected)


class Foreign:
    """A tensor of a library that tilescout does not know."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_a_foreign_tensor_that_is_dropped_keeps_its_values(torch):
    work, kernel, a, expected = layer()
    kernel(a)
    side, out = torch.cuda.Stream(), DeviceArray.zeros(work.output.shape, "float16")
    with torch.cuda.stream(side):
        # With a second block in the allocator's cache, nothing below waits for the GPU.
        given, spare = torch.from_numpy(a).cuda(), torch.zeros(a.shape, dtype=torch.float16, device="cuda")
    address = given.data_ptr()
    del spare
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    kernel(Foreign(given), out=out)
    del given
    with torch.cuda.stream(side):
        next_owner = torch.zeros(a.shape, dtype=torch.float16, device="cuda")
    held, give_up = torch.cuda.memory_allocated(), time.monotonic() + 10
    assert not torch.cuda.default_stream().query()
    assert next_owner.data_ptr() != address
    cuda_cases.assert_right(work, out.numpy(), expected)
    while torch.cuda.memory_allocated() >= held:
        assert time.monotonic() < give_up, "it is freed once the kernel has run"
        time.sleep(0.01)


def test_jax_arrays_may_be_temporaries(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    work, kernel, a, expected = layer()
    for result in [kernel(jax.numpy.asarray(a)) for _ in range(20)]:
        cuda_cases.assert_right(work, result.numpy(), expected)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_cupy_operands_are_captured_in_a_graph(non_blocking):
    cupy = pytest.importorskip("cupy")
    work, kernel, a, expected = layer(family="simt", knobs={"split": 2})
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        given, out = cupy.zeros(a.shape, a.dtype), cupy.zeros(work.output.shape, a.dtype)
        stream.begin_capture()
        try:
            kernel(given, out=out)
            new = kernel(given)
        finally:
            graph = stream.end_capture()
        given.set(a)
        graph.launch(stream)
        for result in (out, new):
            cuda_cases.assert_right(work, result.get(), expected)


def test_operands_of_two_libraries_keep_the_order_of_both_streams(torch):
    cupy = pytest.importorskip("cupy")
    kernel, ones = ts.build("matmul:m=64,n=64,k=64", "cuda"), np.ones((64, 64), "f")
    with cupy.cuda.Stream(non_blocking=True) as stream, torch.cuda.stream(torch.cuda.Stream()):
        a, b, out = cupy.asarray(ones), torch.zeros(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
        kernel(a, b, out=out)
        stream.synchronize()
        torch.cuda._sleep(100_000_000)
        b.fill_(1)
        kernel(a, b, out=out)
        assert (out.cpu().numpy() == 64).all()


def test_the_lock_is_named_after_the_gpu(torch):
    assert driver.device(0).uuid == str(torch.cuda.get_device_properties(0).uuid).replace("-", "")


def test_an_sm_80_kernel_runs_on_a_later_gpu(tmp_path):
    if TARGET.capability < 80:
        pytest.skip("this GPU is older")
    work = ts.workload(LAYER)
    inputs = work.sample_inputs(seed=5)
    ts.build(work, "cuda:sm_80").export(tmp_path / "layer.tsk")
    cuda_cases.assert_right(work, load(tmp_path / "layer.tsk")(**inputs), cuda_cases.reference(work, inputs))


def test_an_exported_kernel_loads_without_nvcc_or_the_compiler(tmp_path):
    work, kernel, a, expected = layer()
    kernel.export(tmp_path / "layer.tsk")
    np.save(tmp_path / "a.npy", a)
    script = (
        "import sys; sys.modules['torch'] = sys.modules['tvm'] = None; import numpy as np;"
        "from tilescout.deploy import load; np.save('out.npy', load('layer.tsk')(np.load('a.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PATH": ""}, check=True)
    cuda_cases.assert_right(work, np.load(tmp_path / "out.npy"), expected)


def test_a_schedule_bound_to_threads_runs():
    import tvm

    @ts.register
    class Bound(ts.Family):
        name, op, target = "bound", "matmul", "cuda"

        def knobs(self, work, target):
            return {}

        def schedule(self, work, target, knobs):
            schedule = tvm.s_tir.Schedule(work.definition())
            for block in ("matmul", "epilogue"):
                rows, columns, *_ = schedule.get_loops(schedule.get_sblock(block))
                schedule.bind(rows, "blockIdx.x")
                schedule.bind(columns, "threadIdx.x")
            return schedule

    work, kernel, a, expected = layer(family="bound")
    cuda_cases.assert_right(work, kernel(a), expected)


def test_a_fault_costs_one_trial_and_records_keep_resources():
    @ts.register
    class Faulting(ts.Family):
        name, op, target = "faulting", "matmul", "cuda"

        def knobs(self, work, target):
            return {}

        def priority(self, work, target):
            return 100

        def schedule(self, work, target, knobs):
            call = Call(work)
            writer = call.kernel("misaligned", 1, 32)
            writer.evaluate(transfers.store("global", writer.array("out").address(1), [0, 0, 0, 0]))
            return call.program()

    result = ts.tune("matmul:m=96,n=96,k=96,dtype=float16", "cuda", trials=5)
    assert [(each.family, each.outcome) for each in result.records if not each.ok] == [("faulting", "crash")]
    assert len(result.records) == 5
    assert {"registers", "spill_bytes", "shared_bytes", "occupancy", "card"} <= result.best.details.keys()


def test_explain_profiles_tensor_cores():
    try:
        facts = ts.explain("matmul:m=2048,n=2048,k=2048,dtype=float16", "cuda", family="mma", profile=True).to_json()
    except ts.TargetError as reason:
        if "not found" not in str(reason) and "may not" not in str(reason):
            raise
        pytest.skip(str(reason))
    assert facts["verdict"]["limit"] == "compute"
    assert facts["profile"]["tensor_core_percent"] > 5
    assert {"bank_conflicts", "store_coalescing_percent"} <= facts["profile"].keys()


@pytest.mark.parametrize("hiding", ["mask=1", "causal=1"])
def test_only_a_visible_keys_nan_reaches_the_result(hiding):
    work = ts.workload(f"attention:batch=1,heads=1,q_len=2,kv_len=40,dim=16,dtype=float16,{hiding}")
    inputs = work.sample_inputs()
    if work.mask:
        inputs["mask"][..., 39] = [False, True]
    expected = cuda_cases.reference(work, inputs)
    inputs["k"][..., 39, 0] = expected[..., 1, :] = np.nan
    for family in Space(work, TARGET).families:
        kernel = ts.build(work, TARGET, family=family)
        assert "guard bytes and inputs intact" in kernel.checked
        np.testing.assert_allclose(kernel(**inputs), expected, atol=2e-3, err_msg=family)


@pytest.mark.parametrize("definition", [definitions.two_layers, definitions.embedded])
def test_a_definition_of_several_parts_passes_the_check(definition):
    kernel = ts.build(definition(), "cuda")
    assert "+" in kernel.family and "against the unscheduled definition" in kernel.checked


def test_a_definition_with_several_outputs_is_exported(tmp_path):
    ts.build(definitions.centred(), "cuda").export(tmp_path / "two.tsk")
    definitions.assert_centres(load(tmp_path / "two.tsk"))


def test_a_definition_is_compared_with_a_baseline(torch):
    baseline = ts.baseline(lambda x: (x.sum(1), x - x.mean(1, keepdim=True)))
    found = ts.compare(definitions.centred(), {"torch": baseline}, target="cuda", rounds=1)
    assert list(found.contenders) == ["tilescout", "torch"], found.absent
