"""Codes stream past once, and are decoded in registers as mma's A operand, so that few rows waste little.

A code less its zero point is exact in 16 bits. The scale multiplies each group's float32 sums, so no weight is rounded.
"""

import itertools
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.intrinsics.ptx import mma, nibbles, transfers
from tilescout.intrinsics.ptx.arithmetic import unpack
from tilescout.ir.builder import Index, Registers, both, ceil_div, round_up
from tilescout.ir.vectors import PrimExpr, constant
from tilescout.schedules.cuda.common.coded_weights import RUN, STEP, TILE_COLUMNS, WORDS, PackedWeights
from tilescout.schedules.cuda.common.epilogue import store_results, write_reduction
from tilescout.schedules.cuda.common.relayout import dense, relayout
from tilescout.schedules.cuda.common.shared_tile import SharedTile
from tilescout.schedules.cuda.common.vectors import aligned_run, store_run
from tilescout.schedules.cuda.common.writer import Call, divide
from tilescout.schedules.cuda.sm80.coded.config import StreamConfig


def write_stream(call: Call, config: StreamConfig, target: Cuda) -> None:
    work = config.work
    partial = call.workspace("partial", config.split * work.output.size) if config.split > 1 else None
    block = _Block(call, config, target)
    block.mainloop()
    block.store(partial)
    if partial:
        write_reduction(call, work, partial, config.split, overlaps=target.capability >= 90)


class _Block:
    def __init__(self, call: Call, config: StreamConfig, target: Cuda) -> None:
        self.config, self.work, self.packed = config, config.work, PackedWeights(call, config.coded)
        m, k, footprint = self.work.m, self.work.k, config.footprint
        self.a_pitch = round_up(k, RUN)
        self.a = "a" if k == self.a_pitch else relayout(call, dense("a", m, k), (1, m, k), self.a_pitch).memory
        self.writer = writer = call.kernel("stream", config.blocks, footprint.threads, footprint.launch_bound(target))
        self.tiles = {name: SharedTile(writer, config.stages, *shape) for name, shape in config.tiles.items()}
        writer.shared(max(0, config.sums_bytes - writer.shared_bytes))
        # Blocks that share their weights are neighbours, so they run together.
        rest, down = divide(writer.block[0], ceil_div(m, config.rows))
        self.split, across = writer.unflatten(rest, config.split, config.across)
        self.row, self.column = writer.let("row", down * config.rows), writer.let("column", across * config.columns)
        warps = config.k_warps, config.column_warps
        self.k_warp, self.column_warp, self.pair, self.quarter = writer.unflatten(writer.thread, *warps, 8, 4)
        self.down, self.across = config.rows // mma.COLUMNS, config.warp_columns // TILE_COLUMNS
        self.sums = writer.registers("sums", 4 * self.down * self.across, fill=0)
        self.held = writer.registers("held", config.held_words, "uint32", fill=0) if config.held_words else None

    def mainloop(self) -> None:
        """It is unrolled by the stages, so that each may have registers of its own."""
        writer, config, stages = self.writer, self.config, self.config.stages
        for k_tile in writer.unrolled("k_tile", stages - 1):
            self._start_copies(k_tile, k_tile)
        for lap in writer.loop("lap", ceil_div(config.k_tiles, stages)):
            for stage in writer.unrolled("stage", stages):
                k_tile = writer.let("k_tile", lap * stages + stage)
                with writer.when(config.k_tiles % stages == 0 or k_tile < config.k_tiles):
                    writer.evaluate(transfers.wait_for_copies(stages - 2))
                    writer.synchronise()
                    self._start_copies(writer.let("ahead", k_tile + stages - 1), (stage + stages - 1) % stages)
                    for step in writer.unrolled("step", config.steps):
                        self._multiply(stage, step)

    def store(self, partial: str | None) -> None:
        """The warps that shared k add their sums up through shared memory, in a fixed order."""
        writer, config, work = self.writer, self.config, self.work

        def address(k_warp: Index, row: Index, column: Index) -> PrimExpr:
            return self.tiles["a"].start + 4 * ((k_warp * config.rows + row) * config.sums_pitch + column)

        writer.synchronise()
        for fragment in writer.unrolled("fragment", 2 * self.down * self.across):
            across, down, second = fragment // 2 // self.down, fragment // 2 % self.down, fragment % 2
            row = down * mma.COLUMNS + self.quarter + 4 * second
            column = self._tile(across) * TILE_COLUMNS + 2 * self.pair
            pair = [self.sums[fragment // 2 * 4 + second + each] for each in (0, 2)]
            writer.evaluate(transfers.store("shared", address(self.k_warp, row, column), pair))
        writer.synchronise()
        run = aligned_run(4, work.n)
        for item in writer.loop("item", config.rows * config.columns // run, writer.thread, writer.threads):
            down, across = writer.unflatten(item, config.rows, config.columns // run)
            row, column = writer.let("row", self.row + down), writer.let("column", self.column + across * run)
            with writer.when(both(row < work.m, column < work.n)):
                total, part = writer.registers("total", run, fill=0), writer.registers("part", run)
                for k_warp in range(config.k_warps):
                    writer.evaluate(transfers.load("shared", part[:], address(k_warp, down, across * run)))
                    for each in range(run):
                        total[each] += part[each]
                offset = writer.let("offset", row * work.n + column)
                if partial:
                    store_run(writer, writer.array(partial), self.split * work.output.size + offset, total[:])
                else:
                    store_results(writer, work, total[:], offset, column)

    def _tile(self, across: Index) -> Index:
        return self.column_warp * self.across + across

    def _start_copies(self, k_tile: Index, stage: Index) -> None:
        writer, config, packed, coded = self.writer, self.config, self.packed, self.config.coded
        ragged_k = config.split * config.k_tiles * config.depth > coded.k
        ragged_n = config.across * config.columns > packed.pitch
        k, tile = (self.split * config.k_tiles + k_tile) * config.depth, divide(self.column, TILE_COLUMNS)[0]

        def codes(step: Index, chunk: Index) -> tuple[PrimExpr, Any]:
            step = divide(k, STEP)[0] + step
            inside = not ragged_n or chunk < (packed.tiles - tile) * (packed.planes * WARP)
            address = writer.array(packed.codes).address(packed.chunk(step, tile, chunk) * WORDS)
            return address, both(not ragged_k or step < packed.steps, inside)

        def activations(row: Index, chunk: Index) -> tuple[PrimExpr, Any]:
            address = writer.array(self.a).address((self.row + row) * self.a_pitch + k + chunk * RUN)
            return address, both(self.row + row < self.work.m, not ragged_k or k + chunk * RUN < coded.k)

        def by_group(name: str, memory: str) -> None:
            array = writer.array(memory)

            def source(group: Index, chunk: Index) -> tuple[PrimExpr, Any]:
                group = group + (divide(k, coded.group)[0] if coded.groups > 1 else 0)
                column = self.column + chunk * (transfers.CHUNK // array.itemsize)
                valid = both(not ragged_k or group < coded.groups, not ragged_n or column < packed.pitch)
                return array.address(group * packed.pitch + column), valid

            self.tiles[name].fill(stage, source)

        with writer.when(k_tile < config.k_tiles):
            if self.held:
                self._hold(stage, codes)
            else:
                self.tiles["codes"].fill(stage, codes)
            self.tiles["a"].fill(stage, activations)
            by_group("scales", packed.scales)
            if packed.zeros:
                by_group("zeros", packed.zeros)
        writer.evaluate(transfers.commit_copies())

    def _hold(self, stage: Index, source: Callable[[Index, Index], tuple[PrimExpr, Any]]) -> None:
        """These loads are marked as read once, so they displace less from L2. cp.async has no such mark that works."""
        writer, config = self.writer, self.config
        for own_step in writer.unrolled("step", config.steps):
            for across in writer.unrolled("across", self.across):
                for plane in range(self.packed.planes):
                    address, valid = source(self.k_warp * config.steps + own_step, self._chunk(across, plane))
                    with writer.when(valid):
                        words = self._held(stage, own_step, across, plane)
                        writer.evaluate(transfers.load("global.nc.L1::no_allocate", words, address))

    def _held(self, stage: Index, own_step: Index, across: Index, plane: int) -> list[PrimExpr]:
        assert self.held
        chunk = ((stage * self.config.steps + own_step) * self.across + across) * self.packed.planes + plane
        return self.held.run(chunk * WORDS, WORDS)

    def _chunk(self, across: Index, plane: int) -> Index:
        """This lane's codes, among the block's for one step."""
        return (self._tile(across) * self.packed.planes + plane) * WARP + self.pair * 4 + self.quarter

    def _codes(self, stage: Index, own_step: Index, across: Index, plane: int) -> list[PrimExpr]:
        if self.held:
            return self._held(stage, own_step, across, plane)
        words, step = self.writer.registers("words", WORDS, "uint32")[:], self.k_warp * self.config.steps + own_step
        self._load("codes", stage, step, self._chunk(across, plane), words)
        return words

    def _multiply(self, stage: Index, own_step: Index) -> None:
        """One step of k, for all of this warp's tiles."""
        writer = self.writer
        step = writer.let("step", self.k_warp * self.config.steps + own_step)
        # A quarter of a warp loads two rows at once, and rows 4 apart lie in different banks.
        row = writer.let("row", self.pair // 2 + self.pair % 2 * 4)
        a = writer.registers("a_fragments", 2 * WORDS * self.down, "uint32")
        for chunk in writer.unrolled("chunk", 2 * self.down):
            place = chunk // 2 * mma.COLUMNS + row, step * (STEP // RUN) + chunk % 2 * 4 + self.quarter
            self._load("a", stage, *place, a.run(WORDS * chunk, WORDS))
        for across in writer.unrolled("across", self.across):
            tile = writer.let("tile", self._tile(across))
            planes = [self._codes(stage, own_step, across, plane) for plane in range(self.packed.planes)]
            # The mmas that share a scale.
            for blocks in [range(4)] if self.config.group >= STEP else [range(2), range(2, 4)]:
                group = writer.let("group", divide(step * STEP + blocks[0] * (STEP // 4), self.config.group)[0])
                products = self._products(planes, a, blocks, self._zeros(stage, group, tile))
                word = self._word("scales", stage, group, tile * (TILE_COLUMNS // 2) + self.pair)
                self._accumulate(across, products, [writer.let("scale", x) for x in unpack(word, self.work.dtype)])

    def _products(
        self, planes: list[list[PrimExpr]], a: Registers, blocks: range, zeros: list[list[PrimExpr]]
    ) -> Registers:
        writer, dtype = self.writer, self.work.dtype
        products = writer.registers("products", 4 * self.down, fill=0)
        for block in blocks:
            half, second = divmod(block, 2)
            weights = [
                self._decode([words[2 * half + column] for words in planes], 2 * second + pair, zeros[column])
                for pair, column in itertools.product((0, 1), repeat=2)
            ]
            for down in writer.unrolled("down", self.down):
                b = a.run(2 * WORDS * down + 2 * block, 2)
                writer.evaluate(mma.multiply(products.run(4 * down, 4), weights, b, dtype, dtype))
        return products

    def _accumulate(self, across: Index, products: Registers, scales: list[PrimExpr]) -> None:
        for down in self.writer.unrolled("down", self.down):
            for each in range(4):
                self.sums[4 * (across * self.down + down) + each] += products[4 * down + each] * scales[each // 2]

    def _zeros(self, stage: Index, group: Index, tile: Index) -> list[list[PrimExpr]]:
        """For this lane's two columns and each plane, the pair that takes a code's offset and zero point off."""
        writer, form = self.writer, self.config.coded.format
        zeros = [constant(form.zero_point - form.lowest, "uint32")] * 2
        if self.packed.zeros:
            word = self._word("zeros", stage, group, tile * (TILE_COLUMNS // 4) + self.pair // 2)
            shifted = writer.let("zeros", word >> tirx.Cast("uint32", self.pair % 2 * 16))
            # Flipping the top bit of a signed byte counts it from 0 up.
            zeros = [(shifted >> shift & 255) ^ -form.lowest for shift in (0, 8)]

        def pair(zero: PrimExpr, plane: int) -> PrimExpr:
            return writer.let("zero", nibbles.offset_pair((zero >> 4 * plane) * 0x10001, self.work.dtype, negated=True))

        return [[pair(zero, plane) for plane in range(self.packed.planes)] for zero in zeros]

    def _decode(self, planes: list[PrimExpr], pair: int, zeros: list[PrimExpr]) -> PrimExpr:
        """Two neighbours along k, less their zero point."""
        dtype = self.work.dtype
        low, *high = (
            nibbles.multiply_add(nibbles.offset_pair(word >> 4 * pair, dtype), 1, zero, dtype)
            for word, zero in zip(planes, zeros, strict=True)
        )
        return self.writer.let("weights", nibbles.multiply_add(high[0], 16, low, dtype) if high else low)

    def _load(self, name: str, stage: Index, row: Index, chunk: Index, words: list[PrimExpr]) -> None:
        self.writer.evaluate(transfers.load("shared", words, self.tiles[name].address(stage, row, chunk)))

    def _word(self, name: str, stage: Index, row: Index, number: Index) -> PrimExpr:
        word, (chunk, within) = self.writer.registers("word", 1, "uint32"), divide(number, WORDS)
        address = self.tiles[name].address(stage, row, chunk) + 4 * within
        self.writer.evaluate(transfers.load("shared", word[:], address))
        return word.value
