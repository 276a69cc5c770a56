"""A GEMM whose threads load A and B themselves, in aligned 16-byte chunks: the operands of `simt` and `mma`."""

from typing import Any

from tvm import tirx

from tilescout.errors import ScheduleError
from tilescout.ir.builder import Index, both, round_up
from tilescout.ops import Conv2dTranspose
from tilescout.ops.contraction import Contraction
from tilescout.ops.conv2d import Convolution
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.common.gemm import Gemm, taps
from tilescout.schedules.cuda.common.relayout import GemmOperand, dense, relayout
from tilescout.schedules.cuda.common.vectors import per_chunk
from tilescout.schedules.cuda.common.writer import Call, KernelWriter


class ChunkedGemm(Gemm):
    """`widened` asks for 32-bit operands with the zero point taken off. `im2col` writes the column matrix out."""

    def __init__(self, work: Contraction, widened: bool, im2col: bool) -> None:
        super().__init__(work)
        self._im2col = im2col
        self.types = (work.sum_dtype, work.sum_dtype) if widened else (work.dtype, work.weight_dtype)
        self.chunk = per_chunk(self.types[0])
        self.k = round_up(max(1, work.terms), self.chunk)
        if isinstance(work, Convolution):
            # A chunk that is gathered from the image must not straddle two taps.
            self._k_per_tap = work.group_ic if im2col else round_up(work.group_ic, self.chunk)
            self.k = round_up(taps(work) * self._k_per_tap, self.chunk)

    def require_indexable(self) -> None:
        work, gathered = self.work, self.implicit and not self._im2col
        a_size = work.n * work.h * work.w * self._k_per_tap if gathered else self.m * self.k
        # A tile's indices run a little past the end before they are masked.
        if self.batches * max(a_size, self.n * self.k, self.m * self.n) > MOST_ELEMENTS - 2**16:
            raise ScheduleError("with padding, its indices would not fit 32 bits. Split the workload.")

    def operands(self, call: Call) -> tuple[GemmOperand, GemmOperand]:
        """A as m by k and B as n by k, after the launches that copy them, if any are needed."""
        return self._convolution(call) if self.implicit else self._matmul(call)

    def _matmul(self, call: Call) -> tuple[GemmOperand, GemmOperand]:
        work, n, k = self.work, self.n, self.work.k
        strides = (k, 1) if work.trans_b else (1, n)

        def in_b(_: KernelWriter, batch: Index, column: Index, index: Index) -> tuple[Index, Any]:
            return batch * (n * k) + column * strides[0] + index * strides[1], k == self.k or index < k

        a, b = dense("a", self.m, k), GemmOperand("b", in_b, work.trans_b)
        if not (work.dtype == self.types[0] and k == self.k):
            a = self._copy_a(call, a, self.m, k, self.k)
        # Tensor cores can transpose 16-bit values as they load them, but not bytes.
        readable = k == self.k if work.trans_b else k and n % self.chunk == 0 and not work.quantised
        return a, b if work.weight_dtype == self.types[1] and readable else self._copy_b(call, b, k)

    def _convolution(self, call: Call) -> tuple[GemmOperand, GemmOperand]:
        work, per_tap = self.work, self._k_per_tap
        image = GemmOperand("x", lambda _, *at: (self.input_offset(*at), True), self.row_major)
        if not (self._im2col or (work.dtype == self.types[0] and self.row_major and work.group_ic == per_tap)):
            image = self._copy_a(call, image, work.n * work.h * work.w, work.group_ic, per_tap)

        def in_window(writer: KernelWriter, group: Index, pixel: Index, index: Index) -> tuple[Index, Any]:
            tap, channel = writer.unflatten(index, taps(work) + 1, per_tap) if self.k > per_tap else (0, index)
            source, inside = _input_pixel(writer, work, pixel, tap)
            return image.locate(writer, group, source, channel)[0], inside

        def in_weight(writer: KernelWriter, group: Index, column: Index, index: Index) -> tuple[Index, Any]:
            tap, channel = writer.unflatten(index, taps(work) + 1, per_tap)
            return self.filter_offset(group, column, channel, tap), work.group_ic == per_tap or channel < work.group_ic

        a = GemmOperand(image.memory, in_window, image.row_major)
        if self._im2col:
            a = self._copy_a(call, a, self.m, work.terms, self.k)
        return a, self._copy_b(call, GemmOperand("weight", in_weight), taps(work) * per_tap)

    def _copy_a(self, call: Call, a: GemmOperand, rows: int, columns: int, pitch: int) -> GemmOperand:
        shape = self.batches, rows, columns
        return relayout(call, a, shape, pitch, dtype=self.types[0], zero_point=self.work.zero_point)

    def _copy_b(self, call: Call, b: GemmOperand, columns: int) -> GemmOperand:
        return relayout(call, b, (self.batches, self.n, columns), self.k, dtype=self.types[1])


def _input_pixel(writer: KernelWriter, work: Convolution, pixel: Index, tap: Index) -> tuple[Index, Any]:
    """The pixel that an output pixel reads at a tap, both counted through all the images, and whether it exists."""
    image, *position = writer.unflatten(pixel, work.n, work.out_h, work.out_w)
    within, conditions = writer.unflatten(tap, *work.kernel), []
    for axis, size in enumerate((work.h, work.w)):
        reach, stride = within[axis] * work.dilation[axis], work.stride[axis]
        if transposed := isinstance(work, Conv2dTranspose):
            spread = writer.let("spread", position[axis] + work.pad[axis] - reach)
            position[axis] = writer.let("source", spread // stride)
            conditions.append(spread % stride == 0 if isinstance(spread, int) else tirx.EQ(spread % stride, 0))
        else:
            position[axis] = writer.let("source", position[axis] * stride - work.pad[axis] + reach)
        if transposed or any(work.pad[axis::2]):
            conditions += [position[axis] >= 0, position[axis] < size]
    return (image * work.h + position[0]) * work.w + position[1], both(*conditions)
