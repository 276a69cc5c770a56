"""Elementwise expressions: immutable trees over the table in `elementwise`.

    x, gate = Load("x", "float32"), Load("gate", "float16")
    y = apply("silu", gate.astype("float32")) * x + 1

`evaluate` gives the values with NumPy, and `Emitter.lower` gives TensorIR.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.ir.dtypes import FLOAT8S, NARROW_FLOATS, converted, is_float, working_type
from tilescout.ir.elementwise import operation, result_type
from tilescout.ir.sizes import Size


def _operator(name: str, reflected: bool = False) -> Any:
    return lambda self, other: apply(name, other, self) if reflected else apply(name, self, other)


class Expression:
    """`==` compares trees. The table's comparison is `apply("equal", ...)`."""

    dtype: str

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> "Expression":
        return apply("multiply", self, -1)

    def astype(self, dtype: str) -> "Expression":
        return self if dtype == self.dtype else Apply("cast", (self,), dtype)

    @cached_property
    def nodes(self) -> tuple["Expression", ...]:
        """Each distinct subexpression, after those that it uses."""
        return tuple(dict.fromkeys(self._walk()))

    @property
    def loads(self) -> tuple["Load", ...]:
        return tuple(each for each in self.nodes if isinstance(each, Load))

    @property
    def operations(self) -> list[str]:
        """The names of the operations, in the order in which they are computed."""
        return [each.op for each in self.nodes if isinstance(each, Apply)]

    @property
    def cost(self) -> int:
        """Roughly how many vector instructions it takes."""
        return sum(operation(name).cost for name in self.operations)

    def _walk(self) -> Iterator["Expression"]:
        for operand in self.operands if isinstance(self, Apply) else ():
            yield from operand.nodes
        yield self

    def __getstate__(self) -> dict[str, Any]:
        # `nodes` holds the expression itself, and the hash of a string differs between processes.
        return {name: value for name, value in vars(self).items() if name not in ("nodes", "_hash")}


@dataclass(frozen=True)
class Load(Expression):
    """The element of a named operand. Whoever evaluates or lowers the expression knows which element."""

    name: str
    dtype: str


@dataclass(frozen=True)
class Position(Load):
    """The position along a named axis, from 0 to `extent` - 1. It is evaluated and lowered by name, as any load is."""

    dtype: str = field(default="int32", init=False, repr=False)
    extent: int


@dataclass(frozen=True)
class Constant(Expression):
    # A number, or a Size.
    value: Any = field(compare=False)
    dtype: str
    # Compared in place of the value, so that NaN equals itself and -0.0 differs from 0.0.
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        kind = float if is_float(self.dtype) else bool if self.dtype == "bool" else int
        object.__setattr__(self, "value", self.value if isinstance(self.value, Size) else kind(self.value))
        object.__setattr__(self, "text", repr(self.value))


@dataclass(frozen=True)
class Apply(Expression):
    op: str
    operands: tuple[Expression, ...]
    dtype: str

    def __post_init__(self) -> None:
        result_type(self.op, *(each.dtype for each in self.operands))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, since hashing shared subexpressions again and again would take exponential time."""
        return hash((self.op, self.operands, self.dtype))


def apply(op: str, *operands: Expression | float, dtype: str | None = None) -> Expression:
    """An operation of the table. A Python number takes the type of the last expression."""
    like = [each for each in operands if isinstance(each, Expression)][-1]
    typed = tuple(each if isinstance(each, Expression) else Constant(each, like.dtype) for each in operands)
    if len(typed) == 2 and working_type(typed[0].dtype) != working_type(typed[1].dtype):
        raise ValueError(f"{op} takes operands of one type, not {typed[0].dtype} and {typed[1].dtype}. Use astype.")
    return Apply(op, typed, dtype or result_type(op, *(each.dtype for each in typed)))


def rewrite(expression: Expression, rule: Callable[[Expression], Expression]) -> Expression:
    """From the leaves up, each node becomes what `rule` gives for it, once its operands have been rewritten."""
    done: dict[Expression, Expression] = {}
    for node in expression.nodes:
        operands = tuple(done[each] for each in node.operands) if isinstance(node, Apply) else ()
        done[node] = rule(Apply(node.op, operands, node.dtype) if isinstance(node, Apply) else node)
    return done[expression]


def replace(expression: Expression, changes: Mapping[Any, Expression]) -> Expression:
    """Each subexpression that is a key of `changes` becomes its value. The outermost wins."""
    done: dict[Expression, Expression] = {}
    for node in expression.nodes:
        if node in changes or not isinstance(node, Apply):
            done[node] = changes.get(node, node)
        else:
            done[node] = Apply(node.op, tuple(done[each] for each in node.operands), node.dtype)
    return done[expression]


def evaluate(expression: Expression, arrays: Mapping[str, Any], exact: bool = False) -> np.ndarray:
    """The values, with NumPy's broadcasting.

    Each step is rounded to its type. With `exact`, floats are float64 and only a cast to a half rounds them.
    """
    values: dict[Expression, np.ndarray] = {}
    last_use = {each: node for node in expression.nodes if isinstance(node, Apply) for each in node.operands}
    with np.errstate(all="ignore"):
        for node in expression.nodes:
            if isinstance(node, Apply):
                value = np.asarray(operation(node.op).numpy(*(values[each] for each in node.operands)))
                value = (
                    converted(value, node.dtype)
                    if node.op == "cast" and node.dtype in (*NARROW_FLOATS, *FLOAT8S)
                    else value
                )
            else:
                value = np.asarray(arrays[node.name] if isinstance(node, Load) else vars(node)["value"])
            values[node] = converted(value, "float64" if exact and is_float(node.dtype) else node.dtype)
            # The arrays may be large.
            values = {each: kept for each, kept in values.items() if last_use.get(each) != node}
    return values[expression]
