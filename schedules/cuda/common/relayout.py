"""Copy an operand that a mainloop cannot read as it lies into rows of whole, aligned 16-byte chunks.

A constant operand is copied once, ahead of time. Any other takes a launch of its own in each call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilescout.intrinsics.ptx import transfers
from tilescout.intrinsics.ptx.arithmetic import join, widen
from tilescout.ir.builder import Index, both, equal
from tilescout.ir.sizes import highest
from tilescout.ops.matrix_layout import MatrixLayout
from tilescout.schedules.cuda.common.epilogue import each_item
from tilescout.schedules.cuda.common.vectors import per_chunk
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide

_COPY = "_copy"


@dataclass(frozen=True)
class GemmOperand:
    """Matrices in a named memory, in any layout."""

    memory: str
    # From a batch, a row and a column to the element's offset, and whether it exists: image padding does not.
    locate: Callable[[KernelWriter, Index, Index, Index], tuple[Index, Any]]
    # Whether neighbours in memory lie along a row, or else down a column.
    row_major: bool = True


def dense(memory: str, rows: int, pitch: int) -> GemmOperand:
    return GemmOperand(memory, lambda _, batch, row, column: ((batch * rows + row) * pitch + column, True))


def strided(memory: str, layout: MatrixLayout) -> GemmOperand:
    return GemmOperand(
        memory, lambda _, batch, row, column: (layout.offset(batch, row, column, divide), True), layout.is_row_major
    )


def relayout(
    call: Call,
    operand: GemmOperand,
    shape: tuple[int, int, int],
    pitch: int,
    *,
    dtype: str | None = None,
    zero_point: int = 0,
    gathered_chunks: int = 1,
    overlaps: bool = False,
) -> GemmOperand:
    """A row-major copy of `shape`, with its rows padded to `pitch`. What does not exist is filled with the zero point.

    `dtype` may widen it to 32 bits, which takes the zero point off. If the operand is not row-major, neighbouring
    threads write `gathered_chunks` chunks of one row before they go down to the next. With `overlaps`, which
    needs sm_90, a call's copies run side by side, and the launch after them sets itself up meanwhile.
    """
    name, (batches, rows, columns) = operand.memory, shape
    dtype, ahead = dtype or call.memories[name].dtype, name if call.memories[name].constant else None
    size, chunk = batches * rows * pitch, per_chunk(dtype)
    overlaps = overlaps and not ahead
    follows = overlaps and any(each.endswith(_COPY) for each in call.memories)
    copy = call.prepared(name, (batches * rows, pitch), dtype) if ahead else call.workspace(name + _COPY, size, dtype)
    # Neighbouring threads read neighbouring elements.
    width = pitch if operand.row_major else gathered_chunks * chunk
    items = each_item(call, f"relayout_{name}", size // chunk, prepares=ahead, overlaps=follows, waits=False)
    with items as (writer, item):
        if overlaps:
            writer.evaluate(transfers.start_next_launch())
        batch, strip, row, piece = _unravel(writer, item, batches, pitch // width, rows, width // chunk)
        first, source, values = writer.let("column", strip * width + piece * chunk), writer.array(name), []
        for column in (first + each for each in range(chunk)):
            offset, exists = operand.locate(writer, batch, row, column)
            value = source.load(offset, both(exists, columns == pitch or column < columns), zero_point)
            if dtype != source.dtype:
                value = tirx.Cast(dtype, value) - zero_point if dtype == "int32" else widen(value, source.dtype)
            values.append(value)
        words = [writer.let("word", join(values[each : each + chunk // 4])) for each in range(0, chunk, chunk // 4)]
        address = writer.array(copy).address((batch * rows + row) * pitch + first)
        writer.evaluate(transfers.store("global", address, words))
        if follows:
            # The next launch waits for this one alone, so this one must not end before the last.
            with writer.when(equal(item, 0)):
                writer.evaluate(transfers.wait_for_last_launch())
    return dense(copy, rows, pitch)


def _unravel(writer: KernelWriter, number: Index, *sizes: int) -> list[Index]:
    """As `coordinates`, with no arithmetic for the axes of size 1."""
    found = iter(writer.unflatten(number, *([size for size in sizes if highest(size) > 1] or [1])))
    return [next(found) if highest(size) > 1 else 0 for size in sizes]
