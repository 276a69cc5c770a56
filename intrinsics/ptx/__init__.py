"""One PTX instruction as a TensorIR call, which TVM's CUDA back end emits as an inline function.

    instruction("ld.shared.v2.f32 $pair, [$address];", pair=Written(accumulators[:2]), address=address)
    value("ex2.approx.ftz.f32 $result, $x;", "float32", x=score)

A list becomes `{%0, %1}`. A Python number is a 32-bit operand: put what must be an immediate in the text itself.
"""

import functools
import re
import zlib
from dataclasses import dataclass
from string import Template
from typing import Any

from tvm.backend.cuda.op import cuda_func_call

from tilescout.ir.vectors import PrimExpr, constant

# Each type's name in C, and its constraint in inline assembly.
_TYPES = {
    "float32": ("float", "f"),
    "float64": ("double", "d"),
    "int32": ("int", "r"),
    "uint32": ("unsigned", "r"),
    "uint16": ("unsigned short", "h"),
    "int64": ("int64_t", "l"),
    "uint64": ("uint64_t", "l"),
    "pointer": ("const void*", "l"),
}
# An operand's name, its constraint's prefix, whether it is a list, and its members' types.
_Form = tuple[str, str, bool, tuple[str, ...]]


@dataclass(frozen=True)
class Written:
    """A register, or a list of them, that the instruction overwrites."""

    registers: Any


@dataclass(frozen=True)
class Updated:
    """A register, or a list of them, that the instruction reads and overwrites."""

    registers: Any


def instruction(text: str, memory: bool = True, **operands: Any) -> PrimExpr:
    """A call to evaluate as a statement. It keeps its order with other such calls and, with `memory`, with loads."""
    return _call(text, None, True, memory, operands)


def value(text: str, dtype: str, volatile: bool = False, **operands: Any) -> PrimExpr:
    """The instruction's `$result`. Unless it is `volatile`, the compiler may move it, merge it or drop it."""
    return _call(text, dtype, volatile, volatile, operands)


def _type_of(expression: PrimExpr) -> str:
    return str(expression.ty.dtype) if hasattr(expression.ty, "dtype") else "pointer"


def _call(text: str, dtype: str | None, volatile: bool, memory: bool, operands: dict[str, Any]) -> PrimExpr:
    forms: list[_Form] = []
    arguments = []
    for name, operand in sorted(operands.items(), key=lambda item: not isinstance(item[1], Written | Updated)):
        prefix = "=" if isinstance(operand, Written) else "+" if isinstance(operand, Updated) else ""
        given = operand.registers if prefix else operand
        listed = isinstance(given, list | tuple)
        members = [constant(each) for each in (given if listed else [given])]
        forms.append((name, prefix, listed, tuple(map(_type_of, members))))
        arguments += members
    name, source = _helper(text, dtype, volatile, memory, tuple(forms))
    return cuda_func_call(name, *arguments, source_code=source, return_type=dtype or "void")


@functools.cache
def _helper(text: str, dtype: str | None, volatile: bool, memory: bool, forms: tuple[_Form, ...]) -> tuple[str, str]:
    parameters: list[str] = []
    outputs = [f'"={_TYPES[dtype][1]}"(result)'] if dtype else []
    inputs: list[str] = []
    placeholders = {"result": "%0"} if dtype else {}
    for operand, prefix, listed, types in forms:
        numbers = []
        for member, each in enumerate(types):
            variable = f"{operand}_{member}"
            numbers.append(f"%{len(outputs) + len(inputs)}")
            parameters.append(f"{_TYPES[each][0]}{'&' if prefix else ''} {variable}")
            (outputs if prefix else inputs).append(f'"{prefix}{_TYPES[each][1]}"({variable})')
        placeholders[operand] = "{" + ", ".join(numbers) + "}" if listed else numbers[0]
    assembly = Template(" ".join(text.replace("%", "%%").split())).substitute(placeholders)
    clobbers = ' : "memory"' if memory else ""
    body = f'asm{" volatile" * volatile}("{assembly}" : {", ".join(outputs)} : {", ".join(inputs)}{clobbers});'
    returned = _TYPES[dtype][0] if dtype else "void"
    if dtype:
        body = f"{returned} result; {body} return result;"
    opcodes = re.findall(r"(?<![\w.$%])[a-z]\w*(?:\.[\w:]+)+", text)
    stem = re.sub(r"\W+", "_", max(opcodes, key=len, default="instruction"))[:40]
    name = f"ptx_{stem}_{zlib.crc32((body + str(parameters)).encode()):08x}"
    return name, f"\n__device__ __forceinline__ {returned} {name}({', '.join(parameters)}) {{\n  {body}\n}}\n"
