"""What happens to accumulators between the registers and the output, at once or after split-K."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tvm import tirx

from tilescout.intrinsics.ptx import arithmetic, transfers
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import BYTES, TYPES, working_type
from tilescout.ir.vectors import PrimExpr, convert, element_type
from tilescout.ops.contraction import Contraction
from tilescout.ops.epilogue import ACCUMULATORS, EpilogueOperand
from tilescout.schedules.cuda.common.vectors import aligned_run, load_element, load_run, store_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide

_THREADS = 256


def apply_epilogue(
    writer: KernelWriter, work: Contraction, sums: Sequence[PrimExpr], operands: Mapping[str, PrimExpr]
) -> PrimExpr:
    """One element of the output, as float32 or int32, from each product's sum and each operand in its working type."""
    emitter = arithmetic.CudaEmitter(lambda name, value: writer.variable(name, value).value, writer.let)
    result = emitter.lower(
        work.epilogue.expression, {**operands, **dict(zip(ACCUMULATORS, sums, strict=False))}.__getitem__
    )
    if work.out_dtype not in BYTES:
        return result
    # The store takes the low byte, so a cast to a byte and back would do nothing.
    narrowed = isinstance(result, tirx.Cast) and element_type(result.value) == "int32"
    return result.value if narrowed else convert(result, "int32")


def store_results(
    writer: KernelWriter, work: Contraction, accumulators: Sequence[PrimExpr], offset: Index, channel: Index
) -> None:
    """Finish and store an aligned run of the output. A run of more than one lies along the channels.

    `accumulators` has the run of each product in turn.
    """
    count = len(accumulators) // work.products
    runs = {each.name: _load(writer, work, each, offset, channel, count) for each in work.epilogue.operands}
    results = []
    for each in range(count):
        sums = list(accumulators)[each::count]
        result = apply_epilogue(writer, work, sums, {name: run[each] for name, run in runs.items()})
        results.append(writer.let("result", result))
    store_run(writer, writer.array("out"), offset, results)


def _load(
    writer: KernelWriter, work: Contraction, operand: EpilogueOperand, offset: Index, channel: Index, count: int
) -> list[PrimExpr]:
    """An operand's values for a run of the output."""
    array, axis = writer.array(operand.name), work.channel_axis
    step = operand.strides[axis]
    if operand.like_output or operand.only_along(axis):
        start, step = offset if operand.like_output else channel, 1
    else:
        start = writer.let("start", operand.offset(offset, divide))
    # With a step of 1 the channels are its innermost axis, so the run is aligned in it too.
    if step == 1 and TYPES[array.dtype].ptx:
        return [convert(each, working_type(array.dtype)) for each in load_run(writer, array, start, count)]
    return [load_element(array, start + each * step) for each in range(count)]


@contextmanager
def each_item(
    call: Call, name: str, count: int, waits: bool = True, **options: object
) -> Iterator[tuple[KernelWriter, Index]]:
    """A launch with a thread for each of `count` items. `options` are those of `Call.kernel`.

    One that overlaps the launch before first `waits` for that one's results.
    """
    writer = call.kernel(name, ceil_div(count, _THREADS), _THREADS, **options)  # type: ignore[arg-type]
    item = writer.let("item", writer.block[0] * _THREADS + writer.thread)
    if options.get("overlaps") and waits:
        writer.evaluate(transfers.wait_for_last_launch())
    with writer.when(count % _THREADS == 0 or item < count):
        yield writer, item


def write_reduction(call: Call, work: Contraction, partial: str, splits: int, overlaps: bool = False) -> None:
    """Add up a workspace of `splits` copies of each product, in a fixed order, and apply the epilogue.

    `overlaps` hides this launch's start-up behind the last one, and needs sm_90.
    """
    shape, axis = work.output.shape, work.channel_axis
    pixels = math.prod(shape[axis + 1 :])
    run = aligned_run(4, shape[axis]) if pixels == 1 else 1
    with each_item(call, "reduce", work.output.size // run, overlaps=overlaps) as (writer, item):
        offset = writer.let("offset", item * run)
        accumulators = writer.registers("accumulators", work.products * run, work.sum_dtype, fill=0)
        for split in writer.loop("split", splits, unroll=min(splits, 8)):
            starts = ((split * work.products + each) * work.output.size + offset for each in range(work.products))
            parts = [part for start in starts for part in load_run(writer, writer.array(partial), start, run)]
            for each, part in enumerate(parts):
                accumulators[each] = accumulators[each] + part
        store_results(writer, work, accumulators[:], offset, divide(divide(offset, pixels)[0], shape[axis])[1])
