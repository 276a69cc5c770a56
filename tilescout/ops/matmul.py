"""Matrix multiplication."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tilescout.ir.dtypes import BLOCK_FLOATS, FLOAT8S, HALVES, TYPES
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Size
from tilescout.ops.block_float import rounded
from tilescout.ops.contraction import Contraction
from tilescout.ops.epilogue import EpilogueOperand
from tilescout.ops.fields import Converted, Flag, Ranged, choice, extent, field, flag, whole, workload_class
from tilescout.ops.float8 import BLOCK, SCALES, SCALINGS, BlockScales, summation_error
from tilescout.ops.matrix_layout import Axis, MatrixLayout
from tilescout.ops.weight_formats import WEIGHT_FORMATS, CodedWeights, requantised, requantised_tensor

# The reference widens this many elements of b to float64 at a time, to bound its memory.
_REFERENCE_ELEMENTS = 1 << 23


@workload_class
class Matmul(Contraction):
    """Matrix multiplication: act(a @ b + bias + residual), with `a` [m,k] and `b` [k,n]."""

    op = "matmul"
    factors = ("a", "b")
    trailing = ("weights", "group", "weight_zeros", "activations", "scaling", "fast_accum")
    takes_float8 = True
    ranged: ClassVar[Mapping[str, int]] = {"m": 1, "batch": 1}

    batch: Converted[int | str | Size | None, int | None] = field(
        extent("batch", 0), "Adds a leading axis of this size to `a`, `b` and the result.", default=None
    )
    m: Ranged = field(extent("m", 0), "Rows of `a` and of the result. It may be a range, as `batch` may: '1..512'.")
    n: int = field(whole(0), "Columns of the result.")
    k: int = field(whole(0), "Columns of `a`: the length of each sum.")
    trans_b: Flag = field(flag, "`b` is [n,k] instead of [k,n].", default=False)
    const_b: Flag = field(flag, "`b` is a weight: `bind` lays it out once, and that is not timed.", default=False)
    # An NPU's unit rounds a along k and b along n to this type. The arrays themselves stay `dtype`.
    block_float: str = field(
        choice("none", *BLOCK_FLOATS), "The block floating-point format in which an NPU multiplies.", default="none"
    )
    weights: str = field(
        choice("none", *WEIGHT_FORMATS),
        "`b` holds constant weights of this format, a row for each column, and the operand `scales` follows it.",
        default="none",
    )
    group: int = field(whole(0), "The neighbours along k that share a scale. With 0, all of k.", default=0)
    weight_zeros: Flag = field(flag, "Adds the operand `zeros`, a zero point for each scale.", default=False)
    activations: str = field(
        choice("float", "int8"),
        "With `weights`: int8 rounds each group of `a` to bytes first, which is faster and less exact.",
        default="float",
    )
    scaling: str = field(
        choice(*SCALINGS),
        "With float8: adds the operands `a_scale` and `b_scale`, which have a value for each tensor, row or block.",
        default="none",
    )
    fast_accum: Flag = field(
        flag, "With float8: tensor cores may keep the whole sum, in 14 bits, which is faster.", default=False
    )

    def __post_init__(self) -> None:
        if (spelt := str(self.dtype).strip().lower()) in BLOCK_FLOATS:
            # NumPy has no such arrays, so dtype=bfp8 stands for block_float=bfp8 on float32.
            self._set("block_float", spelt)
            self._set("dtype", "float32")
        elif f"{spelt}fn" in FLOAT8S:
            # PTX and most papers leave out the suffix, which says that the type has no infinities.
            self._set("dtype", f"{spelt}fn")
        super().__post_init__()

    @property
    def batches(self) -> int:
        return 1 if self.batch is None else self.batch

    @cached_property
    def coded(self) -> CodedWeights | None:
        if self.weights == "none":
            return None
        group = max(1, min(self.group or self.k, self.k))
        return CodedWeights(WEIGHT_FORMATS[self.weights], self.n, self.k, group, self.weight_zeros, self.dtype)

    @property
    def has_coded_weights(self) -> bool:
        return self.weights != "none"

    @property
    def has_block_scales(self) -> bool:
        return self.scaling == "block"

    @property
    def promoted(self) -> bool:
        """Whether sums of float8 products must go to float32 after every `BLOCK` terms."""
        return self.dtype in FLOAT8S and not self.fast_accum

    @property
    def weight_dtype(self) -> str:
        return self.coded.format.storage if self.coded else super().weight_dtype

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

    def tolerance(self, expected: np.ndarray, terms: int | None = None) -> np.ndarray | float:
        # Tensor cores need each weight rounded to the activations' type, and those errors add as a random walk.
        rounds = self.coded and self.dtype in HALVES
        decoding = TYPES[self.dtype].epsilon / 2 * math.sqrt((terms or self.k) + 4) if rounds else 0.0
        summation = summation_error(terms or self.k, self.promoted) if self.dtype in FLOAT8S else 0.0
        return super().tolerance(expected, terms) + decoding + summation

    @property
    def _factor_scales(self) -> tuple[EpilogueOperand, ...]:
        if self.scaling not in ("tensor", "row"):
            return ()
        batch, shape = range(len(self._leading)), self.output.shape
        sides = [[*batch, self.channel_axis - each] if self.scaling == "row" else [None] for each in (1, 0)]
        return tuple(map(EpilogueOperand.along, SCALES, ["float32"] * 2, [shape] * 2, sides, (False, self.const_b)))

    def _implied(self) -> dict[str, Any]:
        return super()._implied() | dict.fromkeys(("trans_b", "const_b") if self.coded else (), True)

    def _validate(self) -> None:
        if self.coded:
            self._require(self.dtype in ("float32", *HALVES), f"weights={self.weights} needs float activations.")
            self._require(self.batch is None, f"weights={self.weights} takes no batch: multiply m by it.")
            self._require(self.block_float == "none", "weights and block_float are two formats for b: choose one.")
            self._set("trans_b", True)
            self._set("const_b", True)
        else:
            unused = self.group or self.weight_zeros or self.activations != "float"
            self._require(not unused, "group, weight_zeros and activations need weights=int4 or int8.")
        self._require(self.block_float == "none" or not self.quantised, "block_float needs a float dtype.")
        self._require(
            not (self.const_b and isinstance(self.batch, Size)),
            "a weight has one shape, so const_b=1 needs a fixed batch.",
        )
        if self.dtype not in FLOAT8S:
            self._require(
                self.scaling == "none" and not self.fast_accum, "scaling and fast_accum need dtype=float8_e4m3."
            )
        self._require(
            not (self.has_block_scales and self.fast_accum),
            "scaling=block always adds in float32: leave fast_accum out.",
        )
        super()._validate()

    def _factors(self) -> tuple[Operand, ...]:
        a = Operand("a", (*self._leading, self.m, self.k), self.dtype)
        if self.coded:
            return a, *self.coded.operands
        b_shape = (self.n, self.k) if self.trans_b else (self.k, self.n)
        b = Operand("b", (*self._leading, *b_shape), self.weight_dtype, constant=self.const_b)
        return a, b, *(BlockScales(a, b).operands if self.has_block_scales else ())

    def _sample(self, operand: Operand, generator: np.random.Generator) -> np.ndarray:
        if self.coded and operand in self.coded.operands:
            return self.coded.sample(operand, super()._sample(replace(operand, bounds=None), generator))
        return super()._sample(operand, generator)

    def _all_sums(self, tensors: dict[str, Any]) -> list[Any]:
        from tvm import te

        if self.has_block_scales:
            return [self._sums(tensors["a"], tensors["b"], self.op, [tensors[name] for name in SCALES])]
        if not (coded := self.coded):
            return super()._all_sums(tensors)
        a = tensors["a"] if self.activations == "float" else requantised_tensor(tensors["a"], coded.group)
        term = te.reduce_axis((0, self.k), "k")

        def element(m: Any, n: Any) -> Any:
            return te.sum(a[m, term].astype("float32") * coded.element(tensors, n, term), term)

        return [te.compute(self.output.shape, element, name=self.op)]

    def _all_reference_sums(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        if self.has_block_scales:
            return [self._reference_sums(*BlockScales(*self.inputs[:2]).values(arrays))]
        if not (coded := self.coded):
            return super()._all_reference_sums(arrays)
        a = arrays["a"].astype(np.float64) if self.activations == "float" else requantised(arrays["a"], coded.group)
        total, step = np.empty((len(a), self.n), np.float64), max(1, _REFERENCE_ELEMENTS // max(1, self.k))
        for start in range(0, self.n, step):
            total[:, start : start + step] = a @ coded.values(arrays, slice(start, start + step)).T
        return [total]

    def _sums(self, activations: Any, weights: Any, name: str, block_scales: Sequence[Any] = ()) -> Any:
        from tvm import te

        term = te.reduce_axis((0, self.k), "k")

        def element(*index: Any) -> Any:
            *batch, row, column = index
            in_b = (column, term) if self.trans_b else (term, column)
            product = self._product(activations[(*batch, row, term)], weights[(*batch, *in_b)])
            if block_scales:
                of_a, of_b = block_scales
                product *= of_a[(*batch, row, term // BLOCK)] * of_b[(*batch, *(each // BLOCK for each in in_b))]
            return te.sum(product, term)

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
