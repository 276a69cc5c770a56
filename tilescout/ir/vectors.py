"""Scalar and vector expressions that mean the same on every target."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tilescout.ir.dtypes import TYPES
from tilescout.ir.sizes import Size, Undecided, expression

PrimExpr = Any
# Names a value where it stands, so that using it twice does not compute it twice: `Builder.let`.
Let = Callable[[str, PrimExpr], PrimExpr]


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def element_type(value: PrimExpr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def lanes_of(value: PrimExpr) -> int:
    """1 for a pointer, and for a call that gives nothing."""
    return max(1, value.ty.dtype.lanes) if hasattr(value.ty, "dtype") else 1


def constant(number: Any, dtype: str | None = None) -> PrimExpr:
    """A Python number or a Size as an expression, of 32 bits unless `dtype` says. An expression stays as it is."""
    if isinstance(number, Size):
        return expression(number, "int64") if dtype == "int64" else expression(number).astype(dtype or "int32")
    if isinstance(number, Undecided):
        return expression(number.size) > 0
    if not isinstance(number, int | float):
        return number
    return tirx.const(number, dtype or ("int32" if isinstance(number, int) else "float32"))


def splat(value: PrimExpr, lanes: int, dtype: str = "float32") -> PrimExpr:
    """A scalar in every lane. `dtype` is for a Python number."""
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def constant_like(number: float, value: PrimExpr) -> PrimExpr:
    return splat(number, lanes_of(value), element_type(value))


def convert(value: PrimExpr, element: str) -> PrimExpr:
    return value if element_type(value) == element else tirx.Cast(vector_type(element, lanes_of(value)), value)


def bits_as(value: PrimExpr, element: str) -> PrimExpr:
    """The same bits as elements of another type, in as many lanes as they fill."""
    bits = value.ty.dtype.bits * lanes_of(value)
    return tirx.reinterpret(vector_type(element, bits // int("".join(filter(str.isdigit, element)))), value)


def shuffle(vectors: Sequence[PrimExpr], lanes: Sequence[int]) -> PrimExpr:
    """Pick lanes from the vectors laid end to end."""
    return tirx.Shuffle(list(vectors), list(lanes))


def widen_float8(stored: PrimExpr, dtype: str) -> PrimExpr:
    """The bytes of a float with no infinities, whose largest magnitude stands for NaN, as float32."""
    mantissa, bits = TYPES[dtype].mantissa, convert(stored, "int32")
    bias, magnitude = 2 ** (6 - mantissa) - 1, bits & constant_like(0x7F, bits)
    word = magnitude * 2 ** (23 - mantissa) + (127 - bias << 23)
    normal = bits_as(tirx.Select(magnitude < 0x7F, word, constant_like(0x7FC00000, bits)), "float32")
    subnormal = convert(magnitude, "float32") * 2.0 ** (1 - bias - mantissa)
    sign = tirx.Select(bits < 0x80, constant_like(1.0, normal), constant_like(-1.0, normal))
    return sign * tirx.Select(magnitude < 2**mantissa, subnormal, normal)


def narrow_float8(value: PrimExpr, dtype: str) -> PrimExpr:
    """The inverse, with ties to even. What is too large becomes NaN."""
    mantissa, bits = TYPES[dtype].mantissa, bits_as(value, "int32")
    bias, dropped = 2 ** (6 - mantissa) - 1, 23 - mantissa

    def number(whole: int) -> PrimExpr:
        return constant_like(whole, bits)

    magnitude = tirx.min(bits & number(2**31 - 1), number(0x7F800000))
    rounded = (magnitude + number(2 ** (dropped - 1) - 1) + ((magnitude >> number(dropped)) & number(1))) >> number(
        dropped
    )
    normal = tirx.min(rounded - number(127 - bias << mantissa), number(0x7F))
    # Beside this power of two, float32 has the spacing of the subnormal values.
    power = dropped + 1 - bias
    subnormal = bits_as(bits_as(magnitude, "float32") + constant_like(2.0**power, value), "int32") - number(
        127 + power << 23
    )
    code = tirx.Select(magnitude < number(128 - bias << 23), subnormal, normal)
    return convert(code | ((bits >> number(24)) & number(0x80)), "uint8")
