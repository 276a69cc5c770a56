import gc
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tilescout.family import _registry

# Each example compiles a kernel, so there are few, and the same ones on every run.
settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=300, derandomize=False)
settings.load_profile("quick")
# For xdist's processes and their children: after a product, BLAS's threads would spin on the other tests' cores.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def pytest_collection_finish():
    """Spare each full collection of garbage the imported modules, which live to the end."""
    gc.freeze()


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    """The default log folder, which starts empty in every test."""
    monkeypatch.setenv("TILESCOUT_LOGS", str(tmp_path / "logs"))
    return tmp_path / "logs"


@pytest.fixture(autouse=True)
def _forget_test_families():
    yield
    for key, family in list(_registry.items()):
        if not type(family).__module__.startswith("tilescout."):
            del _registry[key]


@pytest.fixture
def no_bytecode(monkeypatch):
    """Under a limit on the size of files, Python would leave truncated bytecode for every later process."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.fixture
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder


def _checked(done, status):
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    done.json = json.loads(done.stdout) if "--json" in done.args and done.stdout else None
    return done


@pytest.fixture
def cli(tmp_path, capfd):
    """Run the command in this process. The result has `json` if the command printed some."""
    # The command hides packages from TVM, which other tests need whole.
    import tvm  # noqa: F401

    from tilescout.cli import main

    def run(*arguments, status=0):
        command = ["tilescout", *map(str, arguments)]
        capfd.readouterr()
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), pytest.raises(SystemExit) as ending:
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", command)
            patch.setattr("tilescout.measure.imports._hidden", {})
            main()
        return _checked(subprocess.CompletedProcess(command, ending.value.code, *capfd.readouterr()), status)

    return run


@pytest.fixture
def cli_process(tmp_path):
    """The same in a new process, which takes seconds to start."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "tilescout", *map(str, arguments)]
        return _checked(subprocess.run(command, capture_output=True, text=True, cwd=tmp_path), status)

    return run
