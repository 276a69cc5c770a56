"""Goto/BLIS cache blocking of a GEMM: the knobs, and the grid of tasks that they give."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Ranges, WorkloadT
from tilescout.intrinsics.cpu.multiply_add import FMA, MultiplyAdd
from tilescout.ir.builder import Index, ceil_div, round_up, select, smaller
from tilescout.ir.sizes import Extent, Size, highest, lowest, maximum, minimum, possible
from tilescout.schedules.cpu.gemm.register_tile import TileSpace
from tilescout.schedules.cpu.tasks import useful_threads
from tilescout.schedules.cpu.writer import Writer, index

# A thread's packing buffers and partial sums stay under this, whatever the knobs.
_MOST_SCRATCH_BYTES = 32 << 20


def sizes_up_to(total: int, smallest: int, largest: int) -> list[int]:
    """Powers of two and their halfway points, ending with the first that covers `total`."""
    sizes = sorted(size for power in range(24) for size in (2 << power, 3 << power) if smallest <= size <= largest)
    return [size for size in sizes if size < total] + [size for size in sizes if size >= total][:1]


@dataclass(frozen=True)
class CpuGemm:
    """`batches` GEMMs of m rows by n columns. A k step is one instruction's worth of k: `unit.depth` elements."""

    target: Cpu
    batches: Extent
    m: Extent
    n: int
    k_steps: int
    unit: MultiplyAdd = FMA
    # A block of k is a multiple of this many steps.
    k_multiple: int = 1
    # The Bs that A is multiplied by at once.
    products: int = 1

    @cached_property
    def tiles(self) -> TileSpace:
        return TileSpace(self.target, self.m, self.n, self.unit, self.products)

    @property
    def threads(self) -> int:
        # A GEMM with few rows is limited by loading B.
        columns = self.products * self.n
        return useful_threads(self.target.threads, 2 * self.batches * maximum(self.m, 4) * columns * self.k_steps)

    def ranges(self) -> Ranges:
        return self.tiles.ranges() | {
            "m_block": sizes_up_to(self.m, 16, 2048),
            "n_block": sizes_up_to(self.n, 16, 2048),
            "k_block": sizes_up_to(self.k_steps, min(max(64, self.k_multiple), 8192), 8192),
            "order": ["rows", "columns"],
            "unroll": [1, 2, 4],
        }

    def default(self, packs_b: bool) -> Knobs:
        l1_words, l2_words = self.target.l1_bytes // 4, self.target.l2_bytes // 4
        if packs_b:
            # A strip stays in L1 while packed B streams from half of L2. Packing pays for itself over many rows.
            k_block = min(max(self.k_steps, 1), l1_words // 16)
            blocks = {"m_block": 1024, "n_block": min(l2_words // 2 // k_block, 512) // self.products, "order": "rows"}
        else:
            # Prepacked weights stream in a short panel at a time, while A and the partial sums stay in L2.
            k_block = max(self.k_steps if self.k_steps <= 384 else 256, self.k_multiple)
            blocks = {
                "m_block": min(l2_words // 2 // (k_block + 256), 256),
                "n_block": 256 // self.products,
                "order": "columns",
            }
        return self.tiles.default() | blocks | {"k_block": k_block, "unroll": 2}

    def check(self, knobs: Knobs) -> None:
        self.tiles.check(knobs)
        if (
            needed := 4 * (knobs["m_block"] + self.products * knobs["n_block"]) * knobs["k_block"]
        ) > _MOST_SCRATCH_BYTES:
            raise ScheduleError(
                f"These blocks need {needed:,} bytes a thread, and the limit is {_MOST_SCRATCH_BYTES:,}."
            )

    def features(self, knobs: Knobs) -> dict[str, float]:
        grid = GemmGrid(self, knobs)
        width = grid.width * self.products
        rows, columns = grid.block_strips * grid.rows, grid.block_panels * width
        resident, streamed = (grid.rows, columns) if knobs["order"] == "rows" else (width, rows)
        return self.tiles.features(knobs) | {
            "l1_share": 4 * resident * grid.block_steps / self.target.l1_bytes,
            "l2_share": 4 * streamed * grid.block_steps / self.target.l2_bytes,
            "left_reuse": columns,
            "right_reuse": rows,
            "block_steps": grid.block_steps,
            "step_blocks": grid.k_blocks,
            "tasks_per_thread": grid.tasks / self.threads,
        }


class GemmGrid:
    """A GEMM cut into strips of rows and panels of columns, and those into tasks of nearly equal size."""

    def __init__(self, gemm: CpuGemm, knobs: Knobs) -> None:
        self.rows, self.width = knobs["rows"], knobs["vectors"] * gemm.target.lanes
        self.strips, self.panels = ceil_div(gemm.m, self.rows), ceil_div(gemm.n, self.width)
        blocks = max(1, ceil_div(gemm.k_steps, knobs["k_block"]))
        self.block_steps = round_up(ceil_div(gemm.k_steps, blocks), gemm.k_multiple)
        self.k_blocks = ceil_div(gemm.k_steps, self.block_steps) if gemm.k_steps else 1
        down = max(1, min(self.strips, ceil_div(gemm.m, knobs["m_block"])))
        across = max(1, min(self.panels, ceil_div(gemm.n, knobs["n_block"])))

        def makespan(cuts: tuple[int, int]) -> float:
            """The busiest thread's work, where a task also pays to load both operands."""
            rows = ceil_div(self.strips, cuts[0]) * self.rows
            columns = ceil_div(self.panels, cuts[1]) * self.width
            return ceil_div(gemm.batches * math.prod(cuts), gemm.threads) * (rows + 8) * (columns + 8)

        # Blocks are upper limits: cut finer where that evens out the threads.
        finer = [
            (more_down, more_across)
            for more_down in range(down, max(down, min(self.strips, down + gemm.threads - 1)) + 1)
            for more_across in range(across, max(across, min(self.panels, across + gemm.threads - 1)) + 1)
            if more_down * more_across < down * across * 2 + gemm.threads
        ]
        self.down, self.across = min(finer, key=makespan)
        self.block_strips, self.block_panels = ceil_div(self.strips, self.down), ceil_div(self.panels, self.across)
        self.tasks = gemm.batches * self.down * self.across
        self._m = gemm.m

    def strip(self, number: Index) -> tuple[Index, Index]:
        """A strip's first row, and its height."""
        return number * self.rows, smaller(self.rows, self._m - number * self.rows)

    def each_height(self, writer: Writer, number: Index) -> Iterator[int]:
        """A strip's height as a constant, with a branch for each that it may have."""
        return writer.lengths(number, self._m, self.rows)


class RangedGemmGrid(GemmGrid):
    """For sizes at call time. Strips differ in height by one row at most, so that none is too thin to be fast."""

    def __init__(self, gemm: CpuGemm, knobs: Knobs) -> None:
        batches = lowest(gemm.batches)
        super().__init__(replace(gemm, batches=batches, m=highest(gemm.m)), knobs)
        fewest = GemmGrid(replace(gemm, batches=batches, m=lowest(gemm.m)), knobs)
        self.across = max(self.across, fewest.across)
        self.block_panels, self.strips = ceil_div(self.panels, self.across), ceil_div(gemm.m, self.rows)
        # Where the columns alone do not give every thread as much, the rows are cut to make up for it.
        columns = batches * self.across
        multiple = gemm.threads // math.gcd(gemm.threads, columns) if columns < 8 * gemm.threads else 1
        self.down = minimum(round_up(ceil_div(self.strips, self.block_strips), multiple), self.strips)
        self.tasks = gemm.batches * self.down * self.across
        self._height, self._taller = gemm.m // self.strips, gemm.m % self.strips
        self.heights = sorted({*possible(self._height), *possible(ceil_div(gemm.m, self.strips))}, reverse=True)

    def strip(self, number: Index) -> tuple[Index, Index]:
        first = number * self._height + smaller(number, self._taller)
        return first, select(number < self._taller, index(self._height + 1), index(self._height))

    def each_height(self, writer: Writer, number: Index) -> Iterator[int]:
        return writer.switch(self.strip(number)[1], self.heights)


def grid_of(gemm: CpuGemm, knobs: Knobs) -> GemmGrid:
    return (RangedGemmGrid if isinstance(gemm.m * gemm.batches, Size) else GemmGrid)(gemm, knobs)


class GemmFamily(Family[WorkloadT, Cpu]):
    """A family whose knobs are those of one GEMM. The default suits a B that is packed ahead of time."""

    target = "cpu"
    takes_ranges = True

    @abstractmethod
    def gemm(self, work: WorkloadT, target: Cpu) -> CpuGemm: ...

    def knobs(self, work: WorkloadT, target: Cpu) -> Ranges:
        return self.gemm(work, target).ranges()

    def default(self, work: WorkloadT, target: Cpu) -> Knobs:
        return self.gemm(work, target).default(packs_b=False)

    def check(self, work: WorkloadT, target: Cpu, knobs: Knobs) -> None:
        self.gemm(work, target).check(knobs)

    def features(self, work: WorkloadT, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return self.gemm(work, target).features(knobs)

    def priority(self, work: WorkloadT, target: Cpu) -> float:
        return 1
