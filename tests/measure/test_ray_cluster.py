"""Against a real Ray cluster of two nodes, started here on loopback."""

import contextlib
import importlib.util
import json
import platform
import secrets
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then takes loopback for its own address, and does not look for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}
# Without the API server, which asks cloud metadata services where it is even when usage reporting is off.
NODE = """
import sys, threading
from ray._private.node import Node
from ray._private.parameter import RayParams
Node.start_api_server = lambda *arguments, **named: None
folder, head = sys.argv[1], sys.argv[2:]
common = dict(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, object_store_memory=80 << 20, temp_dir=folder)
place = dict(gcs_address=head[0]) if head else dict(no_monitor=True)
parameters = RayParams(include_dashboard=False, **common, **place)
node = Node(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=False)
print(node.gcs_address, node.node_id, flush=True)
threading.Event().wait()
"""


def kill_tree(process):
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@pytest.fixture
def cluster(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    nodes = {}
    # Not tmp_path, which is too long for the names of Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        contextlib.ExitStack() as stack,
    ):
        address = []
        for _ in range(2):
            node = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", NODE, folder, *address], stdout=subprocess.PIPE, text=True)
            )
            stack.callback(kill_tree, node)
            *address, identifier = node.stdout.readline().split()
            nodes[identifier[:8]] = node
        yield address[0], nodes


def logged(logs):
    return [json.loads(line) for path in logs.glob("*.jsonl") for line in path.read_text().splitlines()]


def test_a_lost_node_costs_no_trial(cluster, logs):
    address, nodes = cluster
    _, second = nodes
    works = ["matmul:m=32,n=48,k=40", "matmul:m=48,n=32,k=24"]
    command = [
        sys.executable,
        "-m",
        "tilescout",
        "tune",
        *works,
        "--trials=16",
        "--threads=1",
        "--json",
        "--ray",
        address,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            # The two share this machine and take turns, so the second is given another batch after its first.
            while job.poll() is None and not any(each["machine"].endswith(second) for each in logged(logs)):
                time.sleep(0.01)
            kill_tree(nodes[second])
            output, errors = job.communicate(timeout=300)
        finally:
            kill_tree(job)
    assert job.returncode == 0, errors
    assert f"without Ray node {second}" in errors
    assert [(each["workload"], each["trials"], each["failures"]) for each in json.loads(output)] == [
        (work, 16, {}) for work in works
    ]
    records = logged(logs)
    assert len({(each["workload"], each["family"], str(each["knobs"])) for each in records}) == len(records) == 32
    assert {each["machine"] for each in records} == {f"{platform.node()}/{name}" for name in nodes}
