"""How a reduction combines its terms, on any target."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from tilescout.ir.builder import Builder, Index
from tilescout.ir.dtypes import TYPES
from tilescout.ir.vectors import Expression, constant_like, convert, splat
from tilescout.ops.layers import Pool, Reduce
from tilescout.schedules.formula import maximum, minimum

# Each takes the running total, then a term.
COMBINE: dict[str, Callable[[Expression, Expression], Expression]] = {
    "sum": operator.add,
    "mean": operator.add,
    "norm": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    # One instruction each. They pass over a NaN on every target, with the operands in this order.
    "max_number": lambda total, term: tirx.max(term, total),
    "min_number": lambda total, term: tirx.min(term, total),
}
# A sum's rounding grows with the additions to one accumulator. This many keep it near 1e-6 in float32.
RUN = 128


def identity(kind: str, dtype: str = "float32", lanes: int = 1) -> Expression:
    """What an accumulator starts from."""
    if not kind.startswith(("max", "min")):
        return splat(int(kind == "prod"), lanes, dtype)
    lowest, highest = TYPES[dtype].limits
    return splat(lowest if kind.startswith("max") else highest, lanes, dtype)


def accumulator_type(layer: Reduce) -> str:
    """The square of a float32 may not fit in one."""
    return "float64" if layer.kind == "norm" else layer.dtype


def term_of(layer: Reduce, element: Expression) -> Expression:
    wide = convert(element, accumulator_type(layer))
    return wide * wide if layer.kind == "norm" else wide


def result_of(layer: Reduce, total: Expression) -> Expression:
    if layer.kind == "mean":
        return tirx.Div(total, constant_like(layer.extent, total))
    return convert(tirx.sqrt(total), layer.dtype) if layer.kind == "norm" else total


def in_runs(
    writer: Builder,
    variable: Callable[[str, Expression], Any],
    kind: str,
    length: Index,
    fold: Callable[[Index, Index], list[Expression]],
    zeros: list[Expression],
    run: int = RUN,
) -> list[Expression]:
    """`fold(0, length)`, which gives totals typed as `zeros`. A sum of over `run` terms is a tree of shorter sums."""

    def tree(first: Index, count: int) -> list[Expression]:
        if count <= run:
            return fold(first, count)
        size = run
        while size * RUN < count:
            size *= RUN
        totals = [variable("sum", zero) for zero in zeros]
        for start, part in writer.pieces("run", count, size):
            for total, value in zip(totals, tree(first + start, part), strict=True):
                total.set(total.value + value)
        return [total.value for total in totals]

    return tree(0, length) if COMBINE[kind] is operator.add else fold(0, length)


def taps(writer: Builder, layer: Pool, first: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """The row and the column of each of a run of a window's taps."""
    height, width = layer.kernel
    if count == height * width:
        for row in writer.loop("tap_row", height):
            for column in writer.loop("tap_column", width):
                yield row, column
    else:
        for tap in writer.loop("tap", count):
            yield (first + tap) // width, (first + tap) % width
