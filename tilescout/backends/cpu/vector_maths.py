"""Give scheduled TensorIR the written families' exp, erf and the like. TVM would call the C library for each lane."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.intrinsics.cpu.elementary import CpuEmitter
from tilescout.ir.dtypes import is_float
from tilescout.ir.vectors import element_type
from tilescout.ops.functions.limits import nodes_of

# The table's operation for each of TVM's calls, and for the C library's that the table's portable forms make.
_CALLS = {f"tirx.{name}": name for name in ("exp", "erf", "log", "tanh", "sigmoid")}
_LIBRARY = {"tanhf": "tanh", "erff": "erf"}


def with_vector_maths(function: Any) -> Any:
    """Inside vectorised loops, in float32."""

    def in_loop(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.VECTORIZED or _indexes_by_maths(loop):
            return loop
        return tvm_ffi.structural_map(loop, [(tvm.ir.Call, _as_arithmetic)])

    return tvm_ffi.structural_map(function, [(tirx.For, in_loop)])


def _indexes_by_maths(loop: Any) -> bool:
    """TVM repeats parts of an index, and then fails on a variable that is bound twice."""
    indices = (index for load in nodes_of(loop, tvm.ir.TensorLoad) for index in load.indices)
    return any(is_float(element_type(call)) for index in indices for call in nodes_of(index, tvm.ir.Call))


def _as_arithmetic(call: Any) -> Any:
    op = getattr(call.op, "name", "")
    name = _LIBRARY.get(call.args[0].value) if op == "tirx.call_pure_extern" else _CALLS.get(op)
    if name is None or str(call.ty.dtype) != "float32":
        return call
    bindings = []

    def bind(name: str, value: Any) -> Any:
        # TVM's analyser loses track of an integer's bounds when the loop around it is unrolled.
        if not is_float(element_type(value)):
            return value
        bindings.append((tirx.Var(name, value.ty), value))
        return bindings[-1][0]

    result = CpuEmitter(bind).apply(name, bind("x", call.args[-1]))
    for variable, value in reversed(bindings):
        result = tirx.Let(variable, value, result)
    return result
