"""Lower elementwise expressions to TensorIR. The table's forms are written against `Emitter`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tilescout.ir import vectors
from tilescout.ir.dtypes import (
    BELOW_HALVES,
    FLOAT8S,
    NARROW_FLOATS,
    is_float,
    rounded_to_odd,
    rounds_twice,
    working_type,
)
from tilescout.ir.elementwise import operation
from tilescout.ir.expression import Apply, Constant, Expression, Load

# A TensorIR expression: a scalar or a vector.
Value = Any
Bind = Callable[[str, Value], Value]


class Emitter:
    """Portable TensorIR. A backend's subclass has its own `kind` and its own primitives.

    `let` binds a value so that it is computed once. `hold` binds it where TVM's analyser cannot follow, since that
    takes exponential time on integer steps, fails on vectors of booleans, and folds floats as if they were exact.
    Without `let`, every step is held. Without either, nothing is bound, as a TE definition needs.

    Wherever a method takes several values, a Python number among them takes the others' type.
    """

    kind = "portable"

    def __init__(self, hold: Bind | None = None, let: Bind | None = None) -> None:
        self.hold: Bind = hold or (lambda name, value: value)
        self.let: Bind = let or self.hold
        self._holds_every_step = let is None

    def lower(self, expression: Expression, load: Callable[[str], Value], lanes: int = 1) -> Value:
        """`load` gives a named operand in its working type, which the result has too."""
        uses = [each for node in expression.nodes if isinstance(node, Apply) for each in node.operands]

        @functools.cache
        def operand(node: Expression, inline: bool) -> Value:
            bare = inline and not self._holds_every_step and uses.count(node) == 1
            if bare or isinstance(node, Constant) or node.dtype == "bool":
                return lowered(node)
            return operand(node, False) if inline else self.hold("step", lowered(node))

        def lowered(node: Expression) -> Value:
            if isinstance(node, Load):
                return load(node.name)
            if isinstance(node, Constant):
                return vectors.splat(vectors.constant(node.value, working_type(node.dtype)), lanes)
            assert isinstance(node, Apply)
            value = self.apply(node.op, *(operand(each, operation(node.op).inline) for each in node.operands))
            return self._cast(value, node.dtype) if node.op == "cast" else value

        return lowered(expression)

    def apply(self, name: str, *values: Value) -> Value:
        """An operation of the table in its fastest form. Unless it is `inline`, the values should be bound."""
        entry = operation(name)
        operands = self._typed(values)
        doubles = any(self.type_of(each) == "float64" for each in operands)
        return (entry.portable if doubles else entry.forms.get(self.kind, entry.portable))(self, *operands)

    def exp2(self, power: Value) -> Value:
        """2**power, to 2e-7 of itself. On a CPU the power must not be positive."""
        return tirx.exp2(power)

    def reciprocal(self, number: Value) -> Value:
        return self.node("Div", 1, number)

    def quotient(self, first: Value, second: Value) -> Value:
        """Within two units in the last place, for a divisor of ordinary size."""
        return self.node("Div", first, second)

    def multiply_add(self, first: Value, second: Value, addend: Value) -> Value:
        first, second, addend = self._typed((first, second, addend))
        return first * second + addend

    def minimum_number(self, number: Value, bound: float) -> Value:
        """The bound where the number is NaN."""
        return self.node("min", number, bound)

    def round_to(self, number: Value, half: str) -> Value:
        """A float32 rounded to the nearest value of a 16-bit type."""
        return self.convert(self.convert(number, half), "float32")

    def polynomial(self, coefficients: Sequence[float], value: Value) -> Value:
        """By Horner's rule. The coefficients are lowest first."""
        result = self.constant(coefficients[-1], value)
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, value, coefficient)
        return result

    def library(self, name: str, *values: Value) -> Value:
        """A function of the C library or of CUDA's, a lane at a time. TVM's own forms overflow and cancel."""
        dtype, lanes = self.type_of(values[0]), range(vectors.lanes_of(values[0]))
        call = functools.partial(tirx.call_pure_extern, dtype, name if dtype == "float64" else f"{name}f")
        if len(lanes) == 1:
            return call(*values)
        return vectors.shuffle([call(*(vectors.shuffle([each], [lane]) for each in values)) for lane in lanes], lanes)

    def node(self, name: str, *values: Value) -> Value:
        """The node or function of this name in `tvm.tirx`."""
        return getattr(tirx, name)(*self._typed(values))

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        return tirx.Select(condition, *self._typed((chosen, otherwise)))

    def equal(self, first: Value, second: Value) -> Value:
        return self.node("EQ", first, second)

    def less(self, first: Value, second: Value) -> Value:
        return self.node("LT", first, second)

    def as_number(self, truth: Value) -> Value:
        return self.select(truth, vectors.splat(1, vectors.lanes_of(truth), "int32"), 0)

    def convert(self, value: Value, dtype: str) -> Value:
        scalar = value.value if isinstance(value, tirx.Broadcast) else value
        # These two hold a small whole constant exactly, so it can stay a constant.
        if isinstance(scalar, tirx.IntImm) and dtype in ("int64", "float64") and abs(scalar.value) < 2**53:
            return vectors.splat(scalar.value, vectors.lanes_of(value), dtype)
        return vectors.convert(value, dtype)

    def constant(self, number: float, like: Value) -> Value:
        return vectors.constant_like(number, like)

    def bits_as(self, value: Value, dtype: str) -> Value:
        return vectors.bits_as(value, dtype)

    def type_of(self, value: Value) -> str:
        return vectors.element_type(value)

    def is_float(self, value: Value) -> bool:
        return is_float(self.type_of(value))

    def is_signed(self, value: Value) -> bool:
        return self.type_of(value).startswith("int")

    def _cast(self, value: Value, dtype: str) -> Value:
        if dtype == "bool":
            return tirx.Not(self.equal(value, 0))
        if rounds_twice(self.type_of(value), dtype):
            bits = self.let("bits", self.bits_as(self.convert(value, "float64"), "int64"))
            masks = (self.constant(mask, bits) for mask in (BELOW_HALVES, ~BELOW_HALVES))
            value = self.bits_as(rounded_to_odd(bits, *masks), "float64")
        value = self.convert(self.as_number(value) if self.type_of(value) == "bool" else value, working_type(dtype))
        if dtype in FLOAT8S:
            return vectors.widen_float8(
                self.hold("code", vectors.narrow_float8(self.hold("wide", value), dtype)), dtype
            )
        return self.round_to(value, dtype) if dtype in NARROW_FLOATS else value

    def _typed(self, values: Sequence[Value]) -> list[Value]:
        like = [each for each in values if not isinstance(each, int | float)][-1]
        return [self.constant(each, like) if isinstance(each, int | float) else each for each in values]


class DefinitionEmitter(Emitter):
    """For the body of a `te.compute`."""

    kind = "te"
