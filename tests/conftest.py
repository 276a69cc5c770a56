import json
import subprocess
import sys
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
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder


@pytest.fixture
def cli(tmp_path):
    """Run the command in a new process. The result has `json` if the command printed some."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "tilescout", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        done.json = json.loads(done.stdout) if "--json" in arguments and done.stdout else None
        return done

    return run
