"""Runs the programs of AVX512-BF16 on a CPU with AVX2, since QEMU has no AVX-512.

LLVM splits the wide vectors, and `vdpbf16ps` is spelt out as Intel's manual defines it, except that it keeps denormals.
"""

import dataclasses
from contextlib import contextmanager
from unittest import mock

from tilescout.backends.cpu.target import INSTRUCTION_SETS
from tilescout.schedules.cpu.writer import Writer

_INTRINSIC = "llvm.x86.avx512bf16.dpbf16ps.512"


def _definition():
    lines = ["define <16 x float> @dpbf16ps(<16 x float> %sums2, <32 x bfloat> %left, <32 x bfloat> %right) {"]
    # The odd elements are added first.
    for half in (1, 0):
        # Each element becomes the upper half of a float, above a zero.
        order = ", ".join(f"i32 32, i32 {2 * lane + half}" for lane in range(16))
        for name in ("left", "right"):
            lines += [
                f"%{name}_bits{half} = bitcast <32 x bfloat> %{name} to <32 x i16>",
                f"%{name}_wide{half} = shufflevector <32 x i16> %{name}_bits{half}, <32 x i16> zeroinitializer,",
                f"  <32 x i32> <{order}>",
                f"%{name}{half} = bitcast <32 x i16> %{name}_wide{half} to <16 x float>",
            ]
        lines += [
            f"%product{half} = fmul <16 x float> %left{half}, %right{half}",
            f"%sums{half} = fadd <16 x float> %sums{half + 1}, %product{half}",
        ]
    return "\n".join([*lines, "ret <16 x float> %sums0", "}"])


@contextmanager
def emulated(target):
    """Gives a target with the same registers and families, which this machine runs."""
    define, avx2 = Writer.define, INSTRUCTION_SETS["avx2"]

    def spelt_out(writer, source):
        lines = (
            _definition() if line.startswith("declare") and _INTRINSIC in line else line for line in source.split("\n")
        )
        define(writer, "\n".join(lines).replace(_INTRINSIC, "dpbf16ps"))

    level = dataclasses.replace(target.instructions, features=avx2.features, llvm_cpu=avx2.llvm_cpu, llvm_attributes=())
    extension = dataclasses.replace(target.extensions[0], feature="avx2", llvm_attribute="+avx2")
    with mock.patch.object(Writer, "define", spelt_out):
        yield dataclasses.replace(target, instructions=level, extensions=(extension,))
