"""Against TVM's own RPC server, started here on loopback."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import wrong_families
from families import SMALL, register_faulty

import tilescout as ts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="boards run Linux")
SERVER = """
import sys, threading
sys.modules["torch"] = None
from tvm.rpc.server import PopenRPCServerState
print(PopenRPCServerState("127.0.0.1", int(sys.argv[1]), 2**16, silent=True).port, flush=True)
threading.Event().wait()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def board():
    command = [sys.executable, "-c", SERVER, str(free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_board_is_tuned_and_its_records_are_its_own(board):
    work = "matmul:m=24,n=40,k=33,const_b=1,bias=1"
    result = ts.tune(work, trials=4, threads=1, rpc=board)
    assert [(record.outcome, record.machine) for record in result.records] == [("ok", board)] * 4
    assert 0 < result.best.seconds < 0.01
    assert ts.build(work, threads=1).origin != "tuned"
    kernel = ts.build(work, str(result.target), threads=1, require="tuned")
    a, b, bias = (np.random.default_rng(0).random(shape, np.float32) for shape in ((24, 33), (33, 40), 40))
    np.testing.assert_allclose(kernel(a, b, bias), a @ b + bias, rtol=1e-5)


def test_the_server_outlives_kernels_that_crash_and_hang(board, monkeypatch):
    monkeypatch.setenv("TILESCOUT_TRIAL_SECONDS", "4")
    register_faulty("crash", "hang", "wrong", "none")
    result = ts.tune(SMALL, threads=1, family="faulty", rpc=board)
    outcomes = {record.knobs["fault"]: record.outcome for record in result.records}
    assert outcomes == {"crash": "crash", "hang": "timeout", "wrong": "wrong", "none": "ok"}


def test_guard_bytes_and_inputs_are_watched_on_a_board(board):
    wrong_families.register("matmul", "none", "past the output", "changed input")
    result = ts.tune("matmul:m=8,n=16,k=24", threads=1, family="wrong", rpc=board)
    causes = {record.cause for record in result.records}
    assert causes == {None, "it wrote 4 bytes past the end of out", "it changed its input a"}


def test_what_a_board_cannot_do_is_refused(board):
    with pytest.raises(ts.TargetError, match="threads, not 1000"):
        ts.tune(SMALL, threads=1000, rpc=board)
    with pytest.raises(ts.TargetError, match="Cannot reach"):
        ts.tune(SMALL, rpc=f"127.0.0.1:{free_port()}")
    with pytest.raises(ts.TargetError, match="HOST:PORT"):
        ts.tune(SMALL, rpc="9090")
