"""The check rejects families that are wrong on purpose, and passes the same programs without their faults."""

import pytest
import tvm
import wrong_families
from tvm import te
from wrong_families import WRONG

import tilescout as ts
from tilescout.backends.compiler import compile_program
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.family import Program
from tilescout.measure import local
from tilescout.measure.runner import FULLY_CHECKED, Leader
from tilescout.ops.functions.function import as_workload

CPU = ts.target("cpu", 1)
WORKLOADS = list(dict.fromkeys(text for text, _ in WRONG.values()))


def compiled(work, function):
    module = function if isinstance(function, tvm.IRModule) else tvm.IRModule({"main": function})
    return compile_program(Program(module), work, CPU)


@pytest.mark.parametrize("fault", WRONG)
def test_build_rejects(fault):
    text, verdict = WRONG[fault]
    wrong_families.register(ts.workload(text).op, fault)
    with pytest.raises(ts.BuildError, match=verdict):
        ts.build(text, CPU, family="wrong")


@pytest.mark.parametrize(
    ("text", "fault"),
    [("dtype=bfloat16", "through float16"), ("dtype=int8,out_dtype=int8", "first tile")],
)
def test_build_rejects_a_large_kernel(text, fault):
    wrong_families.register("matmul", fault)
    with pytest.raises(ts.BuildError, match=r"with (large sums|clipping)"):
        ts.build(f"matmul:m=1100,n=2000,k=4,{text}", CPU, family="wrong")


@pytest.mark.parametrize("text", WORKLOADS)
def test_tune_rejects_every_fault_and_keeps_the_right_program(text, monkeypatch):
    # Starting a runner again after each wrong kernel would take most of the time, and these stay within the guards.
    monkeypatch.setattr(local._pool.runner, "stop", lambda: None)
    faults = [fault for fault, (own, _) in WRONG.items() if own == text]
    wrong_families.register(ts.workload(text).op, "none", *faults)
    result = ts.tune(text, CPU, family="wrong", strategy="random")
    outcomes = {record.knobs["fault"]: record.outcome for record in result.records}
    assert outcomes == {"none": "ok"} | dict.fromkeys(faults, "wrong")
    assert FULLY_CHECKED in result.best.checked


@pytest.mark.parametrize(("leader_seconds", "leads"), [(1.0, True), (1e-9, False)])
def test_a_large_kernel_gets_the_full_check_when_it_leads(leader_seconds, leads, monkeypatch):
    work = ts.workload("matmul:m=600,n=900,k=4,act=relu")
    right, wrong = (compiled(work, wrong_families.program(work, fault)) for fault in ("none", "relu6"))
    monkeypatch.setattr(CpuRunner, "_race", lambda self, calls: ([1e-3], 1e-3 / leader_seconds))
    verdict = CpuRunner(work, CPU).measure(wrong, leader=Leader(right, leader_seconds)).verdict
    assert bool(verdict.problem) == leads
    assert FULLY_CHECKED not in verdict.checked


def test_a_large_kernel_that_changes_its_input_is_the_one_blamed(monkeypatch):
    monkeypatch.setattr("tilescout.ops.corner._SMALL_BYTES", 0)
    work = ts.workload(WRONG["changed input"][0])
    right, wrong = (compiled(work, wrong_families.program(work, fault)) for fault in ("none", "changed input"))
    runner = CpuRunner(work, CPU)
    assert runner.measure(wrong, leader=Leader(right, 1e-9)).verdict.problem == "it changed its input a"
    assert runner.check(wrong, earlier="on samples").problem == "it changed its input a"
    assert runner.check(right).problem is None


def test_build_completes_the_check_of_a_record_that_did_not_lead(logs):
    work = "matmul:m=8,n=16,k=24"
    best = ts.tune(work, CPU, trials=1).best
    assert ts.build(work, CPU).checked == f"when tuned, {best.checked}"
    [log] = logs.glob("*.jsonl")
    log.write_text(log.read_text().replace(best.checked, "on samples"))
    assert ts.build(work, CPU).checked.startswith(f"when tuned, on samples; {FULLY_CHECKED}")


@pytest.mark.parametrize("nibbles", [1, 7, 8])
def test_every_bit_of_a_users_integer_is_tried(nibbles):
    work = as_workload(wrong_families.unpacking())
    verdict = CpuRunner(work, CPU).check(compiled(work, te.create_prim_func(wrong_families.unpacking(nibbles))))
    assert (verdict.problem is None) == (nibbles == 8)


def test_inputs_that_one_kernel_damaged_are_not_given_to_the_next():
    work = ts.workload(WRONG["changed input"][0])
    right, wrong = (compiled(work, wrong_families.program(work, fault)) for fault in ("none", "changed input"))
    runner = CpuRunner(work, CPU)
    assert [runner.check(each).problem for each in (right, wrong, right)] == [None, "it changed its input a", None]
