"""A block's place in a tiled product, and where its sums go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx import Expression
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.epilogue import store_results
from tilescout.schedules.cuda.product import Product, Side
from tilescout.schedules.cuda.vectors import aligned_run, store_run
from tilescout.schedules.cuda.writer import KernelWriter, both, coordinates, smaller
from tilescout.schedules.writer import Index, ceil_div
from tilescout.space import Knobs
from tilescout.targets.cuda import Cuda

# A split that is shorter than this many steps spends its time filling the pipeline.
FEWEST_STEPS = 4


def sizes_for(length: int, sizes: Sequence[int]) -> list[int]:
    """The tile sizes up to the first that covers `length`, and at least two."""
    return [size for place, size in enumerate(sizes) if place < 2 or sizes[place - 1] < length]


@dataclass(frozen=True)
class Tiling:
    """The knobs `rows`, `columns` and `depth` are a block's tile. `split` blocks share the terms of each."""

    product: Product
    knobs: Knobs

    @property
    def counts(self) -> tuple[int, int]:
        _, rows, columns, _ = self.product.sizes
        return ceil_div(rows, self.knobs["rows"]), ceil_div(columns, self.knobs["columns"])

    @property
    def blocks(self) -> int:
        return self.product.sizes[0] * math.prod(self.counts) * self.knobs["split"]

    @property
    def steps(self) -> int:
        """How many tiles' worth of terms one block adds."""
        return ceil_div(self.product.sizes[3], self.knobs["depth"] * self.knobs["split"])

    def check(self, target: Cuda) -> None:
        split = self.knobs["split"]
        if split > 1 and (self.steps < FEWEST_STEPS or self.blocks > 8 * target.multiprocessors):
            raise ScheduleError(f"split={split} leaves too few terms to a block, or there are blocks enough already.")
        if split * self.product.work.output.size > MOST_ELEMENTS:
            raise ScheduleError(f"split={split} makes too many partial sums.")


class Block:
    """The code of one block: its corner, its factors' chunks, and the stores of its sums."""

    def __init__(self, writer: KernelWriter, tiling: Tiling, sides: tuple[Side, Side], partial: str | None) -> None:
        self.writer, self.tiling, self.sides, self._partial = writer, tiling, sides, partial
        self.product, knobs = tiling.product, tiling.knobs
        down, across = tiling.counts
        sizes = self.product.sizes[0], knobs["split"], down * across
        if self.product.work.op == "matmul":
            self._batch, self._split, tile = coordinates(writer, writer.block[0], *sizes)
        else:
            # A convolution's groups share cache lines, so they run side by side.
            tile, self._split, self._batch = coordinates(writer, writer.block[0], *sizes[::-1])
        # Blocks that run together cover `group` rows of tiles and not one, so they share more of both factors in L2.
        group = min(knobs["group"], down)
        band, within = coordinates(writer, tile, ceil_div(down, group), group * across)
        height = group if down % group == 0 else writer.let("height", smaller(group, down - band * group))
        self.corner = (
            writer.let("first_row", (band * group + within % height) * knobs["rows"]),
            writer.let("first_column", within // height * knobs["columns"]),
        )

    def chunk(self, factor: int, row: Index, step: Index, term: Index) -> tuple[Expression, Any]:
        """The address of the chunk at a row and a term of one step's tile, and whether it holds anything."""
        side, knobs, writer = self.sides[factor], self.tiling.knobs, self.writer
        rows, terms = self.product.sizes[1 + factor], self.product.sizes[3]
        row = self.corner[factor] + row
        if rows % knobs[("rows", "columns")[factor]]:
            # Rows past the end repeat the last: their sums are never stored.
            row = smaller(row, rows - (1 if side.along_terms else self.product.chunk))
        term = writer.let("term", (self._split * self.tiling.steps + step) * knobs["depth"] + term)
        place, valid = side.locate(writer, self._batch, writer.let("row", row), term)
        whole = self.tiling.steps * knobs["depth"] * knobs["split"] == terms
        return writer.array(side.memory).address(place), writer.let("valid", both(valid, whole or term < terms))

    def store(self, row: Index, column: Index, sums: Sequence[Expression]) -> None:
        """Neighbouring sums of a row of the tile. `column` is a multiple of their count."""
        writer, work, knobs = self.writer, self.product.work, self.tiling.knobs
        _, rows, columns, _ = self.product.sizes
        run = aligned_run(len(sums), columns) if self.product.dense_output else 1
        row = writer.let("row", self.corner[0] + row)
        for first in range(0, len(sums), run):
            start = writer.let("column", self.corner[1] + column + first)
            inside = both(rows % knobs["rows"] == 0 or row < rows, columns % knobs["columns"] == 0 or start < columns)
            for _ in writer.when(inside):
                place, channel = (writer.let("place", each) for each in self.product.output(self._batch, row, start))
                if self._partial:
                    place = self._split * work.output.size + place
                    store_run(writer, writer.array(self._partial), place, sums[first : first + run])
                else:
                    store_results(writer, work, sums[first : first + run], place, channel)
