"""Guard a written program against stock TVM's simplifier, which tilescout's own build does not run.

It folds floats as if they were exact. So it drops `(x + c) - c`, by which an exponential rounds, and `x == x`, the test
for NaN. It does not see through a float's bits, and LLVM removes that detour.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.ir.dtypes import TYPES
from tilescout.ir.vectors import bits_as, element_type
from tilescout.schedules.cpu.writer import FLAT

_FLOATS = ("float32", "float64")


def guarded(module: Any) -> Any:
    rules: list[Any] = [(each, _opaque) for each in (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)]
    rules += [(each, _one_side_opaque) for each in (tirx.EQ, tirx.NE)]
    functions = {
        name: each.with_body(tvm_ffi.structural_map(each.body, rules)) if FLAT in each.attrs else each
        for name, each in module.functions.items()
    }
    return tvm.IRModule(functions, attrs=module.attrs)


def _opaque(value: Any) -> Any:
    dtype = element_type(value)
    return bits_as(bits_as(value, f"uint{TYPES[dtype].bits}"), dtype) if dtype in _FLOATS else value


def _one_side_opaque(comparison: Any) -> Any:
    return type(comparison)(_opaque(comparison.a), comparison.b)
