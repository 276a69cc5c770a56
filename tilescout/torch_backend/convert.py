"""From the nodes of an FX graph of ATen operators to tensors."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from tilescout.graph.algebra import cast
from tilescout.graph.aten.call import CONVERTERS, Call, Converter
from tilescout.graph.onnx.importer import validated
from tilescout.graph.onnx.node import Declined
from tilescout.graph.tensor import Graph, Shape, Tensor, filled
from tilescout.ir.sizes import Extent, SizeError, maximum, minimum

# By the name of Dynamo's symbol.
Sizes = Mapping[str, Extent]

_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_CAST = torch.ops.prims.convert_element_type.default
# By the name of SymPy's class.
_FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, exponent: math.prod([base] * exponent),
    "Max": maximum,
    "Min": minimum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def extent(size: Any, sizes: Sizes) -> Extent:
    return _formula(size.node.expr, sizes) if isinstance(size, torch.SymInt) else size


def _formula(expression: Any, sizes: Sizes) -> Extent:
    names = {each: each.name for each in expression.free_symbols}
    if not sizes.keys() >= set(names.values()):
        raise ValueError("a size depends on the values of a tensor")
    if expression.is_Symbol:
        return sizes[expression.name]
    if all(isinstance(sizes[name], int) for name in names.values()):
        value = expression.subs({each: sizes[name] for each, name in names.items()})
        if value.is_Integer:
            return int(value)
    if not (combine := _FORMULAS.get(type(expression).__name__)) or (expression.is_Pow and expression.exp < 0):
        raise SizeError(f"the size {expression} is unsupported")
    return functools.reduce(combine, (_formula(each, sizes) for each in expression.args))


def shape_of(value: torch.Tensor, sizes: Sizes) -> Shape:
    return tuple(extent(size, sizes) for size in value.shape)


def type_of(value: torch.Tensor) -> str:
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in _TYPES or value.layout != torch.strided:
        raise ValueError(f"{dtype if dtype not in _TYPES else value.layout} is unsupported")
    return dtype


def stand_in(value: Any, sizes: Sizes) -> Any:
    """An input that is like a node's value."""
    if isinstance(value, tuple | list):
        return [stand_in(each, sizes) for each in value]
    if isinstance(value, torch.SymFloat | torch.SymBool):
        raise ValueError("a number that changes between calls is unsupported, unless it is whole")
    if not isinstance(value, torch.Tensor):
        return extent(value, sizes)
    tensor = validated(Tensor("input", (), shape_of(value, sizes), type_of(value)))
    return filled(tensor.shape, 0, tensor.dtype) if tensor.empty else tensor


def converter_of(target: Any) -> Converter | None:
    if not isinstance(target, torch._ops.OpOverload) or not (target.namespace == "aten" or target is _CAST):
        return None
    return CONVERTERS.get(target.__name__) or CONVERTERS.get(target.overloadpacket.__name__)


def convert(node: Node, value_of: Callable[[Node], Any], sizes: Sizes, graph: Graph) -> Any:
    """A tensor, a size, or a list of the results that are used. It raises if the node is unsupported."""
    expected = node.meta.get("val")
    if isinstance(expected, torch.SymInt):
        return extent(expected, sizes)
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    if not (converter := converter_of(node.target)):
        raise ValueError("it has no converter")
    several = isinstance(expected, tuple | list)
    first = stand_in(expected[0] if several else expected, sizes)
    if first.empty and not several:
        return first
    call = Call(node.target.overloadpacket.__name__, node.name, first.shape, first.dtype, graph)
    try:
        result = converter(call, *_arguments(node, value_of))
    except Declined:
        raise ValueError("its type or its number of axes is unsupported") from None
    if not several:
        return _as_expected(result, first, node.name)
    used = {user.args[1] for user in node.users if user.users}
    if max(used, default=0) >= len(result):
        raise ValueError(f"its result {max(used)} is unsupported")
    return [
        _as_expected(result[number], stand_in(each, sizes), node.name) if number in used else None
        for number, each in enumerate(expected)
    ]


def _arguments(node: Node, value_of: Callable[[Node], Any]) -> list[Any]:
    """All of the schema's, in its order."""
    rest = node.target._schema.arguments[len(node.args) :]
    given = (*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest))
    return [list(each) if isinstance(each, list | tuple) else each for each in torch.fx.map_arg(given, value_of)]


def _as_expected(result: Tensor, expected: Tensor, name: str) -> Tensor:
    if result.shape != expected.shape:
        raise ValueError(f"it would have the shape {result.shape}, and PyTorch gives it {expected.shape}")
    result = expected if expected.empty else cast(result, expected.dtype)
    result.credit(name)
    return result
