"""Steer round TVM's widening of float8 on a CPU, which gets zero, the subnormal values and NaN wrong."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilescout.ir.dtypes import FLOAT8S
from tilescout.ir.vectors import bits_as, convert, element_type, widen_float8


def with_exact_widening(function: Any) -> Any:
    """The function, with each cast of an element of a float8 parameter spelt out on its bits."""
    narrow = {each for each in function.params if str(getattr(getattr(each.ty, "dtype", ""), "dtype", "")) in FLOAT8S}

    def cast(node: Any) -> Any:
        if not (isinstance(node.value, tvm.ir.TensorLoad) and node.value.source in narrow):
            return node
        return convert(widen_float8(bits_as(node.value, "uint8"), element_type(node.value)), element_type(node))

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.Cast, cast)])) if narrow else function
