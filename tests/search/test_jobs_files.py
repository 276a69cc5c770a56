"""Job files, and the command that runs them."""
# ruff: noqa: E501  (a file a line)

import json

import pytest
from families import SMALL, register_faulty
from typer.testing import CliRunner

import tilescout as ts
from tilescout.cli import app
from tilescout.logs.store import Store
from tilescout.search.job_files import MOST_WORKLOADS, read_job

MATMUL, CONV = "matmul:m=128,n=64,k=32,bias=1", "conv2d:n=1,ic=3,h=8,w=8,oc=4,kernel=3x1"
HUGE = "matmul:m=46000,n=46000,k=46000"
FILES = {
    "list.txt": f"# layers\n{MATMUL}  # twice\n\n{CONV}\n{MATMUL}\n",
    "list.csv": f'"{MATMUL}"\n{CONV}\n{MATMUL}\n',
    "plain.csv": "op,m,n,k,bias,ic,h,w,oc,kernel\nmatmul,128,64,32,1,,,,,\nconv2d,,1,,,3,8,8,4,3x1\nmatmul,128,64,32,1\n",
    "pandas.csv": ",op,m,n,k,bias,ic,h,w,oc,kernel,weight\n0,matmul,128.0,64,32.0,True,,,,,,2\n1,conv2d,,1,,,3.0,8.0,8.0,4.0,3x1,\n",
    "excel.txt": "\ufeffLayers;;\r\nName;OP;M;N;K;Bias;IC;H;W;OC;Kernel;Weight\r\n;;\r\nfc;MatMul;128,0;64;32;TRUE;;;;;;2\r\nc1;Conv2D;;1;;;3;8;8;4;3X1;1\r\n",
    "tables.toml": f'[[workloads]]\nop = "matmul"\nm = 128\nn = 64\nk = 32\nbias = true\nweight = 2\n[[workloads]]\nworkload = "{CONV}"\n',
    "texts.toml": f'workloads = ["{MATMUL}", "{CONV}", "{MATMUL}"]\n',
}  # fmt: skip


def write(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return str(tmp_path / name)


def tune(*arguments):
    return CliRunner().invoke(app, ["tune", *arguments], catch_exceptions=False)


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_job(tmp_path, name):
    assert read_job([write(tmp_path, name, FILES[name])]).weights == {ts.workload(MATMUL): 2, ts.workload(CONV): 1}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", f"{MATMUL}\n\nmatmul:m=1\nmatmull:m=1\n", ["line 3: matmul needs", "line 4: There is no operator"]),
        (
            "a.csv",
            "Title\nop,m,n,k,bais,weight\nmatmul,1.5,2,3\n\nmatmul,1,2,3,1\n,1,2,3\nmatmul,1,2,3,,-1\nmatmul,1,2,3\n",
            ["line 3: matmul: m=1.5", "line 5: matmul has no field bais. Did you mean bias", "line 6: it has no op", "line 7: weight"],
        ),
        (
            "a.toml",
            f'trails = 3\nthreads = "2"\nworkloads = [\n  # "matmul:m=1"\n  "{MATMUL}",\n  "matmul:m=1",\n  {{op = "conv"}},\n]\n',
            ["line 1: there is no setting trails. Did you mean trials", "line 2: threads", "line 6: matmul needs", "line 7: There"],
        ),
        ("b.toml", '[[workloads]]\nop = "matmul"\n\n[[workloads]]\nop = "x"\n', ["line 1: matmul needs", "line 4: There"]),
        ("d.toml", 'workloads = ["x", "matmul:m=1",\n"\\u0079"]\n\n"seed" = """\n#"""', ["line 1: 'x'", "line 1: matmul needs", "line 2: 'y'", "line 4: seed"]),
        ("e.toml", f"[trials{'.a' * 3000}]", ["too deeply"]),
        ("f.toml", "workloads" + '."a b"' * 300_000 + " = 1", ["too deeply"]),
        ("g.toml", f"workloads = {'[' * 200}{']' * 200}", ["too deeply"]),
        ("h.toml", f"workloads = {'{a = ' * 3000}1{'}' * 3000}", ["too deeply"]),
        ("i.toml", f"target = 0x{'f' * 5000}", ["more than 64 bits"]),
        ("j.toml", f"trials = {'9' * 5000}", ["not valid TOML"]),
        ("c.toml", "trials = \n", ["not valid TOML"]),
        ("b.csv", "m,n,k\n1,2,3\n", ["no header"]),
        ("c.csv", "op,m,n,k\n", ["no workloads"]),
        ("d.txt", "x\n" * (MOST_WORKLOADS + 1), ["the limit is"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 8 else "",
)  # fmt: skip
def test_every_bad_line_is_reported_before_tuning(tmp_path, logs, name, text, expected):
    with pytest.raises(ts.WorkloadError) as raised:
        tune(write(tmp_path, name, text))
    lines = str(raised.value).splitlines()
    assert len(lines) == len(expected) and all(part in line for part, line in zip(expected, lines, strict=True))
    assert not logs.exists()


@pytest.mark.parametrize("item", ['"matmul:m={},n=8,k=8"', '{{op = "matmul", m = {}, n = 8, k = 8}}'])
def test_the_most_workloads_fit_on_one_line(tmp_path, item):
    items = ", ".join(item.format(m + 1) for m in range(MOST_WORKLOADS))
    assert len(read_job([write(tmp_path, "job.toml", f"workloads = [{items}]")]).weights) == MOST_WORKLOADS


def test_an_npu_description_that_nests_too_deeply_is_refused(tmp_path):
    for text in (f"[unit{'.a' * 3000}]", f"assumed = {'[' * 200}{']' * 200}"):
        with pytest.raises(ts.TargetError, match="too deeply"):
            ts.target(f"npu:{write(tmp_path, 'chip.toml', text)}")


def test_a_failing_workload_does_not_end_the_job(tmp_path):
    job = write(tmp_path, "job.toml", f'trials = 9\nthreads = 1\nworkloads = ["{HUGE}", "{SMALL}", "{SMALL}"]')
    done = tune(job, "--trials=2", "--json")
    failed, tuned = json.loads(done.stdout)
    assert done.exit_code == 1 and "too large" in failed["error"]
    assert (tuned["trials"], tuned["target"]["threads"]) == (2, 1)
    again = tune(job, "--trials=2")
    assert again.exit_code == 1 and "FAILED" in again.stdout and "1 tuned, 1 failed" in again.stdout
    assert len(list(Store().records())) == 2


def test_one_workload_is_timed_afresh_against_numpy():
    report = json.loads(tune(SMALL, "--trials=2", "--threads=1", "--json").stdout)
    assert report["ratio_to_numpy"] > 0 and report["fresh"]["knobs"] == report["best"]["knobs"]
    assert "x NumPy" in tune(SMALL, "--trials=2", "--threads=1").stdout


def test_the_summary_has_the_limit_and_the_gain_and_never_times_scipys_erf(monkeypatch):
    monkeypatch.setattr("tilescout.peers.numpy_cpu.erf", None)
    work = f"{SMALL},act=gelu"
    register_faulty("none")
    report = json.loads(tune(work.replace("gelu", "none"), "--family=faulty", "--threads=1", "--json").stdout)
    assert report["gain_over_default"] > 0 and list(report["fresh"]["timings"]) == ["tilescout", "numpy"]
    printed = tune(work, "--family=packed", "--trials=1", "--threads=1").stdout
    assert "x NumPy without the gelu" in printed and "% of this CPU's measured" in printed and "  gain  " in printed


def test_a_modelled_gain_is_the_ratio_of_the_modelled_times():
    work = "matmul:m=256,n=256,k=256,dtype=bfloat16"
    default = ts.explain(work, "npu").seconds
    report = json.loads(tune(work, "--target=npu", "--trials=8", "--json").stdout)
    assert report["gain_over_default"] == pytest.approx(default / report["best"]["seconds"])
