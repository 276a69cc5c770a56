"""The steps of a softmax that never overflows: every weight is taken relative to the highest score so far."""

from tvm import tirx

from tilescout.intrinsics.cpu.elementary import LOG2_E, exp2
from tilescout.intrinsics.cpu.vector import reduce_lanes
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import LOWEST_FLOAT32
from tilescout.ir.vectors import Expression, Let, constant_like, splat
from tilescout.schedules.cpu.attention.heads import HIDDEN
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.writer import Writer

# The peak before any score. It is finite, so that a hidden score's distance from it is -inf and not NaN.
NO_PEAK = LOWEST_FLOAT32


def weight(let: Let, score: Expression, peak: Expression) -> Expression:
    return exp2(let, (score - peak) * constant_like(LOG2_E, score))


def normaliser(total: Expression) -> Expression:
    """The peak's own weight is 1, so a smaller total means a query that saw no key, whose result is zeros."""
    return constant_like(1.0, total) / tirx.max(constant_like(1.0, total), total)


def weigh_row(
    writer: Writer, row: Matrix, keys: Index, visible: Index, peak: Expression, lanes: int
) -> tuple[Expression, Expression]:
    """Turn a row of scores, padded to whole vectors, into weights. Gives the new peak and the weights' sum."""
    array, vectors = row.array, ceil_div(keys, lanes)
    highest = writer.variable("highest", splat(peak, lanes))
    for vector in writer.loop("vector", vectors):
        place = row.start + vector * lanes
        shown = tirx.Ramp(0, 1, lanes) < splat(writer.let("shown", _as_int32(visible - vector * lanes)), lanes, "int32")
        score = writer.let("score", tirx.Select(shown, array.load(place, lanes), splat(HIDDEN, lanes)))
        array.store(place, score)
        highest.set(tirx.max(score, highest.value))
    peak = writer.let("peak", reduce_lanes(writer.let, highest.value, tirx.max))
    total = writer.variable("total", splat(0.0, lanes))
    for vector in writer.loop("vector", vectors):
        place = row.start + vector * lanes
        weights = writer.let("weights", weight(writer.let, array.load(place, lanes), splat(peak, lanes)))
        array.store(place, weights)
        total.set(total.value + weights)
    return peak, writer.let("total", reduce_lanes(writer.let, total.value, lambda first, second: first + second))


def _as_int32(value: Index) -> Index:
    return value if isinstance(value, int) else value.astype("int32")
