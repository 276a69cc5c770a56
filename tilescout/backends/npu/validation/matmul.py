"""Measured matmuls: tt-metal's on a grid, and SCALE-Sim's on one systolic array."""

import dataclasses
from typing import Any

from tilescout import tables
from tilescout.backends.npu.keys import LONGEST_SIDE, SHORTEST_SIDE, STREAMED, Unit
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation.rows import (
    Kind,
    Measured,
    choice,
    positive_number,
    type_in,
    unit_in,
    whole_number,
)
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import BLOCK_FLOATS
from tilescout.ops import Matmul
from tilescout.schedules.npu.blocking import NpuBlocking, tiles_of
from tilescout.schedules.npu.matmul import Blocked
from tilescout.schedules.npu.stages import GemmShape

_BLOCKS = ("in0_block_w", "out_subblock_h", "out_subblock_w", "out_block_h", "out_block_w", "per_core_m", "per_core_n")
_STORAGE = {"in0_storage": ("a", "input_in"), "in1_storage": ("b", "weight_in"), "out_storage": ("out", "out_in")}
_SYSTOLIC = ("array_rows", "array_cols", "dataflow", "compute_cycles", "stall_cycles")


def _read(row: tables.Row, target: Npu) -> Measured:
    return (_systolic if "dataflow" in row.cells else _timed)(row, target)


MATMUL = Kind(("m", "n", "k"), ("time_ns", "dtype", "math_fidelity", "grid", *_STORAGE, *_BLOCKS, *_SYSTOLIC), _read)


def _timed(row: tables.Row, target: Npu) -> Measured:
    """A 2D multicast matmul with its partial sums in L1, in tt-metal's terms."""
    cells = row.cells
    unit = unit_in(cells, type_in(cells, "dtype", target), target)
    setup: dict[str, Any] = {"units": (unit,), "sum_bytes": target.measured_sum_bytes, **_grid(cells, target)}
    machine = dataclasses.replace(target, **setup)
    shape = _shape(cells)
    work = Matmul.create({"m": shape.m, "n": shape.n, "k": shape.k, "dtype": unit.dtype})
    memories = {column: choice(cells, column, ["dram", "l1"], "dram") for column in _STORAGE}

    if any(column in cells for column in _BLOCKS):
        plan = _given_plan(cells, machine, unit, shape)
    else:
        held = tuple((knob, memories[column]) for column, (_, knob) in _STORAGE.items())
        [plan] = Blocked().plans(work, machine, Blocked().guess(work, machine, held))
    resident = [operand for column, (operand, _) in _STORAGE.items() if memories[column] == "l1"]
    schedule = Blocked().write_plan(work, plan, resident, bfp_out=unit.dtype in BLOCK_FLOATS)
    return Measured(row.line, work, read(schedule.mod["main"], work, machine), setup, positive_number(cells, "time_ns"))


def _given_plan(cells: dict[str, str], machine: Npu, unit: Unit, shape: GemmShape) -> NpuBlocking:
    tiles = tiles_of(shape, unit)
    blocks, sub_blocks, waves = [], [], []
    for side, letter, cores in (("m", "h", machine.rows), ("n", "w", machine.columns)):
        columns = f"per_core_{side}", f"out_block_{letter}", f"out_subblock_{letter}"
        share = whole_number(cells, columns[0], ceil_div(getattr(tiles, side), cores))
        block = whole_number(cells, columns[1], share)
        sub_block = whole_number(cells, columns[2], 1)
        if share * cores < getattr(tiles, side):
            raise ValueError(f"{columns[0]}={share} on {cores} cores does not cover {getattr(tiles, side)} tiles.")
        if share % block or block % sub_block:
            raise ValueError(
                f"{columns[2]}={sub_block} must divide {columns[1]}={block}, and that {columns[0]}={share}."
            )
        blocks.append(block)
        sub_blocks.append(sub_block)
        waves.append(min(share // block, ceil_div(getattr(tiles, side), block)))
    return NpuBlocking(
        target=machine,
        unit=unit,
        shape=shape,
        m_block=blocks[0],
        n_block=blocks[1],
        k_block=min(whole_number(cells, "in0_block_w", 1), tiles.k),
        sums="l1",
        given_sub_block=(sub_blocks[0], sub_blocks[1]),
        given_waves=(waves[0], waves[1]),
    )


def _systolic(row: tables.Row, target: Npu) -> Measured:
    """SCALE-Sim's GEMM mode: one array that never waits, so the whole GEMM is one block."""
    cells = row.cells
    dataflow = choice(cells, "dataflow", list(STREAMED))
    rows, columns = (whole_number(cells, column, highest=LONGEST_SIDE) for column in ("array_rows", "array_cols"))
    if min(rows, columns) < SHORTEST_SIDE:
        raise ValueError(f"array_rows and array_cols must be at least {SHORTEST_SIDE}.")
    # The array's rows and columns hold the two axes that stay. The third's tile may have any length.
    m, n, k = (columns, rows, rows) if dataflow == "is" else (rows, columns, rows)
    unit, shape = Unit("float16", m, n, k, dataflow), _shape(cells)
    setup: dict[str, Any] = {"units": (unit,), "unit_efficiency": 1.0, "rows": 1, "columns": 1}
    setup |= {"l1_bytes": 2**62, "accumulator_bytes": 2**62}
    machine, tiles = dataclasses.replace(target, **setup), tiles_of(shape, unit)
    work = Matmul.create({"m": shape.m, "n": shape.n, "k": shape.k, "dtype": unit.dtype})
    plan = NpuBlocking(
        target=machine, unit=unit, shape=shape, m_block=tiles.m, n_block=tiles.n, k_block=tiles.k, depth=1
    )
    program = read(Blocked().write_plan(work, plan, []).mod["main"], work, machine)
    return Measured(row.line, work, program, setup, positive_number(cells, "compute_cycles"), True)


def _shape(cells: dict[str, str]) -> GemmShape:
    return GemmShape(1, *(whole_number(cells, side) for side in "mnk"))


def _grid(cells: dict[str, str], target: Npu) -> dict[str, int]:
    text = cells.get("grid", f"{target.rows}x{target.columns}")
    sides = [side.strip() for side in text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")]
    if len(sides) != 2 or not all(side.isdecimal() and 1 <= int(side) <= 1024 for side in sides):
        raise ValueError(f"grid={text[:40]} must be ROWSxCOLUMNS, as in 8x8.")
    return {"rows": int(sides[0]), "columns": int(sides[1])}
