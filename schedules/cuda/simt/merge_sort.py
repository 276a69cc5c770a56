"""A stable sort of rows on a GPU that keeps only the first few of each.

A thread finds its own key's place: in a short run by counting, and then in a merge of runs by a binary search of each.
No thread waits for another, so one long row fills the GPU as well as many short ones do.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tilescout.ir.builder import Index, both, ceil_div, equal, select, smaller
from tilescout.ir.emitter import Value
from tilescout.ir.sizes import Extent, highest, minimum
from tilescout.ir.vectors import constant
from tilescout.schedules.cuda.common.writer import Call, Items, KernelWriter

_FIRST_RUN = 128
# The runs of one merge. A thread searches them side by side, which hides the latency of its loads.
_WAYS = 8


@dataclass(frozen=True)
class Runs:
    """The names of workspaces. A run starts where its first column lies in the row, and `lengths` has one for each."""

    keys: str
    columns: str
    lengths: str


def sort_rows(
    call: Call,
    items: Items,
    shape: tuple[Extent, Extent],
    count: Extent,
    dtype: str,
    key_of: Callable[[KernelWriter, Index], Value],
    pruned: int | None = None,
) -> Runs:
    """The `count` highest keys of each row, as one run. `key_of` takes a flat index. The key `pruned` is left out."""
    (rows, extent), span = shape, _FIRST_RUN
    sizes = {"keys": (rows * extent, dtype), "columns": (rows * extent, "int32")}
    sizes["lengths"] = (rows * ceil_div(extent, span), "int32")
    runs, spare = (Runs(*(call.workspace(f"{name}{side}", *each) for name, each in sizes.items())) for side in (0, 1))
    for writer, item in items("keys", rows * extent):
        writer.array(spare.keys).store(item, key_of(writer, item))
    for writer, item in items("rank", rows * extent):
        _rank(writer, item, shape, count, spare.keys, runs, pruned)
    while span < highest(extent):
        threads = (rows, ceil_div(extent, span), minimum(span, count))
        for writer, item in items(f"merge_{span}", threads[0] * threads[1] * threads[2]):
            _merge(writer, writer.unflatten(item, *threads), extent, count, span, runs, spare)
        runs, spare, span = spare, runs, span * _WAYS
    return runs


def _precedes(other: Value, own: Value, earlier: Value) -> Value:
    return tirx.any(other > own, tirx.all(tirx.EQ(other, own), earlier))


def _rank(
    writer: KernelWriter,
    item: Index,
    shape: tuple[Extent, Extent],
    count: Extent,
    name: str,
    to: Runs,
    pruned: int | None,
) -> None:
    keys, (row, column), extent = writer.array(name), writer.unflatten(item, *shape), shape[1]
    run, within = writer.unflatten(column, ceil_div(extent, _FIRST_RUN), _FIRST_RUN)
    own, start = writer.let("own", keys.load(item)), writer.let("start", item - within)
    length = writer.let("length", smaller(_FIRST_RUN, extent - run * _FIRST_RUN))
    with writer.when(equal(within, 0)):
        kept = writer.variable("kept", length)
        for other in writer.loop("other", length, unroll=8) if pruned is not None else ():
            kept.set(kept.value - select(tirx.EQ(keys.load(start + other), constant(pruned)), 1, 0))
        writer.array(to.lengths).store(row * ceil_div(extent, _FIRST_RUN) + run, smaller(kept.value, count))
    with writer.when(pruned is None or own > pruned):
        place = writer.variable("place", 0)
        for other in writer.loop("other", length, unroll=8):
            key = writer.let("key", keys.load(start + other))
            place.set(place.value + select(_precedes(key, own, constant(other < within)), 1, 0))
        with writer.when(place.value < count):
            writer.array(to.keys).store(start + place.value, own)
            writer.array(to.columns).store(start + place.value, column)


def _merge(
    writer: KernelWriter, position: list[Index], extent: Extent, count: Extent, span: int, runs: Runs, to: Runs
) -> None:
    (row, run, within), keys, lengths = position, writer.array(runs.keys), writer.array(runs.lengths)
    total, merged = ceil_div(extent, span), ceil_div(extent, span * _WAYS)
    group, way = map(constant, writer.unflatten(run, merged, _WAYS))
    ways, start = range(min(_WAYS, highest(total))), writer.let("start", row * extent + group * (span * _WAYS))
    first = writer.let("first", row * total + group * _WAYS)
    sizes = [writer.let("size", lengths.load(first + each, group * _WAYS + each < constant(total))) for each in ways]
    with writer.when(both(equal(within, 0), equal(way, 0))):
        writer.array(to.lengths).store(row * merged + group, smaller(sum(sizes), count))
    with writer.when(constant(within) < lengths.load(first + way)):
        source = writer.let("source", start + way * span + within)
        own, before = writer.let("own", keys.load(source)), writer.registers("before", len(ways), "int32", fill=0)
        bits = min(span, highest(count)).bit_length()
        for bit in writer.loop("bit", bits):
            for each in ways:
                probe = writer.let("probe", before[each] + (constant(1 << bits - 1) >> bit))
                exists = writer.let("exists", tirx.all(probe <= sizes[each], tirx.NE(way, constant(each))))
                key = writer.let("key", keys.load(start + (each * span - 1) + probe, exists))
                before[each] = select(tirx.all(exists, _precedes(key, own, way > each)), probe, before[each])
        place = writer.let("place", sum(before, start=within))
        with writer.when(place < count):
            writer.array(to.keys).store(start + place, own)
            writer.array(to.columns).store(start + place, writer.array(runs.columns).load(source))
