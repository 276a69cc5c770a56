"""Operators that normalise each row of a matrix. Each is a class here, and an entry of `NORMALISATIONS`."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np

from tilescout.ir.dtypes import FLOATS, LOWEST_FLOAT32
from tilescout.ir.expression import Expression, Load, apply
from tilescout.ir.operand import Operand
from tilescout.ops.fields import Ranged, TypeName, choice, extent, field, real, whole, workload_class
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, RowWorkload, StridedRead

# What an edge case is called, its `x`, and a multiple of the tolerance.
HardInput = tuple[str, np.ndarray, float]


@workload_class
class Normalisation(RowWorkload):
    """`x` and the result are [rows,columns]."""

    # The operands after x. Each has a value for each column, and the result's type.
    vectors: ClassVar[tuple[str, ...]] = ()
    # ONNX's operator of the same meaning. PyTorch's is named as this one is.
    onnx_name: ClassVar[str]
    ranged: ClassVar[Mapping[str, int]] = {"rows": 32}

    rows: Ranged = field(extent("rows", 0), "Rows of `x` and of the result. It may be a range: '1..512'.")
    columns: int = field(whole(0), "The length of each row.")
    dtype: TypeName = field(choice(*FLOATS), "The type of `x`.", default="float32")
    out_dtype: TypeName = field(
        choice(*FLOATS), "The type of the result and of any other operand. By default `dtype`.", default=None
    )

    @abstractmethod
    def _state(self, x: Expression, *vectors: Expression) -> tuple[list[Reduction], Expression]:
        """The reductions and the result, from the operands as float32."""

    @cached_property
    def statement(self) -> RowStatement:
        shape = (self.rows, self.columns)
        reads = [StridedRead(Operand("x", shape, self.dtype), (self.columns, 1))]
        reads += [StridedRead(Operand(name, shape[1:], self.out_dtype, True), (0, 1)) for name in self.vectors]
        reductions, value = self._state(*(each.element.astype("float32") for each in reads))
        out = RowOutput(Operand("out", shape, self.out_dtype), value)
        return RowStatement(shape, tuple(reads), tuple(reductions), (out,))

    def sample_inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Neighbouring rows differ in size, so another row's statistics will not do. No row is nearly constant."""
        samples = super().sample_inputs(seed)
        x = samples["x"]
        x[:, 1:2] = np.where(x[:, :1] < 0, np.abs(x[:, 1:2]), -np.abs(x[:, 1:2]))
        x *= (2.0 ** -(np.arange(self.rows) % 3)).astype(x.dtype)[:, None]
        return samples

    def hard_inputs(self, x: np.ndarray) -> Iterator[HardInput]:
        """Variations on the sample `x`, given as float32, that a plausible wrong kernel fails on."""
        spiked = x.copy()
        spiked[:, -1] = 16 + math.sqrt(self.columns) // 8
        yield "a spike in the last column", spiked, 1
        yield "large values", x * 512, 1


@workload_class
class Softmax(Normalisation):
    """Softmax of each row of `x` [rows,columns]. A row of nothing but -inf gives zeros."""

    op = "softmax"
    onnx_name = "Softmax"

    def _state(self, x: Expression, *vectors: Expression) -> tuple[list[Reduction], Expression]:
        row_max = Reduction("row_max", "max_number", x)
        finite_max = apply("maximum", row_max.result, LOWEST_FLOAT32)
        row_sum = Reduction("row_sum", "sum", apply("exp_nonpositive", x - finite_max))
        # The maximum's own term is 1, so a smaller sum means a row of nothing but -inf.
        return [row_max, row_sum], row_sum.term * (1 / apply("maximum", row_sum.result, 1))

    def hard_inputs(self, x: np.ndarray) -> Iterator[HardInput]:
        yield from super().hard_inputs(x)
        yield "values far below zero", x - 200, 1
        masked = x.copy()
        masked[:, ::3] = masked[-1:] = -np.inf
        yield "masked columns", masked, 1


@workload_class
class Norm(Normalisation):
    trailing = ("epsilon",)

    epsilon: float = field(real, "Added under the square root.", default=1e-5)

    def hard_inputs(self, x: np.ndarray) -> Iterator[HardInput]:
        yield from super().hard_inputs(x)
        yield "values as small as epsilon", x * min(max(math.sqrt(self.epsilon), 2.0**-10), 1), 1

    def _inverse_root_mean(self, squares: Load) -> Expression:
        return 1 / apply("sqrt", squares / self.columns + self.epsilon)

    def _validate(self) -> None:
        self._require(0 <= self.epsilon <= -LOWEST_FLOAT32, "epsilon must be a float32 of at least 0.")


@workload_class
class RmsNorm(Norm):
    """x / sqrt(mean(x**2) + epsilon) * weight, for each row of `x` [rows,columns]."""

    op = "rms_norm"
    onnx_name = "RMSNormalization"
    vectors = ("weight",)

    def _state(self, x: Expression, *vectors: Expression) -> tuple[list[Reduction], Expression]:
        (weight,) = vectors
        squares = Reduction("squares", "sum", x * x)
        return [squares], x * self._inverse_root_mean(squares.result) * weight


@workload_class
class LayerNorm(Norm):
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, for each row of `x` [rows,columns]."""

    op = "layer_norm"
    onnx_name = "LayerNormalization"
    vectors = ("weight", "bias")

    def _state(self, x: Expression, *vectors: Expression) -> tuple[list[Reduction], Expression]:
        weight, bias = vectors
        total = Reduction("row_sum", "sum", x)
        centred = x - total.result / self.columns
        # A second pass, because the mean of squares less the square of the mean cancels far from zero.
        squares = Reduction("squares", "sum", centred * centred)
        return [total, squares], centred * self._inverse_root_mean(squares.result) * weight + bias

    def hard_inputs(self, x: np.ndarray) -> Iterator[HardInput]:
        yield from super().hard_inputs(x)
        # As far as the type can still tell the values apart. The mean's own rounding grows with it.
        mean = 64 if self.dtype == "bfloat16" else 1000
        yield "a mean far from zero", np.copysign(0.5, x) + x + mean, mean / 4

    def _validate(self) -> None:
        super()._validate()
        self._require(self.columns != 1 or self.epsilon, "one column has no variance, so epsilon must not be 0.")


NORMALISATIONS = (RmsNorm, LayerNorm, Softmax)
