"""Matrix multiplication."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.ir.dtypes import BLOCK_FLOATS
from tilescout.ir.operand import Operand
from tilescout.ops.block_float import rounded
from tilescout.ops.contraction import Contraction
from tilescout.ops.fields import Flag, choice, field, flag, whole, workload_class
from tilescout.ops.matrix_layout import Axis, MatrixLayout

# The reference widens this many elements of b to float64 at a time, to bound its memory.
_REFERENCE_ELEMENTS = 1 << 23


@workload_class
class Matmul(Contraction):
    """Matrix multiplication: act(a @ b + bias + residual), with `a` [m,k] and `b` [k,n]."""

    op = "matmul"
    factors = ("a", "b")

    batch: int | None = field(whole(0), "Adds a leading axis of this size to `a`, `b` and the result.", default=None)
    m: int = field(whole(0), "Rows of `a` and of the result.")
    n: int = field(whole(0), "Columns of the result.")
    k: int = field(whole(0), "Columns of `a`: the length of each sum.")
    trans_b: Flag = field(flag, "`b` is [n,k] instead of [k,n].", default=False)
    const_b: Flag = field(flag, "`b` is a weight: `bind` lays it out once, and that is not timed.", default=False)
    # An NPU's unit rounds a along k and b along n to this type. The arrays themselves stay `dtype`.
    block_float: str = field(
        choice("none", *BLOCK_FLOATS), "The block floating-point format in which an NPU multiplies.", default="none"
    )

    def __post_init__(self) -> None:
        if (spelt := str(self.dtype).strip().lower()) in BLOCK_FLOATS:
            # NumPy has no such arrays, so dtype=bfp8 stands for block_float=bfp8 on float32.
            self._set("block_float", spelt)
            self._set("dtype", "float32")
        super().__post_init__()

    @property
    def batches(self) -> int:
        return 1 if self.batch is None else self.batch

    @property
    def terms(self) -> int:
        return self.k

    @property
    def channel_axis(self) -> int:
        return len(self._leading) + 1

    @property
    def output(self) -> Operand:
        return Operand("out", (*self._leading, self.m, self.n), self.out_dtype)

    @cached_property
    def layouts(self) -> tuple[MatrixLayout, ...]:
        """Of `a` as m by k, and then of each weight as k by n."""
        b = MatrixLayout.dense(self.batches, *((self.n, self.k) if self.trans_b else (self.k, self.n)))
        return MatrixLayout.dense(self.batches, self.m, self.k), b.transposed if self.trans_b else b

    @cached_property
    def out_layout(self) -> MatrixLayout:
        return MatrixLayout.dense(self.batches, self.m, self.n)

    def layout_of(self, strides: Sequence[int]) -> MatrixLayout:
        """Of an operand that has this stride along each of the output's axes."""
        batch, rows, columns = map(Axis, self.out_layout.shape, (0, *strides)[-3:])
        return MatrixLayout((batch,), (rows,), (columns,))

    def output_index(self, batch: Any, row: Any, column: Any) -> tuple[Any, ...]:
        return (batch, row, column)[self.batch is None :]

    @property
    def _leading(self) -> tuple[int, ...]:
        return () if self.batch is None else (self.batch,)

    def _validate(self) -> None:
        self._require(self.block_float == "none" or not self.quantised, "block_float needs a float dtype.")
        super()._validate()

    def _factors(self) -> tuple[Operand, ...]:
        b_shape = (self.n, self.k) if self.trans_b else (self.k, self.n)
        return (
            Operand("a", (*self._leading, self.m, self.k), self.dtype),
            Operand("b", (*self._leading, *b_shape), self.weight_dtype, constant=self.const_b),
        )

    def _sums(self, activations: Any, weights: Any, name: str) -> Any:
        from tvm import te

        term = te.reduce_axis((0, self.k), "k")

        def element(*index: Any) -> Any:
            *batch, row, column = index
            weight = weights[(*batch, column, term) if self.trans_b else (*batch, term, column)]
            return te.sum(self._product(activations[(*batch, row, term)], weight), term)

        return te.compute(
            self.output.shape, element, name=name, varargs_names=["batch", "m", "n"][-len(weights.shape) :]
        )

    def _reference_sums(self, activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
        b = weights.swapaxes(-1, -2) if self.trans_b else weights
        if self.block_float != "none":
            activations, b = rounded(activations, self.block_float), rounded(b, self.block_float)
        total = np.empty(self.output.shape, np.float64)
        step = max(1, _REFERENCE_ELEMENTS // max(1, self.batches * self.k))
        for start in range(0, self.n, step):
            total[..., start : start + step] = activations @ b[..., start : start + step].astype(np.float64)
        return total
