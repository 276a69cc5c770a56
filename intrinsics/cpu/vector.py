"""Operations on CPU vectors that LLVM maps to AVX2, AVX-512 or NEON alike."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tilescout.ir.dtypes import FLOAT8S, TYPES
from tilescout.ir.vectors import (
    Let,
    PrimExpr,
    bits_as,
    constant_like,
    convert,
    lanes_of,
    narrow_float8,
    shuffle,
    widen_float8,
)


def multiply_add(first: PrimExpr, second: PrimExpr, addend: PrimExpr) -> PrimExpr:
    """One fused instruction where the CPU has it."""
    return tirx.call_llvm_pure_intrin(str(addend.ty.dtype), "llvm.fmuladd", first, second, addend)


def widen(value: PrimExpr, dtype: str) -> PrimExpr:
    """Loaded values of type `dtype` as float32."""
    if dtype in FLOAT8S:
        return widen_float8(value, dtype)
    if parent := TYPES[dtype].truncates:
        bits = convert(value, TYPES[parent].as_bits)
        value = bits_as(bits << constant_like(TYPES[parent].bits - TYPES[dtype].bits, bits), parent)
    return convert(value, "float32")


def narrow(let: Let, value: PrimExpr, dtype: str) -> PrimExpr:
    """Values as they are stored in an array of type `dtype`, rounded to nearest even."""
    if dtype in FLOAT8S:
        return narrow_float8(let("wide", value), dtype)
    entry = TYPES[dtype]
    if not entry.truncates:
        return convert(value, dtype)
    parent = TYPES[entry.truncates]
    value, dropped = let("wide", convert(value, parent.name)), parent.bits - entry.bits
    bits = bits_as(value, parent.as_bits)
    shift, one, under_half = (constant_like(each, bits) for each in (dropped, 1, 2 ** (dropped - 1) - 1))
    rounded = (bits + under_half + ((bits >> shift) & one)) >> shift
    # Rounding could carry a NaN's payload into its sign.
    quiet_nan = constant_like(2 ** (entry.bits - 1) - 2 ** (entry.mantissa - 1), bits)
    return convert(tirx.Select(tirx.EQ(value, value), rounded, quiet_nan), entry.as_bits)


def reduce_lanes(let: Let, value: PrimExpr, combine: Callable[[PrimExpr, PrimExpr], PrimExpr]) -> PrimExpr:
    """Combine a vector's lanes into a scalar, by halves."""
    while (half := lanes_of(value) // 2) >= 1:
        value = let("halves", value)
        value = combine(shuffle([value], range(half)), shuffle([value], range(half, 2 * half)))
    return value


def sum_each(let: Let, vectors: Sequence[PrimExpr]) -> PrimExpr:
    """A vector whose lanes are the sums of as many vectors. Each step adds neighbouring lanes."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [let("sums", shuffle(pair, even) + shuffle(pair, odd)) for pair in pairs]
    return vectors[0]


def transpose(let: Let, rows: Sequence[PrimExpr]) -> list[PrimExpr]:
    """Transpose a square of 32-bit values.

    Shuffles within 128 bits are the cheap ones on x86, so each 4x4 block is transposed in place, and then blocks swap.
    """
    lanes = len(rows)

    def within_blocks(first: PrimExpr, second: PrimExpr, picks: Sequence[int]) -> PrimExpr:
        order = [start + pick % 4 + lanes * (pick // 4) for start in range(0, lanes, 4) for pick in picks]
        return let("mixed", shuffle([first, second], order))

    result = []
    for start in range(0, lanes, 4):
        a, b, c, d = (let("row", row) for row in rows[start : start + 4])
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = within_blocks(a, b, picks), within_blocks(c, d, picks)
            result += [within_blocks(upper, lower, (0, 1, 4, 5)), within_blocks(upper, lower, (2, 3, 6, 7))]
    size = 4
    while size < lanes:
        low = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & size):
            pair = (result[row], result[row + size])
            result[row] = let("swapped", shuffle(pair, low))
            result[row + size] = let("swapped", shuffle(pair, [lane + size for lane in low]))
        size *= 2
    return result


def prefetch(address: PrimExpr, level: int = 1) -> PrimExpr:
    """Start fetching a line into the cache of this level. Any address is safe."""
    return tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - level, 1)


def trailing_zeros(word: PrimExpr) -> PrimExpr:
    """The place of the lowest bit that is set. One must be."""
    return tirx.call_llvm_pure_intrin(str(word.ty.dtype), "llvm.cttz", word, tirx.const(True, "bool"))
