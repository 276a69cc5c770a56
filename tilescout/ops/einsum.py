"""A matmul as it is recognised in a user's definition: any order of axes, any epilogue, and perhaps two products."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ops.contraction import Recognised
from tilescout.ops.epilogue import Epilogue
from tilescout.ops.fields import workload_class
from tilescout.ops.matmul import Matmul
from tilescout.ops.matrix_layout import MatrixLayout, distance, merged
from tilescout.ops.rows import StridedRead

# The output is stored in vectors of up to this many columns, which must be neighbours in it.
COLUMN_RUN = 16


@workload_class
class Einsum(Recognised, Matmul):
    """`a` times `b`, and for a gate also `a` times `second_b`.

    `a` has one stride for m and one for k, and one of them is 1. So have weights that are not constant. The output's
    last axis is one of n's, and if n has others its length is a multiple of `COLUMN_RUN`.
    """

    op = "einsum"

    # The output's axes, and then those of the sum.
    extents: tuple[int, ...]
    # A letter for each: "b" for the batch, "m", "n" or "k".
    roles: str
    # The factors, as flat operands with a stride for each axis.
    reads: tuple[StridedRead, ...]

    @classmethod
    def of(
        cls,
        extents: Sequence[int],
        roles: str,
        reads: Sequence[StridedRead],
        epilogue: Epilogue,
        out_dtype: str,
        zero_point: int,
    ) -> Self:
        sizes: dict[str, Any] = {
            role: math.prod(extent for extent, own in zip(extents, roles, strict=True) if own == role)
            for role in "bmnk"
        }
        a, b = reads[:2]
        return cls(
            batch=sizes.pop("b"),
            **sizes,
            dtype=a.operand.dtype,
            out_dtype=out_dtype,
            zero_point=zero_point,
            trans_b=b.strides[roles.rindex("n")] > 1,
            const_b=b.operand.constant,
            extents=tuple(extents),
            roles=roles,
            reads=tuple(reads),
            tail=epilogue,
        )

    @property
    def products(self) -> int:
        return len(self.reads) - 1

    @property
    def weight_dtype(self) -> str:
        return self.reads[1].operand.dtype

    @property
    def channel_axis(self) -> int:
        return self.roles.rindex("n")

    @property
    def output(self) -> Operand:
        return Operand("out", self.extents[: self.channel_axis + 1], self.out_dtype)

    @cached_property
    def layouts(self) -> tuple[MatrixLayout, ...]:
        return tuple(
            self.layout_of(read.strides, "bkn" if number else "bmk", read.offset)
            for number, read in enumerate(self.reads)
        )

    @cached_property
    def out_layout(self) -> MatrixLayout:
        shape = self.output.shape
        return self.layout_of([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    def layout_of(self, strides: Sequence[int], sides: str = "bmn", start: int = 0) -> MatrixLayout:
        axes = list(zip(self.extents, strides, self.roles, strict=False))
        batch, rows, columns = (merged(axis[:2] for axis in axes if axis[2] == role) for role in sides)
        layout = MatrixLayout(batch, rows, columns, start)
        # The stride of a side of length 1 says nothing, and would hide that the rest is dense.
        dense = MatrixLayout.dense(*layout.shape)
        pairs = (layout.batch, dense.batch), (layout.rows, dense.rows), (layout.columns, dense.columns)
        same = all(own == other or size == 1 for (own, other), size in zip(pairs, layout.shape, strict=True))
        return dense if same and not start else layout

    def output_index(self, batch: Any, row: Any, column: Any) -> tuple[Any, ...]:
        left, index = {"b": batch, "m": row, "n": column}, []
        for axis in reversed(range(len(self.output.shape))):
            role, extent = self.roles[axis], self.extents[axis]
            index.append(left[role] % extent if role in self.roles[:axis] else left[role])
            left[role] = left[role] // extent
        return tuple(reversed(index))

    def tolerance(self, expected: np.ndarray, terms: int | None = None) -> np.ndarray | float:
        # In a gate, each sum's error is multiplied by the other sum, which wanders as sqrt(terms).
        gain = 2 * math.sqrt(terms or self.k) * (self.products - 1)
        return super().tolerance(expected, terms) + gain * super().tolerance(np.zeros(()), terms)

    def _factors(self) -> tuple[Operand, ...]:
        return tuple(each.operand for each in self.reads)

    def _all_sums(self, tensors: dict[str, Any]) -> list[Any]:
        from tvm import te

        def sums(weights: StridedRead, name: str) -> Any:
            term = te.reduce_axis((0, self.k), "k")

            def load(read: StridedRead, index: Sequence[Any]) -> Any:
                along_k = merged(list(zip(self.extents, read.strides, strict=True))[len(index) :])
                return tensors[read.operand.name][read.offset_of(index) + distance(along_k, term)]

            return te.compute(
                self.output.shape,
                lambda *index: te.sum(self._product(load(self.reads[0], index), load(weights, index)), term),
                name=name,
            )

        return list(map(sums, self.reads[1:], self.sum_stages))

    def _all_reference_sums(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        def matrices(read: StridedRead, layout: MatrixLayout) -> np.ndarray:
            flat, axes = arrays[read.operand.name].astype(np.float64).reshape(-1), (*layout.batch, *layout.rows)
            extents, strides = zip(*axes, *layout.columns, strict=True)
            view = np.lib.stride_tricks.as_strided(flat[layout.start :], extents, np.multiply(strides, flat.itemsize))
            return view.reshape(layout.shape)

        a, *weights = map(matrices, self.reads, self.layouts)
        order = sorted(range(len(self.output.shape)), key=self.roles.__getitem__)
        shape = [self.extents[axis] for axis in order]
        return [((a - self.zero_point) @ b).reshape(shape).transpose(np.argsort(order)) for b in weights]
