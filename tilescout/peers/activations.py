"""Compute an activation with a library's functions, where it has no operator for the whole."""

from collections.abc import Callable
from typing import Any

from tilescout.ir.expression import Apply, Constant, Expression


def interpret(expression: Expression, x: Any, call: Callable[..., Any]) -> Any:
    """`call` takes an operation's name, and then its operands: what it returned earlier, `x`, or Python floats."""
    values: dict[Expression, Any] = {}
    for node in expression.nodes:
        if isinstance(node, Apply):
            values[node] = call(node.op, *(values[each] for each in node.operands))
        else:
            values[node] = node.value if isinstance(node, Constant) else x
    return values[expression]
