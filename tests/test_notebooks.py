"""notebooks/run.py executes the notebooks. These tests read them as committed, and tune inside a real kernel."""

import json
import os
import sys
from pathlib import Path

import pytest
from folders import ROOT

from tilescout.logs.store import Store

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_whole_with_its_pictures(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not [each for each in outputs if each["output_type"] == "error" or each.get("name") == "stderr"]
    assert any("image/png" in each.get("data", {}) for each in outputs)
    assert "text/markdown" in outputs[-1]["data"]  # the conclusion is computed
    assert path.stat().st_size < 400_000


@pytest.fixture
def kernel(tmp_path_factory):
    client_module = pytest.importorskip("jupyter_client")
    pytest.importorskip("ipykernel")
    manager = client_module.KernelManager(transport="ipc", ip=str(tmp_path_factory.mktemp("k") / "kernel"))
    manager.start_kernel(env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"})
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel()


def test_tuning_in_a_notebook_shows_progress_and_survives_an_interrupt(kernel):
    manager, client = kernel
    shown, interrupts = [], [manager.interrupt_kernel]

    def watch(message):
        shown.append(data := message["content"].get("data", {}))
        if "/500: best" in data.get("text/plain", "") and interrupts:
            interrupts.pop()()

    def run(code):
        return client.execute_interactive(code, output_hook=watch, timeout=300)["content"]

    work = "matmul:m=24,n=64,k=40"
    assert run(f"import tilescout as ts; ts.tune({work!r}, trials=500, threads=1)")["ename"] == "KeyboardInterrupt"
    assert any("running the cell again resumes" in data.get("text/plain", "") for data in shown)
    kept = list(Store().records())
    assert kept

    assert run(f"ts.tune({work!r}, trials={len(kept) + 2}, threads=1)")["status"] == "ok"
    assert list(Store().records())[:-2] == kept
    assert any(f"{len(kept) + 2} trials" in data.get("text/html", "") for data in shown)
