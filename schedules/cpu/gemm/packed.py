"""The general matmul: a Goto/BLIS GEMM with packed panels of b, and cache blocks over m, n and k."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, Program, Ranges, register
from tilescout.ir.builder import Index, ceil_div, smaller
from tilescout.ops import Matmul
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, GemmFamily
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, OperandB, PackedOperand, write_gemm
from tilescout.schedules.cpu.gemm.packed_weights import PackedWeights, activation_offset, unit_for
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix, along_row, pack_columns
from tilescout.schedules.cpu.writer import Writer


def gemm_of(work: Matmul, target: Cpu) -> CpuGemm:
    unit = unit_for(work, target)
    return CpuGemm(target, work.batches, work.m, work.n, ceil_div(work.k, unit.depth), unit, products=work.products)


def runs_along_n(work: Matmul) -> bool:
    """Whether the micro-kernel can read every weight as it lies."""
    return not work.trans_b and all(each.is_row_major for each in work.layouts[1:])


def channel_of(work: Matmul, column: Index) -> Index:
    """A column's place along the output's last axis."""
    channels = work.output.shape[-1]
    return column if channels == work.n else column % channels


@register
class PackedMatmul(GemmFamily[Matmul]):
    name = "packed"
    op = "matmul"
    other_ops = ("einsum",)
    gemm = staticmethod(gemm_of)

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        gemm = gemm_of(work, target)
        unit = gemm.unit
        # The unit reads whole words of its own type.
        readable = work.dtype == unit.left_dtype and work.k % unit.depth == 0 and not activation_offset(work, unit)
        readable = readable and (work.layouts[0].is_row_major or not work.quantised)
        must_pack_b = work.const_b or not runs_along_n(work) or work.weight_dtype != "float32"
        return gemm.ranges() | {
            "pack_a": [0, 1] if readable else [1],
            "pack_b": [1] if must_pack_b else [0, 1],
            "prefetch": [0, 8, 32],
        }

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        small_b = 4 * work.k * work.n <= target.l1_bytes
        packing = {"pack_a": int(not work.layouts[0].is_row_major), "pack_b": int(not small_b), "prefetch": 0}
        return gemm_of(work, target).default(packs_b=not work.const_b) | packing

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        return write_matmul(work, target, knobs)


def write_matmul(work: Matmul, target: Cpu, knobs: Knobs, serves: Contraction | None = None) -> Program:
    """`serves` is another workload whose operands are the same in memory, and gives the program its signature."""
    gemm = gemm_of(work, target)
    width, b_layouts = knobs["vectors"] * target.lanes, work.layouts[1:]
    sizes = b_layouts[0].distinct.shape[0], work.k, work.n, width
    panels = PackedWeights(serves or work, target, *sizes, apart=bool(knobs.get("apart")))
    # Integer weights are packed whole even when they change, since the column sums span all of k.
    whole = work.const_b or work.quantised
    packs = (partial(panels.pack, layout.distinct) for layout in b_layouts)
    frame = Frame(serves or work, panels.operand("b_panels") if whole else None, *packs)
    writer = frame.writer

    def panel(product: int, micro: MicroPanel) -> Matrix:
        matrix = Matrix.of(frame.all_weights[product], b_layouts[product], micro.batch)
        return matrix.at(micro.k_start * gemm.unit.depth, micro.number * width)

    def pack_b(product: int, micro: MicroPanel, copy: Matrix) -> None:
        for columns in writer.lengths(micro.number, work.n, width):
            panels.pack_panel(writer, panel(product, micro), copy, _length(writer, work, gemm, micro), columns)

    def operand_b(product: int) -> OperandB:
        if whole:
            return panels.as_operand(frame.all_weights[product], b_layouts[product].distinct_batch)
        if knobs["pack_b"]:
            return PackedOperand(partial(pack_b, product))
        return InPlaceOperand(partial(panel, product), ragged=True)

    def compensate(tile: RegisterTile, batch: Index, column: Index) -> None:
        for product, weights in enumerate(frame.all_weights):
            panels.compensate(tile, weights, b_layouts[product].distinct_batch(batch), column, product)

    write_products(frame, work, gemm, knobs, list(map(operand_b, range(work.products))), compensate)
    return frame.program()


def _length(writer: Writer, work: Matmul, gemm: CpuGemm, micro: MicroPanel) -> Index:
    """The elements of k in a block."""
    depth = gemm.unit.depth
    length = micro.k_steps * depth
    return writer.let("length", smaller(length, work.k - micro.k_start * depth)) if work.k % depth else length


def write_products(
    frame: Frame,
    work: Matmul,
    gemm: CpuGemm,
    knobs: Knobs,
    b: Sequence[OperandB],
    compensate: Callable[[RegisterTile, Index, Index], None] = lambda tile, batch, column: None,
) -> None:
    """The matmul's `a` times each of `b`, and its epilogue. `compensate` corrects a finished tile first."""
    writer, a_layout, out = frame.writer, work.layouts[0], work.out_layout
    unit, lanes, rows = gemm.unit, gemm.target.lanes, knobs["rows"]

    def strip(micro: MicroPanel) -> Matrix:
        return Matrix.of(frame.activations, a_layout, micro.batch).at(micro.row, micro.k_start * unit.depth)

    def pack_a(micro: MicroPanel, copy: Matrix) -> None:
        source, length = strip(micro), _length(writer, work, gemm, micro)
        for row in writer.loop("row", micro.rows):
            # What follows the end of k meets weights of zero, so any integers will do there, but a NaN would not.
            if work.k % unit.depth and not work.quantised:
                copy.store(row, (micro.k_steps - 1) * unit.depth, copy.array.zeros(unit.depth))

            def move(k_index: Index, count: int, row: Index = row) -> None:
                loaded = source.array.load(source.offset(row, k_index), count)
                copy.array.store(copy.offset(row, k_index), frame.for_unit(loaded, unit))

            along_row(writer, length, lanes * unit.depth if source.rows_are_dense else 1, move)

    def pack_transposed_a(micro: MicroPanel, copy: Matrix) -> None:
        for height in writer.lengths(micro.number, work.m, rows):
            pack_columns(writer, strip(micro), copy, height, micro.k_steps, lanes)

    def store(tile: RegisterTile, batch: Index, row: Index, column: Index) -> None:
        compensate(tile, batch, column)
        origin = writer.let("corner", out.offset(batch, row, column)) if out.is_strided else None
        for down, vector in itertools.product(range(tile.rows), range(tile.vectors)):
            if origin is None:
                offset = writer.let("offset", out.offset(batch, row + down, column + vector * lanes))
            else:
                offset = origin + (down * out.rows[0].stride + vector * lanes)
            sums = [tile[down, each] for each in range(vector, len(tile.widths), tile.vectors)]
            frame.epilogue.store_products(sums, offset, channel_of(work, column + vector * lanes), tile.widths[vector])

    by_columns = not (a_layout.is_row_major or work.quantised)
    packed_a = PackedOperand(pack_transposed_a if by_columns else pack_a, by_columns)
    a = packed_a if knobs["pack_a"] else InPlaceOperand(strip)
    output = partial(Matrix.of, frame.epilogue.out, out) if out.is_strided else None
    write_gemm(writer, gemm, knobs, a, b, store, output)
