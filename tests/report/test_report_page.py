import html
import json
import re
import shutil
import subprocess
import sys

import pytest

import tilescout as ts
from tilescout.exploration.bench import Benchmark, Timing
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.report import page

MARKUP = '<img src=x onerror="document.title=1"></td><script>document.title=2</script> $\\x{$'
ELSEWHERE = {"kind": "cpu", "device": MARKUP, "features": [], "threads": 2}
SIZES = {"matmul:m=8,n=8,k=8": 9e-6, "matmul:m=64,n=64,k=64": 1.1e-3, "matmul:m=16,n=16,k=16": 1e-4}


@pytest.fixture
def entries(logs):
    common = {"target": ELSEWHERE, "family": MARKUP, "knobs": {MARKUP: MARKUP}}
    records = [
        Record(workload=work, outcome="ok", seconds=seconds * factor, **common)
        for work, seconds in SIZES.items()
        for factor in (3, 1, 2)
    ]
    records += [Record(workload=f"unknown:{MARKUP}", outcome="crash", cause=f"{MARKUP} {n}", **common) for n in (1, 2)]
    logs.mkdir()
    (logs / "log.jsonl").write_bytes(b"".join(record.to_line() for record in records))
    found = page.read_entries(Store())
    timings = {"tilescout": Timing(1e-3, 0, 1, 1), "torch": Timing(3e-3, 0, 1, 3), MARKUP: Timing(2e-3, 0, 1, 2)}
    saved = Benchmark("matmul:n=64,m=64,k=64", ELSEWHERE, "tuned", "packed", {}, timings, {})
    page.add_libraries(found, Store(), [saved], 10, print)
    return found


def test_in_a_browser_the_table_sorts_and_names_stay_text(entries, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("Chromium is not installed")
    (tmp_path / "report.html").write_text(page.render(entries, MARKUP))
    # The report allows no script but its own, so the clicks come from a page around it.
    (tmp_path / "user.html").write_text("""<iframe src="report.html"></iframe><pre></pre><script>onload = () => {
        const page = frames[0].document, rows = () => [...page.querySelectorAll("#workloads tbody tr")];
        const click = (name) => {
            [...page.querySelectorAll("th button")].find((each) => each.textContent == name).click();
            return rows().map((row) => row.cells[0].textContent);
        };
        document.querySelector("pre").textContent = JSON.stringify({
            up: click("best time"), down: click("best time"), named: click("workload"), title: page.title,
            ratio: rows()[2].cells[7].textContent, scripts: page.scripts.length,
            failures: [...page.querySelectorAll("#failures td")].map((cell) => cell.textContent),
            pictures: [...page.images].map((image) => image.src.startsWith("data:") && image.naturalWidth > 0),
            fetched: frames[0].performance.getEntriesByType("resource").length});
    }</script>""")
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--disable-background-networking"]
    command = [browser, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "user.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom, re.DOTALL)[1]))

    quickest_first, untimed = sorted(SIZES, key=SIZES.get), f"unknown:{MARKUP}"
    assert seen["up"] == seen["named"] == [*quickest_first, untimed]
    assert seen["down"] == [*quickest_first[::-1], untimed]
    assert seen["ratio"] == f"2.00x\xa0{MARKUP}, 3.00x\xa0torch"
    assert seen["failures"] == ["2", "crash", MARKUP, f"{MARKUP} 1"]
    assert (seen["title"], seen["scripts"], seen["fetched"]) == (f"tilescout report: {MARKUP}", 1, 0)
    assert all(seen["pictures"])


def test_without_matplotlib_the_page_keeps_its_tables_and_progress_lines(entries, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    text = page.render(entries, "logs")
    assert text.count("<svg") == 3 and "27 us to 9 us" in text
    assert "needs matplotlib" in text and "another machine's" in text
    assert "<img" not in text and text.count("<script") == 1


def test_the_command_times_libraries_for_this_machines_workloads(cli, tmp_path):
    ts.explore("matmul:m=24,n=64,k=40", threads=1).attempt("packed")
    [row] = cli("report", "-o", "out/report.html", "--json").json["workloads"]
    assert (row["trials"], row["family"]) == (1, "packed")
    assert f"{row['ratios']['numpy']:.2f}x&nbsp;numpy" in (tmp_path / "out/report.html").read_text()


def test_an_empty_log_or_a_bad_output_is_refused(cli, tmp_path):
    assert "holds no records" in cli("report", status=2).stderr
    assert "must end in .html" in cli("report", "-o", "log.jsonl", status=2).stderr
    (tmp_path / "taken.html").mkdir()
    with pytest.raises(ts.Error, match="Cannot write"):
        page.write(tmp_path / "taken.html", "")
    assert [path.name for path in tmp_path.iterdir()] == ["taken.html"]
