"""Transposed convolution with no inserted zeros: a product gives each input pixel's share of every tap, and each output
pixel then adds up the shares that land on it."""

from collections.abc import Iterator

from tilescout.intrinsics.vector import Expression, splat
from tilescout.ops.conv2d_transpose import Conv2dTranspose
from tilescout.schedules.cpu.blocking import Product
from tilescout.schedules.cpu.channels_last import Outlet, read_image
from tilescout.schedules.cpu.contraction import Frame
from tilescout.schedules.cpu.matrix import Matrix, padded_stride
from tilescout.schedules.cpu.panels import Panels, unit_for
from tilescout.schedules.cpu.product import InPlace, Piece, write_product
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.writer import Array, Index, Writer, both, ceil_div, equal
from tilescout.space import Family, Knobs, Program, Ranges, register
from tilescout.targets.cpu import Cpu


def _product(work: Conv2dTranspose, target: Cpu) -> Product:
    unit, columns = unit_for(work, target), work.kernel[0] * work.kernel[1] * work.group_oc
    return Product(target, work.groups, work.n * work.h * work.w, columns, ceil_div(work.group_ic, unit.depth), unit)


@register
class Shares(Family[Conv2dTranspose, Cpu]):
    name = "shares"
    op = "conv2d_transpose"
    target = "cpu"

    def knobs(self, work: Conv2dTranspose, target: Cpu) -> Ranges:
        return _product(work, target).ranges()

    def default(self, work: Conv2dTranspose, target: Cpu) -> Knobs:
        return _product(work, target).default(copies_right=False)

    def check(self, work: Conv2dTranspose, target: Cpu, knobs: Knobs) -> None:
        _product(work, target).check(knobs)

    def features(self, work: Conv2dTranspose, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return _product(work, target).features(knobs)

    def priority(self, work: Conv2dTranspose, target: Cpu) -> float:
        return 1

    def schedule(self, work: Conv2dTranspose, target: Cpu, knobs: Knobs) -> Program:
        product, lanes, taps = _product(work, target), target.lanes, work.kernel[0] * work.kernel[1]
        panels = Panels(work, target, work.groups, work.group_ic, product.n, knobs["vectors"] * lanes)

        def lay_out(writer: Writer, weight: Array, laid_out: Array) -> None:
            def element(group: Index, term: Index, column: Index) -> Expression:
                kernel = (group * work.group_ic + term) * work.group_oc + column % work.group_oc
                return weight.load(kernel * taps + column // work.group_oc)

            panels.fill_by_element(writer, laid_out, element)

        frame = Frame(work, panels.operand("weight_panels"), lay_out)
        writer, image = frame.writer, read_image(frame, work, target, product.unit)
        # Room after each row for a whole last vector.
        stride = padded_stride(product.n + lanes)
        shares = Matrix(writer.scratch("shares", work.groups * product.m * stride, work.sum_dtype), 0, stride)

        def strip(piece: Piece) -> Matrix:
            pixels = Matrix(image.array, piece.batch * image.group_stride, image.pixel_stride)
            return pixels.at(piece.number * knobs["rows"], piece.first_step * product.unit.depth)

        def store(tile: RegisterTile, group: Index, pixel: Index, column: Index) -> None:
            panels.correct(tile, frame.weights, group, column)
            for row, vector in tile.places():
                place = shares.place(group * product.m + pixel + row, column + vector * lanes)
                shares.array.store(place, tile[row, vector])

        write_product(writer, product, knobs, InPlace(strip), panels.side(frame.weights), store)
        outlet = Outlet(frame, work, target)
        extents = {"image": work.n, "row": work.out_h, "column": work.out_w, "group": work.groups}
        for number, row, column, group in each_item(writer, target.threads, 16 * work.output.size, **extents):
            for channel, valid in writer.pieces("channel", work.group_oc, lanes):
                total = writer.register("total", splat(0, lanes, work.sum_dtype))
                for tap_row, source_row in _sources(writer, work, 0, row):
                    for tap, source_column in _sources(writer, work, 1, column):
                        pixel = group * product.m + (number * work.h + source_row) * work.w + source_column
                        place = shares.place(pixel, (tap_row * work.kernel[1] + tap) * work.group_oc + channel)
                        total.set(total.value + shares.array.load(place, lanes))
                pixel = (number * work.out_h + row) * work.out_w + column
                outlet.store(total.value, pixel, group * work.group_oc + channel, valid)
        outlet.finish()
        return frame.program()


def _sources(writer: Writer, work: Conv2dTranspose, axis: int, place: Index) -> Iterator[tuple[Index, Index]]:
    """Along one axis, each tap that lands on an output place, and the input place that it comes from."""
    stride = work.stride[axis]
    for tap in writer.loop("tap", work.kernel[axis]):
        reach = writer.let("reach", place + work.pad[axis] - tap * work.dilation[axis])
        for _ in writer.when(both(reach >= 0, equal(reach % stride, 0), reach < (work.h, work.w)[axis] * stride)):
            yield tap, reach // stride
