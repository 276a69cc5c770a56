"""A wgmma GEMM and its knobs: their ranges, what they imply, and their limits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, Ranges
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import Index, ceil_div, known, round_up, smaller
from tilescout.ir.dtypes import BYTES, FLOATS, HALVES
from tilescout.ir.sizes import Extent, Size, highest
from tilescout.ops.contraction import Contraction
from tilescout.ops.epilogue import EpilogueOperand
from tilescout.ops.fields import MOST_ELEMENTS
from tilescout.ops.float8 import BLOCK
from tilescout.schedules.cuda.common.gemm import Gemm
from tilescout.schedules.cuda.common.tile_scheduler import TileScheduler
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm90.gemm import stream_k
from tilescout.schedules.cuda.sm90.pipeline import (
    BARRIER_BYTES,
    MOST_COLUMNS_FOR_THREE,
    PANEL,
    REGISTERS,
    TmaSource,
    Warpgroups,
    itemsize,
    panel_of,
    require_hopper,
    tile_bytes,
)
from tilescout.schedules.cuda.sm90.store import OutputMatrices

# A consumer's registers for addresses and counters.
_SPARE_REGISTERS = 32
# More would crowd the accumulators out of the registers.
_MOST_EARLY_OPERANDS = 2
# A row of so many cache lines grows by a quarter at most when its last is filled up.
_LEAST_LINES = 4


def in_lines(rows: int, columns: int, dtype: str) -> int | None:
    """The length of these rows in whole cache lines, which TMA reads fastest. None if that would waste too much."""
    if not known(columns) or columns < _LEAST_LINES * panel_of(dtype):
        return None
    pitch = round_up(columns, panel_of(dtype))
    return pitch if highest(rows * pitch) <= MOST_ELEMENTS else None


def padded(rows: int, columns: int, dtype: str = "float16") -> int:
    """The length of the rows of an operand's copy, in whole 32-byte sectors."""
    pitch = round_up(columns, 32 // itemsize(dtype))
    if highest(rows * pitch) > MOST_ELEMENTS:
        raise ScheduleError("an operand, padded for TMA, would be too large for 32-bit indices.")
    return pitch


class TmaGemm(Gemm, ABC):
    """A GEMM whose operands TMA loads. Making one raises ScheduleError to decline."""

    # Whether A is stored as k by m, and B as k by n, which wgmma calls transposed.
    m_major_a = n_major_b = False
    # The lengths of A's rows and of B's in memory, or divisors of them.
    pitches: tuple[int, int]
    # The bytes of the operands that each call copies first.
    copied_bytes = 0
    # Whether it computes the transpose of the result, so that A is the workload's b.
    swapped = False
    # Whether the mainloop adds each k tile's sums up apart, and whether it multiplies them by scales.
    promoted = block_scaled = False
    dtypes: ClassVar[tuple[str, ...]] = HALVES

    def __init__(self, work: Contraction, target: Cuda) -> None:
        require_hopper(work, target, self.dtypes)
        super().__init__(work)
        self.target, self.types = target, (work.dtype, work.weight_dtype)
        # The k of a panel, and of one wgmma.
        self.itemsize, self.panel = itemsize(work.dtype), panel_of(work.dtype)
        self.step = wgmma.DEPTH_BYTES // self.itemsize
        scattered = None if self.row_major else self.output_offset
        self.output = OutputMatrices("out", work.out_dtype, self.batches, self.m, self.n, scattered=scattered)

    @cached_property
    def paired_operands(self) -> list[EpilogueOperand]:
        """The epilogue's halves with a value for each column. Each lane holds its own through the mainloop."""
        operands, axis = self.work.epilogue.operands, self.work.channel_axis
        by_column = [each for each in operands if each.only_along(axis) and each.operand.dtype in HALVES]
        roomy = self.column_run == self.n and not (self.swapped or self.promoted)
        return by_column[:_MOST_EARLY_OPERANDS] if roomy else []

    @cached_property
    def row_operands(self) -> list[EpilogueOperand]:
        """Those that are the same all along a row, which lanes hold too."""
        return self._constant_along(1, ())

    @cached_property
    def spread_operands(self) -> list[EpilogueOperand]:
        """Others with a value for each column, which a warp's lanes hold between them."""
        return self._constant_along(0, [*self.paired_operands, *self.row_operands])

    @cached_property
    def late_operands(self) -> list[EpilogueOperand]:
        """The rest are loaded after the mainloop."""
        early = [*self.paired_operands, *self.row_operands, *self.spread_operands]
        return [each for each in self.work.epilogue.operands if each not in early]

    def _constant_along(self, side: int, taken: Sequence[EpilogueOperand]) -> list[EpilogueOperand]:
        """Operands that do not vary with the row (0) or the column (1)."""
        found = []
        for each in () if self.implicit else self.work.epilogue.operands:
            layout = self.work.layout_of(each.strides)
            axes = (layout.rows, layout.columns)[side ^ self.swapped]
            constant = all(axis.stride == 0 or axis.extent == 1 for axis in axes)
            found += [each] if constant and each.operand.dtype in (*FLOATS, "int32") and each not in taken else []
        return found[: _MOST_EARLY_OPERANDS + 1]

    def in_a(self, row: Index, k: Index) -> tuple[Index, Index]:
        """As a row and a column of A as it is stored."""
        return (k, row) if self.m_major_a else (row, k)

    def in_b(self, k: Index, column: Index) -> tuple[Index, Index]:
        """As a row and a column of B as it is stored."""
        return (k, column) if self.n_major_b else (column, k)

    @abstractmethod
    def operands(self, call: Call) -> Sequence[TmaSource]:
        """A and each B, after the launches that copy them, if any are needed."""

    def ranges(self) -> Ranges:
        most = wgmma.MOST_COLUMNS // self.products
        widths, panels = self._widths(most), ceil_div(self.k, self.panel)
        # Split-K pays only while large tiles leave multiprocessors idle.
        few_tiles = self.batches * ceil_div(self.m, 128) * ceil_div(self.n, most) < self.target.multiprocessors
        return {
            "rows": [rows for rows in (64, 128, 256) if rows < self.m + wgmma.ROWS],
            "columns": [width for last, width in zip((0, *widths), widths, strict=False) if last < self.n],
            "depth": [self.panel * count for count in (1, 2, 3, 4)[: 1 if self.promoted else 4] if panels % count == 0],
            "consumers": [1, 2, 3] if self.m > wgmma.ROWS else [1, 2],
            "stages": [2, 3, 4, 5, 6, 8, 12, 16],
            "schedule": ["once", "persistent", "turns", "stream"],
            "multicast": ["none", "a", "b"],
            "band": [band for band in (1, 2, 4, 8, 16) if band == 1 or band * 128 <= self.m],
            "splits": [count for count in (1, 2, 3, 4, 6, 8) if count == 1 or (few_tiles and 2 * count <= panels)],
            "store": ["tma", "direct"] if self.output.stageable else ["direct"],
        }

    def _widths(self, most: int) -> Sequence[int]:
        if self.block_scaled:
            # A tile then has one of b's scales for each k tile.
            return [BLOCK // 4, BLOCK // 2, BLOCK]
        if self.n_major_b:
            return range(PANEL, most + 1, PANEL)
        if self.swapped and self.work.dtype not in BYTES:
            return range(8, most + 1, 8)
        return range(16 if self.swapped else 32 // self.products, most + 1, 16)


@dataclass
class GemmConfig:
    gemm: TmaGemm
    # Each consumer's accumulators for one product, and the depth of a k tile.
    rows: int
    columns: int
    depth: int
    consumers: int
    stages: int
    # "once": a block for each tile. "persistent": blocks stay and take tile after tile. "turns": ping-pong, in
    # which each consumer has whole tiles of its own, so that its epilogue hides behind the next one's mainloop.
    # "stream": Stream-K, in which the blocks of a persistent kernel share the tiles of the last wave.
    schedule: str
    # The operand that a cluster of two blocks loads once for both.
    multicast: str
    # The rows of tiles in a band of the tile scheduler.
    band: int
    # Split-K: the blocks of a cluster that share one tile's k.
    splits: int
    store: str

    def __post_init__(self) -> None:
        self._derive_tiles()
        self._derive_resources()

    @property
    def knobs(self) -> Knobs:
        return {each.name: getattr(self, each.name) for each in fields(self)[1:]}

    def _derive_tiles(self) -> None:
        self.ping_pong = self.schedule == "turns"
        # One wgmma computes all the products, side by side.
        self.width = self.columns * self.gemm.products
        # The consumers that work on one tile.
        self.readers = 1 if self.ping_pong else self.consumers
        self.block_rows = self.rows * self.readers
        # With few rows, wgmma reads on into whatever follows them, for accumulators that are never stored.
        short = (
            highest(self.gemm.m) < self.block_rows == wgmma.ROWS and self.multicast != "a" and not self.gemm.m_major_a
        )
        # B's stages follow the last of A's, and the read must end inside them.
        least = wgmma.ROWS - self.stages * self.width * (self.depth // self.gemm.panel)
        self.loaded_rows = round_up(max(highest(self.gemm.m), least), 8) if short else self.block_rows
        self.cluster_shape = down, across = 1 + (self.multicast == "b"), 1 + (self.multicast == "a")
        self.cluster = down * across * self.splits
        # The scheduler's tiles are what a whole cluster computes at a time.
        rows, columns = self.block_rows * down, self.columns * across
        gemm = self.gemm
        if self.schedule == "stream" and isinstance(gemm.batches, Size):
            self.schedule = "persistent"
        elif self.schedule == "stream" and gemm.work.symbols:
            # Stream-K is planned ahead, for the most tiles. Those past the last row load zeros, and store nothing.
            gemm = type(gemm)(gemm.work.largest, gemm.target)
        self.scheduler = TileScheduler(gemm, rows, columns, self.depth, self.splits, self.band)

    @property
    def read_once(self) -> tuple[bool, bool]:
        """For A and B, whether no later tile reads it again, so that it need not stay in L2."""
        gemm, scheduler = self.gemm, self.scheduler
        plain = not gemm.implicit and gemm.batches == 1
        # The next k tile needs the rest of a line that this one straddles.
        a, b = (
            plain and (transposed or pitch % gemm.panel == 0)
            for transposed, pitch in zip((gemm.m_major_a, gemm.n_major_b), gemm.pitches, strict=True)
        )
        return a and scheduler.across == 1, b and scheduler.down == 1

    @property
    def edges(self) -> tuple[Extent, Extent]:
        """The rows and the columns of the last tiles, where only those are loaded. Otherwise 0."""
        gemm = self.gemm
        # Beside two consumers' epilogues, the producer gets too few issue slots for a branch in its loop.
        crowded = self.ping_pong and self.consumers == 3 and not gemm.work.epilogue.is_identity
        if gemm.implicit or gemm.products > 1 or crowded:
            return 0, 0

        def edge(length: Extent, tile: int, major: bool) -> Extent:
            """A call can set the rows of TMA's box, but not the number of boxes that lie side by side."""
            return length % tile if known(length) else 0 if major else (length - 1) % tile + 1

        whole = known(gemm.m) and self.loaded_rows < self.block_rows
        rows = 0 if whole else edge(gemm.m, self.block_rows, gemm.m_major_a)
        return rows, edge(gemm.n, self.columns, gemm.n_major_b)

    def _derive_resources(self) -> None:
        gemm, target, staged = self.gemm, self.gemm.target, self.store == "tma"
        self.stage_bytes = tile_bytes(self.loaded_rows + self.width, self.depth, gemm.panel)
        pipeline, slabs = self.stages * self.stage_bytes + BARRIER_BYTES, self.rows // wgmma.ROWS
        room, buffer = target.shared_bytes - pipeline, gemm.output.staging_bytes(self.consumers, self.columns)
        self.buffers = staged * gemm.output.staging_buffers(room, self.consumers, self.columns, slabs)
        self.least_shared_bytes, self.shared_bytes = pipeline + staged * buffer, pipeline + self.buffers * buffer
        # Global addresses and what is loaded from them take more registers.
        extra = len(gemm.paired_operands) * self.columns // 8 + 16 * bool(gemm.late_operands or not staged)
        if gemm.promoted:
            # The epilogue's registers are then those of the partial sums.
            extra = self.width // 2 + 8 * gemm.block_scaled
        self.registers = self.rows * self.width // wgmma.THREADS + extra + _SPARE_REGISTERS
        # With a producer of one warp, even three consumers have 128 registers each.
        self.threads = Warpgroups.threads(self.consumers, lending=self.registers > 112)
        fitting = target.resident_blocks(self.threads, self.registers + 8, self.shared_bytes)
        self.resident = 2 if fitting > 1 and self.threads % wgmma.THREADS else 1
        wave = max(1, target.multiprocessors * self.resident // self.cluster)
        self.clusters = self.scheduler.tiles if self.schedule == "once" else smaller(self.scheduler.tiles, wave)
        self.stream = None
        if self.schedule == "stream":
            self.resident = 1
            self.exchange = 1 + ceil_div(4 * min(highest(gemm.m), self.block_rows) * self.width, self.stage_bytes)
            workers = max(1, target.multiprocessors // self.cluster)
            self.stream = stream_k.plan(self.scheduler.tiles, self.scheduler.k_tiles, workers, self.exchange)
            self.clusters = self.stream.busy_workers if self.stream else self.clusters

    def problem(self) -> str | None:
        """Why these knobs cannot work together."""
        if self.registers > REGISTERS[self.consumers][1]:
            return f"{self.rows} by {self.width} accumulators need {self.registers} registers a thread: too many."
        if self.consumers == 3 and self.width > MOST_COLUMNS_FOR_THREE:
            return f"with three consumers, one wgmma has registers for {MOST_COLUMNS_FOR_THREE} columns at most."
        if self.shared_bytes > self.gemm.target.shared_bytes:
            return f"{self.stages} stages need {self.shared_bytes:,} bytes of shared memory, which is too much."
        if self.ping_pong and (self.consumers == 1 or self.scheduler.tiles == self.clusters):
            return "schedule=turns (ping-pong) needs several consumers, and several tiles for each block."
        if self.schedule == "stream" and not self.stream:
            return "schedule=stream (Stream-K) needs a last wave that is part full, and a k that is worth cutting."
        if self.multicast == "b" and not self.gemm.n_major_b and self.columns % 16:
            return "multicast=b needs columns that are a multiple of 16."
        if self.store == "tma" and self.gemm.output.piece(self.columns) * itemsize(self.gemm.output.dtype) < 32:
            return "store=tma needs columns that are a multiple of 32 bytes."
        if self.store == "tma" and self.gemm.swapped and self.splits > 1:
            return "with swapped operands, splits needs store=direct."
        if self.block_rows > 256 * self.cluster_shape[1]:
            return f"a tile of {self.block_rows} rows is more than TMA copies at once, 256."
        if self.block_rows - self.rows >= self.gemm.m:
            return "a consumer would have no rows."
        if {"a": self.columns >= self.gemm.n, "b": self.block_rows >= self.gemm.m}.get(self.multicast):
            return f"multicast={self.multicast} needs two tiles that share that operand."
        if self.splits > 1 and (self.schedule != "once" or self.multicast != "none"):
            return "splits needs schedule=once and multicast=none."
        if self.splits > self.scheduler.k_tiles:
            return f"splits={self.splits} needs a k tile for each split."
        if self.splits > 1 and 4 * round_up(self.loaded_rows, 16) * self.width > self.stages * self.stage_bytes:
            return "split-K exchanges its partial results through the stages, which are too small for them."
        return None
