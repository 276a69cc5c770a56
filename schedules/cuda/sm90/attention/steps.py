"""The steps over keys that a tile of queries takes: a range, or those of it that a launch of their own has listed."""

from typing import NamedTuple

from tilescout.backends.cuda.target import WARP
from tilescout.intrinsics.ptx import transfers
from tilescout.intrinsics.ptx.arithmetic import across_lanes
from tilescout.ir.builder import Condition, Index, both, ceil_div, larger, select, smaller
from tilescout.ir.dtypes import TYPES
from tilescout.ir.emitter import Value
from tilescout.ir.expression import Expression
from tilescout.ir.sizes import highest
from tilescout.ir.vectors import constant
from tilescout.ops.attention.block_test import block_test
from tilescout.ops.attention.key_range import KeyRange, clamp
from tilescout.ops.attention.scores import ScoreSite, mask_offset, origin_of
from tilescout.ops.attention.scoring import HEAD, KEY, QUERY, SEQUENCE
from tilescout.ops.attention.workload import Attention
from tilescout.schedules.cuda.common.score_site import score_site
from tilescout.schedules.cuda.common.vectors import load_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter
from tilescout.schedules.cuda.sm90.attention.config import AttentionBlocking

_MOST_WARPS = 32
# With fewer steps than this, a launch to scan the operand `mask` costs more than it can save.
_LEAST_SCANNED = 16
# It is read in words of so many keys, each a byte.
MASK_RUN, _ALL_TRUE = 4, 0x01010101
# How much of a step the mask shows.
_NONE, _SOME, _ALL = -1, 0, 1


class Tile(NamedTuple):
    head: Index
    row: Index
    sequence: Index
    keys: KeyRange
    # The end of the keys that its queries see, and the number of its steps.
    seen: Index
    steps: Index
    # Where its list of steps starts, if it has one.
    listed_at: Index = None


class Step(NamedTuple):
    first_key: Index
    # Whether its list says that the mask hides none of it.
    whole: Condition = False


def tile_at(writer: KernelWriter, blocking: AttentionBlocking, head: Index, row: Index) -> Tile:
    """With every step from the last key that it sees back to the first."""
    let, work = writer.let, blocking.work
    sequence = let("sequence", head // (blocking.result.batches // work.batch))
    seen = length = let("length", writer.array("lengths").load(sequence)) if work.lengths else work.kv_len
    if work.lengths:
        seen = length = let("length", clamp(length, work.kv_len))
    keys = KeyRange(work, length)
    if blocking.causal:
        seen = let("seen", keys.tile_end(row, blocking.queries))
    count = seen
    if work.shown:
        first, last = (row, row + (blocking.queries - 1)) if highest(work.q_len) > 1 else (0, 0)
        seen = let("seen", keys.end_seen(last, seen))
        count = larger(seen - keys.first_seen(first), 0)
    return Tile(head, row, sequence, keys, seen, let("steps", larger(1, ceil_div(count, blocking.keys))))


def step_of(writer: KernelWriter, blocking: AttentionBlocking, tile: Tile, number: Index) -> Step:
    if tile.listed_at is None:
        return Step(tile.seen - (number + 1) * blocking.keys)
    entry = _listed(writer, tile.listed_at + 1 + number)
    return Step(tile.seen - ((entry >> 1) + 1) * blocking.keys, (entry & 1) == _ALL)


def _listed(writer: KernelWriter, offset: Index) -> Index:
    return writer.let("listed", load_run(writer, writer.array("step_lists"), offset, 1)[0])


def scans_mask(work: Attention, blocking: AttentionBlocking) -> bool:
    """Whether the lists look at the operand `mask`. Only a boolean one hides keys, and heads must share the cost."""
    if not work.mask or work.adds_mask or work.mask_heads or work.symbols:
        return False
    return work.q_len >= blocking.queries and work.kv_len >= _LEAST_SCANNED * blocking.keys


class StepLists:
    """A launch that lists, for each tile, the steps that the mask does not hide whole.

    A list is its length, then twice each step's number, plus 1 if the mask hides none of it. Sequences and heads share
    their lists where the mask is the same. A block makes one list, and each of its warps tests a step.
    """

    def __init__(self, call: Call, blocking: AttentionBlocking, scans: bool) -> None:
        self._blocking, self._work = blocking, blocking.work
        work, varying = blocking.work, blocking.work.scoring.positions(blocking.work.shown)
        self._test, self._scans = block_test(work), scans
        self._sequences = work.batch if SEQUENCE in varying or work.lengths or self._scans else 1
        self._heads = work.heads if HEAD in varying else 1
        self._most = ceil_div(work.kv_len, blocking.keys)
        lists = self._sequences * self._heads * blocking.tiles
        for name in ("step_lists", "step_kinds"):
            call.workspace(name, lists * (self._most + 1), "int32")
        self._writer = call.kernel("list_steps", lists, WARP * min(self._most, _MOST_WARPS))
        self._write()

    def narrowed(self, writer: KernelWriter, tile: Tile) -> Tile:
        """The tile with its listed steps alone."""
        start = writer.let("listed_at", self._start(tile))
        return tile._replace(steps=_listed(writer, start), listed_at=start)

    def _start(self, tile: Tile) -> Index:
        plane = (tile.sequence if self._sequences > 1 else 0) * self._heads + tile.head % self._heads
        return (plane * self._blocking.tiles + tile.row // self._blocking.queries) * (self._most + 1)

    def _write(self) -> None:
        writer, blocking = self._writer, self._blocking
        writer.evaluate(transfers.start_next_launch())
        sequence, head, number = writer.unflatten(writer.block[0], self._sequences, self._heads, blocking.tiles)
        head += sequence * (blocking.result.batches // self._work.batch)
        tile = tile_at(writer, blocking, head, number * blocking.queries)
        start, (warp, lane) = writer.let("start", self._start(tile)), writer.unflatten(writer.thread, _MOST_WARPS, WARP)
        terms = self._test.terms if self._test else ()
        steady = {
            each: self._bounds(each, tile, 0, lane) for each in terms if KEY not in self._work.scoring.positions(each)
        }
        for step in writer.loop("step", tile.steps, warp, writer.threads // WARP):
            first_key = step_of(writer, blocking, tile, step).first_key
            bounds = [steady.get(each) or self._bounds(each, tile, first_key, lane) for each in terms]
            found = [self._test.lower(self._site(tile, 0, 0).emitter, bounds)] if self._test else []
            found += [self._scan(tile, first_key, lane)] if self._scans else []
            some, every = (both(*each) for each in zip(*found, strict=True))
            with writer.when(lane < 1):
                writer.array("step_kinds").store(start + step, select(some, select(every, _ALL, _SOME), _NONE))
        writer.synchronise()
        self._compact(start, tile.steps)

    def _compact(self, start: Index, steps: Index) -> None:
        """A list has at least one step, so that every tile stores its result."""
        writer = self._writer
        kinds, lists = writer.array("step_kinds"), writer.array("step_lists")
        for step in writer.loop("step", steps, writer.thread, writer.threads):
            place = writer.variable("place", 0)
            for earlier in writer.loop("earlier", step, unroll=8):
                place.set(place.value + select(kinds.load(start + earlier) > _NONE, 1, 0))
            kind, last = writer.let("kind", kinds.load(start + step)), step >= steps - 1
            kept = writer.let("kept", select(kind > _NONE, 1, select(both(last, place.value < 1), 1, 0)))
            with writer.when(kept > 0):
                lists.store(start + 1 + place.value, 2 * step + larger(kind, _SOME))
            with writer.when(last):
                lists.store(start, place.value + kept)

    def _scan(self, tile: Tile, first_key: Index, lane: Index) -> tuple[Value, Value]:
        """Whether the operand `mask` shows any of a step, and all of it."""
        writer, blocking, work, mask = self._writer, self._blocking, self._work, self._writer.array("mask")
        any_bits, all_bits = (writer.variable("bits", constant(each, "uint32")) for each in (0, _ALL_TRUE))
        for place in writer.loop("place", blocking.queries * blocking.keys // MASK_RUN // WARP, unroll=16):
            down, across = writer.unflatten(place * WARP + lane, blocking.queries, blocking.keys // MASK_RUN)
            query, key = smaller(tile.row + down, work.q_len - 1), larger(first_key + across * MASK_RUN, 0)
            offset, word = mask_offset(work, tile.sequence, 0, query, key), writer.registers("word", 1, "uint32")
            writer.evaluate(transfers.load("global", word[:], mask.address(offset)))
            any_bits.set(any_bits.value | word.value)
            all_bits.set(all_bits.value & word.value)
        some, every = select(any_bits.value != 0, 1, 0), select(all_bits.value == _ALL_TRUE, 1, 0)
        return across_lanes(writer.let, some, larger, WARP) > 0, across_lanes(writer.let, every, smaller, WARP) > 0

    def _bounds(self, term: Expression, tile: Tile, first_key: Index, lane: Index) -> tuple[Value, Value]:
        """The least and the greatest over a step. The lanes share out its keys, or else its queries."""
        writer, blocking, varying = self._writer, self._blocking, self._work.scoring.positions(term)
        lowest, highest = TYPES[term.dtype].limits
        least, greatest = (writer.variable("bound", constant(int(each), term.dtype)) for each in (highest, lowest))

        def shared_out(count: int) -> list[Index]:
            return [smaller(lane + first, count - 1) for first in range(0, count, WARP)]

        for outer in writer.loop("query", blocking.queries if {QUERY, KEY} <= varying else 1):
            places = [(outer, each) for each in shared_out(blocking.keys)] if KEY in varying else []
            for down, across in places or [(each, 0) for each in shared_out(blocking.queries)]:
                query, key = smaller(tile.row + down, self._work.q_len - 1), larger(first_key + across, 0)
                value = writer.let("term", self._site(tile, query, key).lower(term))
                least.set(smaller(least.value, value))
                greatest.set(larger(greatest.value, value))
        return across_lanes(writer.let, least.value, smaller, WARP), across_lanes(
            writer.let, greatest.value, larger, WARP
        )

    def _site(self, tile: Tile, query: Index, key: Index) -> ScoreSite:
        origin = origin_of(tile.sequence, tile.head % self._work.heads, query, key, tile.keys.length)
        return score_site(self._writer, self._work, origin, {}, rounded=True)
