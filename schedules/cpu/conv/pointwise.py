"""A 1x1 convolution as the matmul that it is, with the knobs of the family packed."""

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Program, Ranges, register
from tilescout.ir.builder import Index
from tilescout.ops import Matmul
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, GemmFamily
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, PackedOperand, write_gemm
from tilescout.schedules.cpu.gemm.packed import PackedMatmul, gemm_of, write_matmul
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix, pack_panel

_TYPE_FIELDS = ("dtype", "out_dtype", "zero_point", "narrow_weights")


def _as_matmul(work: Conv2d) -> Matmul:
    """The product alone. The convolution's own epilogue follows it."""
    if _weights_are_a(work):
        return Matmul(batch=work.n, m=work.oc, n=work.h * work.w, k=work.ic)
    shared = {name: getattr(work, name) for name in _TYPE_FIELDS}
    return Matmul(m=work.n * work.h * work.w, n=work.oc, k=work.ic, trans_b=True, const_b=True, **shared)


def _weights_are_a(work: Conv2d) -> bool:
    return work.layout == "nchw" and work.h * work.w > 1


@register
class Pointwise(GemmFamily[Conv2d]):
    name = "pointwise"
    op = "conv2d"

    def gemm(self, work: Conv2d, target: Cpu) -> CpuGemm:
        return gemm_of(_as_matmul(work), target)

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        if (work.kernel, work.stride, work.groups) != ((1, 1), (1, 1), 1) or any(work.pad):
            raise ScheduleError("it is for a 1x1 kernel with no stride, padding or groups.")
        if _weights_are_a(work) and {work.dtype, work.weight_dtype} != {"float32"}:
            raise ScheduleError("in NCHW it is for float32.")
        ranges = PackedMatmul().knobs(_as_matmul(work), target)
        return ranges | {"pack_a": [0]} if _weights_are_a(work) else ranges

    def default(self, work: Conv2d, target: Cpu) -> Knobs:
        return PackedMatmul().default(_as_matmul(work), target)

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 5

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        matmul = _as_matmul(work)
        if not _weights_are_a(work):
            return write_matmul(matmul, target, knobs, serves=work)
        frame, pixels, lanes = Frame(work), matmul.n, target.lanes
        writer, width = frame.writer, knobs["vectors"] * lanes

        def strip(micro: MicroPanel) -> Matrix:
            return Matrix(frame.weights, 0, work.ic).at(micro.row, micro.k_start)

        def panel(micro: MicroPanel) -> Matrix:
            planes = Matrix(frame.activations, micro.batch * (work.ic * pixels), pixels)
            return planes.at(micro.k_start, micro.number * width)

        def pack_b(micro: MicroPanel, copy: Matrix) -> None:
            for columns in writer.lengths(micro.number, pixels, width):
                pack_panel(writer, panel(micro), copy, micro.k_steps, columns, lanes)

        def store(tile: RegisterTile, image: Index, channel: Index, pixel: Index) -> None:
            origin = writer.let("corner", (image * work.oc + channel) * pixels + pixel)
            for row, vector in tile.indices():
                offset = origin + (row * pixels + vector * lanes)
                frame.epilogue.store_pixels(tile[row, vector], offset, channel + row, tile.widths[vector])

        b = PackedOperand(pack_b) if knobs["pack_b"] else InPlaceOperand(panel, ragged=True)
        gemm, out = gemm_of(matmul, target), Matrix(frame.epilogue.out, 0, pixels)
        write_gemm(writer, gemm, knobs, InPlaceOperand(strip), b, store, lambda image: out.at(image * work.oc, 0))
        return frame.program()
