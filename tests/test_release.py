"""What the first release wrote still opens and still serves. Its files are in fixtures/, and are never regenerated."""

import dataclasses
import json
import shutil

import cuda_cases
import numpy as np
import pytest
from folders import FIXTURES
from tvm import te

import tilescout as ts
from tilescout.deploy import Model, host, load
from tilescout.deploy.archive import Archive
from tilescout.logs.store import Store
from tilescout.search.space import Space

# Three trials of every family on every kind of target, from a Xeon held to AVX2, an H100 and the Wormhole model.
LOG = FIXTURES / "log_format_1_families.jsonl"
LINES = [json.loads(line) for line in LOG.read_text().splitlines()]
SEARCHES = sorted({(line["target"]["kind"], line["workload"], line["family"]) for line in LINES})


@pytest.fixture
def released(logs):
    logs.mkdir()
    return shutil.copy(LOG, logs)


def machine(kind):
    if kind != "cpu":
        return ts.target({"cuda": "cuda:sm_90", "npu": "npu:wormhole"}[kind])
    if not (avx2 := ts.target("cpu:avx2", threads=1)).runnable:
        pytest.skip("needs AVX2")
    device = next(line["target"]["device"] for line in LINES if line["target"]["kind"] == "cpu")
    return dataclasses.replace(avx2, device=device, l1_bytes=48 << 10, l2_bytes=2 << 20)


def squares():
    x, k = te.placeholder((16, 32), name="x"), te.reduce_axis((0, 32), name="k")
    return [x, te.compute((16,), lambda i: te.sum(x[i, k] * x[i, k], k), name="squares")]


def test_the_log_opens_whole(released, recwarn):
    read = [(each.workload, each.target, each.family, each.knobs) for each in Store().records()]
    assert read == [(line["workload"], line["target"], line["family"], line["knobs"]) for line in LINES]
    assert not recwarn


@pytest.mark.parametrize(("kind", "text", "family"), [each for each in SEARCHES if "function:" not in each[1]])
def test_each_family_builds_from_its_records(released, kind, text, family):
    work, target = ts.workload(text), machine(kind)
    records = [each for each in Store().records(text) if each.family == family and each.measured_on(target)]
    assert work.key == text
    assert all(Space(work, target, family).exact(family, each.knobs) for each in records)

    # A record that has an NPU's operands in L1 counts only where they are pinned there.
    pinned = records[0].knobs if records[0].placement else None
    kernel = ts.build(work, target, family=family, knobs=pinned, require="tuned")
    assert (kernel.origin, kernel.family) == ("tuned", family)
    assert any(each.knobs.items() <= kernel.knobs.items() for each in records)
    if target.runnable:
        inputs = work.sample_inputs(seed=9)
        growth = 4 if family == "winograd" else 1
        expected = cuda_cases.reference(work, inputs)
        assert (abs(kernel(**inputs).astype(float) - expected) <= growth * work.tolerance(expected)).all()


def test_ascends_records_count_and_are_timed_again_by_todays_model(logs):
    logs.mkdir()
    shutil.copy(FIXTURES / "log_format_1_ascend.jsonl", logs)
    old = list(Store().records())
    work, in_dram = old[0].workload, [each for each in old if not each.placement]
    assert ts.build(work, "npu:ascend910", require="tuned").knobs.items() >= in_dram[0].knobs.items()
    # The description has gained its buffers, so the same programs take a little longer.
    result = ts.tune(work, "npu:ascend910", trials=len(in_dram))
    assert len(result.records) == len(in_dram) and result.best.seconds > in_dram[0].seconds
    assert ts.explain(work, "npu:ascend910").seconds == result.best.seconds
    ts.tune(work, "npu:ascend910", trials=len(in_dram))
    assert len(list(Store().records())) == len(old) + len(in_dram)


def test_a_records_group_has_its_three_parts(released):
    for record in Store().records():
        workload, target, tvm = record.group
        assert (workload, json.loads(target), tvm) == (record.workload, record.target | record.placement, record.tvm)


def test_a_users_function_builds_from_its_records(released):
    kernel = ts.build(squares(), machine("cpu"), require="tuned")
    x = np.arange(16 * 32, dtype="float32").reshape(16, 32) % 5
    np.testing.assert_array_equal(kernel(x), (x * x).sum(axis=1))


def cuda_file(name):
    if host.architecture() != "x86_64":
        pytest.skip("the file was made for x86_64")
    return FIXTURES / name


def require_gpu(architecture):
    try:
        capability = ts.target("cuda").capability
    except ts.TargetError as error:
        pytest.skip(str(error))
    if capability < 80 or (architecture == "sm_90" and capability != 90):
        pytest.skip(f"needs a GPU that runs {architecture}")


@pytest.mark.parametrize(("architecture", "family"), [("sm_80", "mma"), ("sm_90", "wgmma")])
def test_a_cuda_kernel_opens(architecture, family):
    kernel = load(cuda_file(f"kernel-format-1-{architecture}.tsk"))
    assert (kernel.family, kernel.origin, kernel.operands) == (family, "default", ("a",))


def test_a_cuda_model_opens():
    # `load` puts a model on the GPU at once, so without one it is opened as a model that was only compiled here.
    model = Model(Archive.read(cuda_file("model-format-1-sm_80.tsk")), runnable=False)
    assert (list(model.inputs), list(model.outputs)) == (["ids"], ["y"])
    assert [layer["op"] for layer in model.layers] == ["gather", "matmul"]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_a_cuda_kernel_runs(architecture):
    require_gpu(architecture)
    a, b = np.arange(16 * 64).reshape(16, 64) % 5, np.arange(64 * 32).reshape(64, 32) % 7 - 3
    result = load(cuda_file(f"kernel-format-1-{architecture}.tsk"))(a.astype("float16"))
    np.testing.assert_array_equal(result, a @ b + np.arange(32))


@pytest.mark.gpu
def test_a_cuda_model_runs():
    require_gpu("sm_80")
    assert load(cuda_file("model-format-1-sm_80.tsk"))(ids=np.array([3, 1]))["y"].tolist() == [[6, 7, 0], [2, 3, 0]]
