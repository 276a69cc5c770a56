"""TopK and non-maximum suppression on a GPU."""

import operator

from tvm import tirx

from tilescout.backends.cuda.target import WARP
from tilescout.family import register
from tilescout.intrinsics.ptx import transfers
from tilescout.intrinsics.ptx.arithmetic import across_lanes
from tilescout.ir.builder import Index, both, ceil_div, equal, select, smaller
from tilescout.ir.emitter import Value
from tilescout.ir.vectors import constant, convert
from tilescout.ops.selection import NonMaxSuppression, TopK
from tilescout.schedules import selection
from tilescout.schedules.cuda.common.writer import Call, Items, KernelWriter
from tilescout.schedules.cuda.simt.merge_sort import Runs, sort_rows
from tilescout.schedules.cuda.simt.small_families import CudaThreads

# The warps that share the tests of one class.
_WARPS = 16


@register
class CudaTopK(CudaThreads[TopK]):
    name = op = "top_k"

    def write(self, call: Call, work: TopK, items: Items) -> None:
        def key_of(writer: KernelWriter, item: Index) -> Value:
            return selection.sort_key(writer.let, writer.let("value", writer.array("x").load(item)), work.descending)

        runs = sort_rows(call, items, (work.rows, work.extent), work.count, selection.key_type(work.dtype), key_of)
        for writer, item in items("top_k", work.output.size):
            row, place = writer.unflatten(item, work.rows, work.count)
            writer.array("out").store(
                item, convert(writer.array(runs.columns).load(row * work.extent + place), "int64")
            )


@register
class CudaNonMaxSuppression(CudaThreads[NonMaxSuppression]):
    name = op = "non_max_suppression"

    def write(self, call: Call, work: NonMaxSuppression, items: Items) -> None:
        def key_of(writer: KernelWriter, item: Index) -> Value:
            return selection.score_key(writer.let, work, writer.array("scores").load(item), writer.array("thresholds"))

        pruned = selection.PRUNED if work.pruned else None
        runs = sort_rows(call, items, (work.rows, work.boxes), work.boxes, "int32", key_of, pruned)
        counts, chosen = (
            call.workspace("counts", work.rows, "int32"),
            call.workspace("chosen", work.rows * work.most, "int32"),
        )
        fields = call.workspace("fields", work.rows * work.most * selection.BOX_FIELDS)
        _suppress(call.kernel("suppress", work.rows, _WARPS * WARP), work, runs, counts, chosen, fields)
        # One more row has the total before it, even if there are no others.
        for writer, row in items("list_kept", work.rows + 1, WARP):
            lane, out = writer.unflatten(writer.thread, writer.threads // WARP, WARP)[1], writer.array("out")
            earlier = writer.variable("earlier", 0)
            for other in writer.loop("other", row, lane, WARP):
                earlier.set(earlier.value + writer.array(counts).load(other))
            first = across_lanes(writer.let, earlier.value, operator.add, WARP)
            with writer.when(equal(row, work.rows)):
                out.store(0, convert(first, "int64"))
            with writer.otherwise():
                image, label = writer.unflatten(row, work.images, work.classes)
                for place in writer.loop("place", writer.array(counts).load(row), lane, WARP):
                    for field, value in enumerate(
                        (image, label, writer.array(chosen).load(row * work.most + place)), 1
                    ):
                        out.store(3 * (first + place) + field, convert(constant(value), "int64"))


def _suppress(writer: KernelWriter, work: NonMaxSuppression, runs: Runs, counts: str, chosen: str, fields: str) -> None:
    """A block takes one class, 32 candidates at a time, with a lane for each.

    The warps share the tests against the boxes that were kept, and those among the 32. Each gives a word with a bit for
    each candidate that it suppresses. The first warp then goes through the words in order.
    """
    let, row, (warp, lane) = writer.let, writer.block[0], writer.unflatten(writer.thread, _WARPS, WARP)
    image, kept_boxes = writer.unflatten(row, work.images, work.classes)[0], writer.array(fields)
    count = let("count", writer.array(runs.lengths).load(row, both(work.boxes > 0)))
    most, threshold = (
        selection.most_kept(writer, work, writer.array("limit")),
        let("threshold", writer.array("thresholds").load(0)),
    )
    words, kept = writer.shared(4 * (WARP + _WARPS + 1)), writer.variable("kept", 0)

    def candidate(place: Index) -> tuple[Value, list[Value]]:
        number = let("number", writer.array(runs.columns).load(row * work.boxes + smaller(place, count - 1)))
        return number, selection.load_box(let, writer.array("boxes"), image * work.boxes + number)

    def publish(slot: Index, hit: Value) -> None:
        word = across_lanes(let, hit << lane, operator.or_, WARP)
        writer.evaluate(transfers.store("shared", words + 4 * slot, [word]))

    def read(slot: Index) -> Value:
        word = writer.registers("word", 1, "int32")
        writer.evaluate(transfers.load("shared", word[:], words + 4 * slot))
        return word.value

    for chunk in writer.loop("chunk", ceil_div(count, WARP)):
        with writer.when(kept.value < most):
            number, box = candidate(chunk * WARP + lane)
            hit = writer.variable("hit", select(chunk * WARP + lane < count, 0, 1))
            for place in writer.loop("place", kept.value, warp, _WARPS, unroll=4):
                start = let("start", (row * work.most + place) * selection.BOX_FIELDS)
                other = [let("other", kept_boxes.load(start + field)) for field in range(len(box))]
                hit.set(hit.value | selection.overlaps(let, box, other, threshold))
            publish(WARP + warp, hit.value)
            for first in range(0, WARP, _WARPS):
                overlap = selection.overlaps(let, box, candidate(chunk * WARP + first + warp)[1], threshold)
                publish(first + warp, select(lane > first + warp, overlap, 0))
            writer.synchronise()
            with writer.when(equal(warp, 0)):
                dead, own = writer.variable("dead", 0), writer.variable("own", 0)
                for each in writer.unrolled("each", _WARPS):
                    dead.set(dead.value | read(WARP + each))
                for each in writer.unrolled("each", WARP):
                    alive = let("alive", equal((dead.value >> each) & 1, 0))
                    own.set(select(equal(lane, each), kept.value, own.value))
                    dead.set(dead.value | select(alive, read(each), 0))
                    kept.set(kept.value + select(alive, 1, 0))
                with writer.when(both(equal((dead.value >> lane) & 1, 0), own.value < most)):
                    writer.array(chosen).store(row * work.most + own.value, number)
                    for field, value in enumerate(box):
                        kept_boxes.store((row * work.most + own.value) * selection.BOX_FIELDS + field, value)
                writer.evaluate(transfers.store("shared", words + 4 * (WARP + _WARPS), [kept.value]))
            writer.synchronise()
            kept.set(read(WARP + _WARPS))
    with writer.when(equal(writer.thread, 0)):
        writer.array(counts).store(row, tirx.min(kept.value, most))
