"""Steer round TVM's legalising of bfloat16 on a CPU.

It drops a cast to bfloat16 that is widened again, and it never looks at the value of a `Let`. So a rounding passes
through it as a call, and is spelt out afterwards.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.intrinsics.cpu.vector import narrow, widen

_ROUND = "tilescout.round_to_bfloat16"


def with_kept_roundings(function: Any) -> Any:
    """The function, with a call for each such rounding of a float32."""

    def cast(node: Any) -> Any:
        inner = node.value
        types = [str(each.ty.dtype) for each in (node, inner, inner.value)] if isinstance(inner, tirx.Cast) else []
        return tirx.call_intrin("float32", _ROUND, inner.value) if types == ["float32", "bfloat16", "float32"] else node

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.Cast, cast)]))


def with_roundings_on_bits(function: Any) -> Any:
    """A legalised function without those calls, which a process of stock TVM does not know."""

    def call(node: Any) -> Any:
        return _on_bits(node) if getattr(node.op, "name", "") == _ROUND else node

    return function.with_body(tvm_ffi.structural_map(function.body, [(tvm.ir.Call, call)]))


def _on_bits(call: Any) -> Any:
    held = tirx.Var("held", call.ty)
    return tirx.Let(held, call.args[0], widen(narrow(lambda name, value: value, held, "bfloat16"), "bfloat16"))


tvm.ir.register_op_attr(_ROUND, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr(_ROUND, "TVectorizable", True)
tvm.ir.register_op_attr(_ROUND, "default.FLowerIntrinsic", _on_bits)
