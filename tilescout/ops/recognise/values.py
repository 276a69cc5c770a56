"""A TensorIR expression as an expression over the elementwise table."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from tilescout.ir.dtypes import FLOAT8S, TYPES, is_float, working_type
from tilescout.ir.expression import Constant, Expression, apply, rewrite
from tilescout.ops.recognise.distance_tables import DistanceTables
from tilescout.ops.recognise.simplify import as_index, simplified
from tilescout.ops.recognise.stages import Access, Buffer, Declined

Meaning = Callable[..., Expression]
# Expressions are read and lowered by recursion.
_DEEPEST = 100


def _same(**names: str) -> dict[str, Meaning]:
    return {theirs: partial(apply, ours) for theirs, ours in names.items()}


def _bitwise(name: str, first: Expression, second: Expression) -> Expression:
    if first.dtype != "bool":
        return apply(f"bitwise_{name}", first, second)
    return apply("not", apply("equal", first, second)) if name == "xor" else apply(name, first, second)


def _floor_divide(first: Expression, second: Expression) -> Expression:
    return apply("floor", first / second) if is_float(first.dtype) else apply("floor_divide", first, second)


# By the name of the node's class.
_BINARY: dict[str, Meaning] = {
    **_same(Add="add", Mul="multiply", Div="divide", Mod="fmod", FloorMod="mod", Max="maximum", Min="minimum"),
    **_same(EQ="equal", LT="less", LE="less_equal", And="and", Or="or", LShift="shift_left", RShift="shift_right"),
    **{f"Bitwise{name.title()}": partial(_bitwise, name) for name in ("and", "or", "xor")},
    "Sub": lambda a, b: -b if a == Constant(0, "float32") else a - b,
    "FloorDiv": _floor_divide,
    "NE": lambda a, b: apply("not", apply("equal", a, b)),
    "GT": lambda a, b: b < a,
    "GE": lambda a, b: b <= a,
}
_AS_NAMED = "exp log log1p sqrt erf sigmoid floor ceil fmod sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
_CALLS: dict[str, Meaning] = {
    **_same(**{name: name for name in _AS_NAMED.split()}),
    **_same(fabs="abs", pow="power", nearbyint="round", round="round", if_then_else="where"),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "exp2": lambda x: apply("power", 2, x),
    "exp10": lambda x: apply("power", 10, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "trunc": lambda x: apply("where", x < 0, apply("ceil", x), apply("floor", x)),
    "isnan": lambda x: apply("not", apply("equal", x, x)),
    "likely": lambda x: x,
}


def type_of(node: Any) -> str:
    name = str(node.ty.dtype)
    if name not in TYPES:
        raise Declined(f"it computes in {name}")
    return name


def read_value(
    root: Any, variables: Mapping[Any, Expression], buffers: Mapping[Any, Buffer], tables: DistanceTables
) -> Expression:
    depth = 0

    def read(node: Any, guarded: bool) -> Expression:
        nonlocal depth
        if (depth := depth + 1) > _DEEPEST:
            raise Declined(f"its expression is more than {_DEEPEST} operations deep")
        value = meaning(node, guarded)
        depth -= 1
        return value

    def meaning(node: Any, guarded: bool) -> Expression:
        kind = type(node).__name__
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return Constant(node.value, type_of(node)).astype(working_type(type_of(node)))
        if isinstance(node, tvm.ir.TensorLoad):
            return access(node, guarded).value
        if isinstance(node, tirx.Var) and node in variables:
            return variables[node]
        if isinstance(node, tirx.Let):
            return read_value(node.body, {**variables, node.var: read(node.value, guarded)}, buffers, tables)
        if isinstance(node, tirx.Cast):
            if type_of(node) in FLOAT8S:
                raise Declined(f"it rounds to {type_of(node)}")
            return read(node.value, guarded).astype(type_of(node)).astype(working_type(type_of(node)))
        if isinstance(node, tirx.Select):
            return apply(
                "where", read(node.condition, guarded), read(node.true_value, True), read(node.false_value, True)
            )
        if kind in ("Not", "BitwiseNot"):
            value = read(node.a, guarded)
            ones = -1 if value.dtype.startswith("int") else TYPES[value.dtype].limits[1]
            return apply("not", value) if value.dtype == "bool" else apply("bitwise_xor", value, ones)
        if kind in _BINARY:
            return _BINARY[kind](read(node.a, guarded), read(node.b, guarded))
        name = getattr(node.op, "name", "").rpartition(".")[2] if isinstance(node, tvm.ir.Call) else kind
        if name not in _CALLS:
            raise Declined(f"it uses {name or 'a function'}, which is not an elementwise operation")
        branches = name == "if_then_else"
        return _CALLS[name](*(read(each, guarded or (branches and at > 0)) for at, each in enumerate(node.args)))

    def access(node: Any, guarded: bool) -> Access:
        if node.source not in buffers:
            raise Declined("it reads a buffer of its own")
        buffer = buffers[node.source]
        subscripts = [rewrite(read(each, guarded), simplified) for each in node.indices]
        indices = [index for each in subscripts if (index := as_index(each))]
        if len(indices) != len(buffer.shape):
            if by_distance := tables.access(buffer, subscripts):
                return by_distance
            raise Declined(f"its index into {buffer.name} depends on data, or is no sum of positions and quotients")
        for index, size in zip(indices, buffer.shape, strict=True):
            if not guarded and index.is_affine and not 0 <= index.bounds[0] <= index.bounds[1] < size:
                raise Declined(f"it reads {buffer.name} out of bounds")
        return Access.of(buffer, indices)

    return rewrite(read(root, False), simplified)
