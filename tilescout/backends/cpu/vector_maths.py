"""Give scheduled TensorIR the written families' exp, erf and the like. TVM would call the C library for each lane."""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.intrinsics.cpu.elementary import CpuEmitter
from tilescout.ir.dtypes import is_float
from tilescout.ir.spelt_activations import DEEPEST, NotAnActivation, Sum, Term, X, activation_named, combined
from tilescout.ir.vectors import element_type
from tilescout.ops.functions.limits import nodes_of

# The table's operation for each of TVM's calls, and for the C library's that the table's portable forms make.
_CALLS = {f"tirx.{name}": name for name in ("exp", "erf", "log", "tanh", "sigmoid")}
_LIBRARY = {"tanhf": "tanh", "erff": "erf"}
# What brings a type into an expression.
_TYPED = tvm.ir.TensorLoad, tirx.Cast, tirx.FloatImm
_ARITHMETIC = {tirx.Add: "add", tirx.Sub: "subtract", tirx.Mul: "multiply", tirx.Div: "divide"}


def with_vector_maths(function: Any) -> Any:
    """Inside vectorised loops, in float32."""

    def in_loop(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.VECTORIZED or _indexes_by_maths(loop) or _cannot_be_bound(loop):
            return loop
        loop = tvm_ffi.structural_map(loop, [(tirx.Mul, _as_activation), (tirx.Div, _as_activation)])
        loop = tvm_ffi.structural_map(loop, [(tvm.ir.Call, _as_arithmetic)])
        return tvm_ffi.structural_map(loop, [(tirx.Let, _unnested)])

    return tvm_ffi.structural_map(function, [(tirx.For, in_loop)])


def _indexes_by_maths(loop: Any) -> bool:
    """TVM repeats parts of an index, and then fails on a variable that is bound twice."""
    indices = (index for load in nodes_of(loop, tvm.ir.TensorLoad) for index in load.indices)
    return any(is_float(element_type(call)) for index in indices for call in nodes_of(index, tvm.ir.Call))


def _cannot_be_bound(loop: Any) -> bool:
    """TVM does not legalise bfloat16 in a binding, and `_unnested` would move inner maths' loads out of a branch."""

    def maths(node: Any) -> list[Any]:
        return [call for call in nodes_of(node, tvm.ir.Call) if _operation_of(call)]

    leaves = (each for outer in maths(loop) for kind in _TYPED for each in nodes_of(outer, kind))
    if any(element_type(each) == "bfloat16" for each in leaves):
        return True
    inner = (call for outer in maths(loop) for call in nodes_of(outer, tvm.ir.Call))
    return any(getattr(call.op, "name", "") == "tirx.if_then_else" and maths(call) for call in inner)


def _unnested(let: Any) -> Any:
    """TVM's analyser fails on a binding inside another's value, so those go before it."""
    if not (inner := nodes_of(let.value, tirx.Let)):
        return let
    result = tirx.Let(let.var, tvm_ffi.structural_map(let.value, [(tirx.Let, lambda each: each.body)]), let.body)
    # The walk gives a binding after those in its body.
    for each in inner:
        result = tirx.Let(each.var, each.value, result)
    return result


def _operation_of(node: Any) -> str | None:
    if not isinstance(node, tvm.ir.Call) or str(node.ty.dtype) != "float32":
        return None
    op = getattr(node.op, "name", "")
    return _LIBRARY.get(node.args[0].value) if op == "tirx.call_pure_extern" else _CALLS.get(op)


def _as_activation(product: Any) -> Any:
    """A whole GELU takes half the instructions of its erf. Its x is a factor of erf's argument."""
    for call in nodes_of(product, tvm.ir.Call):
        argument = call.args[-1] if _operation_of(call) == "erf" else None
        for x in (argument.a, argument.b) if isinstance(argument, tirx.Mul | tirx.Div) else ():
            if name := activation_named(functools.partial(_expanded, product, x), "float32"):
                return _emitted(name, x)
    return product


def _expanded(node: Any, x: Any, depth: int = 0) -> Sum:
    if tvm_ffi.structural_equal(node, x):
        return X
    if isinstance(node, tirx.FloatImm):
        return (Term(node.value),)
    name = _ARITHMETIC.get(type(node)) or _operation_of(node)
    if name is None or depth == DEEPEST:
        raise NotAnActivation
    operands = (node.a, node.b) if type(node) in _ARITHMETIC else (node.args[-1],)
    return combined(name, *(_expanded(each, x, depth + 1) for each in operands))


def _as_arithmetic(call: Any) -> Any:
    return _emitted(name, call.args[-1]) if (name := _operation_of(call)) else call


def _emitted(name: str, x: Any) -> Any:
    bindings = []

    def bind(name: str, value: Any) -> Any:
        # TVM's analyser loses track of an integer's bounds when the loop around it is unrolled.
        if not is_float(element_type(value)):
            return value
        bindings.append((tirx.Var(name, value.ty), value))
        return bindings[-1][0]

    result = CpuEmitter(bind).apply(name, bind("x", x))
    for variable, value in reversed(bindings):
        result = tirx.Let(variable, value, result)
    return result
