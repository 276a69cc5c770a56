"""The elementwise table's primitives on CPU vectors. A call to the C library would take one lane at a time."""

import math

import numpy as np
from tvm import tirx

from tilescout.intrinsics.cpu.vector import multiply_add, narrow, widen
from tilescout.ir.activations import LOG2_E as LOG2_E
from tilescout.ir.dtypes import FLOAT8S, NARROW_FLOATS
from tilescout.ir.emitter import Emitter
from tilescout.ir.polynomials import chebyshev_fit
from tilescout.ir.vectors import Let, PrimExpr, bits_as, constant_like, lanes_of, splat


class CpuEmitter(Emitter):
    kind = "cpu"

    def exp2(self, power: PrimExpr) -> PrimExpr:
        return exp2(self.let, power)

    def multiply_add(self, first: PrimExpr, second: PrimExpr, addend: PrimExpr) -> PrimExpr:
        return multiply_add(*self._typed((first, second, addend)))

    def round_to(self, number: PrimExpr, half: str) -> PrimExpr:
        return widen(narrow(self.let, number, half), half)

    def requantise(self, accumulator: PrimExpr, scale: PrimExpr, zero: PrimExpr) -> PrimExpr:
        """Adding 1.5 * 2**mantissa in a multiply-add rounds the exact product once, and leaves it in the low bits."""
        limits = np.iinfo(self.type_of(zero))
        accumulator, scale = self.let("accumulator", accumulator), self.let("scale", scale)

        def steps(dtype: str, instruction: str) -> PrimExpr:
            rounder = 1.5 * 2 ** np.finfo(dtype).nmant
            operands = self._typed((self.convert(accumulator, dtype), self.convert(scale, dtype), rounder))
            rounded = tirx.call_llvm_pure_intrin(str(operands[0].ty.dtype), instruction, *operands)
            low, high = (self.node("Sub", rounder + end, self.convert(zero, dtype)) for end in (limits.min, limits.max))
            clipped = tirx.min(tirx.max(rounded, low), high)
            return self.convert(bits_as(clipped, dtype.replace("float", "int")), "int32")

        value = steps("float64", "llvm.fmuladd")
        # Every CPU with such wide vectors fuses multiply-adds.
        if lanes_of(scale) >= 8:
            # float32 holds a sum up to 2**24. Unless a scale is tiny, a larger sum clips anyway.
            magnitudes = bits_as(scale, "int32") & splat(2**31 - 1, lanes_of(scale), "int32")
            least = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smin", magnitudes)
            coarse = least >= int(np.float32(2**limits.bits / 2**24).view(np.int32))
            value = tirx.if_then_else(coarse, steps("float32", "llvm.fma"), value)
        return self.convert(value + self.convert(zero, "int32"), self.type_of(zero))


def to_working_type(stored: PrimExpr, dtype: str) -> PrimExpr:
    """Loaded values of type `dtype`, as an expression computes with them."""
    if dtype == "bool":
        return tirx.NE(stored, constant_like(0, stored))
    return widen(stored, dtype) if dtype in (*NARROW_FLOATS, *FLOAT8S) else stored


def exp2(let: Let, value: PrimExpr) -> PrimExpr:
    """2**value for value <= 0, to 2e-7 of itself. It is exactly 1 at 0, and exactly 0 from -127 down."""
    value = let("exponent", tirx.max(constant_like(-127.0, value), value))
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it in the low bits, with the exponent's bias added.
    rounder = constant_like(1.5 * 2**23 + 127, value)
    shifted = let("shifted", value + rounder)
    fraction = let("fraction", value - (shifted - rounder))
    whole = bits_as(shifted, "int32")
    power = bits_as(whole << constant_like(23, whole), "float32")
    return CpuEmitter().polynomial((1.0, *chebyshev_fit(_exp2_slope, 4, 0.5)), fraction) * power


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x if x else math.log(2)
