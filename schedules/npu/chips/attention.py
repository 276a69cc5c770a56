"""Attention in shards: by heads, or along the sequence with a merge of softmax states."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilescout.backends.npu.model.chips import costs
from tilescout.backends.npu.model.chips.tasks import Data, Region, Task, TaskList
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges, register
from tilescout.ir.dtypes import numpy_type
from tilescout.ops import Attention
from tilescout.ops.attention.scoring import KEY, QUERY, Scoring, conjunction
from tilescout.schedules.npu.chips.exchange import Exchange, Reduction, cut
from tilescout.schedules.npu.chips.family import ShardedFamily, deliver, freed, piece_counts, whole
from tilescout.schedules.npu.chips.kernels import Local, Merge, Normalise
from tilescout.schedules.npu.flash.family import NpuFlashAttention
from tilescout.schedules.npu.flash.program import PartialAttention


class _Heads(NamedTuple):
    """Several heads of keys with all their query heads, or one with some of them."""

    kv_heads: range
    members: range

    def cut(self, parts: int) -> list["_Heads"]:
        if not 0 < len(self.kv_heads) < parts:
            return [_Heads(span, self.members) for span in cut(self.kv_heads, parts)]
        counts = map(len, cut(range(parts), len(self.kv_heads)))
        return [
            _Heads(range(head, head + 1), span)
            for head, count in zip(self.kv_heads, counts, strict=True)
            for span in cut(self.members, count)
        ]

    def queries(self, group: int) -> range:
        first = self.kv_heads.start * group + self.members.start
        return range(first, first + len(self.kv_heads) * len(self.members))


class _Keys(NamedTuple):
    """A block of keys and values on one chip."""

    span: range
    k: Data
    v: Data


class _Sharded(ShardedFamily[Attention]):
    op = "attention"

    def knobs(self, work: Attention, target: Npu) -> Ranges:
        target.unit(work.dtype)
        if type(work) is not Attention:
            raise ScheduleError("it is for attention without a score or a mask of your own.")
        return super().knobs(work, target)

    def sample(self, work: Attention, target: Npu, knobs: Knobs) -> Attention:
        kv_heads, length = min(work.kv_heads, 3), 4 * target.chips + 3
        sizes = {"q_len": min(work.q_len, length), "kv_len": min(work.kv_len, length), "pages": None}
        return work.replace(batch=1, kv_heads=kv_heads, heads=kv_heads * min(work.group, 2), **sizes)

    def exchanged(self, work: Attention, knobs: Knobs) -> list[tuple[str, float]]:
        states = [("reduce_scatter", _state_bytes(work))] * (knobs.get("passes") == "states")
        return states + [("all_gather", work.output.bytes / knobs.get("pieces", 1))] * (knobs["out_in"] == "dram")

    def _result_bytes(self, work: Attention, target: Npu, knobs: Knobs) -> float:
        return work.output.bytes / (target.chips if knobs["out_in"] == "shards" else 1)


@register
class ShardHeads(_Sharded):
    """Where heads of keys are fewer than chips, the chips that share one each have a copy."""

    name = "shard_heads"

    def knobs(self, work: Attention, target: Npu) -> Ranges:
        return {"pieces": piece_counts(target, -(-work.heads // target.chips)), **super().knobs(work, target)}

    def dram_bytes(self, work: Attention, target: Npu, knobs: Knobs) -> float:
        shard = _with_heads(work, max(_all_heads(work).cut(target.chips), key=lambda each: len(each.queries(1))))
        staged = min(knobs["depth"], knobs["pieces"]) * shard.output.bytes / knobs["pieces"]
        return sum(each.bytes for each in shard.inputs) + self._result_bytes(work, target, knobs) + staged

    def write(self, work: Attention, exchange: Exchange, knobs: Knobs) -> None:
        tasks, ends = exchange.tasks, list[Sequence[Task]]()

        def attend(chip: int, heads: _Heads) -> Data:
            kernel = Local(NpuFlashAttention, _with_heads(work, heads), tasks.box.chip)
            regions = _regions(work, heads=heads.queries(work.group), kv_heads=heads.kv_heads)
            inputs = [tasks.load(chip, each, regions[each.name]) for each in work.inputs]
            after = freed(ends, knobs["depth"])
            return tasks.run("attention", kernel, inputs, kernel.work.output.bytes, kernel.seconds, after=after)

        for piece in zip(*(each.cut(knobs["pieces"]) for each in _all_heads(work).cut(tasks.box.chips)), strict=True):
            results = [attend(chip, heads) if all(heads) else None for chip, heads in enumerate(piece)]
            regions = [_regions(work, heads=each.queries(work.group))["out"] for each in piece]
            ends.append(deliver(exchange, results, regions, knobs))


@register
class ShardSequence(_Sharded):
    """Each chip has a part of the keys and values.

    With passes=keys it has a part of the queries too, and the keys go round the ring. With passes=states it has every
    query, and the softmax states go round, which is less to send when decoding.
    """

    name = "shard_sequence"

    def knobs(self, work: Attention, target: Npu) -> Ranges:
        if work.lengths or work.page:
            raise ScheduleError("it needs every sequence to have kv_len keys, side by side: no lengths and no pages.")
        own: Ranges = {"passes": ["keys", "states"], "zigzag": [0, 1] if work.causal else [0]}
        return own | super().knobs(work, target)

    def check(self, work: Attention, target: Npu, knobs: Knobs) -> None:
        if knobs["zigzag"] and knobs["passes"] == "states":
            raise ScheduleError("zigzag=1 deals out the queries, so it needs passes=keys.")
        super().check(work, target, knobs)

    def dram_bytes(self, work: Attention, target: Npu, knobs: Knobs) -> float:
        queries, keys, values, *masks = (each.bytes for each in work.inputs)
        own, ring = queries + 2 * _state_bytes(work), knobs["passes"] == "keys"
        shared = (keys + values) * (1 + ring * knobs["directions"] * knobs["depth"]) + sum(masks) + ring * own
        return shared / target.chips + (not ring) * own + self._result_bytes(work, target, knobs)

    def write(self, work: Attention, exchange: Exchange, knobs: Knobs) -> None:
        (_pass_keys if knobs["passes"] == "keys" else _pass_states)(work, exchange, knobs)


def _pass_keys(work: Attention, exchange: Exchange, knobs: Knobs) -> None:
    tasks, order = exchange.tasks, exchange.order
    queries, keys = (_deal(tasks.box, work, length, order, knobs["zigzag"]) for length in (work.q_len, work.kv_len))
    states: dict[range, Data] = {}

    def attend(chip: int, blocks: Sequence[_Keys]) -> list[Task]:
        """Merge what the chip's queries make of these blocks into their states."""
        found = [(span, _attend(tasks, work, span, block)) for span in queries[chip] for block in blocks]
        for span, state in found:
            if state:
                states[span] = _merged(tasks, work, states[span], state) if span in states else state
        return [state.task for _, state in found if state]

    own = {chip: [_load_keys(tasks, work, chip, span) for span in keys[chip] if span] for chip in order}
    # For each direction and chip: the blocks that it got last, and for each step the tasks that read that step's.
    held = [own] * knobs["directions"]
    first = {chip: attend(chip, own[chip]) for chip in order}
    readers = [{chip: [first[chip]] for chip in order} for _ in held]
    start = tasks.start(())
    for step, side in itertools.product(range(1, len(order)), range(len(held))):
        # Round a ring in both directions, a block goes half of the way in each.
        if exchange.wraps and step > (len(order) - side) // len(held):
            continue
        way, arrived = order[::-1] if side else order, dict[int, list[_Keys]]()
        for source, chip in itertools.pairwise(way + way[: exchange.wraps]):
            after = [start, *freed(readers[side][chip], knobs["depth"])]
            arrived[chip] = [
                _Keys(span, *(tasks.send(each, chip, exchange.looped, after) for each in data))
                for span, *data in held[side].get(source, ())
            ]
            readers[side][chip].append(attend(chip, arrived[chip]))
        held[side] = arrived
    for spans in zip(*(queries[chip] for chip in range(len(order))), strict=True):
        results = [_normalised(tasks, work, states[span]) if span in states else None for span in spans]
        deliver(exchange, results, [_regions(work, queries=span)["out"] for span in spans], knobs)


def _pass_states(work: Attention, exchange: Exchange, knobs: Knobs) -> None:
    tasks, chips = exchange.tasks, range(exchange.box.chips)
    keys = _deal(tasks.box, work, work.kv_len, chips, zigzag=False)
    blocks = (_load_keys(tasks, work, chip, span) if span else None for chip in chips for span in keys[chip])
    states = [each and _attend(tasks, work, range(work.q_len), each) for each in blocks]
    out, array = whole(work.output), PartialAttention.create(work.fields).output
    axis = max(range(3), key=lambda axis: len(out[axis]))
    regions = [(*out[:axis], span, *out[axis + 1 :]) for span in cut(out[axis], len(chips))]
    terms = [
        [each and tasks.cut(each, array, (*region[:3], whole(array)[3])) if all(region) else None for each in states]
        for region in regions
    ]
    merged = exchange.reduce_scatter(terms, _merging(work))
    deliver(exchange, [each and _normalised(tasks, work, each) for each in merged], regions, knobs)


def _deal(box: Npu, work: Attention, length: int, order: Sequence[int], zigzag: bool) -> dict[int, list[range]]:
    """Each chip's blocks of a sequence. A zigzag pairs early ones with late ones, which see more keys."""
    parts, tile = len(order) * (1 + zigzag), box.unit(work.dtype).m
    blocks = cut(range(length), parts, tile if length >= parts * tile else 1)
    return {chip: [blocks[place], blocks[-1 - place]][: 1 + zigzag] for place, chip in enumerate(order)}


def _load_keys(tasks: TaskList, work: Attention, chip: int, span: range) -> _Keys:
    return _Keys(span, *(tasks.load(chip, each, _regions(work, keys=span)[each.name]) for each in work.inputs[1:3]))


def _attend(tasks: TaskList, work: Attention, queries: range, keys: _Keys) -> Data | None:
    """The softmax states of some queries over a block of keys, unless they see none of it."""
    shift = queries.start + work.kv_len - work.q_len - keys.span.start
    if not (queries and (part := _part(work, len(queries), len(keys.span), shift))):
        return None
    kernel, regions = Local(NpuFlashAttention, part, tasks.box.chip), _regions(work, queries=queries, keys=keys.span)
    q, *mask = (tasks.load(keys.k.chip, each, regions[each.name]) for each in (work.inputs[0], *work.inputs[3:]))
    return tasks.run("attention", kernel, [q, keys.k, keys.v, *mask], part.output.bytes, kernel.seconds)


@functools.lru_cache(maxsize=4096)
def _part(work: Attention, queries: int, keys: int, shift: int) -> PartialAttention | None:
    """Its first query is `shift` positions after its first key."""
    nearest, farthest = shift - keys + 1, shift + queries - 1
    if work.causal and (farthest < 0 or 0 < work.window <= nearest):
        return None
    fields = work.fields | {"q_len": queries, "kv_len": keys, "out_dtype": "float32"}
    ahead, behind = work.causal and nearest < 0, 0 < work.window <= farthest
    if shift != keys - queries or not (ahead or behind):
        gap = KEY - QUERY
        tests = [gap < shift + 1 if ahead else None, gap > shift - work.window if behind else None]
        fields |= {"causal": False, "window": 0, "scoring": Scoring(mask=conjunction(tests))}
    return PartialAttention.create(fields)


def _merging(work: Attention) -> Reduction:
    return Reduction("merge", 4 * (work.v_dim + 2), functools.partial(Merge, work.v_dim))


def _merged(tasks: TaskList, work: Attention, first: Data, second: Data) -> Data:
    merging, seconds = _merging(work), costs.pass_seconds(tasks.box, 2 * first.size, first.size)
    return tasks.run(merging.name, merging.kernel(2, first.size // merging.grain), [first, second], first.size, seconds)


def _normalised(tasks: TaskList, work: Attention, state: Data) -> Data:
    rows = state.size // _merging(work).grain
    size = rows * work.v_dim * numpy_type(work.out_dtype).itemsize
    return tasks.run("normalise", Normalise(work, rows), [state], size, costs.pass_seconds(tasks.box, state.size, size))


def _state_bytes(work: Attention) -> int:
    return work.batch * work.heads * work.q_len * _merging(work).grain


def _all_heads(work: Attention) -> _Heads:
    return _Heads(range(work.kv_heads), range(work.group))


def _with_heads(work: Attention, heads: _Heads) -> Attention:
    return work.replace(heads=len(heads.queries(work.group)), kv_heads=len(heads.kv_heads))


def _regions(work: Attention, **spans: range) -> dict[str, Region]:
    """What some heads, kv_heads, queries or keys need of each operand."""
    sizes = {"heads": work.heads, "kv_heads": work.kv_heads, "queries": work.q_len, "keys": work.page or work.kv_len}
    heads, kv_heads, queries, keys = (spans.get(name, range(size)) for name, size in sizes.items())
    regions = {each.name: whole(each) for each in (*work.inputs, work.output)}
    for names, middle in ((("q", "out"), (heads, queries)), (("k", "v"), (kv_heads, keys))):
        regions |= {name: work.in_layout(regions[name][0], *middle, regions[name][3]) for name in names}
    if work.mask:
        batch, one, _, every_key = regions["mask"]
        regions["mask"] = batch, heads if work.mask_heads else one, queries, spans.get("keys", every_key)
    return regions
