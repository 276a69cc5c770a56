"""Sweeps over an NPU's description, and comparisons between NPUs."""

import re

import numpy as np
import pytest
from onnx_models import model, normal

import tilescout as ts
from tilescout.exploration import sweep_targets

WORK = "matmul:m=256,n=256,k=512,dtype=float16"
OTHER = "rms_norm:rows=64,columns=256,dtype=float16"
AXES = {"dram.gb_per_s": np.array([8, 64]), "grid.rows": range(1, 3)}
COSTS = ("seconds", "energy_joules", "area_mm2")


def perceptron():
    body = "a = MatMul(x, w) b = Relu(a) y = MatMul(b, w)"
    return model("(float[N, 128] x) => (float[N, 128] y)", body, w=normal(128, 128))


def test_each_point_is_searched_on_its_own_chip():
    sweep = ts.sweep_targets(WORK, "npu", AXES | {"l1.bytes": [2**16, 2**21]})
    frame = sweep.to_pandas()
    assert list(frame["dram.gb_per_s"]) == [8] * 4 + [64] * 4 and frame["reason"].isna().all()
    assert (frame["seconds"] > ts.workload(WORK).bytes / frame["dram.gb_per_s"] / 1e9).all()
    default = ts.explain(WORK, sweep.points[-1]["target"]).seconds
    assert 0.8 * default <= sweep.points[-1]["seconds"] <= default * (1 + 1e-9)
    for point in sweep.points:
        costs = [point[name] for name in COSTS]
        beaten = ((frame[list(COSTS)] <= costs).all(axis=1) & (frame[list(COSTS)] < costs).any(axis=1)).any()
        assert (point in sweep.pareto) == point["pareto"] == (not beaten)
    assert 1 < len(sweep.pareto) < 8
    assert "unvalidated" in str(sweep)
    assert all("unvalidated" in sweep.plot(each).axes.get_xlabel() for each in ("area", "energy"))


def test_a_job_is_the_sum_of_its_workloads(tmp_path):
    def seconds(job):
        return ts.sweep_targets(job, "npu", {"grid.rows": [2]}, trials=0).points[0]["seconds"]

    (tmp_path / "job.txt").write_text(f"{WORK}\n{OTHER}\n{OTHER}\n")
    for job in ([WORK, OTHER, ts.workload(OTHER)], {WORK: 1, OTHER: 2}, tmp_path / "job.txt"):
        assert seconds(job) == pytest.approx(seconds(WORK) + 2 * seconds(OTHER))


def test_a_models_points_are_its_plans_and_failures_are_rows():
    axes = {"grid.rows": [0, 2], "dram.bytes": [100, 2**30], "unit.types": [["int8"], ["bfloat16"]]}
    sweep = ts.sweep_targets(perceptron(), "npu", axes, shapes={"N": 64})
    *failed, working = sweep.points
    causes = ["grid.rows must be"] * 4 + ["would run on the host", "of DRAM", "would run on the host"]
    assert all(cause in each["reason"] and each["seconds"] is None for cause, each in zip(causes, failed, strict=True))
    why = ts.explain(perceptron(), working["target"], shapes={"N": 64})
    assert [working[name] for name in COSTS] == [why.seconds, why.energy["joules"], why.area["mm2"]]
    assert sweep.pareto == [working] and "grid.rows must be" in str(sweep)


def test_an_interrupted_sweep_resumes(tmp_path):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ts.sweep_targets(OTHER, "npu", AXES, logs=tmp_path / "kept", progress=interrupt)
    [path] = (tmp_path / "kept").rglob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-9])
    calls = []
    resumed = ts.sweep_targets(OTHER, "npu", AXES, logs=tmp_path / "kept", progress=lambda *each: calls.append(each))
    assert calls == [(2, 4), (3, 4), (4, 4)]
    assert resumed.points == ts.sweep_targets(OTHER, "npu", AXES).points
    dearer = ts.sweep_targets(OTHER, "npu:energy.dram_pj_per_byte=99", AXES, logs=tmp_path / "kept")
    assert dearer.points[0]["energy_joules"] > resumed.points[0]["energy_joules"]


def test_workers_give_the_same_points(monkeypatch, tmp_path):
    here = ts.sweep_targets(perceptron(), "npu", AXES, shapes={"N": 64})
    monkeypatch.setattr(sweep_targets, "_WORTH_WORKERS_SECONDS", 0)
    monkeypatch.setattr(sweep_targets, "usable_cpus", lambda: 2)
    assert ts.sweep_targets(perceptron(), "npu", AXES, shapes={"N": 64}, logs=tmp_path / "other").points == here.points


@pytest.mark.parametrize(
    ("work", "target", "axes", "message"),
    [
        (WORK, "npu", {"l1.byte": [1]}, "Did you mean l1.bytes?"),
        (WORK, "npu", {"l1.bytes": 4096}, "needs a list"),
        (WORK, "npu", {"l1.bytes": []}, "has no values"),
        (WORK, "npu", {}, "takes a dict"),
        (WORK, "npu", {"l1.bytes": range(10**12)}, "too many points"),
        (WORK, "cpu", AXES, "Start from an NPU"),
        ([], "npu", AXES, "no workloads"),
        ({WORK: -1}, "npu", AXES, "how often"),
    ],
)
def test_a_bad_sweep_names_its_cause(work, target, axes, message):
    with pytest.raises(ts.Error, match=re.escape(message)):
        ts.sweep_targets(work, target, axes)


def test_compare_takes_chips():
    slow = ts.target("npu", changes={"dram.gb_per_s": 4})
    comparison = ts.compare(WORK, {"slow": slow}, "npu", "npu:gemmini")
    assert comparison.fastest == "npu" and "lacks float16" in comparison.absent["npu:gemmini"]
    assert comparison.contenders["slow"].seconds == ts.explain(WORK, slow).seconds
    whole = ts.compare(perceptron(), slow, "npu", shapes={"N": 64})
    assert whole.contenders["npu"].seconds == ts.explain(perceptron(), "npu", shapes={"N": 64}).seconds
    assert "as fast as" in str(whole) and len(whole.to_pandas()) == 2
    with pytest.raises(ts.TargetError, match="only with NPUs"):
        ts.compare(WORK, "npu", ts.target("cpu"))
