import re

import numpy as np
import pytest

import tilescout as ts

MINE = """
clock_mhz = 500
grid = { rows = 2, columns = 3 }
unit = { m = 8, n = 4, k = 16, cycles = 2, types = ["uint8", "float32"] }
l1.bytes = 4096
accumulator.bytes = 512
dram.gb_per_s = 10
noc.bytes_per_cycle = 8
"""


@pytest.mark.parametrize("name", ["npu", "npu:wormhole", "npu:{}/a,b=1.toml"])
def test_a_changed_chip_is_another_machine_that_its_name_gives_back(tmp_path, name):
    (tmp_path / "a,b=1.toml").write_text(MINE)
    base = ts.target(name.format(tmp_path))
    edits = {"l1.bytes": np.int64(2**20), "dram": {"gb_per_s": 400}, "vector.lanes": 8, "unit.types.int8.cycles": 3}
    chip = ts.target(base, changes=edits)
    assert (chip.l1_bytes, chip.dram_gb_per_s, chip.vector_lanes, chip.unit("int8").cycles) == (2**20, 400, 8, 3)
    assert (chip.rows, chip.device) == (base.rows, base.device) and set(base.types) <= set(chip.types)
    assert chip.identity != base.identity and ts.target(base, changes={}) == base
    again = ts.target(chip, changes={"grid.rows": 1, "unit.types": ["int8"]})
    assert (again.rows, again.l1_bytes, again.types, again.unit("int8").cycles) == (1, 2**20, ("int8",), 3)
    assert ts.target(chip.name) == chip and ts.target(again.name) == again


def test_changes_in_a_name():
    chip = ts.target("npu:grid.rows=4, unit.types=[int8, float16],dram.gb_per_s=1e2")
    assert (chip.rows, chip.types, chip.dram_gb_per_s) == (4, ("int8", "float16"), 100)


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("npu", {"l1.byte": 4}, "Did you mean l1.bytes?"),
        ("npu", {"l1.bytes.most": 4}, "l1.bytes is not a table"),
        ("npu", {"l1": 4}, "the key l1 is unknown"),
        ("npu", {"unit": 4}, "the key unit is unknown"),
        ("npu", {"l1 bytes": 4}, "is not a key"),
        ("npu", {"l1.bytes": None}, "l1.bytes must be a number"),
        ("npu", {"l1.bytes": "1MB"}, "l1.bytes must be a whole number"),
        ("npu", {"l1.bytes": 16}, "l1.bytes is too small"),
        ("npu", {"grid.rows": 2.5}, "grid.rows must be a whole number"),
        ("npu", {"grid.rows": True}, "grid.rows must be a whole number"),
        ("npu", {"dram.gb_per_s": float("nan")}, "dram.gb_per_s must be a number above 0"),
        ("npu", [("grid.rows", 2)], "changes must be a dict"),
        ("npu:wormhole", {"unit.cycles": 8}, "each type has its own"),
        ("npu:wormhole,grid.rows=1,grid.rows=2", None, "changed twice"),
        ("npu:wormhole,grid.rows=", None, "grid.rows must be"),
        ("cpu", {"l1.bytes": 4096}, "Only an NPU"),
    ],
)
def test_a_bad_change_names_its_cause(name, edits, message):
    with pytest.raises(ts.TargetError, match=re.escape(message)):
        ts.target(name, changes=edits)
