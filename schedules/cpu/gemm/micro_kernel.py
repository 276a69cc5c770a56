"""The GEMM micro-kernel: a strip of A times a panel of B, accumulated in a register tile."""

from collections.abc import Sequence

from tilescout.family import Knobs
from tilescout.intrinsics.cpu.vector import prefetch
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.vectors import Expression
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.writer import Writer

_LINE_BYTES = 64


def prefetch_slice(following: Matrix, k_steps: int, strips: int, strip: Index) -> Matrix | None:
    """The part of the next panel that one strip prefetches, with a row for each k step.

    Weights come from L3 or beyond, several times slower than a tile uses them. If the strips that use one panel each
    prefetch a part of the next, none waits.
    """
    if strips < 2:
        return None
    stride = ceil_div(following.row_stride, strips)
    return Matrix(following.array, following.start + strip * (k_steps * stride), stride)


def micro_kernel(
    writer: Writer,
    tile: RegisterTile,
    rows: Sequence[Matrix],
    panel: Matrix,
    k_steps: Index,
    knobs: Knobs,
    masked: bool = False,
    upcoming: Matrix | None = None,
) -> None:
    """Accumulate `rows` times `panel` in the tile, and meanwhile prefetch `upcoming` into L2.

    Reads the knobs `unroll` and `prefetch`, if present.
    """
    unit, lanes, unroll = tile.unit, tile.lanes, knobs.get("unroll", 1)
    panel = Matrix(panel.array, writer.let("panel_start", panel.start), panel.row_stride)
    line = _LINE_BYTES // numpy_type(panel.array.dtype).itemsize

    def words(operand: Matrix, row: Index, column: Index, count: int, valid: int | None = None) -> Expression:
        if unit.depth == 1:
            return operand.floats(row, column, count, valid)
        return unit.words(operand.array.load(operand.offset(row, column * unit.depth), count * unit.depth))

    def accumulate(step: Index) -> None:
        if ahead := knobs.get("prefetch"):
            for column in range(0, sum(tile.widths) * unit.depth, line):
                writer.evaluate(prefetch(panel.array.address(panel.offset(step + ahead, column))))
        tile.accumulate(
            lambda row: words(rows[row], 0, step, 1),
            lambda vector: words(panel, step, vector * lanes, lanes, tile.widths[vector] if masked else None),
        )

    for group in writer.loop("step", k_steps // unroll):
        if upcoming:
            for column in range(0, unroll * upcoming.row_stride, line):
                writer.evaluate(prefetch(upcoming.array.address(upcoming.offset(group * unroll, column)), level=2))
        for within in range(unroll):
            accumulate(group * unroll + within)
    if unroll > 1:
        for step in writer.loop("step", k_steps, k_steps // unroll * unroll):
            accumulate(step)
