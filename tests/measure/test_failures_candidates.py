"""Candidates that go wrong become records, and users' own families run wherever they were defined."""

import runpy

import numpy as np
import pytest
from families import SMALL, program, register_faulty

import tilescout as ts
from tilescout.family import Candidate
from tilescout.logs.store import Store
from tilescout.measure.revisions import revision
from tilescout.search.trials import run_trials, try_function

ONE = {"threads": 1}


def test_each_kind_of_failure_is_a_record_and_the_search_goes_on(monkeypatch):
    monkeypatch.setenv("TILESCOUT_TRIAL_SECONDS", "3")
    register_faulty("wrong", "unwritten", "crash", "hang", "raise", "exit", "none")
    result = ts.tune(SMALL, family="faulty", **ONE)
    found = {record.knobs["fault"]: (record.outcome, record.cause) for record in result.records}
    expected = {
        "wrong": ("wrong", "128 of 128 elements are wrong"),
        "unwritten": ("wrong", "is nan"),
        "crash": ("crash", "SIGSEGV"),
        "hang": ("timeout", "did not finish in 3 s"),
        "raise": ("build_error", "ValueError: no such loop"),
        "exit": ("crash", "exited (3)"),
    }
    for fault, (outcome, cause) in expected.items():
        assert found[fault][0] == outcome and cause in found[fault][1]
    assert result.best.knobs == {"fault": "none"}
    assert [record.seconds is None for record in result.records].count(True) == 6
    assert list(Store().records()) == result.records
    # The family's default is its wrong one, which build must not take.
    assert ts.build(SMALL, family="faulty", **ONE).knobs == {"fault": "none"}


def test_when_nothing_works_the_causes_are_given_and_an_edit_is_tried_again():
    register_faulty("raise")
    with pytest.raises(ts.TuningError, match="1 x faulty, build_error: ValueError: no such loop"):
        ts.tune(SMALL, family="faulty", trials=1, **ONE)

    @ts.register
    class Mended(ts.Family):
        name, op, target = "faulty", "matmul", "cpu"

        def knobs(self, work, target):
            return {"fault": ["raise"]}

        def schedule(self, work, target, knobs):
            return program(work, "none")

    assert ts.tune(SMALL, family="faulty", trials=1, **ONE).best.ok


def test_a_fault_of_the_machine_is_an_error_and_no_record():
    @ts.register
    class Full(ts.Family):
        name, op, target = "full", "matmul", "cpu"

        def knobs(self, work, target):
            return {}

        def schedule(self, work, target, knobs):
            raise OSError(28, "No space left on device")

    with pytest.raises(ts.TuningError, match="No space left"):
        ts.tune(SMALL, family="full", **ONE)
    assert not list(Store().records())


def register_tiled(vectorise):
    """Defined in a function, so that it travels to the workers by value, as one from a script or a notebook does."""

    @ts.register
    class Tiled(ts.Family):
        name, op, target = "tiled", "matmul", "cpu"

        def knobs(self, work, target):
            return {"width": 2 ** np.arange(2, 5)}

        def schedule(self, work, target, knobs):
            import tvm

            schedule = tvm.s_tir.Schedule(work.definition())
            rows, columns, terms = schedule.get_loops("matmul")
            outer, inner = schedule.split(columns, [None, knobs["width"]])
            schedule.reorder(rows, outer, terms, inner)
            if vectorise:
                schedule.vectorize(inner)
            return schedule


def test_a_users_family_is_tuned_and_its_edits_are_noticed():
    register_tiled(True)
    result = ts.tune(SMALL, family="tiled", **ONE)
    assert sorted(record.knobs["width"] for record in result.records if record.ok and record.trace) == [4, 8, 16]
    kernel = ts.build(SMALL, **ONE)
    assert (kernel.origin, kernel.family, kernel.knobs) == ("tuned", "tiled", result.best.knobs)

    register_tiled(False)
    kernel = ts.build(SMALL, **ONE)
    assert (kernel.origin, kernel.family, kernel.knobs) == ("transferred", "tiled", result.best.knobs)
    with pytest.raises(ts.TuningError, match="no tuned schedule"):
        ts.build(SMALL, require="tuned", **ONE)
    with pytest.warns(UserWarning, match="tiled has changed"):
        again = ts.tune(SMALL, family="tiled", trials=1, **ONE)
    assert [record.knobs for record in again.records] == [result.best.knobs]
    assert ts.build(SMALL, **ONE).origin == "tuned"


SCRIPT = """
import tvm
from tvm.script import tirx as T
import tilescout as ts

@T.prim_func(s_tir=True)
def meaning(x: T.handle, y: T.handle, z: T.handle):
    a = T.match_buffer(x, (1,), offset_factor=1, align=4)
    b = T.match_buffer(y, (4,), offset_factor=1, align=4)
    c = T.match_buffer(z, (4,), offset_factor=1, align=4)
    with T.sblock("root"):
        T.reads(c[0:4], a[0], b[0:4])
        T.writes(c[0:4])
        for lane in range(4):
            with T.sblock("update"):
                i = T.axis.spatial(4, lane)
                c[i] = c[i] + a[0] * b[i]

tvm.s_tir.TensorIntrin.register("scripts_axpy", meaning, meaning, override=True)

@ts.register
class Tensorized(ts.Family):
    name, op, target = "tensorized", "matmul", "cpu"

    def knobs(self, work, target):
        return {"unroll": [0, 1]}

    def schedule(self, work, target, knobs):
        schedule = tvm.s_tir.Schedule(work.definition())
        rows, columns, terms = schedule.get_loops("matmul")
        outer, lane = schedule.split(columns, [None, 4])
        schedule.reorder(rows, outer, terms, lane)
        schedule.decompose_reduction("matmul", terms)
        schedule.tensorize(lane, "scripts_axpy")
        if knobs["unroll"]:
            schedule.unroll(terms)
        return schedule
"""


def test_a_scripts_intrinsic_reaches_the_builders(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    runpy.run_path(str(script), run_name="__main__")
    assert [record.cause for record in ts.tune(SMALL, family="tensorized", **ONE).records] == [None, None]


def test_a_scripts_revision_follows_its_intrinsic_and_not_its_layout(tmp_path):
    def revision_of(text):
        (script := tmp_path / f"script{len(text)}.py").write_text(text)
        return revision(runpy.run_path(str(script), run_name="__main__")["Tensorized"]())

    first = revision_of(SCRIPT)
    assert revision_of(f"# Moved down.\n{SCRIPT}") == first
    assert revision_of(SCRIPT.replace("+ a[0] * b[i]", "+ 2 * a[0] * b[i]")) != first
    assert revision_of(SCRIPT.replace("[None, 4]", "[None, 16]")) != first


def test_a_function_over_a_schedule_is_rebuilt_from_its_trace():
    def unrolled(schedule, factor):
        schedule.unroll(schedule.split(schedule.get_loops("matmul")[-1], [None, factor])[1])

    work, target = ts.workload(SMALL), ts.target("cpu", 1)
    assert try_function(work, target, Store(), unrolled, "mine", {"factor": 4}).ok
    assert "TypeError" in try_function(work, target, Store(), unrolled, "mine", {"typo": 4}).cause
    kernel = ts.build(SMALL, require="tuned", **ONE)
    a, b = np.arange(64, dtype="float32").reshape(8, 8), np.ones((8, 16), "float32")
    assert kernel.family == "mine" and np.array_equal(kernel(a, b), a @ b)


def test_given_candidates_are_measured_once_unless_asked():
    register_faulty("none", "raise")
    arguments = (
        ts.workload(SMALL),
        ts.target("cpu", 1),
        Store(),
        [Candidate("faulty", {"fault": each}) for each in ("raise", "none")],
    )
    first = run_trials(*arguments)
    assert [record.outcome for record in first] == ["build_error", "ok"]
    assert run_trials(*arguments) == first == list(Store().records())
    run_trials(*arguments, again=True)
    assert len(list(Store().records())) == 4


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        (lambda: {"tile": [(4, 8)]}, "Use numbers or text"),
        (lambda: [4], "dict of lists"),
        (lambda: 1 / 0, "ZeroDivision"),
    ],
)
def test_mistakes_in_knobs_are_explained(knobs, message):
    members = {"name": "odd", "op": "matmul", "target": "cpu", "knobs": lambda *_: knobs(), "schedule": lambda *_: None}
    ts.register(type("Odd", (ts.Family,), members | {"__module__": __name__}))
    with pytest.raises(ts.Error, match=message):
        ts.build(SMALL, family="odd", **ONE)
