"""Copy an operand that TMA cannot read as it lies into rows that it can."""

from collections.abc import Callable
from typing import Any

from tilescout.errors import ScheduleError
from tilescout.intrinsics import ptx_memory
from tilescout.intrinsics.ptx_math import join
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.epilogue import each_item
from tilescout.schedules.cuda.hopper_pipeline import ROW_MULTIPLE
from tilescout.schedules.cuda.writer import Call, both, coordinates
from tilescout.schedules.writer import Index, round_up

# The end of the name of a copy that each call makes.
COPY = "_copy"
# Two threads fill one 32-byte sector.
_SECTOR = 2 * ROW_MULTIPLE
# From a row and a column of the copy to their place in the operand, and whether they have one.
Finder = Callable[[Index, Index], tuple[Index, Any]]


def padded(rows: int, columns: int) -> int:
    """The length of the copy's rows."""
    if rows * round_up(columns, _SECTOR) > MOST_ELEMENTS:
        raise ScheduleError("an operand, padded for TMA, would be too large for 32-bit indices.")
    return round_up(columns, _SECTOR)


def relayout(call: Call, name: str, rows: int, columns: int, pitch: int, find: Finder, gathers: bool = False) -> str:
    """Name a copy with rows of `pitch`, zero past `columns`. A constant operand is copied once, ahead of time.

    It `gathers` if the operand runs down the copy's rows instead of along them.
    """
    operand = call.memories[name]
    if operand.constant:
        copy = call.prepared(name, (rows, pitch))
    else:
        copy = call.workspace(name + COPY, rows * pitch, operand.dtype)
    stage = name if operand.constant else None
    for writer, run in each_item(call, f"relayout_{name}", rows * pitch // ROW_MULTIPLE, prepares=stage):
        if gathers:
            sector, row, half = coordinates(writer, run, pitch // _SECTOR, rows, 2)
            column = writer.let("column", sector * _SECTOR + half * ROW_MULTIPLE)
        else:
            row, chunk = coordinates(writer, run, rows, pitch // ROW_MULTIPLE)
            column = writer.let("column", chunk * ROW_MULTIPLE)
        halves = []
        for each in range(ROW_MULTIPLE):
            place, exists = find(row, column + each)
            halves.append(writer.array(name).load(place, both(exists, columns == pitch or column + each < columns)))
        words = [writer.let("word", join(halves[each : each + 2])) for each in range(0, ROW_MULTIPLE, 2)]
        writer.evaluate(ptx_memory.store("global", writer.array(copy).address(row * pitch + column), words))
    return copy
