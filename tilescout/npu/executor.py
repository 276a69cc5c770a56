"""The host runs a tensorized program itself: its loops and copies through LLVM, and its unit through a C model."""

from typing import Any

from tilescout.intrinsics import npu
from tilescout.npu.statements import statements

_AVX2 = '__attribute__((target("avx2")))'


def unit_source(module: Any, features: tuple[str, ...] = ()) -> str:
    """C that defines each instruction that the program calls. `features` are those that the host is known to have."""
    called = dict.fromkeys(each.instruction for each in statements(module["main"]) if each.instruction)
    return f"#define WIDEST {_AVX2 if 'avx2' in features else ''}\n" + npu.host_model(called)
