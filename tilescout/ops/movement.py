"""The layers that move values: joins, appends, gathers and scatters."""

from typing import Any

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ir.reducers import REDUCERS
from tilescout.ir.sizes import Extent
from tilescout.ops.fields import workload_class
from tilescout.ops.flat import FlatWorkload, flat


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
