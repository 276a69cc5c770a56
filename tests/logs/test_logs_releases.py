"""Records that an earlier release made, or an earlier version of a user's family."""

import dataclasses
import importlib
import json
import statistics
import sys
import warnings

import pytest
import wrong_families
from families import SMALL, program

import tilescout as ts
from tilescout.backends.compiler import program_hash, write_program
from tilescout.family import families
from tilescout.logs import upkeep
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.measure.jobs import Built
from tilescout.measure.runner import Leader, Measurement, Verdict
from tilescout.measure.trial import Trial, TuningTask
from tilescout.search.session import Session
from tilescout.search.space import Space
from tilescout.search.standing import RecordClassifier
from tilescout.search.validity import RecordValidator

WORK, CPU = ts.workload("matmul:m=24,n=64,k=40"), ts.target("cpu", 1)
NPU_WORK, NPU = ts.workload("matmul:m=64,n=64,k=64,dtype=bfloat16"), ts.target("npu")


def old_records(count, work=WORK, target=CPU, **changes):
    """Of legal knobs, fastest first, and of programs that no family gives."""
    space = Space(work, target)
    first = space.defaults()[0]
    points = [first, *space.neighbours(first)][:count]
    about = {"workload": work.key, "target": target.identity, "outcome": "ok", "checked": "once", "program": "0" * 16}
    return [
        Record(family=point.family, knobs=point.knobs, **about | {"seconds": n * 1e-12, "time": float(n)} | changes)
        for n, point in enumerate(points, 1)
    ]


def log(records):
    for record in records:
        Store().append(record)
    return records


def test_a_built_in_familys_record_is_rebuilt_and_checked():
    illegal, best, _ = old_records(3)
    knob = next(iter(illegal.knobs))
    log([dataclasses.replace(illegal, knobs=illegal.knobs | {knob: 12345}), best, _])
    kernel = ts.build(WORK, CPU, require="tuned")
    assert (kernel.origin, kernel.knobs) == ("tuned", best.knobs)
    assert "reference" in kernel.checked and "when tuned" not in kernel.checked


def test_a_knob_that_a_family_has_gained_takes_its_default():
    [record] = old_records(1)
    log([dataclasses.replace(record, knobs=dict(list(record.knobs.items())[1:]))])
    assert ts.build(WORK, CPU, require="tuned").knobs == record.knobs


@pytest.mark.parametrize(("fault", "cause"), [("raise", "no such loop"), ("wrong", "elements are wrong")])
def test_a_record_that_does_not_rebuild_is_a_warning_and_the_next_serves(monkeypatch, fault, cause):
    first, second = log(old_records(2))
    family = families(WORK, CPU)[first.family]
    schedule = family.schedule
    monkeypatch.setitem(
        vars(family), "schedule", lambda *given: program(WORK, fault) if given[2] == first.knobs else schedule(*given)
    )
    with pytest.warns(UserWarning, match=cause):
        assert ts.build(WORK, CPU, require="tuned").knobs == second.knobs


@pytest.mark.parametrize(("work", "target"), [(WORK, CPU), (NPU_WORK, NPU)], ids=["cpu", "npu"])
def test_tune_times_the_leaders_again_and_only_once(work, target):
    old = old_records(4, work, target)
    log([*old[:3], slow := dataclasses.replace(old[3], seconds=1e3)])
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = ts.tune(work, target, trials=4)
    assert result.records[0] == slow and result.best.seconds > 1e-8
    assert {each.candidate for each in result.records[1:]} == {each.candidate for each in old[:3]}
    assert ts.tune(work, target, trials=4).records == result.records and len(list(Store().records())) == 7
    assert ts.build(work, target, require="tuned").knobs == result.best.knobs
    assert [(each.trials, each.best) for each in upkeep.summarise(Store())] == [(4, result.best)]
    upkeep.prune(Store(), 1, judge=RecordClassifier())
    assert list(Store().records()) == [result.best]


def test_a_leader_whose_program_has_changed_is_not_raced_before_it_is_checked():
    log(old_records(2))
    assert Session(Space(WORK, CPU), Store(), trials=2).task.logged_best is None
    result = ts.tune(WORK, CPU, trials=2)
    assert result.records[0].drift == pytest.approx(1)
    assert Session(Space(WORK, CPU), Store(), trials=2).task.logged_best[1] == result.best.knobs


def test_a_users_leader_that_passed_only_on_samples_gets_the_full_check():
    work = ts.workload(wrong_families.WRONG["relu6"][0])
    wrong_families.register("matmul", "relu6", "none")
    family = families(work, CPU)["wrong"]
    for record, fault in zip(old_records(2, work, CPU), ("relu6", "none"), strict=True):
        knobs = {"fault": fault}
        hashed = program_hash(write_program(family, work, CPU, knobs))
        log([dataclasses.replace(record, family="wrong", knobs=knobs, program=hashed)])
    result = ts.tune(work, CPU, trials=2, family="wrong")
    assert {each.knobs["fault"]: each.outcome for each in result.records} == {"relu6": "wrong", "none": "ok"}
    assert ts.tune(work, CPU, trials=2, family="wrong").records == result.records


def test_pruning_keeps_the_fastest_record_whose_knobs_are_legal():
    *stale, usable, slower = old_records(4)
    knob = next(iter(usable.knobs))
    log([*(dataclasses.replace(each, knobs=each.knobs | {knob: 12345}) for each in stale), usable, slower])
    assert upkeep.prune(Store(), 1, judge=RecordClassifier()) == {"kept": 2, "removed": 2}
    assert ts.build(WORK, CPU, require="tuned").knobs == usable.knobs


def test_pruning_keeps_the_best_since_any_edit_of_a_users_family():
    times = [2, 1, 3, 9, 7, 8]
    log(dataclasses.replace(each, family="mine", seconds=times.pop(0)) for each in old_records(6))
    upkeep.prune(Store(), 1, judge=RecordClassifier())
    assert [record.seconds for record in Store().records()] == [1, 3, 7, 8]


def test_a_default_that_fails_is_a_warning_and_the_next_serves(monkeypatch):
    work = ts.workload(SMALL)
    first, second, *_ = Space(work, CPU).defaults()
    monkeypatch.setitem(vars(families(work, CPU)[first.family]), "schedule", lambda *_: program(work, "raise"))
    with pytest.warns(UserWarning, match=f"{second.family} stands in for {first.family} .* no such loop"):
        assert ts.build(work, CPU).family == second.family


def test_a_default_whose_record_is_a_failure_is_passed_over_with_a_warning():
    space = Space(ts.workload(SMALL), CPU)
    first, second, *_ = space.defaults()
    revision = RecordValidator(space).revision(space.families[first.family], "timeout")
    failure = {"outcome": "timeout", "cause": "it did not finish", "seconds": None, "revision": revision}
    log([dataclasses.replace(old_records(1, **failure)[0], workload=space.work.key, **vars(first))])
    with pytest.warns(UserWarning, match=f"the default {first.family} .* timeout: it did not finish"):
        assert ts.build(SMALL, CPU).family == second.family
        with pytest.raises(ts.TuningError, match="the log has a failure of its default"):
            ts.build(SMALL, CPU, family=first.family)


def test_an_earlier_releases_failure_is_tried_again():
    [failed] = log(old_records(1, outcome="crash", seconds=None, revision="0123456789ab"))
    assert ts.build(WORK, CPU, family=failed.family).knobs == failed.knobs
    assert ts.tune(WORK, CPU, trials=1).best.ok


FAMILY = """
import tilescout as ts
from families import program
{before}

@ts.register
class Helped(ts.Family):
    name, op, target = "helped", "matmul", "cpu"

    def knobs(self, work, target):
        return {{}}

    def schedule(self, work, target, knobs):
        {inside}
        return program(work, {call})
"""


@pytest.mark.parametrize(
    ("name", "before", "inside", "call"),
    [
        ("beside", "def fault(): return inner()\ndef inner(): return FAULT", "", "fault()"),
        ("module", "import helper_module", "", "helper_module.fault()"),
        ("lazy", "", "from helper_lazy import fault", "fault()"),
    ],
    ids=["beside", "module", "lazy"],
)
def test_a_failure_is_tried_again_when_a_helper_is_mended(tmp_path, monkeypatch, name, before, inside, call):
    monkeypatch.syspath_prepend(tmp_path)

    def load(fault):
        (tmp_path / f"helper_{name}.py").write_text(f"def fault(): return {fault!r}")
        source = FAMILY.format(before=before.replace("FAULT", repr(fault)), inside=inside, call=call)
        (tmp_path / f"family_{name}.py").write_text(source)
        for module in (f"helper_{name}", f"family_{name}"):
            sys.modules.pop(module, None)
        importlib.invalidate_caches()
        importlib.import_module(f"family_{name}")

    for _ in range(2):
        if not list(Store().records()):
            load("raise")
        with pytest.raises(ts.TuningError, match="no such loop"):
            ts.tune(SMALL, CPU, family="helped")
    load("none")
    assert ts.tune(SMALL, CPU, family="helped").best.ok
    assert [record.outcome for record in Store().records()] == ["build_error", "ok"]


def race(task, own, leaders):
    """The record of a trial that took `own` seconds, in turns with a leader that took `leaders`."""
    [blank] = old_records(1)
    trial, artifact = Trial(task, None, blank.candidate), type("Artifact", (), {"details": {}})
    raced = task.leader.seconds * own / leaders
    trial.conclude(Measurement(Verdict("all"), (own * 0.99, own, own * 1.01), raced), Built(artifact, "0", None))
    return Record.from_line(dataclasses.replace(blank, **trial.findings).to_line())


def test_times_are_measured_and_the_order_cancels_drift():
    task = TuningTask(WORK, CPU, Leader(None, 1000e-6))
    disturbed = race(task, 990e-6, 3400e-6)
    slow_machine = race(task, 1800e-6, 2000e-6)
    fast_machine = race(task, 700e-6, 500e-6)
    records = log([disturbed, slow_machine, fast_machine])
    assert [each.seconds for each in records] == [990e-6, 1800e-6, 700e-6]
    assert 900e-6 < slow_machine.score < disturbed.score < 1000e-6
    assert fast_machine.score == pytest.approx(1.4 * slow_machine.score)
    assert Store().fastest(WORK.key, bool) == slow_machine


def test_a_time_that_drifted_in_the_first_release_is_reported_as_measured(logs):
    logs.mkdir()
    times = {292e-6: [1.0e-3, 1.1e-3, 1.2e-3], 950e-6: [0.94e-3, 0.97e-3]}
    lines = [
        each.to_json() | {"seconds": seconds, "samples": samples}
        for each, (seconds, samples) in zip(old_records(2), times.items(), strict=True)
    ]
    (logs / "old.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    best, other = Store().records()
    assert (best.seconds, other.seconds) == (1.1e-3, 950e-6) and best.score == pytest.approx(292e-6)
    assert Store().fastest(WORK.key, bool) == best == Record.from_line(best.to_line())


def test_a_search_reports_the_medians_of_its_samples():
    for record in ts.tune(WORK, CPU, trials=3).records:
        assert record.seconds == pytest.approx(statistics.median(record.samples), rel=1e-4)
