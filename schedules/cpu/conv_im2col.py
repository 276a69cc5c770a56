"""Convolution through a column matrix: made whole before the product, or a panel of pixels at a time within it."""

from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.matrix import Matrix, along_row, padded_stride
from tilescout.schedules.cpu.product import Copied, InPlace, Piece
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.windows import WindowFamily, Windows, product_of
from tilescout.schedules.writer import Index, smaller
from tilescout.space import Knobs, Ranges, register
from tilescout.targets.cpu import Cpu

_MOST_COLUMN_BYTES = 256 << 20


@register
class Im2col(WindowFamily):
    name = "im2col"
    algo = "im2col"

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        product = product_of(work, target)
        fits = 4 * product.batches * product.m * padded_stride(product.steps) <= _MOST_COLUMN_BYTES
        return super().knobs(work, target) | {"columns": ["panel", "whole"] if fits else ["panel"]}

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 1

    def left(self, windows: Windows, knobs: Knobs) -> InPlace | Copied:
        writer, product, rows = windows.writer, windows.product, knobs["rows"]
        depth, image = product.unit.depth, windows.image.array
        length = windows.run_steps * depth

        def copy_window(group: Index, pixel: Index, first_run: Index, runs: Index, to: Matrix) -> None:
            corner = windows.corner(group, pixel)
            for run in writer.loop("run", runs):
                start = corner + windows.run_start(first_run + run)

                def move(term: Index, count: int, run: Index = run, start: Index = start) -> None:
                    to.array.store(to.place(0, run * length + term), image.load(start + term, count))

                along_row(writer, length, min(product.target.lanes * depth, 1 << length.bit_length() - 1), move)

        def copy_strip(strip: Piece, copy: Matrix) -> None:
            first_run, runs = strip.first_step // windows.run_steps, strip.steps // windows.run_steps
            for row in writer.loop("row", smaller(rows, product.m - strip.number * rows)):
                copy_window(strip.batch, strip.number * rows + row, first_run, runs, copy.at(row, 0))

        if knobs["columns"] == "panel":
            return Copied(copy_strip)
        stride = padded_stride(product.steps) * depth
        size = product.batches * product.m * stride
        columns = Matrix(writer.scratch("columns", size, image.dtype), 0, stride)
        for group, pixel in each_item(writer, product.threads, 16 * size, group=product.batches, pixel=product.m):
            copy_window(group, pixel, 0, windows.runs, columns.at(group * product.m + pixel, 0))
        return InPlace(
            lambda strip: columns.at(strip.batch * product.m + strip.number * rows, strip.first_step * depth)
        )
