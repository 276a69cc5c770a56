"""What happens to sums between the registers and the output, at once or after a split along the terms."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tilescout.intrinsics.ptx import arithmetic, transfers
from tilescout.intrinsics.requantise import requantise
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.vectors import Expression
from tilescout.ops.contraction import BYTE_TYPES, Contraction
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, store_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide

_THREADS = 256


def finish(
    writer: KernelWriter,
    work: Contraction,
    total: Expression,
    bias: Expression = None,
    scale: Expression = None,
    residual: Expression = None,
) -> Expression:
    """One sum as the output's value. All are float32 or int32, whatever they are stored as."""
    to_bytes = work.out_dtype in BYTE_TYPES
    if work.scaled and not to_bytes:
        total = tirx.Cast("float32", total) * scale
    if work.bias:
        total = total + bias
    if work.residual:
        total = total + residual
    total = total if work.act == "none" else arithmetic.CudaEmitter(writer.let).apply(work.act, total)
    return requantise(writer.let, total, scale, work.out_zero_point, work.out_dtype) if to_bytes else total


def store_results(
    writer: KernelWriter, work: Contraction, sums: Sequence[Expression], place: Index, channel: Index
) -> None:
    """Finish and store an aligned run of the output. A run of more than one lies along the channels."""
    wanted = {"bias": (work.bias, channel), "scale": (work.scaled, channel), "residual": (work.residual, place)}
    loaded = {
        name: load_run(writer, writer.array(name), start, len(sums)) for name, (used, start) in wanted.items() if used
    }
    results = [
        writer.let("result", finish(writer, work, total, **{name: run[each] for name, run in loaded.items()}))
        for each, total in enumerate(sums)
    ]
    store_run(writer, writer.array("out"), place, results)


@contextmanager
def each_item(call: Call, name: str, count: int, **options: object) -> Iterator[tuple[KernelWriter, Index]]:
    """A launch with a thread for each of `count` items. `options` are those of `Call.kernel`."""
    writer = call.kernel(name, ceil_div(count, _THREADS), _THREADS, **options)  # type: ignore[arg-type]
    item = writer.let("item", writer.block[0] * _THREADS + writer.thread)
    if options.get("overlaps"):
        writer.evaluate(transfers.wait_for_last_launch())
    with writer.when(count % _THREADS == 0 or item < count):
        yield writer, item


def write_reduction(call: Call, work: Contraction, partial: str, splits: int, overlaps: bool = False) -> None:
    """Add up a workspace of `splits` copies of the output, in a fixed order, and finish the sums.

    `overlaps` hides this launch's start-up behind the last one, and needs sm_90.
    """
    shape, axis = work.output.shape, work.channel_axis
    pixels = math.prod(shape[axis + 1 :])
    run = aligned_run(4, shape[axis]) if pixels == 1 else 1
    with each_item(call, "reduce", work.output.size // run, overlaps=overlaps) as (writer, item):
        place = writer.let("place", item * run)
        sums = writer.registers("sums", run, work.sum_dtype, fill=0)
        for split in writer.loop("split", splits, unroll=min(splits, 8)):
            for each, part in enumerate(load_run(writer, writer.array(partial), split * work.output.size + place, run)):
                sums[each] = sums[each] + part
        store_results(writer, work, sums[:], place, divide(divide(place, pixels)[0], shape[axis])[1])
