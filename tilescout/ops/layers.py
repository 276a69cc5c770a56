"""The workloads of rows that only a model makes. They have no text form, so no search or log knows them."""

import math
from functools import cached_property
from typing import Any, ClassVar

from tilescout.ir.dtypes import is_float, working_type
from tilescout.ir.expression import Constant, Expression, apply
from tilescout.ir.operand import Operand
from tilescout.ir.reducers import REDUCERS
from tilescout.ir.sizes import Extent, Size, highest
from tilescout.ops.fields import TypeName, field, workload_class
from tilescout.ops.flat import flat
from tilescout.ops.normalisations import Softmax
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, RowWorkload, StridedPosition, StridedRead

# The columns in a panel of weights that the graph lays out: a cache line of float32, and whole vectors on any CPU.
PANEL = 16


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
