"""The workloads that only a model makes. They have no text form, so no search or log knows them. Operands are flat."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import is_float, working_type
from tilescout.ir.expression import Constant, Expression, apply
from tilescout.ir.operand import Operand
from tilescout.ir.reducers import REDUCERS
from tilescout.ir.sizes import Extent, Size, highest
from tilescout.ops.fields import TypeName, field, workload_class
from tilescout.ops.normalisations import Softmax
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, RowWorkload, StridedPosition, StridedRead
from tilescout.ops.workload import Workload, rounding_tolerance

# The columns in a panel of weights that the graph lays out: a cache line of float32, and whole vectors on any CPU.
PANEL = 16


def flat(dtype: str, **sizes: int) -> tuple[Operand, ...]:
    return tuple(Operand(name, (size,), dtype) for name, size in sizes.items())


@workload_class
class Elementwise(RowWorkload):
    """An expression of strided inputs: arithmetic, broadcasts, slices and transposes in one pass."""

    op = "elementwise"

    shape: tuple[int, ...]
    reads: tuple[StridedRead, ...]
    value: Expression
    positions: tuple[StridedPosition, ...] = ()
    out_dtype: TypeName = field(str, "By default `dtype`.", default=None)

    @cached_property
    def statement(self) -> RowStatement:
        (out,) = flat(self.dtype, out=math.prod(self.shape))
        return RowStatement(self.shape, self.reads, (), (RowOutput(out, self.value),), self.positions)

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(self.value.operations)) or "copy"


def _mean_scale(count: int) -> float:
    """Times this, so many floats have a finite sum. It is a power of two, which changes no rounding."""
    return 2.0 ** -highest(count).bit_length()


def _scaled(count: Extent, share: float, dtype: str) -> Expression | float:
    return Constant(count, dtype) * share if isinstance(count, Size) else count * share


@workload_class
class Reduce(RowWorkload):
    """The sum, prod, max or min, or of floats the mean or the Euclidean norm, over the middle axis of three.

    The type has 32 or 64 bits, or is a half.
    """

    op = "reduce"

    kind: str
    outer: Extent
    extent: Extent
    inner: Extent
    out_dtype: TypeName = field(str, "By default `dtype`.", default=None)

    @cached_property
    def statement(self) -> RowStatement:
        x, out = flat(self.dtype, x=self.outer * self.extent * self.inner, out=self.outer * self.inner)
        read = StridedRead(x, (self.extent * self.inner, 1, self.inner))
        # The square of a float32 may not fit in one.
        wide = read.element.astype("float64")
        term = wide * wide if self.kind == "norm" else read.element.astype(working_type(self.dtype))
        share = _mean_scale(highest(self.extent))
        term = term * share if self.kind == "mean" else term
        total = Reduction("total", self.kind if self.kind in REDUCERS else "sum", term)
        value: Expression = total.result
        if self.kind in ("mean", "norm"):
            value = (
                value / _scaled(self.extent, share, value.dtype)
                if self.kind == "mean"
                else apply("sqrt", value).astype(working_type(self.dtype))
            )
        return RowStatement((self.outer, self.inner, self.extent), (read,), (total,), (RowOutput(out, value, True),))

    @property
    def label(self) -> str:
        return self.kind


@workload_class
class RangedMatmul(RowWorkload):
    """(a - zero_point) @ b where n or k is read at call time, which no tiled kernel takes."""

    op = "ranged_matmul"

    batch: Extent = 1
    m: Extent
    n: Extent
    k: Extent
    zero_point: int = 0
    out_dtype: TypeName = field(str, "By default `dtype`, and int32 for bytes.", default=None)

    @cached_property
    def statement(self) -> RowStatement:
        batch, m, n, k = self.batch, self.m, self.n, self.k
        sums, weights = ("float32", self.dtype) if is_float(self.dtype) else ("int32", "int8")
        a = StridedRead(Operand("a", (batch * m * k,), self.dtype), (m * k, k, 0, 1))
        b = StridedRead(Operand("b", (batch * k * n,), weights), (k * n, 0, 1, n))
        left = a.element.astype(sums) - self.zero_point if self.zero_point else a.element.astype(sums)
        total = Reduction("total", "sum", left * b.element.astype(sums))
        (out,) = flat(self.out_dtype, out=batch * m * n)
        return RowStatement((batch, m, n, k), (a, b), (total,), (RowOutput(out, total.result, True),))

    def _implied(self) -> dict[str, Any]:
        return {"out_dtype": self.dtype if is_float(self.dtype) else "int32"}


@workload_class
class RangedSoftmax(Softmax):
    """With rows whose length is read at call time."""

    op = "ranged_softmax"
    ranged: ClassVar[Any] = {}

    columns: Extent

    @property
    def label(self) -> str:
        return Softmax.op


@workload_class
class FlatWorkload(Workload):
    """What fits no form, and has a small family of its own on each backend."""

    light = True

    out_dtype: TypeName = field(str, "By default `dtype`.", default=None)

    @property
    def flops(self) -> int:
        return self.output.size

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        return rounding_tolerance(expected, self.out_dtype)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        raise WorkloadError(f"{self.op}: no tensor expression can say what it does.")

    def _out(self, size: int) -> Operand:
        return Operand("out", (size,), self.dtype)

    def _wide(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64 if is_float(self.dtype) else array.dtype).reshape(-1)


@workload_class
class Concat(FlatWorkload):
    op = "concat"

    rows: int
    widths: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, **{f"x{number}": self.rows * width for number, width in enumerate(self.widths)})

    @property
    def output(self) -> Operand:
        return self._out(self.rows * sum(self.widths))

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return self._wide(np.concatenate([arrays[each.name].reshape(self.rows, -1) for each in self.inputs], 1))

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import tirx

        from tilescout.ops import stages

        def joined(row: Any, column: Any, number: int = 0) -> Any:
            width = self.widths[number]
            own = stages.element(tensors[f"x{number}"], row * width + column)
            if number == len(self.widths) - 1:
                return own
            return tirx.if_then_else(column < width, own, joined(row, column - width, number + 1))

        return stages.output(self.output, (self.rows, sum(self.widths)), joined)


@workload_class
class Append(FlatWorkload):
    """out[row, start + i] = x[row, i], where a row of `out` has `pitch` elements. The others keep their values."""

    op = "append"

    rows: Extent
    width: Extent
    start: Extent
    pitch: Extent

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, x=self.rows * self.width)

    @property
    def output(self) -> Operand:
        return self._out(self.rows * self.pitch)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Of an output that was zeros."""
        margins = (self.start, self.pitch - self.start - self.width)
        return self._wide(np.pad(arrays["x"].reshape(self.rows, self.width), ((0, 0), margins)))


@workload_class
class Splice(FlatWorkload):
    """For each sequence and head: its past up to the sequence's start, then `count` new entries, then zeros.

    That makes `length` entries of `entry` elements, in a row with room for `capacity`. With no `past`, the output
    holds it already. A start is clamped so that the new entries fit.
    """

    op = "splice"

    sequences: Extent
    heads: int
    entry: int
    past: Extent | None
    count: Extent
    length: Extent
    capacity: Extent

    @property
    def inputs(self) -> tuple[Operand, ...]:
        entries = {"x": self.count} if self.past is None else {"past": self.past, "x": self.count}
        sizes = {name: self.sequences * self.heads * count * self.entry for name, count in entries.items()}
        return *flat(self.dtype, **sizes), *flat("int64", starts=self.sequences)

    @property
    def output(self) -> Operand:
        return self._out(self.sequences * self.heads * self.capacity * self.entry)

    def start(self, given: Any) -> Any:
        """In TensorIR, the element of a row at which the new ones start."""
        from tvm import tirx

        from tilescout.ir.vectors import constant

        return tirx.min(tirx.max(given, constant(0, "int64")), constant(self.length - self.count, "int64")) * self.entry

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Of an output that was zeros."""
        shape = (self.sequences, self.heads, -1, self.entry)
        out = self._wide(np.zeros(self.output.size)).reshape(shape)
        for sequence, start in enumerate(arrays["starts"].clip(0, self.length - self.count)):
            if self.past is not None:
                out[sequence, :, :start] = arrays["past"].reshape(shape)[sequence, :, :start]
            out[sequence, :, start : start + self.count] = arrays["x"].reshape(shape)[sequence]
        return out.reshape(-1)


@workload_class
class Indexed(FlatWorkload):
    """`count` indices into an axis of `extent`. A negative one counts from the end, and one out of range is clamped."""

    extent: int
    inner: int
    count: int

    def clamped(self, given: Any) -> Any:
        """An int64 index, in TensorIR, as one that is safe to use."""
        from tvm import tirx

        from tilescout.ir.vectors import constant

        forward = tirx.Select(given < 0, given + self.extent, given)
        return tirx.min(tirx.max(forward, tirx.const(0, "int64")), constant(self.extent - 1, "int64"))

    def _picks(self, indices: np.ndarray) -> np.ndarray:
        return np.where(indices < 0, indices + self.extent, indices).clip(0, self.extent - 1).reshape(-1)

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        if operand.name != "indices":
            return super()._sample(operand, generator)
        # As few repeats as there can be, since the order of updates to one row is not defined.
        return np.resize(generator.permutation(self.extent), self.count) - self.extent * (np.arange(self.count) % 2)


@workload_class
class Gather(Indexed):
    """out[o, j, i] = x[o, indices[j], i]."""

    op = "gather"

    outer: int

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return *flat(self.dtype, x=self.outer * self.extent * self.inner), *flat("int64", indices=self.count)

    @property
    def output(self) -> Operand:
        return self._out(self.outer * self.count * self.inner)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return self._wide(arrays["x"].reshape(self.outer, self.extent, self.inner)[:, self._picks(arrays["indices"])])

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tilescout.ops import stages

        def picked(outer: Any, pick: Any, inner: Any) -> Any:
            row = self.clamped(stages.element(tensors["indices"], pick))
            return stages.element(tensors["x"], (outer * self.extent + row) * self.inner + inner)

        return stages.output(self.output, (self.outer, self.count, self.inner), picked)


@workload_class
class Scatter(Indexed):
    """A copy of x, then out[o, indices[j], i] = updates[o, j, i] for each j in order.

    A `kind` of sum, prod, max or min combines each update with what is there.
    """

    op = "scatter"

    kind: str | None
    outer: Extent = 1
    # Whether x is all zeros, and so is no operand.
    into_zeros: bool = False

    @property
    def inputs(self) -> tuple[Operand, ...]:
        x, updates = flat(self.dtype, x=self.output.size, updates=self.outer * self.count * self.inner)
        return *[x][self.into_zeros :], *flat("int64", indices=self.count), updates

    @property
    def output(self) -> Operand:
        return self._out(self.outer * self.extent * self.inner)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        x = np.zeros(self.output.size, arrays["updates"].dtype) if self.into_zeros else arrays["x"]
        out, updates = (self._wide(each).reshape(self.outer, -1, self.inner) for each in (x, arrays["updates"]))
        if self.kind:
            REDUCERS[self.kind].numpy.at(out.swapaxes(0, 1), self._picks(arrays["indices"]), updates.swapaxes(0, 1))
        else:
            out[:, self._picks(arrays["indices"])] = updates
        return out.reshape(-1)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te, tirx

        from tilescout.ops import stages

        pick, shape = te.reduce_axis((0, self.count), "pick"), (self.outer, self.extent, self.inner)

        def update(outer: Any, number: Any, column: Any) -> Any:
            return stages.element(tensors["updates"], (outer * self.count + number) * self.inner + column)

        def gathered(outer: Any, row: Any, column: Any) -> Any:
            """The row's updates combined or, without a kind, the number of its last."""
            hits = tirx.EQ(self.clamped(stages.element(tensors["indices"], pick)), row.astype("int64"))
            return stages.reduced(
                self.kind or "max", update(outer, pick, column) if self.kind else pick + 0, pick, hits
            )

        found = te.compute(shape, gathered, "updated")

        def merged(outer: Any, row: Any, column: Any) -> Any:
            place, new = (outer * self.extent + row) * self.inner + column, found(outer, row, column)
            old = 0 if self.into_zeros else stages.element(tensors["x"], place)
            if self.kind:
                return REDUCERS[self.kind].combine(stages.EMITTER, old, new)
            return tirx.if_then_else(new >= 0, update(outer, new, column), old)

        return stages.output(self.output, shape, merged)


@workload_class
class Extremes(FlatWorkload):
    """The least and the greatest of some values and zero, passing over NaN: the range of dynamic quantisation."""

    op = "extremes"
    kinds = ("min_number", "max_number")

    size: int

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, x=self.size)

    @property
    def output(self) -> Operand:
        return self._out(2)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return np.array([REDUCERS[kind].numpy.reduce(self._wide(arrays["x"]), initial=0) for kind in self.kinds])

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te, tirx

        from tilescout.ops import stages

        def extreme(kind: str) -> Any:
            axis = te.reduce_axis((0, self.size), "element")
            found = te.compute((1,), lambda _: stages.reduced(kind, stages.element(tensors["x"], axis), axis), kind)
            return REDUCERS[kind].combine(stages.EMITTER, 0.0, found(0))

        return stages.output(self.output, (2,), lambda side: tirx.Select(side < 1, *map(extreme, self.kinds)))


@workload_class
class Pool(FlatWorkload):
    """The max or the sum over windows of channels-last images. Pixels outside the image take no part."""

    op = "pool"

    kind: str
    images: int
    channels: int
    # Each of these is (height, width).
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_before: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, x=self.images * math.prod(self.size) * self.channels)

    @property
    def output(self) -> Operand:
        return self._out(self.images * math.prod(self.out_size) * self.channels)

    @property
    def flops(self) -> int:
        return self.output.size * math.prod(self.kernel)

    @property
    def label(self) -> str:
        return f"{self.kind}_pool"

    def source(self, axis: int, position: Any, tap: Any) -> Any:
        """The row or column of the image under one tap of a window."""
        return position * self.stride[axis] + tap * self.dilation[axis] - self.pad_before[axis]

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        reducer, image = REDUCERS[self.kind], self._wide(arrays["x"]).reshape(self.images, *self.size, self.channels)
        for axis, size in enumerate(self.size):
            sources = self.source(axis, np.arange(self.out_size[axis])[:, None], np.arange(self.kernel[axis]))
            inside = ((sources >= 0) & (sources < size)).reshape(*sources.shape, *[1] * (2 - axis))
            windows = image.take(sources, axis + 1, mode="clip")
            image = reducer.numpy.reduce(windows, axis + 2, initial=reducer.start, where=inside)
        return image.reshape(-1)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te, tirx

        from tilescout.ops import stages

        (height, width), shape = self.size, (self.images, *self.out_size, self.channels)
        taps = [te.reduce_axis((0, size), name) for size, name in zip(self.kernel, ("down", "across"), strict=True)]

        def window(image: Any, row: Any, column: Any, channel: Any) -> Any:
            y, z = self.source(0, row, taps[0]), self.source(1, column, taps[1])
            pixel = stages.element(tensors["x"], ((image * height + y) * width + z) * self.channels + channel)
            return stages.reduced(self.kind, pixel, taps, tirx.all(y >= 0, y < height, z >= 0, z < width))

        pooled = te.compute(shape, window, "pooled")
        return stages.output(self.output, shape, lambda *position: pooled(*position))
