"""A GEMM whose threads load A and B themselves, in aligned 16-byte chunks: the operands of `simt` and `mma`."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tilescout.errors import ScheduleError
from tilescout.ir.builder import Index, both, round_up
from tilescout.ops import Conv2dTranspose
from tilescout.ops.contraction import Contraction
from tilescout.ops.conv2d import Convolution
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.ops.matrix_layout import MatrixLayout
from tilescout.schedules.cuda.common.gemm import Gemm
from tilescout.schedules.cuda.common.relayout import GemmOperand, relayout, strided
from tilescout.schedules.cuda.common.vectors import per_chunk
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide


class ChunkedGemm(Gemm):
    """`widened` asks for 32-bit operands with the zero point taken off. `im2col` writes the column matrix out."""

    def __init__(self, work: Contraction, widened: bool, im2col: bool) -> None:
        super().__init__(work)
        self._widened, self._im2col = widened, im2col
        self.types = (work.sum_dtype, work.sum_dtype) if widened else (work.dtype, work.weight_dtype)
        self.chunk = per_chunk(self.types[0])
        self.k = round_up(max(1, work.terms), self.chunk)
        if isinstance(work, Convolution):
            # A chunk that is gathered from the image must not straddle two taps.
            self._k_per_tap = work.group_ic if im2col else round_up(work.group_ic, self.chunk)
            self.k = round_up(work.taps * self._k_per_tap, self.chunk)

    def require_indexable(self) -> None:
        work, gathered = self.work, self.implicit and not self._im2col
        a_size = work.n * work.pixels * self._k_per_tap if gathered else self.m * self.k
        # A tile's indices run a little past the end before they are masked.
        if self.batches * max(a_size, self.n * self.k, self.m * self.n) > MOST_ELEMENTS - 2**16:
            raise ScheduleError("with padding, its indices would not fit 32 bits. Split the workload.")

    def operands(self, call: Call) -> Sequence[GemmOperand]:
        """A as m by k and each B as n by k, after the launches that copy them, if any are needed."""
        return self._convolution(call) if self.implicit else self._matmul(call)

    def _matmul(self, call: Call) -> list[GemmOperand]:
        a, *weights = self.work.layouts
        layouts, names = (a, *(each.transposed for each in weights)), [each.name for each in self.work.inputs]
        # A gate's weights are loaded as one tile, so they are read in place only if both can be.
        in_place = all(self._readable(1, each) and each.is_row_major == layouts[1].is_row_major for each in layouts[1:])
        return [
            self._matrices(call, min(number, 1), names[number], layout, in_place if number else self._readable(0, a))
            for number, layout in enumerate(layouts)
        ]

    def _readable(self, number: int, layout: MatrixLayout) -> bool:
        """Whether the mainloop can load A (0) or B (1), which has this layout as rows by k."""
        work = self.work
        if (work.dtype, work.weight_dtype)[number] != self.types[number] or not work.k:
            return False
        # mma transposes B as it loads it, but not bytes.
        transposes = not work.quantised and (number or self._widened)
        return layout.has_aligned_runs(self.chunk) or bool(
            transposes and layout.transposed.has_aligned_runs(self.chunk)
        )

    def _matrices(self, call: Call, number: int, name: str, layout: MatrixLayout, in_place: bool) -> GemmOperand:
        k, stored = self.work.k, layout.distinct

        def locate(_: KernelWriter, batch: Index, row: Index, index: Index) -> tuple[Index, Any]:
            return layout.offset(batch, row, index, divide), k == self.k or index < k

        if in_place:
            return GemmOperand(name, locate, layout.has_aligned_runs(self.chunk))
        zero_point = 0 if number else self.work.zero_point
        copy = relayout(
            call, strided(name, stored), stored.shape, self.k, dtype=self.types[number], zero_point=zero_point
        )
        return GemmOperand(
            copy.memory, lambda writer, batch, *at: copy.locate(writer, layout.distinct_batch(batch, divide), *at)
        )

    def _convolution(self, call: Call) -> tuple[GemmOperand, GemmOperand]:
        work, per_tap = self.work, self._k_per_tap
        image = GemmOperand("x", lambda _, *at: (self.input_offset(*at), True), self.row_major)
        if not (self._im2col or (work.dtype == self.types[0] and self.row_major and work.group_ic == per_tap)):
            image = self._copy_a(call, image, work.n * work.pixels, work.group_ic, per_tap)

        def in_window(writer: KernelWriter, group: Index, pixel: Index, index: Index) -> tuple[Index, Any]:
            tap, channel = writer.unflatten(index, work.taps + 1, per_tap) if self.k > per_tap else (0, index)
            source, inside = _input_pixel(writer, work, pixel, tap)
            return image.locate(writer, group, source, channel)[0], inside

        def in_weight(writer: KernelWriter, group: Index, column: Index, index: Index) -> tuple[Index, Any]:
            tap, channel = writer.unflatten(index, work.taps + 1, per_tap)
            return self.filter_offset(group, column, channel, tap), work.group_ic == per_tap or channel < work.group_ic

        a = GemmOperand(image.memory, in_window, image.row_major)
        if self._im2col:
            a = self._copy_a(call, a, self.m, work.terms, self.k)
        return a, self._copy_b(call, GemmOperand("weight", in_weight), work.taps * per_tap)

    def _copy_a(self, call: Call, a: GemmOperand, rows: int, columns: int, pitch: int) -> GemmOperand:
        shape = self.batches, rows, columns
        return relayout(call, a, shape, pitch, dtype=self.types[0], zero_point=self.work.zero_point)

    def _copy_b(self, call: Call, b: GemmOperand, columns: int) -> GemmOperand:
        return relayout(call, b, (self.batches, self.n, columns), self.k, dtype=self.types[1])


def _input_pixel(writer: KernelWriter, work: Convolution, pixel: Index, tap: Index) -> tuple[Index, Any]:
    """The pixel that an output pixel reads at a tap, both counted through all the images, and whether it exists."""
    image, *position = writer.unflatten(pixel, work.n, *(axis.out for axis in work.window))
    within, conditions = writer.unflatten(tap, *(axis.kernel for axis in work.window)), []
    for axis, place, step in zip(work.window, position, within, strict=True):
        reach, stride = step * axis.dilation, axis.stride
        if transposed := isinstance(work, Conv2dTranspose):
            spread = writer.let("spread", place + axis.before - reach)
            source = writer.let("source", spread // stride)
            conditions.append(spread % stride == 0 if isinstance(spread, int) else tirx.EQ(spread % stride, 0))
        else:
            source = writer.let("source", place * stride - axis.before + reach)
        if transposed or axis.before or axis.after:
            conditions += [source >= 0, source < axis.size]
        image = image * axis.size + source
    return image, both(*conditions)
