"""The GEMM micro-kernel: a strip of A times a panel of B, accumulated in a register tile."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilescout.family import Knobs
from tilescout.intrinsics.cpu.vector import prefetch
from tilescout.ir.builder import Index, ceil_div, select
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import Extent, highest, lowest, maximum, possible
from tilescout.ir.vectors import PrimExpr
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.writer import Writer, index

_LINE_BYTES = 64


def prefetch_slices(following: Matrix, k_steps: int, strips: Extent, strip: Index, vectors: int = 1) -> list[Matrix]:
    """The part of the next panel that one strip prefetches, with a row for each k step.

    Weights come from L3 or beyond, several times slower than a tile uses them. If the strips that use one panel each
    prefetch a part of the next, none waits.
    """
    if highest(strips) < 2:
        return []
    # The fewest strips decide how many prefetches are written, so the bound should be tight.
    strips, starts = maximum(strips, max(2, possible(strips)[0])), [following.start]
    if not following.rows_are_dense:
        # Each vector has a panel of its own. Enough strips take one each, and a few take a part of them all.
        taken = [strip % vectors] if lowest(strips) >= vectors else range(vectors)
        starts = [following.offset(0, vector * following.row_stride) for vector in taken]
        strips, strip = (strips // vectors, strip // vectors) if len(starts) < vectors else (strips, strip)
    stride = ceil_div(following.row_stride, strips)
    return [Matrix(following.array, start + strip * (k_steps * stride), stride) for start in starts]


def _listed(matrices: Matrix | Sequence[Matrix]) -> Sequence[Matrix]:
    return [matrices] if isinstance(matrices, Matrix) else matrices


def micro_kernel(
    writer: Writer,
    tile: RegisterTile,
    rows: Sequence[Matrix],
    panel: Matrix | Sequence[Matrix],
    k_steps: Index,
    knobs: Knobs,
    masked: bool = False,
    upcoming: Matrix | Sequence[Matrix] | None = None,
) -> None:
    """Accumulate `rows` times `panel` in the tile, and meanwhile prefetch `upcoming` into L2.

    A tile of several products takes a panel for each. Reads the knobs `unroll` and `prefetch`, if present.
    """
    unit, lanes, unroll = tile.unit, tile.lanes, knobs.get("unroll", 1)
    panels = [replace(each, start=writer.let("panel_start", each.start)) for each in _listed(panel)]
    line = _LINE_BYTES // numpy_type(panels[0].array.dtype).itemsize
    # Where each vector has a panel of its own, one prefetch of it serves this many steps.
    apart = bool(knobs.get("prefetch")) and not panels[0].rows_are_dense
    steps_in_line = max(1, line // panels[0].row_stride) if apart else 1
    unroll = max(unroll, steps_in_line)

    def words(operand: Matrix, row: Index, column: Index, count: int, valid: int | None = None) -> PrimExpr:
        if unit.depth == 1:
            return operand.floats(row, column, count, valid)
        return unit.words(operand.array.load(operand.offset(row, column * unit.depth), count * unit.depth))

    def prefetch_step(step: Index) -> None:
        if apart:
            # Past a panel's end, it is the panel that takes its place in the next tile.
            length = panels[0].column_stride
            step = writer.let("ahead", step + select(step < length, index(0), (tile.vectors - 1) * length))
        columns = range(0, sum(tile.widths) // len(panels) * unit.depth, panels[0].row_stride if apart else line)
        for each, column in itertools.product(panels, columns):
            writer.evaluate(prefetch(each.array.address(each.offset(step, column))))

    def accumulate(step: Index, starts_line: bool = True) -> None:
        if (ahead := knobs.get("prefetch")) and starts_line:
            prefetch_step(step + ahead)

        def weights(vector: int) -> PrimExpr:
            product, own = divmod(vector, tile.vectors)
            return words(panels[product], step, own * lanes, lanes, tile.widths[vector] if masked else None)

        tile.accumulate(lambda row: words(rows[row], 0, step, 1), weights)

    for group in writer.loop("step", k_steps // unroll):
        for each in _listed(upcoming or ()):
            for column in range(0, unroll * highest(each.row_stride), line):
                writer.evaluate(prefetch(each.array.address(each.offset(group * unroll, column)), level=2))
        for within in range(unroll):
            accumulate(group * unroll + within, within % steps_in_line == 0)
    if unroll > 1:
        for step in writer.loop("step", k_steps, k_steps // unroll * unroll):
            accumulate(step)
