"""A product on the wgmma pipeline: matmul and convolution differ only in where its operands come from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilescout.intrinsics import cluster, ptx_memory, wgmma
from tilescout.intrinsics.ptx import Expression
from tilescout.intrinsics.ptx_math import unpack, widen
from tilescout.schedules.cuda.epilogue import finish
from tilescout.schedules.cuda.hopper_blocking import Blocking
from tilescout.schedules.cuda.hopper_pairs import load_pair, prefetch
from tilescout.schedules.cuda.hopper_pipeline import WARPS, Cursor, Ring, Source, Team, Tiles
from tilescout.schedules.cuda.hopper_relayout import COPY
from tilescout.schedules.cuda.hopper_store import Result, Store
from tilescout.schedules.cuda.writer import Call, Registers, both, coordinates, divide, select
from tilescout.schedules.writer import Index, ceil_div
from tilescout.targets.cuda import WARP


class Corner(NamedTuple):
    batch: Index
    row: Index
    column: Index


class ProductKernel:
    def __init__(self, call: Call, blocking: Blocking, left: Source, right: Source, result: Result) -> None:
        self.work, self.blocking, self.result = blocking.product.work, blocking, result
        blocks = blocking.clusters * blocking.cluster
        # After a launch that copies an operand, this one sets itself up while that one ends.
        self.overlaps = any(name.endswith(COPY) for name in call.memories)
        self.writer = call.kernel("wgmma", blocks, blocking.threads, blocking.resident, blocking.cluster, self.overlaps)
        self.team = team = Team(self.writer, blocking.consumers, blocking.cluster)
        down, across = blocking.pair
        self.left = Tiles(team, left, blocking.stages, blocking.fetched_rows, blocking.depth, sharers=across)
        self.right = Tiles(team, right, blocking.stages, *self._in_b(blocking.depth, blocking.columns), sharers=down)
        self.store = Store(team, result, blocking.columns, blocking.buffers)
        self.ring = Ring(team, blocking.stages, blocking.stage_bytes, blocking.readers, down * across)
        # This block's share of k.
        part = team.rank if blocking.splits > 1 else 0
        self.first_step, self.stop_step = (
            self.writer.let("share", (part + end) * blocking.steps // blocking.splits) for end in (0, 1)
        )
        self.first_patch = self.writer.block[0] // blocking.cluster

    def write(self) -> None:
        self.team.run(self._produce, self._consume, (self.blocking.cluster > 1) + (self.blocking.splits > 1))

    def _in_b(self, term: Index, column: Index) -> tuple[Index, Index]:
        """As a row and a column of b as it is stored."""
        return (term, column) if self.blocking.product.row_major_b else (column, term)

    def _patches(self, first: Index, stride: int) -> Iterator[Index]:
        if self.blocking.clusters == self.blocking.patches:
            yield self.writer.let("patch", first)
        else:
            yield from self.writer.loop("patch", self.blocking.patches, first, stride * self.blocking.clusters)

    def _corner(self, patch: Index) -> Corner:
        blocking, let = self.blocking, self.writer.let
        (down, across), band = blocking.grid, min(self.blocking.band, self.blocking.grid[0])
        batch, patch = coordinates(self.writer, patch, blocking.product.batches, down * across)
        number, within = coordinates(self.writer, patch, ceil_div(down, band), band * across)
        column, row = divide(within, band)
        if down % band:
            last = number == down // band
            column, row = (select(last, *each) for each in zip(divide(within, down % band), (column, row), strict=True))
        row += number * band
        # Every other band runs backwards, and so starts on the columns of b that are still in L2.
        column = select(number % 2 == 1, across - 1 - column, column)
        row = row * 2 + self.team.rank if blocking.multicast == "b" else row
        column = column * 2 + self.team.rank if blocking.multicast == "a" else column
        return Corner(
            let("batch", batch), let("row", row * blocking.tile_rows), let("column", column * blocking.columns)
        )

    def _produce(self) -> None:
        cursor, blocking = Cursor(self.ring), self.blocking
        if self.overlaps:
            self.writer.evaluate(ptx_memory.wait_for_last_launch())
        for patch in self._patches(self.first_patch, 1):
            batch, row, column = self._corner(patch)
            for step in self.writer.loop("step", self.stop_step, self.first_step):
                term = step * blocking.depth
                for stage in cursor.filling():
                    self.left.fetch(stage, batch, row, term)
                    self.right.fetch(stage, batch, *self._in_b(term, column))

    def _consume(self) -> None:
        writer, team, blocking = self.writer, self.team, self.blocking
        cursor, turns = Cursor(self.ring), blocking.schedule == "turns"
        slabs = [writer.registers("sums", blocking.columns // 2) for _ in range(blocking.rows // wgmma.ROWS)]
        first_row = 0 if blocking.readers == 1 else team.group * blocking.rows
        first_patch = self.first_patch + team.group * blocking.clusters if turns else self.first_patch
        for _ in writer.loop("earlier", team.group if turns else 0):
            cursor.skip(blocking.steps)
        # This warp's first row in the tile, for each slab.
        tops = [first_row + (team.warp % WARPS) * wgmma.WARP_ROWS + slab * wgmma.ROWS for slab in range(len(slabs))]
        for patch in self._patches(first_patch, blocking.consumers if turns else 1):
            corner = self._corner(patch)
            corners = [corner._replace(row=writer.let("top", corner.row + top)) for top in tops]
            bias = self._load_bias(corner.column) if self.work.bias else None
            if self.work.residual and not self.result.scattered:
                for each in corners:
                    self._prefetch_residual(each)
            for _ in writer.when(both(turns, patch >= blocking.clusters)):
                team.await_turn()
            last_stage = self._multiply(cursor, slabs, first_row)
            if turns:
                for _ in writer.when(patch + blocking.clusters < blocking.patches):
                    team.pass_turn()
                cursor.skip((blocking.consumers - 1) * blocking.steps)
            writer.evaluate(wgmma.wait(0, [each for sums in slabs for each in sums]))
            self.ring.release(last_stage)
            for _ in self._gather_splits(slabs, tops, corner.row):
                for sums, each in zip(slabs, corners, strict=True):
                    self._finish(sums, bias, each)
        if blocking.cluster > 1:
            # The others may still signal this block's barriers, or read its sums.
            team.meet_cluster()
        self.store.drain()

    def _multiply(self, cursor: Cursor, slabs: list[Registers], first_row: Index) -> Index:
        """Leaves the last stage's products running, and gives that stage."""
        writer, blocking, transposed = self.writer, self.blocking, self.blocking.product.row_major_b
        previous = writer.variable("previous", 0)
        for step in writer.loop("step", self.stop_step, self.first_step):
            stage = cursor.take()
            left, right = self.left.operand(stage), self.right.operand(stage, transposed)
            writer.evaluate(wgmma.begin())
            for term in range(0, blocking.depth, wgmma.DEPTH):
                terms, add = right(*self._in_b(term, 0)), 1 if term else step - self.first_step
                for slab, sums in enumerate(slabs):
                    rows = left(first_row + slab * wgmma.ROWS, term)
                    writer.evaluate(wgmma.multiply(sums[:], rows, terms, self.work.dtype, add))
            writer.evaluate(wgmma.commit())
            # The tensor cores always have this stage's products queued while the one before is handed back.
            writer.evaluate(wgmma.wait(1))
            self.ring.release(previous.value, when=step > self.first_step)
            previous.set(stage)
        return previous.value

    def _gather_splits(self, slabs: list[Registers], tops: list[Index], row: Index) -> Iterator[None]:
        """Runs the body in the warps that end up with whole sums. Each block of the cluster has some of them."""
        writer, team, splits = self.writer, self.team, self.blocking.splits
        if splits == 1:
            yield
            return

        def quads() -> Iterator[tuple[Registers, Index, Any]]:
            for sums, top in zip(slabs, tops, strict=True):
                for _ in writer.when(row + top < self.result.rows):
                    for quad in writer.unrolled("quad", len(sums) // 4):
                        place = top * self.blocking.columns + (quad * WARP + team.lane) * 4
                        yield sums, quad * 4, self.left.address + place * 4

        owner = writer.let("owner", team.warp % splits)
        # The sums go where the stages were, once nobody reads those.
        team.meet_consumers()
        for _ in writer.when(owner != team.rank):
            for sums, first, address in quads():
                writer.evaluate(ptx_memory.store("shared", address, sums.run(first, 4)))
        team.meet_cluster(publishing=True)
        for _ in writer.when(owner == team.rank):
            for other in writer.loop("other", splits, 1):
                for sums, first, address in quads():
                    theirs = writer.registers("theirs", 4)
                    remote = cluster.address_in((owner + other) % splits, address)
                    writer.evaluate(ptx_memory.load("shared::cluster", theirs[:], remote))
                    for each in range(4):
                        sums[first + each] += theirs[each]
            yield

    def _load_bias(self, column: Index) -> Registers:
        """This lane's pairs of it, asked for before the products so that they arrive in time."""
        writer, columns = self.writer, self.result.columns
        pairs = writer.registers("bias_pairs", self.blocking.columns // 8, "uint32")
        start = writer.let("start", column + wgmma.position(self.team.lane, 0)[1])
        for pair in writer.unrolled("pair", len(pairs)):
            valid = [start + pair * 8 + each < columns for each in (0, 1)]
            pairs[pair] = load_pair(writer.array("bias"), start, pair * 8, valid, columns % 2 == 0)
        return pairs

    def _prefetch_residual(self, corner: Corner) -> None:
        """Two lanes share each of the warp's rows."""
        writer, residual, lane = self.writer, self.writer.array("residual"), self.team.lane
        line = wgmma.ROW_BYTES // residual.itemsize
        for across in range(0, self.blocking.columns, 2 * line):
            row, column = corner.row + (lane & 15), corner.column + across + (lane >> 4) * line
            for _ in writer.when(self.result.holds(row, column)):
                writer.evaluate(prefetch(residual, self.result.place(corner.batch, row, column)))

    def _load_residual(self, corner: Corner, pair: Index) -> list[Expression]:
        result, residual = self.result, self.writer.array("residual")
        down, across = wgmma.position(self.team.lane, pair * 2)
        row, column = corner.row + down, corner.column + across
        valid = [result.holds(row, column + each) for each in (0, 1)]
        if result.scattered or result.dtype == "float32":
            stored = [residual.load(result.place(corner.batch, row, column + each), valid[each]) for each in (0, 1)]
            return [widen(each, result.dtype) for each in stored]
        start = result.place(corner.batch, row, corner.column + wgmma.position(self.team.lane, 0)[1])
        word = self.writer.let("residuals", load_pair(residual, start, pair // 2 * 8, valid, result.columns % 2 == 0))
        return unpack(word, result.dtype)

    def _finish(self, sums: Registers, bias: Registers | None, corner: Corner) -> None:
        writer, work = self.writer, self.work
        for pair in writer.unrolled("pair", len(sums) // 2 if work.bias or work.residual or work.act != "none" else 0):
            biases = [None, None] if bias is None else unpack(bias[pair // 2], work.dtype)
            residuals = self._load_residual(corner, pair) if work.residual else [None, None]
            for each in (0, 1):
                sums[pair * 2 + each] = finish(writer, work, sums[pair * 2 + each], biases[each], None, residuals[each])
        self.store.write(sums, *corner)
