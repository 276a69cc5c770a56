"""The loop nest of a blocked matrix product. Matmul and convolution differ only in where its sides come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tilescout.schedules.cpu.blocking import Grid, Product
from tilescout.schedules.cpu.matrix import Matrix, choose, fetch_block, padded_stride
from tilescout.schedules.cpu.multiply import multiply, share_to_fetch
from tilescout.schedules.cpu.tasks import each_task_with, share, unflatten
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.writer import Array, Index, Writer, smaller
from tilescout.space import Knobs


@dataclass(frozen=True)
class Piece:
    """One strip of the left side's rows, or one panel of the right side's columns, over some of the steps."""

    batch: Index
    number: Index
    first_step: Index
    steps: Index


@dataclass(frozen=True)
class InPlace:
    """A side that is read where it lies."""

    # For a strip, rows by terms; for a panel, steps by elements.
    view: Callable[[Piece], Matrix]
    # Whether a ragged panel ends with its last column, so that loads must be masked.
    ragged: bool = False
    # Whether a panel's steps follow each other in memory, so that the next panel can be fetched early.
    laid_out: bool = False


@dataclass(frozen=True)
class Copied:
    """A side that each task copies into its own memory."""

    fill: Callable[[Piece, Matrix], None]


@dataclass(frozen=True)
class Gathered:
    """A left side whose rows lie anywhere, so it adds its own product to the tile, given a panel and what to fetch."""

    accumulate: Callable[[RegisterTile, Piece, Matrix, Matrix | None], None]


Left = InPlace | Copied | Gathered


class Sink(Protocol):
    def __call__(self, tile: RegisterTile, batch: Index, row: Index, column: Index, /) -> None:
        """Store a finished tile."""


def write_product(
    writer: Writer,
    product: Product,
    knobs: Knobs,
    left: Left,
    right: InPlace | Copied,
    sink: Sink,
    output: Callable[[Index], Matrix] | None = None,
) -> None:
    """Each task owns a block of the output, and sums it a block of steps at a time.

    With order="rows" a strip stays in L1 while the block's panels pass it from L2; with "columns" a panel stays.
    `output` gives the matrix that the sink writes for a batch, so that its lines can be fetched during the last sums.
    """
    grid, unit, lanes = Grid(product, knobs), product.unit, product.target.lanes
    by_rows = knobs["order"] == "rows"
    strip_stride = padded_stride(grid.block_steps) * unit.depth
    sides = (
        _Side(left, "strip", grid.rows * strip_stride, strip_stride, 1 if by_rows else grid.block_strips),
        _Side(
            right,
            "panel",
            padded_stride(grid.block_steps * grid.width) * unit.depth,
            grid.width * unit.depth,
            grid.block_panels if by_rows else 1,
        ),
    )
    tile_size = grid.rows * grid.width

    def allocate() -> tuple[list[Array | None], Array | None]:
        dtypes = (unit.left_dtype, unit.right_dtype)
        copies = [side.allocate(writer, dtype) for side, dtype in zip(sides, dtypes, strict=True)]
        # Kept apart from the output, tile after tile: that works for any output type and layout, and reads in order.
        size = grid.block_strips * grid.block_panels * tile_size
        return copies, writer.scratch("partial", size, unit.sum_dtype) if grid.step_blocks > 1 else None

    for task, (copies, partial) in each_task_with(writer, grid.tasks, product.threads, allocate):
        batch, across, down = unflatten(writer, task, batch=product.batches, across=grid.across, down=grid.down)
        spans = [_span(writer, grid.strips, grid.down, down), _span(writer, grid.panels, grid.across, across)]
        outer, inner = (0, 1) if by_rows else (1, 0)
        for block in writer.loop("step_block", grid.step_blocks):
            first_step = writer.let("first_step", block * grid.block_steps)
            even = product.steps == grid.step_blocks * grid.block_steps
            steps = (
                grid.block_steps if even else writer.let("steps", smaller(grid.block_steps, product.steps - first_step))
            )

            def piece(side: int, slot: Index) -> Piece:
                return Piece(batch, writer.let(sides[side].name, spans[side][0] + slot), first_step, steps)  # noqa: B023

            if copies[inner] is not None:
                for slot in writer.loop("slot", spans[inner][1]):
                    sides[inner].fill(piece(inner, slot), copies[inner], slot)
            for outer_slot in writer.loop("outer", spans[outer][1]):
                resident = piece(outer, outer_slot)
                sides[outer].fill(resident, copies[outer], 0)
                for inner_slot in writer.loop("inner", spans[inner][1]):
                    passing = piece(inner, inner_slot)
                    strip, panel = (resident, passing) if by_rows else (passing, resident)
                    panel_view = sides[1].view(panel, copies[1], inner_slot if by_rows else 0)
                    saved = writer.let("saved", (outer_slot * sides[inner].slots + inner_slot) * tile_size)
                    fetch = None
                    if isinstance(right, InPlace) and right.laid_out:
                        following = right.view(_following(grid, panel, block, spans[1], by_rows))
                        fetch = share_to_fetch(
                            following, grid.block_steps, grid.block_strips, strip.number - spans[0][0]
                        )
                    if output:
                        for _ in writer.when(block >= grid.step_blocks - 1):
                            corner = output(batch).at(strip.number * grid.rows, panel.number * grid.width)
                            _fetch_output(writer, product, grid, corner)
                    for rows in writer.lengths(strip.number, product.m, grid.rows):
                        for columns in writer.lengths(panel.number, product.n, grid.width):
                            tile = RegisterTile(writer, lanes, rows, columns, unit)
                            if isinstance(left, Gathered):
                                left.accumulate(tile, strip, panel_view, fetch)
                            else:
                                strip_view = sides[0].view(strip, copies[0], 0 if by_rows else inner_slot)
                                masked = isinstance(right, InPlace) and right.ragged
                                own = strip_view.rows(writer, rows)
                                multiply(writer, tile, own, panel_view, steps, knobs, masked, fetch)
                            for finished in _carry(writer, tile, partial, saved, block, grid.step_blocks):
                                sink(finished, batch, strip.number * grid.rows, panel.number * grid.width)


@dataclass(frozen=True)
class _Side:
    source: Left
    name: str
    piece_size: int
    row_stride: int
    slots: int

    def allocate(self, writer: Writer, dtype: str) -> Array | None:
        copied = isinstance(self.source, Copied)
        return writer.scratch(f"{self.name}s", self.slots * self.piece_size, dtype) if copied else None

    def fill(self, piece: Piece, copy: Array | None, slot: Index) -> None:
        if isinstance(self.source, Copied):
            self.source.fill(piece, self.view(piece, copy, slot))

    def view(self, piece: Piece, copy: Array | None, slot: Index) -> Matrix:
        if isinstance(self.source, InPlace):
            return self.source.view(piece)
        assert copy is not None
        return Matrix(copy, slot * self.piece_size, self.row_stride)


def _following(grid: Grid, panel: Piece, block: Index, span: tuple[Index, Index], by_rows: bool) -> Piece:
    """The piece that takes this one's place in the cache: the same task's, or else that of the task beside it."""
    first, count = span
    same_steps = False if by_rows else panel.number + 1 < first + count
    more_steps = block < grid.step_blocks - 1
    number = (panel.number if by_rows else first) + choose(more_steps, 0, count)
    step = choose(more_steps, panel.first_step + grid.block_steps, 0)
    return Piece(
        panel.batch, choose(same_steps, panel.number + 1, number), choose(same_steps, panel.first_step, step), 0
    )


def _fetch_output(writer: Writer, product: Product, grid: Grid, corner: Matrix) -> None:
    """Only for an output that outgrows L2: for one that is there already, it is a loss."""
    if 4 * product.batches * product.m * product.n > product.threads * product.target.l2_bytes:
        fetch_block(writer, corner, grid.rows, grid.width + 1)


def _span(writer: Writer, total: int, parts: int, part: Index) -> tuple[Index, Index]:
    """The first piece and the number of pieces in one part."""
    start, stop = share(total, parts, part)
    return writer.let("first", start), total // parts if total % parts == 0 else writer.let("count", stop - start)


def _carry(
    writer: Writer, tile: RegisterTile, partial: Array | None, start: Index, block: Index, blocks: int
) -> Iterator[RegisterTile]:
    """Add the earlier blocks' sums. Give the tile if this block is the last, and else save it for the next."""
    if partial is None:
        yield tile
        return
    places = [(place, start + number * tile.lanes) for number, place in enumerate(tile.places())]
    for _ in writer.when(block > 0):
        for place, saved in places:
            tile[place] += partial.load(saved, tile.lanes)
    for more in writer.cases(block < blocks - 1):
        if more:
            for place, saved in places:
                partial.store(saved, tile[place])
        else:
            yield tile
