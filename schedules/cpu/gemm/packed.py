"""The general matmul: a Goto/BLIS GEMM with packed panels of b, and cache blocks over m, n and k."""

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, Program, Ranges, register
from tilescout.ir.builder import Index, ceil_div, smaller
from tilescout.ops import Matmul
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, GemmFamily
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, PackedOperand, write_gemm
from tilescout.schedules.cpu.gemm.packed_weights import PackedWeights, activation_offset, unit_for
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix, along_row, pack_panel
from tilescout.schedules.cpu.writer import Array


def gemm_of(work: Matmul, target: Cpu) -> CpuGemm:
    unit = unit_for(work, target)
    return CpuGemm(target, work.batches, work.m, work.n, ceil_div(work.k, unit.depth), unit)


def matrix_a(work: Matmul, array: Array, batch: Index) -> Matrix:
    return Matrix(array, batch * (work.m * work.k), work.k)


def matrix_b(work: Matmul, array: Array, batch: Index) -> Matrix:
    """As k by n, however it is stored."""
    start = batch * (work.k * work.n)
    return Matrix(array, start, work.k).transposed if work.trans_b else Matrix(array, start, work.n)


@register
class PackedMatmul(GemmFamily[Matmul]):
    name = "packed"
    op = "matmul"
    gemm = staticmethod(gemm_of)

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        gemm = gemm_of(work, target)
        unit = gemm.unit
        # The unit reads whole words of its own type.
        readable = work.dtype == unit.left_dtype and work.k % unit.depth == 0 and not activation_offset(work, unit)
        must_pack_b = work.const_b or work.trans_b or work.weight_dtype != "float32"
        return gemm.ranges() | {
            "pack_a": [0, 1] if readable else [1],
            "pack_b": [1] if must_pack_b else [0, 1],
            "prefetch": [0, 8, 32],
        }

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        small_b = 4 * work.k * work.n <= target.l1_bytes
        packing = {"pack_a": 0, "pack_b": int(not small_b), "prefetch": 0}
        return gemm_of(work, target).default(packs_b=not work.const_b) | packing

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        return write_matmul(work, target, knobs)


def write_matmul(work: Matmul, target: Cpu, knobs: Knobs, serves: Contraction | None = None) -> Program:
    """`serves` is another workload whose operands are the same in memory, and gives the program its signature."""
    gemm = gemm_of(work, target)
    unit, lanes, rows, width = gemm.unit, target.lanes, knobs["rows"], knobs["vectors"] * target.lanes
    panels = PackedWeights(work, target, work.batches, work.k, work.n, width)
    # Integer weights are packed whole even when they change, since the column sums span all of k.
    whole = work.const_b or work.quantised
    frame = Frame(
        serves or work,
        panels.operand("b_panels") if whole else None,
        lambda writer, given, packed: panels.pack(writer, packed, lambda batch: matrix_b(work, given, batch)),
    )
    writer = frame.writer

    def strip(micro: MicroPanel) -> Matrix:
        return matrix_a(work, frame.activations, micro.batch).at(micro.number * rows, micro.k_start * unit.depth)

    def panel(micro: MicroPanel) -> Matrix:
        return matrix_b(work, frame.weights, micro.batch).at(micro.k_start, micro.number * width)

    def pack_a(micro: MicroPanel, copy: Matrix) -> None:
        source, length = strip(micro), micro.k_steps * unit.depth
        if work.k % unit.depth:
            # What follows the end of k meets weights of zero, so any integers will do there.
            length = writer.let("length", smaller(length, work.k - micro.k_start * unit.depth))
        for row in writer.loop("row", smaller(rows, work.m - micro.number * rows)):

            def move(k_index: Index, count: int, row: Index = row) -> None:
                loaded = source.array.load(source.offset(row, k_index), count)
                copy.array.store(copy.offset(row, k_index), frame.for_unit(loaded, unit))

            along_row(writer, length, lanes * unit.depth, move)

    def pack_b(micro: MicroPanel, copy: Matrix) -> None:
        for columns in writer.lengths(micro.number, work.n, width):
            pack_panel(writer, panel(micro), copy, micro.k_steps, columns, lanes)

    def store(tile: RegisterTile, batch: Index, row: Index, column: Index) -> None:
        panels.compensate(tile, frame.weights, batch, column)
        origin = writer.let("corner", (batch * work.m + row) * work.n + column)
        for down, vector in tile.indices():
            offset, channel = origin + (down * work.n + vector * lanes), column + vector * lanes
            frame.epilogue.store_channels(tile[down, vector], offset, channel, tile.widths[vector])

    a = PackedOperand(pack_a) if knobs["pack_a"] else InPlaceOperand(strip)
    per_task = PackedOperand(pack_b) if knobs["pack_b"] else InPlaceOperand(panel, ragged=True)
    b = panels.as_operand(frame.weights) if whole else per_task
    out = Matrix(frame.epilogue.out, 0, work.n)
    write_gemm(writer, gemm, knobs, a, b, store, lambda batch: out.at(batch * work.m, 0))
    return frame.program()
