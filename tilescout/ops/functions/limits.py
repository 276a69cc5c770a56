"""Add run-time range checks to a user's function, so that it can be run safely on any integers.

An integer operand may be an index or packed data. The checks find the widest range of values that each one allows.
"""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tilescout.ir.dtypes import is_float, is_integer

_STOP = "tilescout.outside_limits"
# These amplify an argument's rounding, so two right schedules disagree on a large one.
_SENSITIVE = ("exp", "exp2", "exp10", "sin", "cos", "tan", "sinh", "cosh")
_MOST_ARGUMENT = 16
# The larger a float, the more often its own rounding changes the integer that it is cast to.
_MOST_CAST = 256


@tvm_ffi.register_global_func(_STOP, override=True)
def _stop() -> int:
    raise IndexError("An index, a divisor, a shift or a loop's length is out of its range.")


def with_range_checks(function: Any, most_steps: int, portable: bool) -> Any:
    """A copy that raises IndexError. With `portable`, also where the result would depend on the compiler."""
    # Only values that depend on the operands' data are checked.
    named = set(nodes_of(function.body, tirx.Bind, lambda binding: binding.var))

    def from_data(value: Any) -> bool:
        return bool(nodes_of(value, tvm.ir.TensorLoad) or named & {*nodes_of(value, tirx.Var)})

    def require(value: Any, holds: Any) -> Any:
        if not from_data(value) or value.ty.dtype.lanes > 1:
            return value
        return _or_stop(value, holds(value))

    def within(value: Any, lowest: Any, highest: Any) -> Any:
        return require(value, lambda number: _between(tirx.Cast("float64", number), lowest, highest))

    def inside(buffer: Any, indices: Any) -> list[Any]:
        sizes = (int(size) if isinstance(size, tirx.IntImm) else most_steps for size in buffer.ty.shape)
        return [within(index, 0, size - 1) for index, size in zip(indices, sizes, strict=True)]

    def divide(node: Any) -> Any:
        if not _is_integer(node):
            return node
        # The lowest integer over -1 traps, as anything over 0 does.
        lowest = tirx.min_value(str(node.ty.dtype))
        return type(node)(node.a, require(node.b, lambda b: tirx.all(b != 0, tirx.any(b > 0, node.a != lowest))))

    def loop(node: Any) -> Any:
        if not from_data(node.extent):
            return node
        extent = within(node.extent, -most_steps, most_steps)
        return tirx.For(
            node.loop_var, node.min, extent, node.kind, node.body, node.thread_binding, node.annotations, node.step
        )

    def cast(node: Any) -> Any:
        if not _is_integer(node) or not is_float(str(node.value.ty.dtype)):
            return node
        lowest, highest = _limits(node)
        return tirx.Cast(str(node.ty.dtype), within(node.value, max(lowest, -_MOST_CAST), min(highest, _MOST_CAST)))

    def arithmetic(node: Any) -> Any:
        """TVM and LLVM simplify on the assumption that a signed integer does not overflow."""
        if not str(node.ty.dtype).startswith("int") or node.ty.dtype.lanes > 1 or not from_data(node):
            return node
        a, b = (tirx.Var(name, str(node.ty.dtype)) for name in "ab")
        exact, (lowest, highest) = type(node)(tirx.Cast("float64", a), tirx.Cast("float64", b)), _limits(node)
        checked = _or_stop(type(node)(a, b), _between(exact, lowest, highest))
        return tirx.Let(a, node.a, tirx.Let(b, node.b, checked))

    def call(node: Any) -> Any:
        name = getattr(node.op, "name", "").rpartition(".")[2]
        if name not in _SENSITIVE:
            return node
        return getattr(tirx, name)(within(node.args[0], -_MOST_ARGUMENT, _MOST_ARGUMENT))

    rewrites = [
        (tvm.ir.TensorLoad, lambda node: tirx.BufferLoad(node.source, inside(node.source, node.indices))),
        (tirx.BufferStore, lambda node: tirx.BufferStore(node.buffer, node.value, inside(node.buffer, node.indices))),
        ((tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod), divide),
        (tirx.For, loop),
    ]
    if portable:
        shifts = (tirx.LShift, tirx.RShift), lambda node: type(node)(node.a, within(node.b, 0, node.ty.dtype.bits - 1))
        rewrites += [shifts, (tirx.Cast, cast), (tvm.ir.Call, call), ((tirx.Add, tirx.Sub, tirx.Mul), arithmetic)]
    return function.with_body(tvm_ffi.structural_map(function.body, rewrites))


def is_opaque(function: Any) -> bool:
    """Whether it has a while loop, or takes an address, which range checks cannot make safe."""
    names = nodes_of(function.body, tvm.ir.Call, lambda call: getattr(call.op, "name", ""))
    return bool(nodes_of(function.body, tirx.While)) or any(
        word in name for name in names for word in ("call_", "address_of", "access_ptr")
    )


def stops(statement: Any) -> bool:
    """Whether it has a range check."""
    return _STOP in nodes_of(statement, tvm.ir.StringImm, lambda text: text.value)


def nodes_of(root: Any, kind: type, read: Any = lambda node: node) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, lambda node: found.append(read(node))))
    return found


def _or_stop(value: Any, holds: Any) -> Any:
    return tirx.if_then_else(holds, value, tirx.Cast(str(value.ty.dtype), tirx.call_packed(_STOP)))


def _between(wide: Any, lowest: float, highest: float) -> Any:
    return tirx.all(wide >= tirx.const(lowest, "float64"), wide <= tirx.const(highest, "float64"))


def _limits(node: Any) -> tuple[float, float]:
    limits = np.iinfo(str(node.ty.dtype).partition("x")[0])
    return float(limits.min), float(limits.max)


def _is_integer(node: Any) -> bool:
    return is_integer(str(node.ty.dtype))
