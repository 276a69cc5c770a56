"""The knobs of the `stream` family, what they imply, and their limits."""

from dataclasses import dataclass

from tilescout.backends.cuda.target import WARP
from tilescout.errors import ScheduleError
from tilescout.intrinsics.ptx import mma
from tilescout.intrinsics.ptx.transfers import CHUNK
from tilescout.ir.builder import ceil_div
from tilescout.ops import Matmul
from tilescout.ops.weight_formats import CodedWeights
from tilescout.schedules.cuda.common.coded_weights import RUN, STEP, TILE_COLUMNS, WORDS
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.shared_tile import pitch

# Rows of sums this much longer than they need be do not share banks.
_PADDING = 8
_MOST_ACCUMULATORS = 128


@dataclass(frozen=True)
class StreamConfig:
    work: Matmul
    coded: CodedWeights
    rows: int
    warp_columns: int
    column_warps: int
    k_warps: int
    depth: int
    stages: int
    split: int
    codes_in: str

    @property
    def columns(self) -> int:
        return self.warp_columns * self.column_warps

    @property
    def across(self) -> int:
        return ceil_div(self.work.n, self.columns)

    @property
    def blocks(self) -> int:
        return ceil_div(self.work.m, self.rows) * self.across * self.split

    @property
    def k_tiles(self) -> int:
        """Of one block."""
        return ceil_div(self.work.k, self.depth * self.split)

    @property
    def group(self) -> int:
        """The k that shares a scale, within a k tile."""
        return self.depth if self.coded.groups == 1 else min(self.coded.group, self.depth)

    @property
    def tiles(self) -> dict[str, tuple[int, int]]:
        """The rows and the chunks of each part of a stage."""
        groups, tiles = self.depth // self.group, self.columns // TILE_COLUMNS
        parts = {"a": (self.rows, self.depth // RUN), "scales": (groups, 2 * tiles)}
        if self.codes_in == "shared":
            parts["codes"] = (self.depth // STEP, tiles * self.coded.format.bits // 4 * WARP)
        return parts | ({"zeros": (groups, tiles)} if self.coded.has_zeros else {})

    @property
    def steps(self) -> int:
        """Of one warp, in a k tile."""
        return self.depth // STEP // self.k_warps

    @property
    def held_words(self) -> int:
        """The codes of all the stages, if a thread keeps them in its registers."""
        chunks = self.steps * self.warp_columns // TILE_COLUMNS * self.coded.format.bits // 4
        return self.stages * chunks * WORDS if self.codes_in == "registers" else 0

    @property
    def stage_bytes(self) -> int:
        return sum(rows * pitch(chunks) for rows, chunks in self.tiles.values())

    @property
    def sums_pitch(self) -> int:
        return self.columns + _PADDING

    @property
    def sums_bytes(self) -> int:
        """Each warp's sums pass through shared memory, where the stages were."""
        return 4 * self.k_warps * self.rows * self.sums_pitch

    @property
    def footprint(self) -> Footprint:
        threads = WARP * self.column_warps * self.k_warps
        registers = self.rows * self.warp_columns // WARP + 12 * self.rows // mma.COLUMNS + self.held_words + 48
        alignment = len(self.tiles) * 8 * CHUNK
        return Footprint(threads, registers, max(self.stages * self.stage_bytes, self.sums_bytes) + alignment)

    def check(self) -> None:
        if self.depth % (self.k_warps * STEP):
            raise ScheduleError(f"depth={self.depth} has too few steps of {STEP} for {self.k_warps} warps.")
        if self.coded.groups > 1 and max(self.depth, self.coded.group) % min(self.depth, self.coded.group):
            raise ScheduleError(f"groups of {self.coded.group} straddle k tiles of depth={self.depth}.")
        if self.rows * self.warp_columns > _MOST_ACCUMULATORS * WARP:
            raise ScheduleError("a warp's sums would not fit its registers.")
        if self.stage_bytes > 24 * CHUNK * self.footprint.threads:
            raise ScheduleError("too few threads would copy too large a tile.")
        if self.split > 1 and (self.split - 1) * self.k_tiles * self.depth >= self.work.k:
            raise ScheduleError(f"split={self.split} leaves a block nothing to do.")
