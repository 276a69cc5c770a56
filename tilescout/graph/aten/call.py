"""One call of an ATen operator as a converter sees it, and the table of converters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilescout.graph.algebra import apply, cast
from tilescout.graph.onnx import converters, node  # noqa: F401
from tilescout.graph.tensor import Graph, Shape, Tensor, constant
from tilescout.ir.sizes import Extent

_OPSET = 23


@dataclass(frozen=True)
class Call:
    # Without its overload, as in "add".
    op: str
    name: str
    # Of its first result, as PyTorch infers them. What a converter gives is cast to the type.
    shape: Shape
    dtype: str
    graph: Graph

    def onnx(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """The first result of an ONNX operator, for one that means the same."""
        operands = [each if each is None or isinstance(each, Tensor) else constant(each) for each in inputs]
        result = node.CONVERTERS[op](node.Node(op, self.name, operands, attributes, [True], _OPSET, self.graph))
        return result[0] if isinstance(result, list) else result

    def guard(self, indices: Tensor, extent: Extent, wraps: bool = False) -> Tensor:
        """Have indices checked against an axis. Only some operators count a negative one from the end."""
        indices = cast(indices, "int64")
        checked = indices if wraps else apply("where", apply("less", indices, 0), extent, indices)
        node.Node(self.op, self.name, [], {}, [], _OPSET, self.graph).guard(checked, extent)
        return indices


Converter = Callable[..., Any]
# By an operator's name, or by that and one overload, as in "max.dim".
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Converter], Converter]:
    """Register a function from a `Call` and all of the schema's arguments, in order, to one result or a list."""
    return node.entered_in(CONVERTERS, ops)


def unless(condition: object, form: str) -> None:
    if condition:
        raise ValueError(f"{form} is unsupported")
