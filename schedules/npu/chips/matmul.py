"""A matmul in shards: by rows, by columns or along k. One piece's collective runs while the next is multiplied."""

from collections.abc import Sequence
from typing import ClassVar

from tilescout.backends.npu.model.chips import costs
from tilescout.backends.npu.model.chips.tasks import Data, Region, Task, TaskList
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.intrinsics.npu import unit_type
from tilescout.ir.dtypes import TYPES
from tilescout.ops import Matmul
from tilescout.schedules.npu.chips.collective import summation
from tilescout.schedules.npu.chips.exchange import Exchange, cut
from tilescout.schedules.npu.chips.family import ShardedFamily, deliver, freed, piece_counts, whole
from tilescout.schedules.npu.chips.kernels import FinishSums, Local
from tilescout.schedules.npu.matmul import Blocked

# A part of a matmul: a range of each of m, n and k.
Block = dict[str, range]


class _Sharded(ShardedFamily[Matmul]):
    op = "matmul"
    # What is cut among the chips.
    axis: ClassVar[str]

    def knobs(self, work: Matmul, target: Npu) -> Ranges:
        unit = target.unit(unit_type(work))
        if type(work) is not Matmul or not work.flops:
            raise ScheduleError("it is for a plain matmul with something to multiply.")
        tiles = max(work.m // unit.m, work.n // unit.n)
        return {"pieces": piece_counts(target, tiles), **super().knobs(work, target)}

    def sample(self, work: Matmul, target: Npu, knobs: Knobs) -> Matmul:
        sizes = {side: min(getattr(work, side), 35 * target.chips + 1 if side == self.axis else 67) for side in "mnk"}
        return work.replace(batch=work.batch and min(work.batch, 2), **sizes)

    def dram_bytes(self, work: Matmul, target: Npu, knobs: Knobs) -> float:
        shard = _shaped(work, _cut(work, target, _everything(work), self.axis, target.chips)[0])
        result = work.output.bytes / (target.chips if knobs["out_in"] == "shards" else 1)
        staged = (_partial(shard) if self.axis == "k" else shard).output.bytes / knobs["pieces"]
        return sum(each.bytes for each in shard.inputs) + result + min(knobs["depth"], knobs["pieces"]) * staged

    def exchanged(self, work: Matmul, knobs: Knobs) -> list[tuple[str, float]]:
        sums = [("reduce_scatter", _partial(work).output.bytes / knobs["pieces"])] * (self.axis == "k")
        return sums + [("all_gather", work.output.bytes / knobs["pieces"])] * (knobs["out_in"] == "dram")


class _ShardedResult(_Sharded):
    def write(self, work: Matmul, exchange: Exchange, knobs: Knobs) -> None:
        box, ends = exchange.box, list[Sequence[Task]]()
        shards = _cut(work, box, _everything(work), self.axis, box.chips)
        pieces = [_cut(work, box, shard, _longer(shards[0]), knobs["pieces"]) for shard in shards]
        for blocks in zip(*pieces, strict=True):
            after = freed(ends, knobs["depth"])
            products = [_multiply(exchange.tasks, chip, work, block, after) for chip, block in enumerate(blocks)]
            ends.append(deliver(exchange, products, [_regions(work, each)["out"] for each in blocks], knobs))


@register
class ShardRows(_ShardedResult):
    """Each chip has some rows of `a`, and all of `b`."""

    name = "shard_rows"
    axis = "m"


@register
class ShardColumns(_ShardedResult):
    """Each chip has all of `a`, and some columns of `b`."""

    name = "shard_columns"
    axis = "n"


@register
class ShardK(_Sharded):
    """Each chip has a part of every sum. The parts are added in 32 bits, and each sum's owner applies the epilogue."""

    name = "shard_k"
    axis = "k"

    def write(self, work: Matmul, exchange: Exchange, knobs: Knobs) -> None:
        tasks, box, partial, ends = exchange.tasks, exchange.box, _partial(work), list[Sequence[Task]]()
        for piece in _cut(work, box, _everything(work), _longer(_everything(work)), knobs["pieces"]):
            if not all(piece.values()):
                continue
            after, blocks = freed(ends, knobs["depth"]), _cut(work, box, piece, "k", box.chips)
            products = [_multiply(tasks, chip, partial, block, after) for chip, block in enumerate(blocks)]
            alone, side = _shaped(partial, piece), _longer(piece)
            terms = [
                [each and tasks.cut(each, alone.output, region) if all(region) else None for each in products]
                for span in cut(range(len(piece[side])), box.chips)
                for region in [_regions(alone, _everything(alone) | {side: span})["out"]]
            ]
            owned = [piece | {side: span} for span in cut(piece[side], box.chips)]
            sums = exchange.reduce_scatter(terms, summation(work.sum_dtype))
            shards = [each and _finish(tasks, each, work, block) for each, block in zip(sums, owned, strict=True)]
            ends.append(deliver(exchange, shards, [_regions(work, each)["out"] for each in owned], knobs))


def _everything(work: Matmul) -> Block:
    return {side: range(getattr(work, side)) for side in "mnk"}


def _longer(block: Block) -> str:
    return "m" if len(block["m"]) >= len(block["n"]) else "n"


def _cut(work: Matmul, box: Npu, block: Block, side: str, parts: int) -> list[Block]:
    """In whole tiles if there are enough, and never through the elements that share an exponent."""
    tile, shared = getattr(box.unit(unit_type(work)), side), TYPES[unit_type(work)].block if side != "m" else 0
    grain = tile if len(block[side]) >= parts * tile else shared or 1
    return [block | {side: span} for span in cut(block[side], parts, grain)]


def _shaped(work: Matmul, block: Block) -> Matmul:
    return work.replace(**{side: len(span) for side, span in block.items()})


def _partial(work: Matmul) -> Matmul:
    return work.replace(out_dtype=work.sum_dtype, bias=False, act="none", residual=False, out_zero_point=0)


def _regions(work: Matmul, block: Block) -> dict[str, Region]:
    """What a block needs of each operand."""
    batch, (m, n, k) = whole(work.output)[:-2], (block[side] for side in "mnk")
    out = (*batch, m, n)
    regions = {"a": (*batch, m, k), "b": (*batch, n, k) if work.trans_b else (*batch, k, n), "out": out}
    return regions | {each.name: each.index(out, range(1)) for each in work.epilogue.operands}


def _multiply(tasks: TaskList, chip: int, work: Matmul, block: Block, after: Sequence[Task]) -> Data | None:
    if not all(block.values()):
        return None
    kernel, regions = Local(Blocked, _shaped(work, block), tasks.box.chip), _regions(work, block)
    inputs = [tasks.load(chip, each, regions[each.name]) for each in work.inputs]
    return tasks.run("matmul", kernel, inputs, kernel.work.output.bytes, kernel.seconds, after=after)


def _finish(tasks: TaskList, sums: Data, work: Matmul, block: Block) -> Data:
    if work.stores_accumulator:
        return sums
    own, regions = _shaped(work, block), _regions(work, block)
    inputs = [sums, *(tasks.load(sums.chip, each, regions[each.name]) for each in work.inputs[2:])]
    seconds = costs.add_seconds(tasks.box, own.output.bytes)
    return tasks.run("epilogue", FinishSums(own), inputs, own.output.bytes, seconds, side=0)
