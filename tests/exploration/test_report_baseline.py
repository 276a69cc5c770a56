import json

import pytest

import tilescout as ts
from tilescout.exploration.baseline import MOST_BYTES, Baseline
from tilescout.exploration.bench import Benchmark, Timing

WORK, CPU = ts.workload("matmul:m=24,n=64,k=40"), ts.target("cpu", 1)


def result(seconds, spread=0.01, target=CPU.identity):
    return Benchmark(str(WORK), target, "default", "packed", {}, {"tilescout": Timing(seconds, spread, 1, 1)}, {})


def saved(folder, before, encoding="utf-8"):
    text = json.dumps({"results": [before.to_json()]}, indent=2)
    (folder / "before.json").write_text(text, encoding, newline="\r\n")
    return folder / "before.json"


@pytest.mark.parametrize(
    ("times", "spread", "regressed"),
    [([0.5], 0.01, False), ([1.08], 0.01, False), ([1.2] * 3, 0.01, True), ([1.2], 0.3, False), ([2, 1], 0.01, False)],
)
def test_only_a_repeated_slowing_beyond_the_noise_is_a_regression(tmp_path, times, spread, regressed):
    runs = iter(times)
    _, change = Baseline(saved(tmp_path, result(1)), [WORK], CPU).compare(WORK, lambda: result(next(runs), spread))
    assert (change.regressed, change.now, list(runs)) == (regressed, times[-1], [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_a_windows_shell_saved_is_read(tmp_path, encoding):
    other = WORK.replace(m=1)
    baseline = Baseline(saved(tmp_path, result(3), encoding), [WORK, other], CPU)
    assert baseline.compare(WORK, lambda: result(1))[1].before == 3
    assert baseline.missing == [f"not in the baseline: {other}"]


def test_a_baseline_with_nothing_to_compare_is_an_error(tmp_path):
    with pytest.raises(ts.Error, match="It was timed on"):
        Baseline(saved(tmp_path, result(1, target=CPU.identity | {"threads": 7})), [WORK], CPU)
    with pytest.raises(ts.Error, match="It has other workloads"):
        Baseline(saved(tmp_path, result(1)), [WORK.replace(m=1)], CPU)


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"results": [{}]}', "[" * 10**5, json.dumps({"results": [result(float("nan")).to_json()]})],
    ids=range(5),
)
def test_a_file_that_is_no_baseline_is_refused(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ts.Error, match="does not hold the results of bench"):
        Baseline(tmp_path / "bad.json", [WORK], CPU)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(ts.Error, match="larger than 16 MiB"):
        Baseline(tmp_path / "huge.json", [WORK], CPU)


def test_the_command_fails_on_a_regression_and_its_output_is_a_baseline(cli, tmp_path):
    arguments = ("bench", WORK, "--threads", 1, "--peer", "numpy", "--rounds", 1, "--baseline", "before.json")
    saved(tmp_path, result(1e-12))
    output = cli(*arguments, "--json", status=1).json
    assert output["baseline"][0]["regressed"]
    (tmp_path / "after.json").write_text(json.dumps(output))
    _, change = Baseline(tmp_path / "after.json", [WORK], CPU).compare(WORK, lambda: result(1e-12))
    assert change.before == output["baseline"][0]["now"]
    assert str(change).startswith(f"ok: {WORK}")
