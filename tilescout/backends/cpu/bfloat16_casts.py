"""Steer round TVM's legalising of bfloat16 on a CPU, which drops a cast to it that is widened again."""

from typing import Any

import tvm_ffi
from tvm import tirx

from tilescout.intrinsics.cpu.vector import narrow, widen


def with_kept_roundings(function: Any) -> Any:
    """The function, with each such rounding of a float32 spelt out on its bits."""

    def cast(node: Any) -> Any:
        inner = node.value
        types = [str(each.ty.dtype) for each in (node, inner, inner.value)] if isinstance(inner, tirx.Cast) else []
        if types != ["float32", "bfloat16", "float32"]:
            return node
        held = tirx.Var("held", "float32")
        return tirx.Let(held, inner.value, widen(narrow(lambda name, value: value, held, "bfloat16"), "bfloat16"))

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.Cast, cast)]))
