import re

import numpy as np
import pytest

import tilescout as ts
from tilescout import backends
from tilescout.backends.npu.validation import calibration

SMALL = """
clock_mhz = 500
grid = { rows = 2, columns = 3 }
unit = { m = 8, n = 4, k = 16, cycles = 2, types = ["uint8", "float32"] }
l1.bytes = 4096
accumulator.bytes = 512
dram.gb_per_s = 10
noc.bytes_per_cycle = 8
"""


def described(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.toml").write_text(text, encoding)
    return ts.target(f"npu:{tmp_path / 'mine.toml'}")


@pytest.mark.parametrize("name", [name for name in backends.names() if name.startswith("npu")])
def test_shipped_descriptions_mark_what_is_assumed(name):
    target = ts.target(name)
    assert target.name == name
    assert "dram.latency_cycles" in target.describe()["assumed"]
    assert len(target.fitted) <= 8


@pytest.mark.parametrize("shape", ["m = 8, n = 4, k = 16", "m = 3, n = 12, k = 5"])
def test_a_users_file_needs_no_code(tmp_path, shape):
    target = described(tmp_path, SMALL.replace("m = 8, n = 4, k = 16", shape))
    work = ts.workload("matmul:m=21,n=30,k=50,dtype=uint8")
    a, b = work.sample_inputs().values()
    np.testing.assert_array_equal(ts.build(work, target.name)(a, b), a.astype(np.int32) @ b.astype(np.int32))


def test_a_changed_figure_is_another_machine_and_a_changed_encoding_is_not(tmp_path):
    plain = described(tmp_path, SMALL).identity
    assert described(tmp_path, f"# mine\n{SMALL}".replace("\n", "\r\n"), "utf-16").identity == plain
    assert described(tmp_path, SMALL, "utf-8-sig").identity == plain
    assert described(tmp_path, SMALL.replace("= 10", "= 11")).identity != plain


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gb_per_s", "gb_per_sec", "dram.gb_per_sec is unknown. Did you mean dram.gb_per_s?"),
        ("l1.bytes = 4096", "", "l1.bytes is missing"),
        ("l1.bytes = 4096", "l1 = 4096", "the key l1 is unknown"),
        ("4096", '"4 KiB"', "l1.bytes must be a whole number"),
        ("4096", "4 KiB", "l1.bytes = 4 KiB"),
        ("4096", "100", "l1.bytes is too small"),
        ("l1.bytes", "l0a.bytes = 512\nl1.bytes", "l0a.bytes and l0b.bytes go together"),
        ("l1.bytes", "unified_buffer.bytes = 64\nl1.bytes", "unified_buffer.bytes is too small"),
        ("rows = 2", "rows = 0", "grid.rows must be a whole number above 0"),
        ("rows = 2", "rows = 2.5", "grid.rows"),
        ("rows = 2", "rows = true", "grid.rows"),
        ("500", "nan", "clock_mhz"),
        ("k = 16", "k = 100000", "unit.k must be a whole number from 2, up to 256"),
        ("cycles = 2, ", "", "unit.cycles is missing"),
        ("cycles = 2", 'dataflow = "rs"', "unit.dataflow='rs' is unknown"),
        ("cycles = 2", 'cycles = 2, dataflow = "ws"', "unit.cycles has no place"),
        ('"float32"', '"flaot32"', "unit.types has the unknown type 'flaot32'. Did you mean float32?"),
        ('"float32"', '"bfp8"', "unit.n must be a multiple of 16"),
        ('["uint8", "float32"]', "{ int8 = { cycle = 1 } }", "Did you mean unit.types.int8.cycles?"),
        ('["uint8", "float32"]', "{ int8 = 16 }", "unit.types.int8 must be a table"),
        ("clock_mhz", 'assumed = ["clock"]\nclock_mhz', "assumed lists 'clock'"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, old, new, message):
    with pytest.raises(ts.Error, match=re.escape(message)):
        described(tmp_path, SMALL.replace(old, new))


def test_the_released_machines_keep_their_records():
    digests = [ts.target(name).identity["features"][0] for name in ("npu", "npu:wormhole", "npu:gemmini")]
    assert digests == ["65f423a0d89dce99", "78751bf3e3404942", "07b2a4959b5914c2"]


def test_unknown_names_and_missing_files(tmp_path):
    with pytest.raises(ts.Error, match="Did you mean npu:wormhole"):
        ts.target("npu:wormhol")
    with pytest.raises(ts.Error, match="Cannot read"):
        ts.target(f"npu:{tmp_path}/absent.toml")


def test_fitted_constants_go_back_into_any_layout_of_file(tmp_path):
    constants = dict.fromkeys(calibration.UNCERTAIN, 0.5)
    for target in (described(tmp_path, SMALL), ts.target("npu")):
        fitted = described(tmp_path, calibration.rewritten(target, constants, [*constants]))
        assert fitted.identity == calibration.calibrated(target, constants).identity
        assert fitted.fitted == calibration.UNCERTAIN
        assert not set(fitted.assumed) & set(constants)
