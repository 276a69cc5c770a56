"""The instructions in one iteration of a loop's own statements, apart from its loads and stores."""

import re
from typing import Any

import tvm
from tvm import tirx

from tilescout.ir.dtypes import is_float
from tilescout.ir.loops import Loop, callee
from tilescout.ir.vectors import lanes_of

_MULTIPLY_ADDS = re.compile(r"fmuladd|\.fma$|vpdp|vdpbf16|mmla|[su]dot|pmadd")
_FREE_CALLS = re.compile(
    r"address_of|reinterpret|prefetch|masked_|likely|buffer_data|access_ptr|type_annotation|if_then_else|cvta"
)
_LIBRARY_CALLS = re.compile(r"tirx\.(exp|erf|tanh|log|pow|sigmoid)|tanhf$")
# A call to the C library's exp, for one element, takes about as long as this many instructions.
_LIBRARY_CALL_COST = 20
_ARITHMETIC = (tirx.Mul, tirx.Add, tirx.Sub, tirx.Div, tirx.Max, tirx.Min)


class InstructionMix:
    def __init__(self, loop: Loop) -> None:
        # The lanes of each operation.
        self.multiplies: list[int] = []
        self.other_arithmetic: list[int] = []
        self.calls: list[str] = []
        nodes = [node for statement in loop.statements for node in statement.operations(tirx.Shuffle, *_ARITHMETIC)]
        self.shuffles = sum(isinstance(node, tirx.Shuffle) for node in nodes)
        for node in nodes:
            if isinstance(node, tvm.ir.Call):
                self._add_call(node)
            elif isinstance(node, _ARITHMETIC) and _is_data(node) and not _is_fused(node):
                (self.multiplies if isinstance(node, tirx.Mul) else self.other_arithmetic).append(lanes_of(node))

    def _add_call(self, call: Any) -> None:
        name = callee(call)
        if _MULTIPLY_ADDS.search(name):
            self.multiplies.append(lanes_of(call))
        elif _LIBRARY_CALLS.match(name):
            self.other_arithmetic += [1] * (_LIBRARY_CALL_COST * lanes_of(call))
        elif name.startswith("llvm.") and _is_data(call):
            self.other_arithmetic.append(lanes_of(call))
        elif not _FREE_CALLS.search(name):
            self.calls.append(re.sub(r"^(tirx\.|ptx_)|_+[0-9a-f]{8}$", "", name))


def _is_fused(node: Any) -> bool:
    return isinstance(node, tirx.Add) and tirx.Mul in (type(node.a), type(node.b))


def _is_data(expression: Any) -> bool:
    """Whether it computes values and not an index. Scalar integers are values if they were widened from bytes."""
    if is_float(str(getattr(expression.ty, "dtype", ""))) or lanes_of(expression) > 1:
        return True
    left = getattr(expression, "a", None)
    return isinstance(left, tirx.Cast) and isinstance(left.value, tvm.ir.TensorLoad) and left.value.ty.dtype.bits == 8
