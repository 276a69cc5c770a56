"""What the families that reduce share, on any target."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilescout.ir.builder import Builder, Index, ceil_div, known, smaller
from tilescout.ir.emitter import Emitter, Value
from tilescout.ir.expression import Apply, Expression, Load
from tilescout.ir.reducers import REDUCERS
from tilescout.ir.sizes import Extent, highest
from tilescout.ir.vectors import lanes_of, splat
from tilescout.ops.pooling import Pool

# Each takes the accumulator, then a term.
COMBINE = {kind: partial(reducer.combine, Emitter()) for kind, reducer in REDUCERS.items()}
# A sum's rounding grows with the additions to one accumulator. This many keep it near 1e-6 in float32.
RUN = 128


def identity(kind: str, dtype: str = "float32", lanes: int = 1) -> Value:
    """What an accumulator starts from."""
    return splat(REDUCERS[kind].identity(dtype), lanes, dtype)


class RowValues:
    """The values that are the same all along a row: the reductions' results, and what follows from them alone.

    With `lanes` above 1, each holds that many rows.
    """

    def __init__(self, emitter: Emitter, lanes: int = 1) -> None:
        self._emitter, self._lanes = emitter, lanes
        self.known: dict[str, Value] = {}
        self._hoisted: dict[Expression, Load] = {}

    def hoist(self, expression: Expression, reused: Expression | None = None) -> Expression:
        """Compute its parts that hold for the whole row here, and load them in their place. `reused` loads "term"."""
        if expression == reused:
            return Load("term", expression.dtype)
        if not isinstance(expression, Apply) or not self.known:
            return expression
        if expression.dtype == "bool" or any(each.name not in self.known for each in expression.loads):
            operands = tuple(self.hoist(each, reused) for each in expression.operands)
            return Apply(expression.op, operands, expression.dtype)
        if expression not in self._hoisted:
            self._hoisted[expression] = load = Load(f"row value {len(self._hoisted)}", expression.dtype)
            value = self._emitter.lower(expression, self.known.__getitem__, self._lanes)
            self.known[load.name] = self._emitter.hold("row_value", value)
        return self._hoisted[expression]

    def lower(self, expression: Expression, load: Callable[[str], Value], lanes: int = 1) -> Value:
        """`load` gives an operand's elements."""

        def value(name: str) -> Value:
            if name not in self.known:
                return load(name)
            return self.known[name] if lanes_of(self.known[name]) == lanes else splat(self.known[name], lanes)

        return self._emitter.lower(expression, value, lanes)


def in_runs(
    writer: Builder,
    kind: str,
    length: Extent,
    fold: Callable[[Index, Any], list[Value]],
    zeros: list[Value],
    run: int = RUN,
) -> list[Value]:
    """`fold(0, length)`, which gives totals typed as `zeros`. A sum of over `run` terms is a tree of shorter sums."""

    def parts(count: Index, size: int) -> Iterator[tuple[Index, Index]]:
        if known(count):
            return writer.pieces("run", count, size)
        starts = (writer.let("run", each * size) for each in writer.loop("run", ceil_div(count, size)))
        return ((start, writer.let("length", smaller(size, count - start))) for start in starts)

    def tree(first: Index, count: Index, most: int) -> list[Value]:
        if most <= run:
            return fold(first, count)
        size = run
        while size * RUN < most:
            size *= RUN
        totals = [writer.variable("sum", zero) for zero in zeros]
        for start, part in parts(count, size):
            for total, value in zip(totals, tree(first + start, part, part if known(part) else size), strict=True):
                total.set(total.value + value)
        return [total.value for total in totals]

    return tree(0, length, highest(length)) if kind == "sum" else fold(0, length)


def taps(writer: Builder, pool: Pool, first: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """The row and the column of each of a run of a window's taps."""
    height, width = pool.kernel
    if count == height * width:
        for row in writer.loop("tap_row", height):
            for column in writer.loop("tap_column", width):
                yield row, column
    else:
        for tap in writer.loop("tap", count):
            yield (first + tap) // width, (first + tap) % width
