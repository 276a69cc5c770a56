"""Arithmetic and conversions in a GPU thread's registers."""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx import value
from tilescout.ir.activations import LOG2_E as LOG2_E
from tilescout.ir.dtypes import BYTES, FLOAT8S, HALVES, TYPES, working_type
from tilescout.ir.emitter import Emitter
from tilescout.ir.vectors import Let, PrimExpr, narrow_float8, widen_float8


class CudaEmitter(Emitter):
    """The elementwise table's primitives."""

    kind = "cuda"

    def exp2(self, power: PrimExpr) -> PrimExpr:
        return exp2(power)

    def reciprocal(self, number: PrimExpr) -> PrimExpr:
        return value("rcp.approx.ftz.f32 $result, $x;", "float32", x=number)

    def quotient(self, first: PrimExpr, second: PrimExpr) -> PrimExpr:
        return first * self.reciprocal(second)

    def minimum_number(self, number: PrimExpr, bound: float) -> PrimExpr:
        return value("min.f32 $result, $a, $b;", "float32", a=number, b=bound)

    def round_to(self, number: PrimExpr, half: str) -> PrimExpr:
        return widen(narrow(number, half), half)


def exp2(power: PrimExpr) -> PrimExpr:
    """To 2**-22 of itself; exactly 1 at 0, and 0 at minus infinity."""
    return value("ex2.approx.ftz.f32 $result, $x;", "float32", x=power)


def maximum(first: PrimExpr, second: PrimExpr) -> PrimExpr:
    """Of two floats. A NaN is passed over."""
    return value("max.f32 $result, $a, $b;", "float32", a=first, b=second)


def widen(stored: PrimExpr, dtype: str) -> PrimExpr:
    """A loaded float of type `dtype` as float32."""
    if TYPES[dtype].truncates == "float32":
        return as_float(tirx.Cast("uint32", stored) << 32 - TYPES[dtype].bits)
    if working_type(dtype) == dtype:
        return stored
    if dtype in FLOAT8S:
        return widen_float8(stored, dtype)
    return value(f"cvt.f32.{_half(dtype)} $result, $x;", "float32", x=stored)


def narrow(number: PrimExpr, dtype: str) -> PrimExpr:
    """A float32 or an int32 as it is stored in an array of type `dtype`."""
    if dtype in FLOAT8S:
        return narrow_float8(number, dtype)
    if working_type(dtype) != dtype:
        return value(f"cvt.rn.{_half(dtype)}.f32 $result, $x;", "uint16", x=number)
    return number if dtype in ("float32", "int32") else tirx.Cast(dtype, number)


def pack(numbers: Sequence[PrimExpr], dtype: str) -> PrimExpr:
    """The uint32 that holds one, two or four float32 or int32 values as `dtype`, the first lowest."""
    if dtype in FLOAT8S:
        return join([narrow(each, dtype) for each in numbers])
    if working_type(dtype) != dtype:
        return value(f"cvt.rn.{_half(dtype)}x2.f32 $result, $high, $low;", "uint32", high=numbers[1], low=numbers[0])
    if dtype in ("float32", "int32"):
        return value("mov.b32 $result, $x;", "uint32", x=numbers[0])
    return join([tirx.Cast("uint8", each) for each in numbers])


def join(stored: Sequence[PrimExpr]) -> PrimExpr:
    """The uint32 that holds these stored values, the first lowest."""
    if len(stored) == 1:
        return value("mov.b32 $result, $x;", "uint32", x=stored[0])
    bits = 32 // len(stored)
    if str(stored[0].ty.dtype) == "int8":
        # TVM refuses to fold a negative constant, such as a zero point, into an unsigned type.
        stored = [tirx.Cast("int32", each) & 0xFF for each in stored]
    parts = [tirx.Cast("uint32", tirx.Cast(f"uint{bits}", each)) << (bits * index) for index, each in enumerate(stored)]
    return functools.reduce(lambda total, part: total | part, parts)


def unpack(word: PrimExpr, dtype: str) -> list[PrimExpr]:
    """A uint32's values: floats as float32, and integers as int32."""
    if dtype == "float32":
        return [as_float(word)]
    if dtype == "int32":
        return [tirx.Cast("int32", word)]
    if dtype in BYTES:
        return [tirx.Cast("int32", tirx.Cast(dtype, word >> shift)) for shift in range(0, 32, 8)]
    entry = TYPES[dtype]
    return [widen(tirx.Cast(entry.as_bits, word >> shift), dtype) for shift in range(0, 32, entry.bits)]


def _half(dtype: str) -> str | None:
    """The suffix of a float that `cvt` converts in a 16-bit register."""
    if dtype not in HALVES:
        raise ScheduleError(f"no PTX instruction here converts {dtype}.")
    return TYPES[dtype].ptx


def as_float(word: PrimExpr) -> PrimExpr:
    return value("mov.b32 $result, $x;", "float32", x=word)


def same_bits(number: PrimExpr, dtype: str) -> PrimExpr:
    """A 32-bit number in a register of another type."""
    return number if str(number.ty.dtype) == dtype else value("mov.b32 $result, $x;", dtype, x=number)


def from_lane(number: PrimExpr, lane: PrimExpr | int) -> PrimExpr:
    """Another lane's 32-bit number. The whole warp must take part."""
    text = "shfl.sync.idx.b32 $result, $x, $lane, 31, -1;"
    return value(text, str(number.ty.dtype), volatile=True, x=number, lane=lane)


def across_lanes(
    let: Let, number: PrimExpr, combine: Callable[[PrimExpr, PrimExpr], PrimExpr], lanes: int, first: int = 1
) -> PrimExpr:
    """Combine a number over the lanes that differ by `first` up to `lanes` / 2. The whole warp must take part."""
    number = let("partial", number)
    while first < lanes:
        number = let("partial", combine(number, let("other", _exchanged(let, number, first))))
        first *= 2
    return number


def _exchanged(let: Let, number: PrimExpr, distance: int) -> PrimExpr:
    """The number in the lane whose index differs by these bits. A shuffle moves 32 bits."""
    dtype = str(number.ty.dtype)
    if number.ty.dtype.bits == 32:
        return value(f"shfl.sync.bfly.b32 $result, $x, {distance}, 31, -1;", dtype, volatile=True, x=number)
    bits, half = let("bits", tirx.reinterpret("uint64", number)), tirx.const(32, "uint64")
    low, high = (let("word", _exchanged(let, tirx.Cast("uint32", word), distance)) for word in (bits, bits >> half))
    return tirx.reinterpret(dtype, let("bits", tirx.Cast("uint64", low) | tirx.Cast("uint64", high) << half))
