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

# Adding it rounds a small float to a whole number, with ties to even, and leaves that in the low bits.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


class CpuEmitter(Emitter):
    kind = "cpu"
    # The latest result of quantising: a cast of int32 that loses nothing.
    _narrowed: PrimExpr | None = None

    def exp2(self, power: PrimExpr) -> PrimExpr:
        return exp2(self.let, power)

    def multiply_add(self, first: PrimExpr, second: PrimExpr, addend: PrimExpr) -> PrimExpr:
        return multiply_add(*self._typed((first, second, addend)))

    def round_to(self, number: PrimExpr, half: str) -> PrimExpr:
        return widen(narrow(self.let, number, half), half)

    def convert(self, value: PrimExpr, dtype: str) -> PrimExpr:
        """LLVM would pack a quantised value into bytes, only to unpack it again."""
        narrowed = self._narrowed is not None and self._narrowed.same_as(value)
        return super().convert(value.value if narrowed else value, dtype)

    def quantise(self, x: PrimExpr, scale: PrimExpr, zero: PrimExpr) -> PrimExpr:
        # Clipping first also keeps a product in x from fusing with the sum.
        steps = self.hold("steps", self._clipped(self.node("Div", self.convert(x, "float32"), scale), 0, zero))
        return self._as_code(bits_as(self.node("Add", steps, ROUNDER), "int32"), zero)

    def requantise(self, accumulator: PrimExpr, scale: PrimExpr, zero: PrimExpr) -> PrimExpr:
        """Adding the rounder in a multiply-add rounds the exact product once."""
        accumulator, scale = self.let("accumulator", accumulator), self.let("scale", scale)

        def rounded(dtype: str, instruction: str, rounder: float) -> PrimExpr:
            operands = self._typed((self.convert(accumulator, dtype), self.convert(scale, dtype), rounder))
            total = tirx.call_llvm_pure_intrin(str(operands[0].ty.dtype), instruction, *operands)
            return self.convert(bits_as(self._clipped(total, rounder, zero), dtype.replace("float", "int")), "int32")

        # This rounder's low word is float32's.
        bits = rounded("float64", "llvm.fmuladd", 1.5 * 2**52 + ROUNDER_BITS)
        # Every CPU with such wide vectors fuses multiply-adds.
        if lanes_of(scale) >= 8:
            # float32 holds a sum up to 2**24. Unless a scale is tiny, a larger sum clips anyway.
            magnitudes = bits_as(scale, "int32") & splat(2**31 - 1, lanes_of(scale), "int32")
            least = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smin", magnitudes)
            coarse = least >= int(np.float32(2 ** np.iinfo(self.type_of(zero)).bits / 2**24).view(np.int32))
            bits = tirx.if_then_else(coarse, rounded("float32", "llvm.fma", ROUNDER), bits)
        return self._as_code(bits, zero)

    def _clipped(self, steps: PrimExpr, origin: float, zero: PrimExpr) -> PrimExpr:
        """Steps from `origin`, held to those that the zero point's type has. NaN becomes the least."""
        limits, dtype = np.iinfo(self.type_of(zero)), self.type_of(steps)
        low, high = (self.node("Sub", origin + end, self.convert(zero, dtype)) for end in (limits.min, limits.max))
        return tirx.min(tirx.max(steps, low), high)

    def _as_code(self, bits: PrimExpr, zero: PrimExpr) -> PrimExpr:
        """From the bits of clipped steps plus the rounder."""
        code = bits + self.node("Sub", self.convert(zero, "int32"), ROUNDER_BITS)
        self._narrowed = self.convert(code, self.type_of(zero))
        return self._narrowed


def to_working_type(stored: PrimExpr, dtype: str) -> PrimExpr:
    """Loaded values of type `dtype`, as an expression computes with them."""
    if dtype == "bool":
        return tirx.NE(stored, constant_like(0, stored))
    return widen(stored, dtype) if dtype in (*NARROW_FLOATS, *FLOAT8S) else stored


def exp2(let: Let, value: PrimExpr) -> PrimExpr:
    """2**value for value <= 0, to 2e-7 of itself. It is exactly 1 at 0, and exactly 0 from -127 down."""
    value = let("exponent", tirx.max(constant_like(-127.0, value), value))
    # With the exponent's bias added.
    rounder = constant_like(ROUNDER + 127, value)
    shifted = let("shifted", value + rounder)
    fraction = let("fraction", value - (shifted - rounder))
    whole = bits_as(shifted, "int32")
    power = bits_as(whole << constant_like(23, whole), "float32")
    return CpuEmitter().polynomial((1.0, *chebyshev_fit(_exp2_slope, 4, 0.5)), fraction) * power


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x if x else math.log(2)
