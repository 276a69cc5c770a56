"""FlashAttention-3 on the wgmma pipeline. Scores and probabilities never leave the consumers' registers.

A tile of queries walks its keys backwards from the last that it sees. So hidden keys are never fetched, only the first
steps cross the diagonal, and the ragged step hangs over the start of the sequence, where TMA supplies zeros.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tilescout.intrinsics.ptx import transfers, wgmma
from tilescout.intrinsics.ptx.arithmetic import unpack
from tilescout.ir.builder import Condition, Index, Registers, both, select, smaller
from tilescout.ir.expression import Expression
from tilescout.ir.sizes import highest
from tilescout.ops.attention.block_test import block_test
from tilescout.ops.attention.scores import ScoreSite, add_mask, in_base_two, mask_offset, origin_of, unscaled_score
from tilescout.ops.attention.scoring import KEY, PRODUCT, QUERY
from tilescout.schedules.cuda.common.score_site import score_site
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.attention.config import AttentionBlocking
from tilescout.schedules.cuda.sm90.attention.softmax import HopperSoftmax
from tilescout.schedules.cuda.sm90.attention.steps import MASK_RUN, Step, StepLists, Tile, scans_mask, step_of, tile_at
from tilescout.schedules.cuda.sm90.pairs import flags, load_pair
from tilescout.schedules.cuda.sm90.pipeline import Matrices, PipelineState, TmaPipeline, TmaTiles, Warpgroups
from tilescout.schedules.cuda.sm90.store import TileStore


class AttentionKernel:
    def __init__(self, call: Call, blocking: AttentionBlocking) -> None:
        self.blocking, self.work = blocking, blocking.work
        work, result = blocking.work, blocking.result
        self.tested, self.scanned = bool(block_test(work)), scans_mask(work, blocking) and self._starts_align(MASK_RUN)
        self.lists = StepLists(call, blocking, self.scanned) if self.tested or self.scanned else None
        self.writer = call.kernel("wgmma_attention", blocking.blocks, blocking.threads, overlaps=bool(self.lists))
        self.warpgroups = warpgroups = Warpgroups(self.writer, blocking.consumers)
        queries = Matrices("q", work.dtype, result.batches, result.rows, work.dim, result.interleaved)
        self.tiles = {"q": TmaTiles(warpgroups, queries, blocking.query_stages, blocking.queries, work.dim)}
        for name, width in (("k", work.dim), ("v", work.v_dim)):
            interleaved = work.kv_heads if work.layout == "blhd" else 1
            cache = Matrices(name, work.dtype, work.batch * work.kv_heads, work.kv_len, width, interleaved)
            self.tiles[name] = TmaTiles(warpgroups, cache, blocking.stages, blocking.keys, width)
        self.store = TileStore(warpgroups, result, blocking.columns, blocking.buffers)
        self.pipelines = {
            name: TmaPipeline(
                warpgroups, blocking.query_stages if name == "q" else blocking.stages, tiles.bytes, blocking.consumers
            )
            for name, tiles in self.tiles.items()
        }
        self.score, self.scale = (PRODUCT, work.scale) if work.score == PRODUCT else unscaled_score(work)
        # The scale goes into the exponent, after the row max, unless it would change the order of the scores.
        self.folded = in_base_two(work) and self.scale > 1e-30

    def write(self) -> None:
        self.warpgroups.run(self._produce, self._consume)

    def _each_tile(self) -> Iterator[Tile]:
        """Head by head, so that keys stay in L2, and the longest tiles of each first."""
        writer, blocking = self.writer, self.blocking
        per_head = blocking.items // blocking.result.batches
        if self.lists:
            writer.evaluate(transfers.wait_for_last_launch())
        for item in writer.loop("item", blocking.items, writer.block[0], blocking.blocks):
            head, number = writer.let("head", item // per_head), writer.let("number", item % per_head)
            last = blocking.tiles - 1 - number
            for half in writer.loop("half", select(number == last, 1, 2) if blocking.schedule == "paired" else 1):
                row = writer.let("row", select(half == 0, last, number) * blocking.queries)
                tile = tile_at(writer, blocking, head, row)
                yield self.lists.narrowed(writer, tile) if self.lists else tile

    def step(self, tile: Tile, number: Index) -> Step:
        return step_of(self.writer, self.blocking, tile, number)

    def _produce(self) -> None:
        states = {name: PipelineState(pipeline) for name, pipeline in self.pipelines.items()}

        def load(name: str, head: Index, row: Index) -> None:
            with states[name].acquire() as stage:
                self.tiles[name].load(stage, head, row, 0)

        for tile in self._each_tile():
            sharing = self.blocking.result.batches // (self.work.batch * self.work.kv_heads)
            head = self.writer.let("kv_head", tile.head // sharing)
            # In the order of their use: keys run one step ahead of values.
            load("k", head, self.step(tile, 0).first_key)
            load("q", tile.head, tile.row)
            for number in self.writer.loop("step", tile.steps, 1):
                own, before = self.step(tile, number), self.step(tile, number - 1)
                load("k", head, own.first_key)
                load("v", head, before.first_key)
            load("v", head, self.step(tile, tile.steps - 1).first_key)

    def _consume(self) -> None:
        warpgroups, blocking = self.warpgroups, self.blocking
        with self.writer.when(both(bool(blocking.turns), warpgroups.group == blocking.consumers - 1)):
            warpgroups.ping_pong_arrive()
        consumer = _Consumer(self)
        for tile in self._each_tile():
            consumer.attend(tile)
        if blocking.overlap == "tiles":
            consumer.finish()
        # The last consumer's final arrival at the ping-pong barrier still needs its wait.
        with self.writer.when(both(bool(blocking.turns), warpgroups.group == 0)):
            warpgroups.ping_pong_wait()
        self.store.drain()

    def mask_scores(self, scores: Registers, tile: Tile, step: Step) -> None:
        """Apply the score and the mask, and make the scores of keys that a query may not see minus infinity."""
        writer, work, warpgroups = self.writer, self.work, self.warpgroups
        first_key = writer.let("first_key", step.first_key)
        down, across = wgmma.position(warpgroups.lane, 0)
        # This lane's first score: the others are at constant distances from it.
        query, key = writer.let("query", tile.row + warpgroups.warp * wgmma.WARP_ROWS + down), first_key + across

        def each_score() -> Iterator[tuple[Index, Index, Index]]:
            for index in writer.unrolled("each", len(scores)):
                yield index, *wgmma.position(0, index)

        def each_site(expression: Expression) -> Iterator[tuple[Index, ScoreSite]]:
            """A step inside the sequence reads its operands at constant distances, with no clamp."""
            origin = origin_of(tile.sequence, tile.head % work.heads, query, key, tile.keys.length)
            looked_up = [each for each in expression.loads if each.name in work.scoring.named]
            moving = bool(work.scoring.positions(*looked_up) & {QUERY, KEY})
            for inside in writer.cases(both(moving, self._is_inside(tile, first_key))):
                for index, down, across in each_score():
                    yield index, score_site(writer, work, origin, {QUERY: down, KEY: across}, True, inside)

        for index, site in each_site(self.score) if self.score != PRODUCT else ():
            scores[index] = site.lower(self.score, scores[index])
        if not self.folded:
            for index, *_ in each_score():
                scores[index] *= self.scale
        if work.mask:
            for whole in writer.cases(both(self.scanned, step.whole)):
                if not whole:
                    self._apply_mask_operand(scores, tile, query, key)
        if work.shown:
            top = tile.row + warpgroups.warp * wgmma.WARP_ROWS
            first, end = tile.keys.shown(*((top, top + (wgmma.WARP_ROWS - 1)) if highest(work.q_len) > 1 else (0, 0)))
            within = both(first_key >= first, first_key + self.blocking.keys <= end)
            for whole in writer.cases(step.whole if self.tested else within):
                for index, site in () if whole else each_site(work.shown):
                    scores[index] = site.hide(scores[index])
        if self.blocking.causal:
            diagonal = tile.keys.diagonal
            with writer.when(
                first_key + self.blocking.keys - 1 > tile.row + warpgroups.warp * wgmma.WARP_ROWS + diagonal
            ):
                reach = writer.let("reach", query + diagonal - key)
                for index, down, across in each_score():
                    scores[index] = select(across - down > reach, -math.inf, scores[index])
        with writer.when(both(not self._starts_align(self.blocking.keys), first_key < 0)):
            before = writer.let("before", 0 - key)
            for index, _, across in each_score():
                scores[index] = select(across < before, -math.inf, scores[index])

    def _is_inside(self, tile: Tile, first_key: Index) -> Condition:
        """Whether all of a step's queries and keys exist."""
        queries, rows = self.blocking.queries, self.blocking.result.rows
        keys_exist = self._starts_align(self.blocking.keys) or first_key >= 0
        return both(keys_exist, rows % queries == 0 or tile.row + queries <= rows)

    def _starts_align(self, multiple: int) -> bool:
        """Whether every step of every tile starts at a multiple of this. For whole steps, none starts before 0."""
        work, blocking = self.work, self.blocking
        if blocking.causal and (
            work.q_len % multiple or blocking.queries % multiple or highest(work.q_len - work.kv_len) > 0
        ):
            return False
        return not (work.lengths or work.scoring.mask) and work.kv_len % multiple == 0

    def _apply_mask_operand(self, scores: Registers, tile: Tile, query: Index, key: Index) -> None:
        writer, work = self.writer, self.work
        queries = [smaller(query + down, work.q_len - 1) for down in (0, 8)]
        head = tile.head % work.heads
        starts = [writer.let("mask_start", mask_offset(work, tile.sequence, head, each, key)) for each in queries]
        for group in writer.unrolled("group", len(scores) // 4):
            valid = [self._starts_align(self.blocking.keys) or key + group * 8 + each >= 0 for each in (0, 1)]
            for row, start in enumerate(starts):
                pair = load_pair(writer.array("mask"), start, group * 8, valid, self._starts_align(2))
                pair = writer.let("mask_pair", pair)
                for each, term in enumerate(unpack(pair, work.dtype) if work.adds_mask else flags(pair)):
                    index = group * 4 + (row * 2 + each)
                    score = scores[index]
                    scores[index] = add_mask(work, score, term) if work.adds_mask else select(term, score, -math.inf)


class _Consumer:
    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.writer, self.blocking, self.work = kernel, kernel.writer, kernel.blocking, kernel.work
        self.types = self.work.dtype, self.work.dtype
        self.states = {name: PipelineState(pipeline) for name, pipeline in kernel.pipelines.items()}
        self.scores = self.writer.registers("scores", self.blocking.keys // 2)
        self.probabilities = self.writer.registers("probabilities", self.blocking.keys // 4, "uint32")
        self.accumulator = self.writer.registers("accumulator", self.blocking.columns // 2)
        self.softmax = HopperSoftmax(self.writer, kernel.scale if kernel.folded else None, bool(self.blocking.lazy))
        self.query_stage = self.writer.variable("query_stage", 0)
        # The head and the row that the accumulator belongs to. At first there is none.
        self.head, self.row = self.writer.variable("out_head", -1), self.writer.variable("out_row", 0)

    def attend(self, tile: Tile) -> None:
        """With overlap=tiles, its last P @ V is left for the first step of the next tile, or for `finish`."""
        writer, chained = self.writer, self.blocking.overlap == "tiles"
        self.query_stage.set(self.states["q"].wait_and_advance())
        for unfinished in writer.cases(both(chained, self.head.value >= 0)):
            normalisers = self._normalisers() if unfinished else None
            self.softmax.restart()
            self._step(tile, 0, with_values=unfinished)
            if normalisers is not None:
                self._store(normalisers)
        self.accumulator.fill(0.0)
        self.head.set(tile.head)
        self.row.set(tile.row + self.kernel.warpgroups.warp * wgmma.WARP_ROWS)
        for step in writer.loop("step", tile.steps, 1):
            self._step(tile, step, with_values=True)
            self.softmax.rescale(self.accumulator)
        if not chained:
            self.finish()

    def finish(self) -> None:
        self._start_pv()
        self._await_pv()
        self._store(self._normalisers())

    def _step(self, tile: Tile, step: Index, with_values: bool) -> None:
        """Q @ K and the softmax for the next keys, and if `with_values`, P @ V for the keys before."""
        overlapped = with_values and self.blocking.overlap != "none"
        keys = self.kernel.step(tile, step)
        with self._ping_pong(with_values):
            if with_values and not overlapped:
                self._start_pv()
                self._await_pv()
            stage = self._start_qk()
            if overlapped:
                self._start_pv()
        self.writer.evaluate(wgmma.wait(int(overlapped), self.scores[:]))
        self.kernel.pipelines["k"].release(stage)
        self.kernel.pipelines["q"].release(self.query_stage.value, when=step == tile.steps - 1)
        self.kernel.mask_scores(self.scores, tile, keys)
        self.softmax.update(self.scores, first=isinstance(step, int) and step == 0)
        if overlapped:
            self._await_pv()
        self.softmax.narrow(self.scores, self.probabilities, self.work.dtype)

    def _normalisers(self) -> Registers:
        return self.softmax.normalisers(guarded=not self.work.scoring.unguarded)

    def _store(self, normalisers: Registers) -> None:
        self.softmax.multiply(self.accumulator, normalisers)
        self.kernel.store.write(self.accumulator, self.head.value, self.row.value, 0)

    @contextmanager
    def _ping_pong(self, wanted: bool) -> Iterator[None]:
        if wanted and self.blocking.turns:
            self.kernel.warpgroups.ping_pong_wait()
        yield
        if wanted and self.blocking.turns:
            self.kernel.warpgroups.ping_pong_arrive()

    def _start_qk(self) -> Index:
        """Start Q @ K for the next keys, and give their stage."""
        stage, tiles = self.states["k"].wait_and_advance(), self.kernel.tiles
        queries, keys = tiles["q"].descriptors(self.query_stage.value), tiles["k"].descriptors(stage)
        self.writer.evaluate(wgmma.fence())
        for feature in range(0, self.work.dim, wgmma.DEPTH):
            left, right = queries(self.kernel.warpgroups.group * wgmma.ROWS, feature), keys(0, feature)
            self.writer.evaluate(wgmma.multiply(self.scores[:], left, right, *self.types, int(feature > 0)))
        self.writer.evaluate(wgmma.commit())
        return stage

    def _start_pv(self) -> None:
        """Start P @ V for the next values."""
        values = self.kernel.tiles["v"].descriptors(self.states["v"].wait(), transposed=True)
        self.writer.evaluate(wgmma.fence([*self.accumulator, *self.probabilities]))
        for key in range(0, self.blocking.keys, wgmma.DEPTH):
            probabilities = self.probabilities.run(key // 4, 4)
            self.writer.evaluate(wgmma.multiply(self.accumulator[:], probabilities, values(key, 0), *self.types, 1))
        self.writer.evaluate(wgmma.commit())

    def _await_pv(self) -> None:
        # This second wait on the barrier passes at once. But it is a branch, and without one ptxas moves the wait below
        # ahead of the softmax that it is meant to follow.
        stage = self.states["v"].wait_and_advance()
        self.writer.evaluate(wgmma.wait(0, self.accumulator[:]))
        self.kernel.pipelines["v"].release(stage)
