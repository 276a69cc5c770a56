"""What the tiled matmul and convolution families share: a block's place in the product, and where its sums go."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx import Expression
from tilescout.ops.contraction import Contraction
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.schedules.cuda.epilogue import store_results, write_reduction
from tilescout.schedules.cuda.product import Product, Side
from tilescout.schedules.cuda.resources import Footprint
from tilescout.schedules.cuda.vectors import aligned_run, store_run
from tilescout.schedules.cuda.writer import Call, KernelWriter, both, coordinates, smaller
from tilescout.schedules.writer import Index, ceil_div
from tilescout.space import Family, Knobs, Program, Ranges
from tilescout.targets.cuda import Cuda

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
# A split that is shorter than this many steps spends its time filling the pipeline.
_FEWEST_STEPS = 4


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
        if split > 1 and (self.steps < _FEWEST_STEPS or self.blocks > 8 * target.multiprocessors):
            raise ScheduleError(f"split={split} leaves too few terms to a block, or there are blocks enough already.")
        if split * self.product.work.output.size > MOST_ELEMENTS:
            raise ScheduleError(f"split={split} makes too many partial sums.")


class Block:
    """The code of one block: its corner, its factors' chunks, and the stores of its sums."""

    def __init__(self, writer: KernelWriter, tiling: Tiling, sides: tuple[Side, Side], partial: str | None) -> None:
        self.writer, self.tiling, self.sides, self._partial = writer, tiling, sides, partial
        self.product, knobs = tiling.product, tiling.knobs
        down, across = tiling.counts
        self._batch, self._split, tile = coordinates(
            writer, writer.block[0], self.product.sizes[0], knobs["split"], down * across
        )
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


class Tiled(Family[Contraction, Cuda]):
    """A subclass gives the knobs and the code of one block."""

    target = "cuda"
    algo: ClassVar[str | None] = "direct"
    # Whether its arithmetic takes 32-bit factors.
    widened: ClassVar[bool]

    @abstractmethod
    def tile_knobs(self, product: Product, target: Cuda) -> Ranges: ...

    @abstractmethod
    def starting_points(self, product: Product) -> list[Knobs]:
        """Good tiles, from the largest down."""

    @abstractmethod
    def footprint(self, product: Product, knobs: Knobs) -> Footprint:
        """Raises ScheduleError for a tile that its threads cannot share out."""

    @abstractmethod
    def write_block(self, block: Block) -> None: ...

    def product(self, work: Contraction) -> Product:
        return Product(work, self.widened, self.algo == "im2col")

    def knobs(self, work: Contraction, target: Cuda) -> Ranges:
        product = self.product(work)
        product.require_indexable()
        splits = [each for each in _SPLITS if each == 1 or each * _FEWEST_STEPS * 8 <= product.sizes[3]]
        groups = [1, 4, 8, 16] if min(product.sizes[1:3]) > 1024 else [1]
        return self.tile_knobs(product, target) | {"split": splits, "group": groups}

    def default(self, work: Contraction, target: Cuda) -> Knobs:
        """The largest tile that is mostly full and leaves few multiprocessors idle, or else the smallest, split."""
        product = self.product(work)
        ranges = self.tile_knobs(product, target)
        points = [
            point | {"split": 1, "group": 8}
            for point in self.starting_points(product)
            if all(value in ranges[name] for name, value in point.items())
            and self.footprint(product, point).resident(target)
        ]
        for knobs in points:
            tiling = Tiling(product, knobs)
            if tiling.blocks >= 0.9 * target.multiprocessors and self.features(work, target, knobs)["tile_use"] > 0.7:
                return knobs
        most = min(2 * target.multiprocessors // max(1, tiling.blocks), tiling.steps // (2 * _FEWEST_STEPS))
        return knobs | {"split": max(each for each in _SPLITS if each <= max(1, most))}

    def check(self, work: Contraction, target: Cuda, knobs: Knobs) -> None:
        product = self.product(work)
        self.footprint(product, knobs).check(target)
        Tiling(product, knobs).check(target)

    def features(self, work: Contraction, target: Cuda, knobs: Knobs) -> dict[str, float]:
        product = self.product(work)
        tiling, area = Tiling(product, knobs), knobs["rows"] * knobs["columns"]
        return self.footprint(product, knobs).features(target, tiling.blocks) | {
            "tile_use": product.sizes[1] * product.sizes[2] / max(1, math.prod(tiling.counts) * area),
            "reuse": area / (knobs["rows"] + knobs["columns"]),
            "steps": tiling.steps,
        }

    def schedule(self, work: Contraction, target: Cuda, knobs: Knobs) -> Program:
        call, product = Call(work), self.product(work)
        if work.output.size:
            tiling, split, sides = Tiling(product, knobs), knobs["split"], product.sides(call)
            partial = call.workspace("partial", split * work.output.size, work.sum_dtype) if split > 1 else None
            footprint = self.footprint(product, knobs)
            writer = call.kernel(self.name, tiling.blocks, footprint.threads, footprint.launch_bound(target))
            self.write_block(Block(writer, tiling, sides, partial))
            if partial:
                write_reduction(call, work, partial, split, overlaps=target.capability >= 90)
        return call.program()


def variants(base: type[Tiled]) -> list[type[Any]]:
    """The family for each operator: implicit GEMM under its own name, and explicit im2col beside it."""

    class Explicit(base):  # type: ignore[valid-type,misc]
        name = f"im2col_{base.name}"
        op = "conv2d"
        algo = "im2col"

        def priority(self, work: Any, target: Cuda) -> float:
            # With very few channels, padding each tap to a chunk wastes more than the column matrix costs.
            sparse = 2 * work.group_ic <= self.product(work).chunk
            return super().priority(work, target) + (0.1 if sparse else -0.5)

    implicit = [type(base.__name__, (base,), {"op": op}) for op in ("matmul", "conv2d", "conv2d_transpose")]
    for family in (*implicit, Explicit):
        family.__module__, family.__doc__ = base.__module__, base.__doc__
    return [*implicit, Explicit]
