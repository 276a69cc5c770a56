"""TopK and non-maximum suppression on a CPU. Each prunes a row in vectors, and sorts only what is left."""

import operator
from collections.abc import Iterator
from functools import partial

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.family import register
from tilescout.intrinsics.cpu.vector import reduce_lanes
from tilescout.ir.builder import Index, ceil_div, round_up
from tilescout.ir.dtypes import TYPES
from tilescout.ir.emitter import Value
from tilescout.ir.sizes import Extent, highest
from tilescout.ir.vectors import constant, convert, splat
from tilescout.ops.selection import NonMaxSuppression, TopK
from tilescout.schedules import selection
from tilescout.schedules.cpu.layers.candidates import BLOCK, Candidates, Keys
from tilescout.schedules.cpu.layers.family import CpuLayer
from tilescout.schedules.cpu.matrix import fill_with
from tilescout.schedules.cpu.tasks import each_item_with, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer, index

# About the operations that each value of a row takes, to judge whether threads pay.
_VALUE_COST = 32


@register
class CpuTopK(CpuLayer[TopK]):
    name = op = "top_k"

    def write(self, writer: Writer, work: TopK, target: Cpu, arrays: dict[str, Array]) -> None:
        for row, candidates in _each_row(writer, target, work.rows, work.extent, selection.key_type(work.dtype)):

            def keys(column: Index, lanes: int, row: Index = row) -> Value:
                return selection.sort_key(
                    writer.let, arrays["x"].load(row * work.extent + column, lanes), work.descending
                )

            bound = _lower_bound(writer, work, candidates, keys, target.lanes)
            first = candidates.sort(candidates.collect(keys, work.extent, bound, partial(_may_place, work, bound)))
            for place in writer.loop("place", work.count):
                arrays["out"].store(row * work.count + place, convert(candidates.columns.load(first + place), "int64"))


def _each_row(
    writer: Writer, target: Cpu, rows: Extent, length: Extent, dtype: str
) -> Iterator[tuple[Index, Candidates]]:
    threads, setup = (
        useful_threads(target.threads, _VALUE_COST * rows * length),
        partial(Candidates, writer, length, dtype, target.lanes),
    )
    for (row,), candidates in each_item_with(writer, threads, setup, row=rows):
        yield row, candidates


def _lower_bound(writer: Writer, work: TopK, candidates: Candidates, keys: Keys, lanes: int) -> Value:
    """A key that k others reach: the kth highest of the maxima of 2k groups. About 1.4k of a random row do."""
    maxima, groups = candidates.keys, round_up(2 * work.count + 1, BLOCK)
    lowest = constant(TYPES[maxima.dtype].limits[0], maxima.dtype)
    bound = writer.variable("bound", lowest)
    with writer.when(work.extent >= 2 * groups):
        fill_with(writer, maxima, 0, groups, lowest, lanes)
        for turn in writer.loop("turn", work.extent // groups):
            for vector in writer.loop("vector", groups // lanes):
                own = keys(turn * groups + vector * lanes, lanes)
                maxima.store(vector * lanes, tirx.max(maxima.load(vector * lanes, lanes), own))
        bound.set(maxima.load(candidates.sort(groups) + (work.count - 1)))
    return writer.let("bound", bound.value)


def _may_place(work: TopK, bound: Value, key: Value, earlier: Index) -> Value:
    """A key that only equals the bound loses to every earlier candidate."""
    return tirx.any(key > bound, tirx.all(tirx.EQ(key, bound), earlier < index(work.count)))


@register
class CpuNonMaxSuppression(CpuLayer[NonMaxSuppression]):
    name = op = "non_max_suppression"

    def write(self, writer: Writer, work: NonMaxSuppression, target: Cpu, arrays: dict[str, Array]) -> None:
        counts, chosen = (
            writer.scratch("counts", work.rows, "int64"),
            writer.scratch("chosen", work.rows * work.most, "int32"),
        )
        for row, candidates in _each_row(writer, target, work.rows, work.boxes, "int32"):
            counts.store(row, _suppress(writer, work, arrays, row, candidates, chosen, target.lanes))
        out, total = arrays["out"], writer.variable("total", 0)
        for image in writer.loop("image", work.images):
            for label in writer.loop("label", work.classes):
                row = writer.let("row", image * work.classes + label)
                for place in writer.loop("place", counts.load(row)):
                    for field, value in enumerate((image, label, chosen.load(row * work.most + place)), 1):
                        out.store(3 * total.value + field, convert(index(value), "int64"))
                    total.set(total.value + 1)
        out.store(0, total.value)


def _suppress(
    writer: Writer,
    work: NonMaxSuppression,
    arrays: dict[str, Array],
    row: Index,
    candidates: Candidates,
    chosen: Array,
    lanes: int,
) -> Index:
    """List a row's boxes in `chosen`, and give their number. A candidate is held against vectors of those kept."""
    let, pruned, pitch = writer.let, constant(selection.PRUNED), highest(work.most) + lanes

    def keys(column: Index, count: int) -> Value:
        return selection.score_key(
            let, work, arrays["scores"].load(row * work.boxes + column, count), arrays["thresholds"]
        )

    count = candidates.collect(keys, work.boxes, pruned + 1, lambda key, _: key > pruned)
    first, most = candidates.sort(count), selection.most_kept(writer, work, arrays["limit"])
    image = writer.unflatten(row, work.images, work.classes)[0]
    threshold = let("threshold", splat(arrays["thresholds"].load(0), lanes))
    fields, kept = writer.scratch("fields", selection.BOX_FIELDS * pitch), writer.variable("kept", 0)
    place = writer.variable("place", 0)
    with writer.repeat_while(tirx.all(place.value < count, kept.value < most)):
        number = let("number", candidates.columns.load(first + place.value))
        box = selection.load_box(let, arrays["boxes"], image * work.boxes + convert(number, "int64"))
        spread, vectors = (
            [let("spread", splat(each, lanes)) for each in box],
            let("vectors", ceil_div(kept.value, lanes)),
        )
        vector, hit = writer.variable("vector", 0), writer.variable("hit", constant(0))
        with writer.repeat_while(tirx.all(vector.value < vectors, hit.value < 1)):
            others = [
                let("other", fields.load(field * pitch + vector.value * lanes, lanes)) for field in range(len(box))
            ]
            hit.set(reduce_lanes(let, selection.overlaps(let, spread, others, threshold), operator.or_))
            vector.set(vector.value + 1)
        with writer.when(hit.value < 1):
            # The lanes after the last box repeat it.
            for field, value in enumerate(spread):
                fields.store(field * pitch + kept.value, value)
            chosen.store(row * work.most + kept.value, number)
            kept.set(kept.value + 1)
        place.set(place.value + 1)
    return kept.value
