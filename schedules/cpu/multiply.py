"""The inner loop of every product: rows by a panel, into a register tile."""

from collections.abc import Sequence

from tilescout.deploy.artifact import numpy_type
from tilescout.intrinsics.vector import Expression, prefetch
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.writer import Index, Writer, ceil_div
from tilescout.space import Knobs

_LINE_BYTES = 64


def share_to_fetch(following: Matrix, steps: int, strips: int, strip: Index) -> Matrix | None:
    """One strip's share of the panel that comes next, with a row for each step.

    Weights come from L3 or beyond, several times slower than a tile uses them. If the strips that use one panel fetch
    the next between them, none waits.
    """
    if strips < 2:
        return None
    stride = ceil_div(following.row_stride, strips)
    return Matrix(following.array, following.start + strip * (steps * stride), stride)


def multiply(
    writer: Writer,
    tile: RegisterTile,
    rows: Sequence[Matrix],
    panel: Matrix,
    steps: Index,
    knobs: Knobs,
    masked: bool = False,
    fetch: Matrix | None = None,
) -> None:
    """Add the product of some rows and a panel to the tile, and meanwhile bring `fetch` into L2.

    Reads the knobs `unroll` and `prefetch`, if present.
    """
    unit, lanes, unroll = tile.unit, tile.lanes, knobs.get("unroll", 1)
    panel = Matrix(panel.array, writer.let("panel_start", panel.start), panel.row_stride)
    line = _LINE_BYTES // numpy_type(panel.array.dtype).itemsize

    def words(side: Matrix, row: Index, column: Index, count: int, valid: int | None = None) -> Expression:
        if unit.depth == 1:
            return side.floats(row, column, count, valid)
        return unit.words(side.array.load(side.place(row, column * unit.depth), count * unit.depth))

    def accumulate(step: Index) -> None:
        if ahead := knobs.get("prefetch"):
            for column in range(0, sum(tile.widths) * unit.depth, line):
                writer.evaluate(prefetch(panel.array.address(panel.place(step + ahead, column))))
        tile.accumulate(
            lambda row: words(rows[row], 0, step, 1),
            lambda vector: words(panel, step, vector * lanes, lanes, tile.widths[vector] if masked else None),
        )

    for group in writer.loop("step", steps // unroll):
        if fetch:
            for column in range(0, unroll * fetch.row_stride, line):
                writer.evaluate(prefetch(fetch.array.address(fetch.place(group * unroll, column)), level=2))
        for offset in range(unroll):
            accumulate(group * unroll + offset)
    if unroll > 1:
        for step in writer.loop("step", steps, steps // unroll * unroll):
            accumulate(step)
