"""Containers with a CPU quota, and systems with an older C library."""

import os
import re
import shutil
import subprocess
import zipfile

import numpy as np
import onnx_models
import pytest

import tilescout as ts
from tilescout.deploy import cgroups, host, load

THREADED = "matmul:m=96,n=96,k=96"
V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process in a control group on a host of 64 CPUs."""

    def enter(groups, system, files, root="/"):
        point = tmp_path / "control groups"
        mounts = f"20 1 8:1 / / rw - ext4 /dev/sda rw\n30 20 0:26 {root} {point} rw shared:4 - {system}\n"
        (tmp_path / "mountinfo").write_text(mounts.replace("control groups", r"control\040groups"))
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        for name, text in files.items():
            (point / name).parent.mkdir(parents=True, exist_ok=True)
            (point / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
        cgroups.cpu_quota.cache_clear()

    yield enter
    cgroups.cpu_quota.cache_clear()


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("groups", "system", "files", "root", "threads"),
    [
        ("0::/", V2, {"cpu.max": "200000 100000"}, "/", 2),
        ("0::/", V2, {"cpu.max": "250000 100000"}, "/", 3),
        ("0::/", V2, {"cpu.max": "1000 100000"}, "/", 1),
        ("0::/", V2, {"cpu.max": "max 100000"}, "/", 64),
        ("0::/", V2, {"cpu.max": "9900000 100000"}, "/", 64),
        ("0::/a/b:c/d", V2, {"a/cpu.max": "3 1", "a/b:c/cpu.max": "8 1", "a/b:c/d/cpu.max": "max 1"}, "/", 3),
        ("0::/a", V2, {"a/cpu.max": "4 1", "other/cpu.max": "1 1"}, "/", 4),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a/b\n0::/", V1, version_1("a", 100000) | version_1("a/b", -1), "/", 2),
        ("4:cpu,cpuacct:/docker/1f", V1, version_1(".", 100000), "/docker/1f", 2),
        ("4:cpu,cpuacct:/docker/1f/job", V1, version_1(".", 400000) | version_1("job", 150000), "/docker/1f", 3),
        ("4:cpu:/", V1, version_1(".", 100000), "/docker/1f", 2),
        ("4:cpu:/", V1, version_1(".", -1), "/", 64),
        ("", V2, {"cpu.max": ""}, "/", 64),
    ],
)
def test_a_quota_limits_the_default_threads(container, groups, system, files, root, threads):
    container(groups, system, files, root)
    assert (ts.target("cpu").threads, ts.target("cpu", 8).threads) == (threads, 8)


def export_model(path, target):
    """Its double-precision power and remainder have recent versions in libm."""
    signature = "(float[96, 96] x, double[4] p) => (float[96, 96] y, double[4] q)"
    proto = onnx_models.model(signature, "y = MatMul(x, x)\n r = Pow(p, p)\n q = Mod<fmod=1>(r, p)")
    ts.compile(proto, target, threads=2).export(path)
    return path


def test_a_quota_limits_the_threads_of_a_loaded_file(container, tmp_path):
    ones, powers = np.ones((96, 96), "f"), np.array([0.5, 1.5, 2.5, 3.5])
    ts.build(THREADED, threads=2).export(kernel := tmp_path / "kernel.tsk")
    model = export_model(tmp_path / "model.tsk", "cpu")
    for quota, threads in ((1, 1), (8, 2)):
        container("0::/", V2, {"cpu.max": f"{quota} 1"})
        assert [load(path, given).threads for path in (kernel, model) for given in (None, 2)] == [threads, 2] * 2
        assert (load(kernel)(ones, ones) == 96).all()
        np.testing.assert_allclose(load(model)(ones, powers)["q"], powers**powers % powers)


@pytest.mark.skipif(not shutil.which("readelf"), reason="it needs binutils")
@pytest.mark.parametrize(("architecture", "target"), [("x86_64", "cpu:sse2"), ("aarch64", "cpu:neon")])
def test_exported_code_needs_no_later_glibc_than_tvm_does(tmp_path, architecture, target):
    if architecture != host.architecture() and not shutil.which(f"{architecture}-linux-gnu-gcc"):
        pytest.skip("it needs a cross compiler")
    ts.build(THREADED, target, threads=2).export(tmp_path / "kernel.tsk")
    report = ""
    for path in (tmp_path / "kernel.tsk", export_model(tmp_path / "model.tsk", target)):
        with zipfile.ZipFile(path) as archive:
            for code in filter(lambda data: data.startswith(b"\x7fELF"), map(archive.read, archive.namelist())):
                (tmp_path / "library.so").write_bytes(code)
                command = ["readelf", "--wide", "--version-info", "--dyn-syms", tmp_path / "library.so"]
                report += subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(re.search(rf"UND {name}\b", report) for name in ("pthread_create", "pow"))
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", report))) <= 27
    assert not re.search(r"UND (pthread_\w+|pow)@GLIBC_2\.27", report), "glibc has no such version of these"
