"""The family `collective`: all_gather, reduce_scatter and all_reduce."""

import functools

from tilescout.backends.npu.model.chips.tasks import Data
from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs, register
from tilescout.ir.dtypes import numpy_type
from tilescout.ops.collectives import Collective
from tilescout.schedules.npu.chips.exchange import Exchange, Reduction
from tilescout.schedules.npu.chips.family import ChipsFamily
from tilescout.schedules.npu.chips.kernels import Add


def summation(dtype: str) -> Reduction:
    return Reduction("add", numpy_type(dtype).itemsize, functools.partial(Add, dtype))


@register
class CollectiveFamily(ChipsFamily[Collective]):
    """An all_reduce is a reduce_scatter and then an all_gather."""

    name = "collective"
    op = "collective"

    def write(self, work: Collective, exchange: Exchange, knobs: Knobs) -> None:
        tasks, chips = exchange.tasks, range(work.chips)
        spans = [range(work.elements)[owner * work.shard : (owner + 1) * work.shard] for owner in chips]

        def load(chip: int, span: range) -> Data | None:
            return tasks.load(chip, work.inputs[0], (range(chip, chip + 1), span)) if span else None

        if work.reduces:
            terms = [[load(chip, span) for chip in chips] for span in spans]
            shards = exchange.reduce_scatter(terms, summation(work.dtype))
        else:
            shards = [load(chip, range(len(span))) for chip, span in enumerate(spans)]
        if work.gathers:
            held = [list(zip(copies, spans, strict=True)) for copies in exchange.all_gather(shards)]
        else:
            held = [[(shard, range(len(span)))] for shard, span in zip(shards, spans, strict=True)]
        tasks.results += [(data, (range(chip, chip + 1), span)) for chip in chips for data, span in held[chip] if data]

    def exchanged(self, work: Collective, knobs: Knobs) -> list[tuple[str, float]]:
        return [(work.op, work.bytes)]

    def dram_bytes(self, work: Collective, target: Npu, knobs: Knobs) -> float:
        return (work.inputs[0].bytes + work.output.bytes) / work.chips

    def sample(self, work: Collective, target: Npu, knobs: Knobs) -> Collective:
        elements = min(work.elements, 2 * work.chips * (knobs["chunks"] + 1) + 1)
        return work.replace(bytes=elements * numpy_type(work.dtype).itemsize)
