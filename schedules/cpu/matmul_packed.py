"""The general matmul: packed panels of b, a register tile, and cache blocks over m, n and k."""

from tilescout.ops import Matmul
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.blocking import Product
from tilescout.schedules.cpu.contraction import Frame
from tilescout.schedules.cpu.matrix import Matrix, along_row, fill_panel
from tilescout.schedules.cpu.panels import Panels, activation_offset, unit_for
from tilescout.schedules.cpu.product import Copied, InPlace, Piece, write_product
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.writer import Array, Index, ceil_div, smaller
from tilescout.space import Family, Knobs, Program, Ranges, register
from tilescout.targets.cpu import Cpu


def product_of(work: Matmul, target: Cpu) -> Product:
    unit = unit_for(work, target)
    return Product(target, work.batches, work.m, work.n, ceil_div(work.k, unit.depth), unit)


def matrix_a(work: Matmul, array: Array, batch: Index) -> Matrix:
    return Matrix(array, batch * (work.m * work.k), work.k)


def matrix_b(work: Matmul, array: Array, batch: Index) -> Matrix:
    """As k by n, however it is stored."""
    start = batch * (work.k * work.n)
    return Matrix(array, start, work.k).transposed if work.trans_b else Matrix(array, start, work.n)


@register
class Packed(Family[Matmul, Cpu]):
    name = "packed"
    op = "matmul"
    target = "cpu"

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        product = product_of(work, target)
        unit = product.unit
        # The unit reads whole words of its own type.
        readable = work.dtype == unit.left_dtype and work.k % unit.depth == 0 and not activation_offset(work, unit)
        must_pack_b = work.const_b or work.trans_b or work.dtype != "float32"
        return product.ranges() | {
            "pack_a": [0, 1] if readable else [1],
            "pack_b": [1] if must_pack_b else [0, 1],
            "prefetch": [0, 8, 32],
        }

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        small_b = 4 * work.k * work.n <= target.l1_bytes
        packing = {"pack_a": 0, "pack_b": int(not small_b), "prefetch": 0}
        return product_of(work, target).default(copies_right=not work.const_b) | packing

    def check(self, work: Matmul, target: Cpu, knobs: Knobs) -> None:
        product_of(work, target).check(knobs)

    def features(self, work: Matmul, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return product_of(work, target).features(knobs)

    def priority(self, work: Matmul, target: Cpu) -> float:
        return 1

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        return write_matmul(work, target, knobs)


def write_matmul(work: Matmul, target: Cpu, knobs: Knobs, serves: Contraction | None = None) -> Program:
    """`serves` is another workload whose operands are the same in memory, and gives the program its signature."""
    product = product_of(work, target)
    unit, lanes, rows, width = product.unit, target.lanes, knobs["rows"], knobs["vectors"] * target.lanes
    panels = Panels(work, target, work.batches, work.k, work.n, width)
    # Integer weights are laid out whole even when they change, since the column sums span all of k.
    whole = work.const_b or work.quantised
    frame = Frame(
        serves or work,
        panels.operand("b_panels") if whole else None,
        lambda writer, b, laid_out: panels.fill_from(writer, laid_out, lambda batch: matrix_b(work, b, batch)),
    )
    writer = frame.writer

    def strip(piece: Piece) -> Matrix:
        return matrix_a(work, frame.activations, piece.batch).at(piece.number * rows, piece.first_step * unit.depth)

    def panel(piece: Piece) -> Matrix:
        return matrix_b(work, frame.weights, piece.batch).at(piece.first_step, piece.number * width)

    def copy_strip(piece: Piece, copy: Matrix) -> None:
        source, terms = strip(piece), piece.steps * unit.depth
        if work.k % unit.depth:
            # What follows the last term meets weights of zero, so any integers will do there.
            terms = writer.let("terms", smaller(terms, work.k - piece.first_step * unit.depth))
        for row in writer.loop("row", smaller(rows, work.m - piece.number * rows)):

            def move(term: Index, count: int, row: Index = row) -> None:
                loaded = source.array.load(source.place(row, term), count)
                copy.array.store(copy.place(row, term), frame.for_unit(loaded, unit))

            along_row(writer, terms, lanes * unit.depth, move)

    def copy_panel(piece: Piece, copy: Matrix) -> None:
        for columns in writer.lengths(piece.number, work.n, width):
            fill_panel(writer, panel(piece), copy, piece.steps, columns, lanes)

    def store(tile: RegisterTile, batch: Index, row: Index, column: Index) -> None:
        panels.correct(tile, frame.weights, batch, column)
        corner = writer.let("corner", (batch * work.m + row) * work.n + column)
        for down, vector in tile.places():
            place, channel = corner + (down * work.n + vector * lanes), column + vector * lanes
            frame.epilogue.store_channels(tile[down, vector], place, channel, tile.widths[vector])

    left = Copied(copy_strip) if knobs["pack_a"] else InPlace(strip)
    right = (
        panels.side(frame.weights) if whole else Copied(copy_panel) if knobs["pack_b"] else InPlace(panel, ragged=True)
    )
    out = Matrix(frame.epilogue.out, 0, work.n)
    write_product(writer, product, knobs, left, right, store, lambda batch: out.at(batch * work.m, 0))
    return frame.program()
