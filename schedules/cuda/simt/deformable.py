"""Deformable convolution on a GPU: a GEMM whose tile of A is sampled from the image into shared memory."""

import itertools

from tilescout.family import register
from tilescout.intrinsics.ptx import transfers
from tilescout.ir.builder import Index, both, ceil_div, smaller
from tilescout.ir.emitter import Value
from tilescout.ir.vectors import constant
from tilescout.ops.deformable import DeformableConv
from tilescout.ops.layers import PANEL
from tilescout.schedules.bilinear import corners, position_of
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, store_run
from tilescout.schedules.cuda.common.writer import Call, Items, KernelWriter
from tilescout.schedules.cuda.simt.small_families import CudaThreads

# A thread's accumulators are a square of this size, and it moves runs of this length.
_RUN = 4
# A block's pixels, its output channels, and the terms of a tile.
_ROWS, _COLUMNS, _DEPTH = 32, 64, 32
_THREADS = _ROWS * _COLUMNS // _RUN**2
# In bytes. The padding spreads a thread's run of terms over the banks.
_SAMPLES_PITCH, _WEIGHTS_PITCH = 4 * (_ROWS + _RUN), 4 * _COLUMNS


@register
class CudaDeformableConv(CudaThreads[DeformableConv]):
    name = op = "deform_conv"

    def write(self, call: Call, work: DeformableConv, items: Items) -> None:
        grid = ceil_div(work.pixels, _ROWS), work.groups, ceil_div(work.columns, _COLUMNS)
        writer = call.kernel("deform_conv", grid[0] * grid[1] * grid[2], _THREADS)
        strip, group, panel = writer.unflatten(writer.block[0], *grid)
        samples, weights = writer.shared(_DEPTH * _SAMPLES_PITCH), writer.shared(_DEPTH * _WEIGHTS_PITCH)
        down, across = writer.unflatten(writer.thread, _ROWS // _RUN, _COLUMNS // _RUN)
        # A thread samples several runs of one pixel.
        row, first = writer.unflatten(writer.thread, _ROWS, _THREADS // _ROWS)
        position = position_of(writer, work, smaller(strip * _ROWS + row, work.pixels - 1))
        column, sums = writer.let("column", panel * _COLUMNS + across * _RUN), writer.registers("sums", _RUN**2, fill=0)
        for tile in writer.loop("tile", ceil_div(work.terms, _DEPTH)):
            # Loads come before the barrier, so that they overlap the other warps' products.
            runs = [(first + each) * _RUN for each in range(0, _DEPTH // _RUN, _THREADS // _ROWS)]
            sampled = [_sampled(writer, work, position, group, tile * _DEPTH + term) for term in runs]
            terms = [down + each for each in range(0, _DEPTH, _ROWS // _RUN)]
            loaded = [_weights(writer, work, group, tile * _DEPTH + term, column) for term in terms]
            writer.synchronise()
            for term, values in zip(runs, sampled, strict=True):
                for each, value in enumerate(values):
                    writer.evaluate(
                        transfers.store("shared", samples + (term + each) * _SAMPLES_PITCH + 4 * row, [value])
                    )
            for term, values in zip(terms, loaded, strict=True):
                writer.evaluate(transfers.store("shared", weights + term * _WEIGHTS_PITCH + 4 * _RUN * across, values))
            writer.synchronise()
            for term in writer.unrolled("term", _DEPTH):
                a, b = writer.registers("a", _RUN), writer.registers("b", _RUN)
                writer.evaluate(transfers.load("shared", a[:], samples + term * _SAMPLES_PITCH + 4 * _RUN * down))
                writer.evaluate(transfers.load("shared", b[:], weights + term * _WEIGHTS_PITCH + 4 * _RUN * across))
                for number, (left, right) in enumerate(itertools.product(a, b)):
                    sums[number] += left * right
        count = aligned_run(_RUN, work.columns)
        for each, start in itertools.product(range(_RUN), range(0, _RUN, count)):
            pixel = strip * _ROWS + down * _RUN + each
            with writer.when(both(pixel < work.pixels, column + start < work.columns)):
                offset = pixel * work.out_channels + group * work.columns + column + start
                store_run(writer, writer.array("out"), offset, sums.run(each * _RUN + start, count))


def _sampled(
    writer: KernelWriter, work: DeformableConv, position: list[Index], group: Index, term: Index
) -> list[Value]:
    """A run of terms, with zeros past the last."""
    count, values = aligned_run(_RUN, work.run), writer.registers("sampled", _RUN, fill=0)
    for start in range(0, _RUN, count):
        with writer.when(work.terms % _DEPTH == 0 or term + start < work.terms):
            for corner in corners(writer, work, writer.array, position, group, term + start):
                run = load_run(writer, writer.array("x"), corner.offset, count, corner.inside, "global.nc")
                for each, value in enumerate(run, start):
                    values[each] += corner.weight * value
    return values[:]


def _weights(writer: KernelWriter, work: DeformableConv, group: Index, term: Index, column: Index) -> list[Value]:
    panel, within = map(constant, writer.unflatten(column, work.panels + 1, PANEL))
    start = ((group * work.panels + panel) * work.terms + term) * PANEL + within
    return load_run(
        writer, writer.array("weights"), start, _RUN, both(panel < work.panels, term < work.terms), "global.nc"
    )
