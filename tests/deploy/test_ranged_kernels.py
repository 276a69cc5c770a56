"""Calling, saving and tuning a kernel whose sizes are given at call time."""

import json
import zipfile

import numpy as np
import pytest
from folders import FIXTURES

import tilescout as ts
from tilescout.deploy import host, load

LAYER = "matmul:m=2..12,n=24,k=8,const_b=1,residual=1"
WEIGHT = np.arange(8 * 24, dtype=np.float32).reshape(8, 24)


@pytest.fixture(scope="module")
def layer():
    return ts.build(LAYER, threads=1).bind(b=WEIGHT)


def operands(m, rest=None):
    return np.arange(m * 8, dtype=np.float32).reshape(m, 8), np.ones((rest or m, 24), np.float32)


def assert_serves_the_range(kernel):
    for m in [*range(2, 13), 3]:
        a, residual = operands(m)
        np.testing.assert_array_equal(kernel(a, residual), a @ WEIGHT + 1)


def test_one_file_with_one_copy_of_the_weights_serves_the_range(layer, tmp_path):
    layer.export(tmp_path / "layer.tsk")
    with zipfile.ZipFile(tmp_path / "layer.tsk") as file:
        manifest = json.loads(file.read("manifest.json"))
    assert (manifest["format"], len(manifest["constants"])) == (3, 1)
    assert "+" in layer.family
    assert_serves_the_range(load(tmp_path / "layer.tsk"))


@pytest.mark.skipif(host.architecture() != "x86_64", reason="the file was made for x86_64")
def test_a_saved_file_with_a_range_opens():
    assert_serves_the_range(load(FIXTURES / "kernel-ranged-format-3-x86_64.tsk"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (operands(1), r"m is 1, but it was built for m=2\.\.12"),
        (operands(13), r"m is 13, but it was built for m=2\.\.12"),
        (operands(5, rest=6), "disagree on m: it is 5 in a, and 6 in residual"),
        ((np.ones(8, np.float32), operands(2)[1]), r"a has shape \(8,\), but this kernel takes \(m, 8\)"),
        ((np.ones((3, 9), np.float32), operands(3)[1]), r"a has shape \(3, 9\)"),
        (([[1.0]], operands(3)[1]), "a is a list"),
    ],
)
def test_wrong_operands_are_named(layer, given, message):
    with pytest.raises(ts.OperandError, match=message):
        layer(*given)


def test_out_must_have_the_size_of_the_call(layer):
    with pytest.raises(ts.OperandError, match=r"out has shape \(12, 24\)"):
        layer(*operands(5), out=np.empty((12, 24), np.float32))


def test_an_operand_with_a_ranged_axis_cannot_be_bound(layer):
    with pytest.raises(ts.OperandError, match="residual gives m at each call"):
        layer.bind(residual=operands(4)[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmul:m=0..4,n=4,k=4", "is no range"),
        ("matmul:m=9..4,n=4,k=4", "is no range"),
        ("matmul:m=1..,n=4,k=4", "is no range"),
        ("matmul:m=4,n=1..4,k=4", "must be a whole number"),
        ("matmul:m=1..2000000000,n=4,k=4", "too large"),
        ("matmul:batch=1..2,m=4,n=4,k=4,const_b=1", "needs a fixed batch"),
        ("attention:batch=1,heads=1,q_len=1,kv_len=1..64,dim=8,page=8", "needs a fixed kv_len"),
    ],
)
def test_bad_ranges_are_refused(text, message):
    with pytest.raises(ts.WorkloadError, match=message):
        ts.workload(text)


def test_a_range_of_one_size_is_that_size():
    assert ts.workload("matmul:m=4..4,n=4,k=4") == ts.matmul(m=4, n=4, k=4)
    assert ts.workload(" matmul: M = 1 .. 8, n=4, k=4").key == "matmul:m=1..8,n=4,k=4"


@pytest.mark.parametrize(
    "call",
    [
        ts.bench,
        ts.explain,
        ts.explore,
        ts.compare,
        ts.records,
        lambda x: ts.build(x, "npu"),
        lambda x: ts.tune(x, "npu"),
    ],
)
def test_what_takes_one_size_says_so(call):
    with pytest.raises(ts.WorkloadError, match=r"takes one size.*Give a size in it: matmul:m=12,"):
        call(LAYER)


def test_one_job_tunes_the_range_and_the_log_decides_each_band(tmp_path, monkeypatch):
    text, settings = "matmul:m=5..32,n=32,k=16,const_b=1", {"threads": 1, "logs": tmp_path}
    with pytest.raises(ts.TuningError, match=r'tilescout tune "matmul:m=5\.\.32'):
        ts.build(text, require="tuned", **settings)
    result = ts.tune(text, trials=2, strategy="random", **settings)
    assert [each.workload.m for each in result.samples] == [8, 32]
    kernel = ts.build(text, require="tuned", **settings)
    wanted = {
        f"{band}.{name}": value
        for band, each in zip(("5..8", "9..32"), result.samples, strict=True)
        for name, value in each.best.knobs.items()
    }
    assert (kernel.origin, kernel.knobs) == ("tuned", wanted)

    # A wider range, whose time runs out before its new sample.
    monkeypatch.setattr("tilescout.search.job.Job.run", lambda job: None)
    with pytest.warns(UserWarning, match="ran out before 1 of 3 sizes"):
        result = ts.tune(text.replace("5..32", "5..128"), trials=2, seconds=1, **settings)
    assert [each.workload.m for each in result.samples] == [8, 32]
