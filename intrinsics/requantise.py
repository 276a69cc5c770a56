"""Scale int32 sums to bytes in fixed point."""

import numpy as np
from tvm import tirx

from tilescout.ir.vectors import Expression, Let, bits_as, constant_like, convert


def requantise(let: Let, sums: Expression, scale: Expression, zero_point: int, dtype: str) -> Expression:
    """clip(round(sums * scale) + zero_point) as int32, with ties to even.

    A float32 is a 24-bit integer and a shift, so the product fits 64 bits and nothing rounds but the result.
    """
    bits = let("bits", convert(bits_as(scale, "int32"), "int64"))

    def number(value: int) -> Expression:
        return constant_like(value, bits)

    magnitude = (bits & number(0x7FFFFF)) | number(0x800000)
    multiplier = convert(convert(tirx.Select(bits < number(0), number(0) - magnitude, magnitude), "int32"), "int64")
    # Outside these shifts every result is 0, or clips, already.
    exponent = (bits >> number(23)) & number(0xFF)
    shift = let("shift", tirx.min(tirx.max(number(150) - exponent, number(1)), number(62)))
    product = let("product", convert(sums, "int64") * multiplier)
    odd = (product >> shift) & number(1)
    rounded = (product + (number(1) << (shift - number(1))) - number(1) + odd) >> shift
    limits = np.iinfo(dtype)
    shifted = rounded + number(zero_point)
    return convert(tirx.min(tirx.max(shifted, number(int(limits.min))), number(int(limits.max))), "int32")
