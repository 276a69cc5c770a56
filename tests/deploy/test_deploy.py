import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from folders import FIXTURES

import tilescout as ts
from tilescout.deploy import host, load

WORK = "matmul:m=3,n=5,k=4,const_b=1,bias=1"
A, B, BIAS = np.arange(12, dtype="f").reshape(3, 4), np.arange(20, dtype="f").reshape(4, 5), np.arange(5, dtype="f")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("deploy") / "a layer é.tsk"
    ts.build(WORK).bind(b=B, bias=BIAS).export(path)
    return path


def with_manifest(source, path, **changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | changes) if name == "manifest.json" else data)
    return path


def test_a_fresh_process_runs_it_without_the_compiler(exported):
    script = """
import sys, numpy
sys.modules["torch"] = None
from tilescout.deploy import load
print(load(sys.argv[1])(numpy.arange(12, dtype="f").reshape(3, 4)).tolist())
assert not {"tvm", "xgboost", "scipy", "tilescout.search"} & sys.modules.keys()
"""
    printed = subprocess.run([sys.executable, "-c", script, exported], capture_output=True, check=True).stdout
    assert json.loads(printed) == (A @ B + BIAS).tolist()


def test_format_1_still_opens():
    kernel = load(FIXTURES / f"kernel-format-1-{host.architecture()}.tsk")
    assert (kernel.workload, kernel.origin, kernel.operands) == (WORK, "default", ("a",))
    np.testing.assert_array_equal(kernel(A), A @ B + BIAS)


def test_a_loaded_kernel_binds_and_exports_again(tmp_path):
    ts.build("matmul:m=64,n=64,k=256,const_b=1", threads=2).export(tmp_path / "free.tsk")
    load(tmp_path / "free.tsk").bind(b=np.ones((256, 64), "f")).export(tmp_path / "bound.tsk")
    for threads in (1, 2):
        assert (load(tmp_path / "bound.tsk", threads=threads)(np.ones((64, 256), "f")) == 256).all()


def test_damage_anywhere_is_refused_or_harmless(exported, tmp_path):
    whole, path, refused = exported.read_bytes(), tmp_path / "damaged.tsk", 0
    places = [*range(0, len(whole), len(whole) // 40), *range(len(whole) - 250, len(whole), 3)]
    for place in places:
        for data in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]):
            path.write_bytes(data)
            try:
                np.testing.assert_array_equal(load(path)(A), A @ B + BIAS)
            except ts.ArchiveError:
                refused += 1
    assert refused > len(places)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": ["avx2048"]}, "this CPU lacks: avx2048"),
        ({"architecture": "riscv64"}, "holds code for riscv64"),
        ({"format": 99}, "Upgrade tilescout"),
    ],
)
def test_a_file_for_something_else_is_refused(exported, tmp_path, changes, message):
    with pytest.raises(ts.ArchiveError, match=message):
        load(with_manifest(exported, tmp_path / "other.tsk", **changes))


def test_missing_files_and_folders_are_named(exported, tmp_path):
    with pytest.raises(ts.ArchiveError, match=r"Cannot open .*absent\.tsk"):
        load(tmp_path / "absent.tsk")
    with pytest.raises(ts.ArchiveError, match=r"Cannot write .*absent"):
        load(exported).export(tmp_path / "absent" / "layer.tsk")
