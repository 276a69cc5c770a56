"""The command is interrupted, killed, run twice at once, and given a full disk."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from families import SMALL, register_faulty
from folders import SUPPORT

import tilescout as ts
from tilescout.logs.store import Store

WORK = "matmul:m=40,n=48,k=24"
PLUGIN = f"""
import sys
sys.path.append({str(SUPPORT)!r})
import families
families.register_faulty("none", "hang")
"""


def start(*arguments):
    command = [sys.executable, "-m", "tilescout", "tune", "--threads=1", *map(str, arguments)]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    if hasattr(os, "sched_setaffinity"):
        # With one CPU it starts one builder, which saves seconds.
        os.sched_setaffinity(job.pid, {min(os.sched_getaffinity(0))})
    return job


def wait_for_records(job, count):
    while sum(path.read_bytes().count(b"\n") for path in Store().paths()) < count:
        assert job.poll() is None, job.communicate()
        time.sleep(0.02)


def assert_gone(workers):
    assert workers
    psutil.wait_procs(workers, timeout=2)
    assert not [each for each in workers if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_ctrl_c_keeps_the_trials_and_the_search_resumes():
    with start(WORK, "--trials=500") as job:
        wait_for_records(job, 2)
        workers = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGINT)
        _, errors = job.communicate(timeout=60)
    assert job.returncode == 130 and "same command resumes" in errors and "Traceback" not in errors
    assert "trial 1/500: best" in errors and "\x1b" not in errors
    assert_gone(workers)
    before = list(Store().records())
    after = ts.tune(WORK, trials=len(before) + 3, threads=1).records
    assert after[: len(before)] == before
    assert len({record.candidate for record in after}) == len(after) == len(before) + 3


def test_kill_9_leaves_no_worker_even_in_a_kernel_that_hangs(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    with start(SMALL, "--family=faulty", "--plugin", plugin) as job:
        wait_for_records(job, 1)
        time.sleep(0.5)
        workers = psutil.Process(job.pid).children(recursive=True)
        job.kill()
    assert_gone(workers)
    [path] = Store().paths()
    [before] = Store().records()
    # As if it had died in the middle of a write.
    path.write_bytes(path.read_bytes() + before.to_line()[:90])
    with pytest.warns(UserWarning, match="Skipped line 2 .* torn"):
        after = ts.tune(SMALL, trials=3, threads=1).records
        assert list(Store().records()) == after
    assert after[0] == before and len(after) == 3


def test_ctrl_c_in_python_is_a_keyboard_interrupt():
    def interrupt(progress):
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        ts.tune(WORK, threads=1, progress=interrupt)
    assert len(list(Store().records())) == 1


def test_two_jobs_share_a_folder_and_a_workload():
    with start(WORK, SMALL, "--trials=10", "--json") as other:
        wait_for_records(other, 1)
        ours = ts.tune(WORK, trials=10, threads=1)
        output, errors = other.communicate(timeout=300)
    assert other.returncode == 0, errors
    assert [each["trials"] for each in json.loads(output)] == [10, 10] and len(ours.records) == 10
    records = list(Store().records())
    assert len({(record.workload, record.candidate) for record in records}) == len(records) == 20


def test_a_full_disk_is_a_clear_error_and_the_log_still_opens(no_bytecode):
    before = ts.tune(WORK, trials=2, threads=1).records
    [path] = Store().paths()
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), path.stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, limits[1]))
    try:
        with pytest.raises(ts.LogError, match=r"Cannot write the log .* records are intact"):
            ts.tune(WORK, trials=3, threads=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.stat().st_size == size and list(Store().records()) == before


def test_seconds_end_a_search_whose_builder_is_stuck():
    register_faulty("stall")
    with pytest.raises(ts.TuningError, match=r"No trial .* finished in 0.5 s"):
        ts.tune(SMALL, family="faulty", seconds=0.5, threads=1)
    assert not list(Store().records())
