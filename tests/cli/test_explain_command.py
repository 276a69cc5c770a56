import json
import sys

import pytest

import tilescout as ts
from tilescout.cli.options import parse_knobs

WORK = "matmul:m=24,n=64,k=40"
LIMITS = ("compute", "bandwidth", "dispatch", "layout", "synchronisation", "idle cores")


@pytest.fixture(scope="module")
def explanation(tmp_path_factory):
    return ts.explain(WORK, logs=tmp_path_factory.mktemp("logs"), family="packed", knobs={"rows": 3, "vectors": 2})


def test_json_holds_the_schedule_its_code_and_a_verdict(cli):
    facts = cli("explain", WORK, "--family", "packed", "--knobs", "rows=3,order=columns", "--json").json
    assert (facts["origin"], facts["knobs"]["rows"], facts["knobs"]["order"]) == ("given", 3, "columns")
    assert facts["verdict"]["limit"] in LIMITS
    assert "def main(a" in facts["tensorir"]
    assert any(name in facts["source"] for name in ("fmadd", "mulps", "fmla"))
    assert facts["gflops"] == pytest.approx(2 * 24 * 64 * 40 / facts["seconds"] / 1e9)


def test_the_plain_display_has_the_verdict_the_loops_and_the_inner_loop(explanation):
    text = str(explanation)
    assert explanation.verdict["sentence"] in text
    assert "multiply-add 12x" in text  # 3 rows by 2 vectors, unrolled twice
    assert "Assembly of the inner loop" in text
    assert "<" not in text


def test_the_rich_display_has_both_pictures(explanation, tmp_path):
    pytest.importorskip("matplotlib")
    assert explanation._repr_html_().count("data:image/png") == 2
    assert explanation.plot("roofline").axes.get_ylabel() == "speed (GFLOP/s)"
    explanation.plot("tiling").save(tmp_path / "tiling.svg")
    assert "<svg" in (tmp_path / "tiling.svg").read_text()
    with pytest.raises(ts.Error, match="It has: tiling, roofline"):
        explanation.plot("timeline")


def test_without_matplotlib_everything_but_the_pictures_works(explanation, monkeypatch):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    assert explanation.verdict["limit"] in explanation._repr_html_()
    with pytest.raises(ts.Error, match=r"needs matplotlib.*pip install"):
        explanation.plot()


def test_a_target_that_cannot_run_has_code_and_no_verdict():
    foreign = next((name for name in ("cpu:avxvnni", "cpu:avx512") if not ts.target(name).runnable), None)
    if foreign is None or ts.target("cpu").instructions.architecture != "x86_64":
        pytest.skip("this CPU runs every instruction set that it can link for")
    found = ts.explain(WORK, foreign)
    assert (found.verdict, found.seconds) == (None, None)
    assert "vfmadd" in found.source
    assert "no verdict" in str(found)


@pytest.mark.parametrize("work", ["matmul:m=4,n=4,k=0", "matmul:m=0,n=4,k=4", "matmul:m=5,n=33,k=17,dtype=int8"])
def test_awkward_workloads_are_explained(work):
    found = ts.explain(work, threads=1)
    assert found.verdict["limit"] in LIMITS
    json.dumps(found.to_json(), allow_nan=False)


def test_an_npu_has_cycles_and_a_timeline_for_perfetto(cli, tmp_path):
    work = "matmul:m=128,n=128,k=256,dtype=float16"
    facts = cli("explain", work, "--target", "npu", "--timeline", "timeline.json", "--json").json
    assert facts["unit_calls"] == 4 * 4 * 8
    assert facts["modelled"] and facts["cycles"] > 0
    assert facts["verdict"]["limit"] in LIMITS
    assert any(event["ph"] == "X" for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": True}, "for CUDA"),
        ({"shapes": {"x": (1, 2)}}, "for an ONNX model"),
        ({"knobs": {"rows": 2}}, "belong to a family"),
        ({"family": "packed", "knobs": {"row": 2}}, "Did you mean rows"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ts.Error, match=message):
        ts.explain(WORK, **options)


def test_knobs_are_read_as_tune_prints_them():
    assert parse_knobs(["rows=3 order=rows", "unroll=2,pack_a=0"]) == {
        "rows": 3,
        "order": "rows",
        "unroll": 2,
        "pack_a": 0,
    }
    for text in ("rows", "rows=", "rows=1,rows=2"):
        with pytest.raises(ts.ScheduleError):
            parse_knobs([text])
