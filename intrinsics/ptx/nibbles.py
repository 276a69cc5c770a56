"""From 4-bit codes to pairs of 16-bit floats, exactly and without a conversion instruction.

A code that is put in the low bits of a float whose last place is worth 1 gives that float plus the code.
"""

from typing import Any

import numpy as np

from tilescout.intrinsics.ptx import value
from tilescout.ir.dtypes import TYPES, numpy_type
from tilescout.ir.vectors import PrimExpr, constant

LOW_NIBBLES = 0x000F000F
SIGNS = 0x80008000
# lop3's table for (a & b) | c.
_AND_OR = 0xEA


def pair_of(number: float, dtype: str) -> int:
    """The bits of a word that holds this number twice."""
    return int(np.array([number, number], numpy_type(dtype)).view(np.uint32)[0])


def offset_pair(word: Any, dtype: str, negated: bool = False) -> PrimExpr:
    """The low nibble of each half of `word`, plus 1 / epsilon. The offset cancels in a difference of two of them."""
    offset = pair_of(1 / TYPES[dtype].epsilon, dtype) | SIGNS * negated
    operands = {"word": word, "mask": LOW_NIBBLES, "offset": offset}
    words = {name: constant(each, "uint32") for name, each in operands.items()}
    return value(f"lop3.b32 $result, $word, $mask, $offset, {_AND_OR};", "uint32", **words)


def multiply_add(pair: PrimExpr, factor: float, addend: PrimExpr, dtype: str) -> PrimExpr:
    """sm_80 has no plain addition of bfloat16."""
    text = f"fma.rn.{TYPES[dtype].ptx}x2 $result, $pair, $factor, $addend;"
    return value(text, "uint32", pair=pair, factor=constant(pair_of(factor, dtype), "uint32"), addend=addend)
