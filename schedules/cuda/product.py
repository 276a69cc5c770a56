"""Any matmul or convolution as a batch of matrix products whose operands can be read in aligned 16-byte chunks.

An operand that cannot be read so where it lies is first copied: ahead of time if it is constant, else on each call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx_math import widen
from tilescout.ops import Conv2dTranspose, Matmul
from tilescout.ops.contraction import Contraction
from tilescout.ops.conv2d import Convolution
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.epilogue import each_item
from tilescout.schedules.cuda.vectors import per_chunk, store_run
from tilescout.schedules.cuda.writer import Call, KernelWriter, both, coordinates, divide, select
from tilescout.schedules.writer import Index, round_up

# From three indices to an element's place in its array, and whether there is such an element.
Locate = Callable[[KernelWriter, Index, Index, Index], tuple[Index, Any]]


@dataclass(frozen=True)
class Side:
    """A factor, located by batch, row and term. The right factor's rows are the product's columns."""

    memory: str
    locate: Locate
    # Whether a chunk holds neighbouring terms of one row, or one term of neighbouring rows.
    along_terms: bool = True


@dataclass(frozen=True)
class Product:
    """`widened` asks for 32-bit factors with the zero point taken off. `explicit` writes the column matrix out."""

    work: Contraction
    widened: bool
    explicit: bool = False

    @property
    def types(self) -> tuple[str, str]:
        work = self.work
        return (work.sum_dtype, work.sum_dtype) if self.widened else (work.dtype, work.weight_dtype)

    @property
    def chunk(self) -> int:
        return per_chunk(self.types[0])

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batches, rows, columns and terms, with the terms padded to whole chunks."""
        work: Any = self.work
        if isinstance(work, Matmul):
            return work.batches, work.m, work.n, round_up(max(1, work.k), self.chunk)
        terms = round_up(work.terms, self.chunk) if self.explicit else self._tap_terms * work.kernel[0] * work.kernel[1]
        return work.groups, work.n * work.out_h * work.out_w, work.group_oc, terms

    @property
    def dense_output(self) -> bool:
        """Whether neighbouring columns are neighbours in the output."""
        return getattr(self.work, "layout", "nhwc") == "nhwc"

    def require_indexable(self) -> None:
        work, (batches, rows, columns, terms) = self.work, self.sizes
        left = batches * rows * terms
        if isinstance(work, Convolution) and not self.explicit:
            left = work.n * work.h * work.w * batches * self._tap_terms
        # A tile's indices run a little past the end before they are masked.
        if max(left, batches * columns * terms, work.output.size) > MOST_ELEMENTS - 2**16:
            raise ScheduleError("with padding, its indices would not fit 32 bits. Split the workload.")

    def output(self, batch: Index, row: Index, column: Index) -> tuple[Index, Index]:
        """An element's place in the output, and its channel."""
        work, (_, rows, columns, _) = self.work, self.sizes
        if not isinstance(work, Convolution):
            return (batch * rows + row) * columns + column, column
        channel, pixels = batch * columns + column, work.out_h * work.out_w
        if self.dense_output:
            return row * work.oc + channel, channel
        image, pixel = divide(row, pixels)
        return (image * work.oc + channel) * pixels + pixel, channel

    def sides(self, call: Call) -> tuple[Side, Side]:
        """Add the launches that copy operands, if any are needed."""
        work: Any = self.work
        return self._matrices(call, work) if isinstance(work, Matmul) else self._windows(call, work)

    @property
    def _tap_terms(self) -> int:
        assert isinstance(self.work, Convolution)
        return round_up(self.work.group_ic, self.chunk)

    def _matrices(self, call: Call, work: Matmul) -> tuple[Side, Side]:
        batches, m, n, terms = self.sizes
        k = work.k
        left = Side("a", lambda _, batch, row, term: ((batch * m + row) * k + term, k == terms or term < k))
        steps = (k, 1) if work.trans_b else (1, n)

        def in_b(_: KernelWriter, batch: Index, column: Index, term: Index) -> tuple[Index, Any]:
            return batch * (n * k) + column * steps[0] + term * steps[1], k == terms or term < k

        right = Side("b", in_b, work.trans_b)
        same_type = work.dtype == self.types[0]
        if not (same_type and k == terms):
            left = self._copied(call, left, (batches, m, terms), 0)
        # Tensor cores can transpose 16-bit values as they load them, but not bytes.
        readable = k == terms if work.trans_b else k and n % self.chunk == 0 and not work.quantised
        if not (same_type and readable):
            right = self._copied(call, right, (batches, n, terms), 1)
        return left, right

    def _windows(self, call: Call, work: Convolution) -> tuple[Side, Side]:
        groups, pixels, columns, terms = self.sizes
        per_tap = work.group_ic if self.explicit else self._tap_terms
        taps, area = work.kernel[0] * work.kernel[1], work.h * work.w

        def in_x(_: KernelWriter, group: Index, pixel: Index, channel: Index) -> tuple[Index, Any]:
            valid = work.group_ic == per_tap or channel < work.group_ic
            channel, (image, spot) = group * work.group_ic + channel, divide(pixel, area)
            return pixel * work.ic + channel if self.dense_output else (image * work.ic + channel) * area + spot, valid

        image = Side("x", in_x, self.dense_output)
        if not (self.explicit or (work.dtype == self.types[0] and self.dense_output and work.group_ic == per_tap)):
            image = self._copied(call, image, (groups, work.n * area, per_tap), 0)

        def in_window(writer: KernelWriter, group: Index, pixel: Index, term: Index) -> tuple[Index, Any]:
            tap, channel = coordinates(writer, term, taps + 1, per_tap) if terms > per_tap else (0, term)
            source, inside = _under_tap(writer, work, pixel, tap)
            place, valid = image.locate(writer, group, source, channel)
            return place, both(inside, valid, terms == taps * per_tap or term < work.terms)

        def in_weight(writer: KernelWriter, group: Index, column: Index, term: Index) -> tuple[Index, Any]:
            tap, channel = coordinates(writer, term, taps + 1, per_tap)
            if isinstance(work, Conv2dTranspose):
                pair = (group * work.group_ic + channel) * columns + column
            else:
                pair = (group * columns + column) * work.group_ic + channel
            return pair * taps + tap, both(channel < work.group_ic, tap < taps)

        left = Side(image.memory, in_window, image.along_terms)
        if self.explicit:
            left = self._copied(call, left, (groups, pixels, terms), 0)
        return left, self._copied(call, Side("weight", in_weight), (groups, columns, terms), 1)

    def _copied(self, call: Call, side: Side, shape: tuple[int, int, int], factor: int) -> Side:
        """A dense copy of the left (0) or right (1) factor, in which missing elements count for nothing."""
        (batches, rows, terms), chunk, name = shape, self.chunk, side.memory
        dtype, zero = self.types[factor], 0 if factor else self.work.zero_point
        ahead = name if call.memories[name].constant else None
        size = batches * rows * terms
        memory = call.prepared(name, shape, dtype) if ahead else call.workspace(f"{name}_copy", size, dtype)
        for writer, item in each_item(call, f"copy_{name}", size // chunk, prepares=ahead):
            # Neighbouring threads read neighbouring elements.
            if side.along_terms:
                batch, row, piece = coordinates(writer, item, batches, rows, terms // chunk)
            else:
                batch, piece, row = coordinates(writer, item, batches, terms // chunk, rows)
            source = writer.array(name)
            numbers = writer.registers("numbers", chunk, self.work.sum_dtype)
            for each in writer.unrolled("each", chunk):
                place, valid = side.locate(writer, batch, row, piece * chunk + each)
                stored = writer.let("stored", source.load(place, valid, zero))
                if self.work.quantised:
                    numbers[each] = tirx.Cast("int32", stored) - select(self.widened, zero, 0)
                else:
                    numbers[each] = widen(stored, source.dtype)
            store_run(writer, writer.array(memory), (batch * rows + row) * terms + piece * chunk, numbers[:])
        return Side(memory, lambda _, batch, row, term: ((batch * rows + row) * terms + term, True))


def _under_tap(writer: KernelWriter, work: Convolution, pixel: Index, tap: Index) -> tuple[Index, Any]:
    """The input pixel that a tap joins to an output pixel, both counted through the batch, and whether it exists."""
    image, *places = coordinates(writer, pixel, work.n, work.out_h, work.out_w)
    taps, conditions = coordinates(writer, tap, *work.kernel), []
    for axis, size in enumerate((work.h, work.w)):
        reach, stride = taps[axis] * work.dilation[axis], work.stride[axis]
        if transposed := isinstance(work, Conv2dTranspose):
            spread = writer.let("spread", places[axis] + work.pad[axis] - reach)
            places[axis] = writer.let("source", spread // stride)
            conditions.append(_equal(spread % stride, 0))
        else:
            places[axis] = writer.let("source", places[axis] * stride - work.pad[axis] + reach)
        if transposed or any(work.pad[axis::2]):
            conditions += [places[axis] >= 0, places[axis] < size]
    return (image * work.h + places[0]) * work.w + places[1], both(*conditions)


def _equal(first: Index, second: int) -> Any:
    return first == second if isinstance(first, int) else tirx.EQ(first, second)
