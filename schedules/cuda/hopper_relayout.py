"""Copy an operand that TMA cannot read as it lies into rows that it can."""

from collections.abc import Callable

from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx_math import join
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.hopper_pipeline import ROW_MULTIPLE
from tilescout.schedules.cuda.writer import Call
from tilescout.schedules.writer import Index, ceil_div, round_up

_THREADS = 256
# Two threads fill one 32-byte sector.
_SECTOR = 2 * ROW_MULTIPLE


def padded(rows: int, columns: int) -> int:
    """The length of the copy's rows."""
    if rows * round_up(columns, _SECTOR) > MOST_ELEMENTS:
        raise ScheduleError("an operand, padded for TMA, would be too large for 32-bit indices.")
    return round_up(columns, _SECTOR)


def relayout(
    call: Call, name: str, rows: int, columns: int, pitch: int, place: Callable[[Index, Index], Index], gathers: bool
) -> str:
    """Name a copy with rows of `pitch`, zero past `columns`. A constant operand is copied once, ahead of time.

    `place` finds a row's element in the operand. It `gathers` if the operand runs down the rows instead of along them.
    """
    operand = call.memories[name]
    if operand.constant:
        copy = call.prepared(name, (rows, pitch))
    else:
        copy = call.workspace(f"{name}_rows", rows * pitch, operand.dtype)
    runs = rows * pitch // ROW_MULTIPLE
    writer = call.kernel(
        f"relayout_{name}", ceil_div(runs, _THREADS), _THREADS, prepares=name if operand.constant else None
    )
    run = writer.let("run", writer.block[0] * _THREADS + writer.thread)
    if gathers:
        row, column = run // 2 % rows, run // (2 * rows) * _SECTOR + run % 2 * ROW_MULTIPLE
    else:
        row, column = run // (pitch // ROW_MULTIPLE), run % (pitch // ROW_MULTIPLE) * ROW_MULTIPLE
    for _ in writer.when(run < runs):
        row, column = writer.let("row", row), writer.let("column", column)
        halves = [writer.array(name).load(place(row, column + each), column + each < columns) for each in range(8)]
        words = [writer.let("word", join(halves[each : each + 2])) for each in range(0, 8, 2)]
        address = writer.array(copy).address(row * pitch + column)
        writer.ptx("st.global.v4.b32 [$address], $words;", address=address, words=words)
    return copy
