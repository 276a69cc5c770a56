"""The knobs of a product on the wgmma pipeline: their ranges, what they imply, and their limits."""

import math
from dataclasses import dataclass
from functools import cached_property

from tilescout.intrinsics import wgmma
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cuda.hopper_pipeline import (
    BARRIER_BYTES,
    MOST_COLUMNS_FOR_THREE,
    PANEL,
    REGISTERS,
    Team,
    tile_bytes,
)
from tilescout.schedules.cuda.hopper_store import staging_buffers, staging_bytes
from tilescout.schedules.writer import ceil_div, round_up
from tilescout.space import Ranges
from tilescout.targets.cuda import Cuda

# A consumer's registers for addresses and counters.
_SPARE_REGISTERS = 32


@dataclass(frozen=True)
class Product:
    """`batches` of [m, k] by [k, n]."""

    work: Contraction
    target: Cuda
    batches: int
    m: int
    n: int
    k: int
    # Whether b's rows run along n, which wgmma calls transposed.
    row_major_b: bool
    stageable: bool
    # The length of the operands' rows in memory, or a divisor of both.
    pitch: int

    def ranges(self) -> Ranges:
        widths = range(PANEL, wgmma.MOST_COLUMNS + 1, PANEL) if self.row_major_b else range(32, 257, 16)
        panels = ceil_div(self.k, PANEL)
        # Splitting k pays only while large tiles leave multiprocessors idle.
        few_tiles = self.batches * ceil_div(self.m, 128) * ceil_div(self.n, 256) < self.target.multiprocessors
        return {
            "rows": [rows for rows in (64, 128, 256) if rows < self.m + wgmma.ROWS],
            "columns": [width for width in widths if width == widths[0] or width < self.n + widths.step],
            "depth": [PANEL * count for count in (1, 2, 3, 4) if panels % count == 0],
            "consumers": [1, 2, 3] if self.m > wgmma.ROWS else [1, 2],
            "stages": [2, 3, 4, 5, 6, 8, 12, 16],
            "schedule": ["once", "persistent", "turns"],
            "multicast": ["none", "a", "b"],
            "band": [band for band in (1, 2, 4, 8, 16) if band == 1 or band * 128 <= self.m],
            "splits": [count for count in (1, 2, 3, 4, 6, 8) if count == 1 or (few_tiles and 2 * count <= panels)],
            "store": ["tma", "direct"] if self.stageable else ["direct"],
        }


@dataclass(frozen=True)
class Blocking:
    """A product and its knobs."""

    product: Product
    # Each consumer's sums, and the terms in a stage.
    rows: int
    columns: int
    depth: int
    consumers: int
    stages: int
    # "once": a block for each tile. "persistent": blocks stay and take tile after tile. "turns": so do the consumers,
    # each with whole tiles of its own, so that one's epilogue hides behind the next one's products.
    schedule: str
    # The operand that a cluster of two blocks fetches once for both.
    multicast: str
    # Tiles are taken column by column within bands of this many rows of them, so that a wave's operands stay in L2.
    band: int
    # The blocks of a cluster that share one tile's k.
    splits: int
    store: str

    @cached_property
    def readers(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.schedule == "turns" else self.consumers

    @cached_property
    def tile_rows(self) -> int:
        return self.rows * self.readers

    @cached_property
    def fetched_rows(self) -> int:
        """With few rows, wgmma reads on into whatever follows them, for sums that are never stored."""
        short = self.product.m < self.tile_rows == wgmma.ROWS and self.multicast != "a"
        return round_up(self.product.m, 8) if short else self.tile_rows

    @cached_property
    def pair(self) -> tuple[int, int]:
        """A cluster's tiles down and across."""
        return 1 + (self.multicast == "b"), 1 + (self.multicast == "a")

    @cached_property
    def cluster(self) -> int:
        return math.prod(self.pair) * self.splits

    @cached_property
    def grid(self) -> tuple[int, int]:
        """One matrix's patches down and across. A patch is what a cluster computes at a time."""
        down, across = self.pair
        return ceil_div(self.product.m, self.tile_rows * down), ceil_div(self.product.n, self.columns * across)

    @cached_property
    def patches(self) -> int:
        return self.product.batches * math.prod(self.grid)

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.product.k, self.depth)

    @cached_property
    def stage_bytes(self) -> int:
        return tile_bytes(self.fetched_rows + self.columns, self.depth)

    @cached_property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes + BARRIER_BYTES

    @cached_property
    def least_shared_bytes(self) -> int:
        return self.ring_bytes + (self.store == "tma") * staging_bytes(self.consumers, self.columns)

    @cached_property
    def buffers(self) -> int:
        room = self.product.target.shared_bytes - self.ring_bytes
        return (self.store == "tma") * staging_buffers(room, self.consumers, self.columns, self.rows // wgmma.ROWS)

    @cached_property
    def shared_bytes(self) -> int:
        return self.ring_bytes + self.buffers * staging_bytes(self.consumers, self.columns)

    @cached_property
    def registers(self) -> int:
        work = self.product.work
        # Global addresses and what is loaded from them take more.
        extra = work.bias * self.columns // 8 + 16 * (work.residual or self.store == "direct")
        return self.rows * self.columns // wgmma.THREADS + extra + _SPARE_REGISTERS

    @cached_property
    def threads(self) -> int:
        # With a producer of one warp, even three consumers have 128 registers each.
        return Team.threads(self.consumers, lending=self.registers > 112)

    @cached_property
    def resident(self) -> int:
        lending = self.threads % wgmma.THREADS == 0
        fitting = self.product.target.resident_blocks(self.threads, self.registers + 8, self.shared_bytes)
        return 2 if fitting > 1 and not lending else 1

    @cached_property
    def clusters(self) -> int:
        fitting = max(1, self.product.target.multiprocessors * self.resident // self.cluster)
        return self.patches if self.schedule == "once" else min(self.patches, fitting)

    def problem(self) -> str | None:
        """Why these knobs cannot work together."""
        if self.registers > REGISTERS[self.consumers][1]:
            return f"{self.rows} by {self.columns} sums need {self.registers} registers a thread, which is too many."
        if self.consumers == 3 and self.columns > MOST_COLUMNS_FOR_THREE:
            return f"with three consumers, one wgmma has registers for {MOST_COLUMNS_FOR_THREE} columns at most."
        if self.shared_bytes > self.product.target.shared_bytes:
            return f"{self.stages} stages need {self.shared_bytes:,} bytes of shared memory, which is too much."
        if self.schedule == "turns" and (self.consumers == 1 or self.patches == self.clusters):
            return "schedule=turns needs several consumers, and several tiles for each block."
        if self.tile_rows > 256 * self.pair[1]:
            return f"a tile of {self.tile_rows} rows is more than TMA copies at once, 256."
        if self.tile_rows - self.rows >= self.product.m:
            return "a consumer would have no rows."
        if {"a": self.columns >= self.product.n, "b": self.tile_rows >= self.product.m}.get(self.multicast):
            return f"multicast={self.multicast} needs two tiles that share that operand."
        if self.splits > 1 and (self.schedule != "once" or self.multicast != "none" or self.splits > self.steps):
            return "splits needs schedule=once, multicast=none, and a stage's worth of k for each."
        if self.splits > 1 and 4 * round_up(self.fetched_rows, 16) * self.columns > self.stages * self.stage_bytes:
            return "split sums are exchanged through the stages, which are too small for them."
        return None
