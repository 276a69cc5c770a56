"""Deformable convolution on a CPU: the GEMM, whose packing of a block samples the image. No column matrix is made."""

from dataclasses import replace
from functools import partial

from tilescout.backends.cpu.target import Cpu
from tilescout.family import register
from tilescout.intrinsics.cpu.vector import multiply_add
from tilescout.ir.builder import Index, both
from tilescout.ir.sizes import highest
from tilescout.ir.vectors import splat
from tilescout.ops.deformable import DeformableConv
from tilescout.ops.layers import PANEL
from tilescout.schedules.bilinear import Corner, corners, position_of
from tilescout.schedules.cpu.gemm.blocking import CpuGemm
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, PackedOperand, write_gemm
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.layers.family import CpuLayer
from tilescout.schedules.cpu.matrix import Matrix, along_row, fill_with
from tilescout.schedules.cpu.writer import Array, Writer

# A block of samples this large stays in L2 with its partial sums, while every panel of weights passes over it.
_BLOCK_PIXELS = 96
# Each row of a register tile takes an address register.
_MOST_ROWS = 12


@register
class CpuDeformableConv(CpuLayer[DeformableConv]):
    name = op = "deform_conv"

    def write(self, writer: Writer, work: DeformableConv, target: Cpu, arrays: dict[str, Array]) -> None:
        gemm, lanes = (
            CpuGemm(target, work.groups, work.pixels, work.columns, work.terms, k_multiple=work.run),
            target.lanes,
        )
        vectors = PANEL // lanes
        fitting = (rows for rows in range(1, _MOST_ROWS + 1) if gemm.tiles.registers(rows, vectors) <= target.registers)
        rows = max(fitting)
        # A task takes every column, so that no pixel is sampled twice.
        blocks = {"rows": rows, "vectors": vectors, "m_block": _BLOCK_PIXELS, "n_block": work.columns}

        def sample(strip: MicroPanel, copy: Matrix) -> None:
            for row in writer.loop("row", strip.rows):
                position = position_of(writer, work, strip.row + row)
                for run in writer.loop("run", strip.k_steps // work.run):
                    found = corners(
                        writer, work, arrays.__getitem__, position, strip.batch, strip.k_start + run * work.run
                    )
                    _interpolate(writer, arrays["x"], found, copy.at(row, run * work.run), work.run, lanes)

        def weights(panel: MicroPanel) -> Matrix:
            start = ((panel.batch * work.panels + panel.number) * work.terms + panel.k_start) * PANEL
            return Matrix(arrays["weights"], start, PANEL)

        def store(tile: RegisterTile, group: Index, pixel: Index, column: Index) -> None:
            for row, vector in tile.indices():
                offset = (pixel + row) * work.out_channels + group * work.columns + column + vector * lanes
                arrays["out"].store(offset, tile[row, vector], tile.widths[vector])

        knobs = replace(gemm, m=highest(gemm.m)).default(packs_b=False) | blocks
        write_gemm(writer, gemm, knobs, PackedOperand(sample), InPlaceOperand(weights, prepacked=True), store)


def _interpolate(writer: Writer, x: Array, found: list[Corner], to: Matrix, length: int, lanes: int) -> None:
    def add(some: list[Corner], first: bool, channel: Index, count: int) -> None:
        total = splat(0.0, count) if first else to.floats(0, channel, count)
        for corner in some:
            total = multiply_add(x.load(corner.offset + channel, count), splat(corner.weight, count), total)
        to.store(0, channel, total)

    with writer.when(both(found[0].inside, found[-1].inside)):
        along_row(writer, length, min(lanes, 1 << length.bit_length() - 1), partial(add, found, True))
    with writer.otherwise():
        fill_with(writer, to.array, to.start, length, to.array.zeros(1), lanes)
        for corner in found:
            with writer.when(corner.inside):
                # Adding cannot be repeated, so these vectors do not overlap.
                for channel, count in writer.pieces("channel", length, min(lanes, length & -length)):
                    add([corner], False, channel, count)
