import dataclasses
import random
import sys

import numpy as np
import pytest

import tilescout as ts
from tilescout.logs.record import Record
from tilescout.report.history import History, failures

WORK = "matmul:m=24,n=160,k=40"


@pytest.fixture
def space():
    return ts.explore(WORK, threads=1)


def vectorised(schedule, width=8):
    _, n, k = schedule.get_loops(schedule.get_sblock("matmul"))
    outer, inner = schedule.split(n, [None, width])
    schedule.reorder(outer, k, inner)
    schedule.vectorize(inner)


def test_a_space_shows_its_knobs_and_why_families_declined(space):
    assert space.families["packed"]["unroll"] == [1, 2, 4]
    assert "m up to 8" in space.declined["stream"]
    for shown in (repr(space), space._repr_html_()):
        assert "k_block" in shown and space.declined["stream"] in shown


def test_an_attempt_is_logged_and_can_be_changed_and_run(space):
    first = space.attempt("packed", rows=2, vectors=1)
    second = space.attempt(first, unroll=4)
    assert second.record.knobs == first.record.knobs | {"unroll": 4}
    assert space.history().records == [first.record, second.record]
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in ((24, 40), (40, 160)))
    np.testing.assert_allclose(second.kernel()(a, b), a @ b, rtol=1e-5)


def test_a_function_is_tried_like_a_family_and_explained_with_its_steps(space):
    attempt = space.attempt(vectorised, width=4)
    assert attempt.ok and "all 3,840 elements" in repr(attempt)
    assert [record.candidate.family for record in space.history().records] == ["vectorised"]
    explanation = ts.explain(attempt)
    assert "sch.split(loop=l2, factors=[None, 4])" in "\n".join(explanation.steps)
    assert "multiply-add 1x4" in explanation.loops


def test_a_function_that_fails_or_is_wrong_is_a_logged_failure(space):
    def misspelt(schedule):
        schedule.get_sblock("product")

    def drops_a_term(schedule):
        from tvm import te

        a, b = te.placeholder((24, 40), name="a"), te.placeholder((40, 160), name="b")
        k = te.reduce_axis((0, 39))
        return te.create_prim_func([a, b, te.compute((24, 160), lambda i, j: te.sum(a[i, k] * b[k, j], k))])

    failed, wrong = space.attempt(misspelt), space.attempt(drops_a_term)
    assert (failed.record.outcome, wrong.record.outcome, wrong.seconds) == ("build_error", "wrong", None)
    assert "'get-block'. Cannot find a block with the name: product" in repr(failed)
    assert "2 failed" in repr(space.history())
    with pytest.raises(ts.BuildError, match="elements are wrong"):
        wrong.kernel()


def test_a_sweep_marks_refused_points_and_resumes(space):
    sweep = space.sweep("packed", rows=[1, 14], vectors=np.array([1, 4]), unroll=1)
    assert np.isnan(sweep.seconds).tolist() == [[False, False], [False, True]]
    assert sweep.best.seconds == np.nanmin(sweep.seconds)
    assert "refused" in repr(sweep)
    line = space.sweep("packed", rows=1, vectors=1, unroll=...)
    assert line.records[0] == sweep.records[0]
    assert len(space.history().records) == 5
    pytest.importorskip("matplotlib")
    assert (sweep.plot().axes.get_xlabel(), line.plot().axes.get_ylabel()) == ("vectors", "time (µs)")


def test_a_function_can_be_swept(space):
    sweep = space.sweep(vectorised, width=[4, 0])
    assert [record.outcome for record in sweep.records] == ["ok", "build_error"]
    assert "failed" in repr(sweep)


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"rows": 2}, "one or two knobs"),
        ({"rows": []}, "one or two knobs"),
        ({"rows": [1], "vectors": [1], "unroll": [1]}, "one or two knobs"),
        ({"row": ...}, "Did you mean rows"),
        ({"rows": [1, 99]}, "outside the knob's range"),
        ({"rows": range(10**12)}, "at most 1,024 points"),
        ({"rows": [14], "vectors": 8}, "refuses every point"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(space, knobs, message):
    with pytest.raises(ts.ScheduleError, match=message):
        space.sweep("packed", **knobs)
    assert not space.history().records


def made_up_search(trials=60):
    """The time doubles with one knob, moves a little with another, and ignores the third."""
    generator = random.Random(0)
    records = []
    for _ in range(trials):
        knobs = {
            "idle": generator.choice([1, 2]),
            "weak": generator.choice("ab"),
            "strong": generator.choice([1, 2, 4]),
        }
        seconds = 1e-3 * knobs["strong"] * (1.2 if knobs["weak"] == "a" else 1)
        fields = {"workload": WORK, "target": {"kind": "cpu"}, "family": "$f$", "outcome": "ok"}
        records.append(Record(**fields, knobs=knobs, seconds=seconds, predicted=1.1 * seconds))
    return records


def test_the_knobs_that_matter_are_found():
    effects = History(WORK, made_up_search()).knob_effects()
    assert list(effects) == ["strong", "weak", "idle"]
    assert effects["weak"] == pytest.approx(1.2**0.5 - 1, abs=0.02)
    assert effects["idle"] < 0.01
    assert History(WORK, made_up_search(5)).knob_effects() == {}


def test_a_search_has_three_pictures_with_units():
    pytest.importorskip("matplotlib")
    history = History(WORK, made_up_search())
    labels = [history.plot(which).axes.get_xlabel() for which in ("progress", "predictions", "knobs")]
    assert labels == ["trial", "predicted time (ms)", "mean effect on the time (%)"]
    assert history._repr_html_().count("data:image/png") == 3


def test_failures_that_differ_only_in_numbers_share_a_cause():
    [record] = made_up_search(1)
    causes = ["3 of 1,024 elements are wrong: nan", "17 of 64 elements are wrong: -1.5e+03", "out of registers"]
    found = failures(dataclasses.replace(record, outcome="wrong", cause=cause) for cause in causes)
    assert [(count, cause) for count, _, _, cause in found] == [(2, causes[0]), (1, causes[2])]


def test_records_are_a_data_frame(logs):
    pytest.importorskip("pandas")
    assert ts.records().empty
    logs.mkdir()
    records = made_up_search(3)
    (logs / "a.jsonl").write_bytes(b"".join(record.to_line() for record in records))
    frame = ts.records(WORK)
    assert frame["strong"].tolist() == [record.knobs["strong"] for record in records]
    assert frame["gflops"][0] == pytest.approx(2 * 24 * 160 * 40 / records[0].seconds / 1e9)


def test_without_pandas_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ts.Error, match=r"needs pandas.*pip install"):
        ts.records()
