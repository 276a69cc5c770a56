"""The products that only some CPUs of a level have: bfloat16 on x86 and Arm, and Arm's matrices of bytes.

Those of bfloat16 take denormal factors as zero, and flush denormal sums.
"""

from tvm import tirx

from tilescout.intrinsics.cpu.multiply_add import MultiplyAdd
from tilescout.ir.vectors import PrimExpr, bits_as, constant_like


def _of_bfloat16(name: str, intrinsic: str, lanes: int, depth: int, **options: int) -> MultiplyAdd:
    """TVM cannot give LLVM a vector of bfloat16, so the intrinsic is wrapped in a function of 32-bit lanes."""
    floats, words, halves = f"<{lanes} x float>", f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
    source = f"""
declare {floats} @{intrinsic}({floats}, {halves}, {halves})
define {floats} @tilescout_{name}({floats} %accumulator, {words} %left, {words} %right) {{
  %first = bitcast {words} %left to {halves}
  %second = bitcast {words} %right to {halves}
  %sums = call {floats} @{intrinsic}({floats} %accumulator, {halves} %first, {halves} %second)
  ret {floats} %sums
}}
"""

    def apply(accumulator: PrimExpr, *factors: PrimExpr) -> PrimExpr:
        operands = (bits_as(each, "int32") for each in factors)
        return tirx.call_pure_extern(str(accumulator.ty.dtype), f"tilescout_{name}", accumulator, *operands)

    return MultiplyAdd(name, "bfloat16", "bfloat16", "float32", depth, apply, source=source, **options)


def _of_bytes(name: str, left_dtype: str) -> MultiplyAdd:
    def apply(accumulator: PrimExpr, *factors: PrimExpr) -> PrimExpr:
        operands = (bits_as(each, "int8") for each in factors)
        return tirx.call_llvm_pure_intrin("int32x4", f"llvm.aarch64.neon.{name}", accumulator, *operands)

    return MultiplyAdd(name, left_dtype, "int8", "int32", 8, apply, temporaries=3, rows=2)


# By architecture and by the type of the activations.
EXTENDED_UNITS = {
    ("x86_64", "bfloat16"): _of_bfloat16("vdpbf16ps", "llvm.x86.avx512bf16.dpbf16ps.512", 16, 2),
    ("aarch64", "bfloat16"): _of_bfloat16("bfmmla", "llvm.aarch64.neon.bfmmla", 4, 4, temporaries=3, rows=2),
    ("aarch64", "int8"): _of_bytes("smmla", "int8"),
    ("aarch64", "uint8"): _of_bytes("usmmla", "uint8"),
}


def bfloat16_pair(first: PrimExpr, second: PrimExpr) -> PrimExpr:
    """Two vectors of finite float32, rounded to nearest with ties away from zero, and interleaved."""
    low, high = (bits_as(each, "uint32") + constant_like(0x8000, bits_as(each, "uint32")) for each in (first, second))
    return bits_as((low >> constant_like(16, low)) | (high & constant_like(0xFFFF0000, high)), "uint16")
