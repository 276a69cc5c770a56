"""A fault of the machine is an error that names its cause, and leaves no record to block the workload later."""

import errno
import os
import resource
import shlex
import signal
import subprocess
import sys

import pytest
from families import SMALL, program

import tilescout as ts
from tilescout import faults
from tilescout.logs.store import Store
from tilescout.measure import local
from tilescout.measure.worker import Worker, WorkerFailure

MOUNT = ["unshare", "--map-root-user", "--mount", "sh", "-c"]


def tune_in_shell(shell, setup):
    command = shlex.join([sys.executable, "-m", "tilescout", "tune", SMALL, "--threads=1", "--trials=2"])
    done = subprocess.run([*shell, f"{setup} && {command}"], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert not list(Store().records())
    return done.stderr


@pytest.mark.parametrize(("options", "cause"), [("noexec", "noexec"), ("size=4k", "disk is full")])
def test_a_temporary_folder_that_cannot_serve(tmp_path, options, cause):
    (folder := tmp_path / "mounted").mkdir()
    mount = f"mount -t tmpfs -o {options} none {folder}"
    if subprocess.run(shlex.join([*MOUNT, mount]), shell=True, capture_output=True).returncode:
        pytest.skip("this user cannot mount a folder")
    assert cause in tune_in_shell(MOUNT, f"{mount} && export TMPDIR={folder}")


def test_a_limit_on_the_size_of_files(no_bytecode):
    assert "ulimit -f" in tune_in_shell(["sh", "-c"], "ulimit -f 8")


def test_a_compiler_without_a_linker_and_then_with_one(monkeypatch):
    local._pool.stop()
    with monkeypatch.context() as broken:
        broken.setenv("CC", "cc -fuse-ld=absent")
        for call in (ts.tune, ts.build):
            with pytest.raises(ts.Error, match=r"(?s)cannot link.*set CC"):
                call(SMALL, threads=1)
    assert not list(Store().records())
    assert ts.tune(SMALL, threads=1, trials=1).best.ok


def test_no_descriptor_is_left_to_start_a_worker():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(ts.TargetError, match="ulimit -n"):
            Worker().submit(1, print)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_worker_that_the_system_kills_is_no_crash():
    (worker := Worker()).submit(60, signal.raise_signal, signal.SIGKILL)
    Worker.finished([worker], float("inf"))
    with pytest.raises(WorkerFailure, match="memory") as raised:
        worker.result()
    assert raised.value.kind == "machine"


def register_hungry(*sizes):
    @ts.register
    class Hungry(ts.Family):
        name, op, target = "hungry", "matmul", "cpu"

        def knobs(self, work, target):
            return {"size": sizes}

        def schedule(self, work, target, knobs):
            bytearray(knobs["size"])
            return program(work, "none")


def test_a_candidate_without_memory_is_passed_over_and_is_the_error_if_none_works():
    register_hungry(2**60, 1)
    with pytest.warns(UserWarning, match="Going on without hungry .* memory"):
        assert [record.knobs for record in ts.tune(SMALL, family="hungry", threads=1).records] == [{"size": 1}]
    register_hungry(2**60)
    with pytest.warns(UserWarning), pytest.raises(ts.TuningError, match="memory"):
        ts.tune(SMALL.replace("k=8", "k=9"), family="hungry", threads=1)
    assert len(list(Store().records())) == 1


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "ulimit -n"),
        (ts.BuildError("nvcc fatal : Failed to preprocess host compiler properties."), "host compiler"),
        (ts.BuildError("cc1plus: out of memory allocating 65536 bytes"), "Free some"),
        (ts.BuildError("ptxas fatal : Unresolved extern function 'f'"), None),
        (RuntimeError("kernel.so: undefined symbol: f"), None),
        (FileNotFoundError(errno.ENOENT, "No such file or directory", "tiles.txt"), None),
    ],
)
def test_whose_fault_it_is(error, remedy):
    fault = faults.machine_fault(error)
    assert remedy in fault if remedy else fault is None


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, OSError, ts.TuningError])
def test_a_callbacks_exception_reaches_the_caller(kind):
    def progress(_):
        raise kind("mine")

    with pytest.raises(kind, match=r"^mine$"):
        ts.tune(SMALL, threads=1, trials=2, progress=progress)
    assert len(list(Store().records())) == 1
