"""Decode and multiply the codes of weights, from vectors whose 32-bit lanes each hold one column's neighbours in k."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.multiply_add import (
    FMA,
    PMADDUBSW,
    VNNI,
    MultiplyAdd,
    integer_unit,
    sum_of_pairs,
    two_products,
)
from tilescout.ir.vectors import Let, PrimExpr, bits_as, constant_like, lanes_of


@dataclass(frozen=True)
class CodeProduct:
    """How activations, on the unit's left, are multiplied by codes."""

    unit: MultiplyAdd
    # The most products that an accumulator takes before it is scaled. float32 holds any integer sum of so many.
    longest: int = 256
    # For a unit that keeps partial sums: its accumulator as int32.
    total: Callable[[PrimExpr], PrimExpr] | None = None
    # Whether it takes the codes as signed.
    signed: bool = False


FLOAT_PRODUCT = CodeProduct(FMA)


def _in_halves(accumulator: PrimExpr, activations: PrimExpr, codes: PrimExpr) -> PrimExpr:
    return bits_as(bits_as(accumulator, "int16") + two_products(codes, activations), "int32")


def integer_product(target: Cpu, bits: int) -> CodeProduct:
    """x86 multiplies unsigned by signed bytes, and here the unsigned ones are the codes."""
    unit = integer_unit(target, narrow_weights=bits < 8)
    swapped = replace(unit, left_dtype="int8", right_dtype="uint8")
    if unit is VNNI:
        return CodeProduct(
            replace(swapped, apply=lambda accumulator, left, right: unit.apply(accumulator, right, left))
        )
    if unit is PMADDUBSW:
        # Sixteen products of 15 and 127 fit each half of a lane.
        return CodeProduct(replace(swapped, apply=_in_halves, temporaries=1), longest=32, total=sum_of_pairs)
    return CodeProduct(unit, signed=bits == 8 and unit.right_dtype == "int8")


def as_integers(word: PrimExpr, bits: int, depth: int) -> Iterator[PrimExpr]:
    """The operands of a unit of this depth. Of `steps` operands, number i has the codes i, i + steps, and so on."""
    width = 32 // depth
    mask = sum((2**bits - 1) << start for start in range(0, 32, width))
    for shift in range(0, width, bits):
        yield word if width == bits else (word >> constant_like(shift, word)) & constant_like(mask, word)


def float_origins(let: Let, zero_point: PrimExpr, bits: int) -> list[PrimExpr]:
    """What `as_floats` subtracts, for zero points that are int32."""
    shifts = range(0, 16, bits)
    placed = (zero_point << constant_like(shift, zero_point) for shift in shifts)
    return [
        let("origin", bits_as(each | constant_like(_exponent(shift), each), "float32"))
        for each, shift in zip(placed, shifts, strict=True)
    ]


def as_floats(let: Let, word: PrimExpr, bits: int, origins: list[PrimExpr]) -> Iterator[PrimExpr]:
    """Each unsigned code less its zero point, exactly, in two instructions.

    A code stays where it lies in the mantissa, under the exponent that makes its lowest bit worth 1.
    """
    for start in (0, 16):
        half = let("half", bits_as(bits_as(word, "uint32") >> constant_like(start, bits_as(word, "uint32")), "int32"))
        filled = let("filled", half | constant_like(-(2**16), half))
        for shift, origin in zip(range(0, 16, bits), origins, strict=True):
            mask, exponent = (2**bits - 1) << shift, _exponent(shift)
            if lanes_of(word) == 16:
                # AVX-512 does both in one instruction.
                raised = (half & constant_like(mask, half)) | constant_like(exponent, half)
            else:
                raised = filled & constant_like(mask | exponent, half)
            yield bits_as(raised, "float32") - origin


def _exponent(shift: int) -> int:
    return (127 + 23 - shift) << 23
