"""The steps of an online softmax. A probability is exp(score - row max): the row sum divides only the result."""

from tvm import tirx

from tilescout.intrinsics.cpu.elementary import LOG2_E, exp2
from tilescout.intrinsics.cpu.vector import reduce_lanes
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import LOWEST_FLOAT32
from tilescout.ir.vectors import Let, PrimExpr, constant_like, splat
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cpu.attention.heads import HIDDEN
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.writer import Writer, index

# The row max before any score. It is finite, so that a hidden score minus it is -inf and not NaN.
INITIAL_MAX = LOWEST_FLOAT32


def probability(let: Let, score: PrimExpr, row_max: PrimExpr) -> PrimExpr:
    return exp2(let, (score - row_max) * constant_like(LOG2_E, score))


def normaliser(work: Attention, row_sum: PrimExpr) -> PrimExpr:
    return constant_like(1.0, row_sum) / tirx.max(constant_like(work.least_row_sum, row_sum), row_sum)


def softmax_row(
    writer: Writer, row: Matrix, keys: Index, visible: Index, row_max: PrimExpr, lanes: int
) -> tuple[PrimExpr, PrimExpr]:
    """Turn a row of scores, padded to whole vectors, into probabilities. Gives the new row max and their sum."""
    array, vectors = row.array, ceil_div(keys, lanes)
    lane_max = writer.variable("lane_max", splat(row_max, lanes))
    for vector in writer.loop("vector", vectors):
        offset = row.start + vector * lanes
        shown = tirx.Ramp(0, 1, lanes) < splat(writer.let("shown", _as_int32(visible - vector * lanes)), lanes, "int32")
        score = writer.let("score", tirx.Select(shown, array.load(offset, lanes), splat(HIDDEN, lanes)))
        array.store(offset, score)
        lane_max.set(tirx.max(score, lane_max.value))
    row_max = writer.let("row_max", reduce_lanes(writer.let, lane_max.value, tirx.max))
    row_sum = writer.variable("row_sum", splat(0.0, lanes))
    for vector in writer.loop("vector", vectors):
        offset = row.start + vector * lanes
        probabilities = writer.let(
            "probabilities", probability(writer.let, array.load(offset, lanes), splat(row_max, lanes))
        )
        array.store(offset, probabilities)
        row_sum.set(row_sum.value + probabilities)
    return row_max, writer.let("row_sum", reduce_lanes(writer.let, row_sum.value, lambda first, second: first + second))


def _as_int32(value: Index) -> Index:
    return value if isinstance(value, int) else index(value).astype("int32")
