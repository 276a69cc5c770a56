"""Attention on the wgmma pipeline. Scores and weights never leave the consumers' registers.

A tile of queries walks its keys backwards from the last that it sees. So hidden keys are never fetched, only the first
steps cross the diagonal, and the ragged step hangs over the start of the sequence, where TMA supplies zeros.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilescout.intrinsics.ptx import wgmma
from tilescout.intrinsics.ptx.arithmetic import unpack
from tilescout.ir.builder import Index, Registers, both, ceil_div, larger, select, smaller
from tilescout.schedules.cuda.common.attention_block import with_term
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.attention.config import AttentionBlocking
from tilescout.schedules.cuda.sm90.attention.softmax import HopperSoftmax
from tilescout.schedules.cuda.sm90.pairs import flags, load_pair
from tilescout.schedules.cuda.sm90.pipeline import Matrices, PipelineState, TmaPipeline, TmaTiles, Warpgroups
from tilescout.schedules.cuda.sm90.store import TileStore


class Tile(NamedTuple):
    head: Index
    row: Index
    sequence: Index
    # The keys in its sequence, those that its last query sees, and the steps that cover those.
    length: Index
    seen: Index
    steps: Index


class AttentionKernel:
    def __init__(self, call: Call, blocking: AttentionBlocking) -> None:
        self.blocking, self.work = blocking, blocking.work
        work, result = blocking.work, blocking.result
        self.writer = call.kernel("wgmma_attention", blocking.blocks, blocking.threads)
        self.team = team = Warpgroups(self.writer, blocking.consumers)
        queries = Matrices("q", work.dtype, result.batches, result.rows, work.dim, result.interleaved)
        self.tiles = {"q": TmaTiles(team, queries, blocking.query_stages, blocking.queries, work.dim)}
        for name, width in (("k", work.dim), ("v", work.v_dim)):
            interleaved = work.kv_heads if work.layout == "blhd" else 1
            cache = Matrices(name, work.dtype, work.batch * work.kv_heads, work.kv_len, width, interleaved)
            self.tiles[name] = TmaTiles(team, cache, blocking.stages, blocking.keys, width)
        self.store = TileStore(team, result, blocking.columns, blocking.buffers)
        self.rings = {
            name: TmaPipeline(
                team, blocking.query_stages if name == "q" else blocking.stages, tiles.bytes, blocking.consumers
            )
            for name, tiles in self.tiles.items()
        }
        # A mask's terms, or a scale that would turn the order of the scores around, are applied before the peak.
        self.folded = not work.adds_mask and work.scale > 1e-30

    def write(self) -> None:
        self.team.run(self._produce, self._consume)

    def _each_tile(self) -> Iterator[Tile]:
        """Head by head, so that keys stay in L2, and the longest tiles of each first."""
        writer, blocking = self.writer, self.blocking
        per_head = blocking.items // blocking.result.batches
        for item in writer.loop("item", blocking.items, writer.block[0], blocking.blocks):
            head, number = writer.let("head", item // per_head), writer.let("number", item % per_head)
            last = blocking.tiles - 1 - number
            for half in writer.loop("half", select(number == last, 1, 2) if blocking.schedule == "paired" else 1):
                yield self._tile(head, writer.let("row", select(half == 0, last, number) * blocking.queries))

    def _tile(self, head: Index, row: Index) -> Tile:
        let, work, blocking = self.writer.let, self.work, self.blocking
        sequence = let("sequence", head // (blocking.result.batches // work.batch))
        seen = length = let("length", self.writer.array("lengths").load(sequence)) if work.lengths else work.kv_len
        if work.lengths:
            seen = length = let("length", smaller(larger(length, 0), work.kv_len))
        if blocking.causal:
            seen = let("seen", larger(0, length - larger(0, work.q_len - blocking.queries - row)))
        return Tile(head, row, sequence, length, seen, let("steps", larger(1, ceil_div(seen, blocking.keys))))

    def _first_key(self, tile: Tile, step: Index) -> Index:
        return tile.seen - (step + 1) * self.blocking.keys

    def _produce(self) -> None:
        cursors = {name: PipelineState(ring) for name, ring in self.rings.items()}

        def fetch(name: str, head: Index, row: Index) -> None:
            with cursors[name].acquire() as stage:
                self.tiles[name].load(stage, head, row, 0)

        for tile in self._each_tile():
            sharing = self.blocking.result.batches // (self.work.batch * self.work.kv_heads)
            head = self.writer.let("kv_head", tile.head // sharing)
            # In the order of their use: keys run one step ahead of values.
            fetch("k", head, self._first_key(tile, 0))
            fetch("q", tile.head, tile.row)
            for step in self.writer.loop("step", tile.steps, 1):
                fetch("k", head, self._first_key(tile, step))
                fetch("v", head, self._first_key(tile, step - 1))
            fetch("v", head, self._first_key(tile, tile.steps - 1))

    def _consume(self) -> None:
        team, blocking = self.team, self.blocking
        with self.writer.when(both(bool(blocking.turns), team.group == blocking.consumers - 1)):
            team.ping_pong_arrive()
        consumer = _Consumer(self)
        for tile in self._each_tile():
            consumer.attend(tile)
        if blocking.overlap == "tiles":
            consumer.finish()
        # The last turn that was passed on has no taker.
        with self.writer.when(both(bool(blocking.turns), team.group == 0)):
            team.ping_pong_wait()
        self.store.drain()

    def hide(self, scores: Registers, tile: Tile, step: Index) -> None:
        """Apply the mask, and make the scores of keys that a query may not see minus infinity."""
        writer, work, team = self.writer, self.work, self.team
        first_key = writer.let("first_key", self._first_key(tile, step))
        down, across = wgmma.position(team.lane, 0)
        # This lane's first score: the others are at constant distances from it.
        query, key = writer.let("query", tile.row + team.warp * wgmma.WARP_ROWS + down), first_key + across

        def each_score() -> Iterator[tuple[Index, Index, Index]]:
            for place in writer.unrolled("each", len(scores)):
                yield place, *wgmma.position(0, place)

        if not self.folded:
            for place, *_ in each_score():
                scores[place] *= work.scale
        if work.mask:
            self._mask(scores, tile, query, key)
        if self.blocking.causal:
            shift = tile.length - work.q_len
            with writer.when(first_key + self.blocking.keys - 1 > tile.row + team.warp * wgmma.WARP_ROWS + shift):
                reach = writer.let("reach", query + shift - key)
                for place, down, across in each_score():
                    scores[place] = select(across - down > reach, -math.inf, scores[place])
        with writer.when(both(not self._starts_align(self.blocking.keys), first_key < 0)):
            before = writer.let("before", 0 - key)
            for place, _, across in each_score():
                scores[place] = select(across < before, -math.inf, scores[place])

    def _starts_align(self, multiple: int) -> bool:
        """Whether every step of every tile starts at a multiple of this. For whole steps, none starts before 0."""
        work, blocking = self.work, self.blocking
        if blocking.causal and (work.q_len % multiple or blocking.queries % multiple or work.q_len > work.kv_len):
            return False
        return not work.lengths and work.kv_len % multiple == 0

    def _mask(self, scores: Registers, tile: Tile, query: Index, key: Index) -> None:
        writer, work = self.writer, self.work
        lines = [tile.sequence * work.q_len + smaller(query + down, work.q_len - 1) for down in (0, 8)]
        starts = [writer.let("mask_start", line * work.kv_len + key) for line in lines]
        for group in writer.unrolled("group", len(scores) // 4):
            valid = [self._starts_align(self.blocking.keys) or key + group * 8 + each >= 0 for each in (0, 1)]
            for row, start in enumerate(starts):
                pair = load_pair(writer.array("mask"), start, group * 8, valid, self._starts_align(2))
                pair = writer.let("mask_pair", pair)
                for each, term in enumerate(unpack(pair, work.dtype) if work.adds_mask else flags(pair)):
                    place = group * 4 + (row * 2 + each)
                    score = scores[place]
                    scores[place] = with_term(work, score, term) if work.adds_mask else select(term, score, -math.inf)


class _Consumer:
    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.writer, self.blocking, self.work = kernel, kernel.writer, kernel.blocking, kernel.work
        self.types = self.work.dtype, self.work.dtype
        self.cursors = {name: PipelineState(ring) for name, ring in kernel.rings.items()}
        self.scores = self.writer.registers("scores", self.blocking.keys // 2)
        self.weights = self.writer.registers("weights", self.blocking.keys // 4, "uint32")
        self.mixed = self.writer.registers("mixed", self.blocking.columns // 2)
        self.softmax = HopperSoftmax(self.writer, self.work.scale if kernel.folded else None, bool(self.blocking.lazy))
        self.query_stage = self.writer.variable("query_stage", 0)
        # Where the sums in `mixed` belong. There are none at first.
        self.head, self.row = self.writer.variable("mixed_head", -1), self.writer.variable("mixed_row", 0)

    def attend(self, tile: Tile) -> None:
        """With overlap=tiles, its last weights are left for the first step of the next tile, or for `finish`."""
        writer, chained = self.writer, self.blocking.overlap == "tiles"
        self.query_stage.set(self.cursors["q"].wait_and_advance())
        for unfinished in writer.cases(both(chained, self.head.value >= 0)):
            factors = self.softmax.factors() if unfinished else None
            self.softmax.restart()
            self._step(tile, 0, mixing=unfinished)
            if factors is not None:
                self._store(factors)
        self.mixed.fill(0.0)
        self.head.set(tile.head)
        self.row.set(tile.row + self.kernel.team.warp * wgmma.WARP_ROWS)
        for step in writer.loop("step", tile.steps, 1):
            self._step(tile, step, mixing=True)
            self.softmax.rescale(self.mixed)
        if not chained:
            self.finish()

    def finish(self) -> None:
        self._mix()
        self._await_mix()
        self._store(self.softmax.factors())

    def _step(self, tile: Tile, step: Index, mixing: bool) -> None:
        """Weigh the next keys, and if `mixing`, add in the values of the weights before."""
        behind = mixing and self.blocking.overlap != "none"
        with self._turn(mixing):
            if mixing and not behind:
                self._mix()
                self._await_mix()
            stage = self._score()
            if behind:
                self._mix()
        self.writer.evaluate(wgmma.wait(int(behind), self.scores[:]))
        self.kernel.rings["k"].release(stage)
        self.kernel.rings["q"].release(self.query_stage.value, when=step == tile.steps - 1)
        self.kernel.hide(self.scores, tile, step)
        self.softmax.weigh(self.scores, first=isinstance(step, int) and step == 0)
        if behind:
            self._await_mix()
        self.softmax.narrow(self.scores, self.weights, self.work.dtype)

    def _store(self, factors: Registers) -> None:
        self.softmax.multiply(self.mixed, factors)
        self.kernel.store.write(self.mixed, self.head.value, self.row.value, 0)

    @contextmanager
    def _turn(self, wanted: bool) -> Iterator[None]:
        if wanted and self.blocking.turns:
            self.kernel.team.ping_pong_wait()
        yield
        if wanted and self.blocking.turns:
            self.kernel.team.ping_pong_arrive()

    def _score(self) -> Index:
        """Start the product of the queries and the next keys, and give their stage."""
        stage, tiles = self.cursors["k"].wait_and_advance(), self.kernel.tiles
        queries, keys = tiles["q"].descriptors(self.query_stage.value), tiles["k"].descriptors(stage)
        self.writer.evaluate(wgmma.fence())
        for feature in range(0, self.work.dim, wgmma.DEPTH):
            left, right = queries(self.kernel.team.group * wgmma.ROWS, feature), keys(0, feature)
            self.writer.evaluate(wgmma.multiply(self.scores[:], left, right, *self.types, int(feature > 0)))
        self.writer.evaluate(wgmma.commit())
        return stage

    def _mix(self) -> None:
        """Start the product of the weights and the next values."""
        values = self.kernel.tiles["v"].descriptors(self.cursors["v"].wait(), transposed=True)
        self.writer.evaluate(wgmma.fence([*self.mixed, *self.weights]))
        for key in range(0, self.blocking.keys, wgmma.DEPTH):
            weights = self.weights.run(key // 4, 4)
            self.writer.evaluate(wgmma.multiply(self.mixed[:], weights, values(key, 0), *self.types, 1))
        self.writer.evaluate(wgmma.commit())

    def _await_mix(self) -> None:
        # This second look at the barrier never waits. But it is a branch, and without one ptxas moves the wait below
        # ahead of the softmax that it is meant to follow.
        stage = self.cursors["v"].wait_and_advance()
        self.writer.evaluate(wgmma.wait(0, self.mixed[:]))
        self.kernel.rings["v"].release(stage)
