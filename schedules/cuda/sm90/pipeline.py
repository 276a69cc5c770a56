"""Warp specialisation for the wgmma families: a producer fills pipeline stages by TMA, and consumers run wgmma."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.deploy.cuda.launch_plan import TensorMap
from tilescout.errors import ScheduleError
from tilescout.intrinsics import ptx
from tilescout.intrinsics.ptx import cluster, mbarrier, tma, transfers, wgmma
from tilescout.ir.builder import Index, both, ceil_div, round_up, select
from tilescout.ir.dtypes import HALVES, TYPES
from tilescout.ops import Workload
from tilescout.schedules.cuda.common.writer import KernelWriter, divide

HALF_BYTES = 2
# The halves in one swizzled row of shared memory. A wider tile is several panels of this width.
PANEL = wgmma.ROW_BYTES // HALF_BYTES
# Rows of halves in global memory must be a multiple of this long for TMA to reach them.
ROW_MULTIPLE = tma.ALIGNMENT // HALF_BYTES
WARPS = wgmma.THREADS // WARP
# The swizzle repeats every eight rows.
SWIZZLE_BYTES = 8 * wgmma.ROW_BYTES
# Of halves, by one multiprocessor's tensor cores in one clock.
MULTIPLY_ADDS = 2048
# Shared memory that is left for barriers.
BARRIER_BYTES = 512
# Each thread's registers for 1, 2 or 3 consumers: the producer's, then a consumer's. They share 65,536.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160)}
# ptxas wants each instruction to fit in the registers that a thread starts with, which for three consumers is 128.
MOST_COLUMNS_FOR_THREE = 192


def require_hopper(work: Workload, target: Cuda, types: Sequence[str] = HALVES) -> None:
    if target.capability != 90:
        raise ScheduleError(f"wgmma exists only on sm_90, and this is sm_{target.capability}.")
    if work.dtype not in types:
        raise ScheduleError(f"it multiplies {', '.join(types[:-1])} and {types[-1]}, not {work.dtype}.")
    if (work.dtype, second := work.inputs[1].dtype) not in wgmma.FACTORS:
        raise ScheduleError(f"no wgmma multiplies {work.dtype} by {second}.")
    if not all(operand.size for operand in (*work.inputs, work.output)):
        raise ScheduleError("TMA cannot describe an empty array.")


def panel_of(dtype: str) -> int:
    """`PANEL`, for any type."""
    return wgmma.ROW_BYTES // itemsize(dtype)


def itemsize(dtype: str) -> int:
    return TYPES[dtype].bits // 8


class TmaSource(Protocol):
    """A stack of matrices that TMA can read."""

    def tensor_map(self, rows: int) -> TensorMap:
        """The map whose box is a panel of this many rows."""

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        """The corner and the tap of the box that starts here."""


@dataclass(frozen=True)
class Matrices:
    """Row-major matrices. Each run of `interleaved` of them is stored row by row, as attention's heads may be."""

    memory: str
    dtype: str
    batches: int
    rows: int
    columns: int
    interleaved: int = 1

    def tensor_map(self, rows: int, columns: int | None = None) -> TensorMap:
        columns, size = columns or panel_of(self.dtype), itemsize(self.dtype)
        shape = self._axes(self.columns, self.interleaved, self.rows, self.batches // self.interleaved)
        strides = tuple(math.prod(shape[:axis]) * size for axis in range(1, len(shape)))
        box = self._axes(columns, 1, rows, 1)
        return TensorMap(self.memory, self.dtype, shape, strides, box, columns * size)

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        run, member = divide(batch, self.interleaved)
        return self._axes(column, member, row, run), ()

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        run, member = divide(batch, self.interleaved)
        return ((run * self.rows + row) * self.interleaved + member) * self.columns + column

    def _axes(self, column: Index, member: Index, row: Index, run: Index) -> tuple[Index, ...]:
        return (column, member, row, run) if self.interleaved > 1 else (column, row, run)


def tile_bytes(rows: int, columns: int, panel: int = PANEL) -> int:
    return rows * ceil_div(columns, panel) * wgmma.ROW_BYTES


class Warpgroups:
    """A block's warpgroups: the consumers first, then the producer, which is one warp unless it lends its registers."""

    def __init__(self, writer: KernelWriter, consumers: int, cluster_size: int = 1) -> None:
        self.writer, self.consumers, self.cluster_size = writer, consumers, cluster_size
        self.lane = writer.let("lane", writer.thread & WARP - 1)
        # Taken from one lane, so that the compiler knows it is the same for all and keeps descriptors uniform.
        text = "shfl.sync.idx.b32 $result, $x, 0, 31, -1;"
        self.warp = writer.let("warp", ptx.value(text, "int32", volatile=True, x=writer.thread >> 5))
        self.group = writer.let("group", self.warp >> 2)
        self.rank = writer.let("rank", writer.block[0] % cluster_size) if cluster_size > 1 else 0
        self.pipelines: list[TmaPipeline] = []
        self.maps: list[Any] = []

    @staticmethod
    def threads(consumers: int, lending: bool) -> int:
        return consumers * wgmma.THREADS + (wgmma.THREADS if lending and consumers > 1 else WARP)

    def run(
        self, produce: Callable[[], None], consume: Callable[[], None], cluster_waits: int = 0, overlaps: bool = False
    ) -> None:
        """`cluster_waits` counts the cluster barriers in `consume`, which the other threads have to join.

        If the launch `overlaps` the one before, no thread touches global memory until that one has ended.
        """
        writer, lending = self.writer, self.writer.threads % wgmma.THREADS == 0
        with self._producer():
            for tensor_map in self.maps:
                writer.evaluate(tma.prefetch_map(tensor_map))
        with writer.when(self.warp == 0):
            for pipeline in self.pipelines:
                pipeline.initialise()
            writer.evaluate(mbarrier.fence_initialisation())
        writer.synchronise()
        if any(pipeline.blocks > 1 for pipeline in self.pipelines):
            self.sync_cluster()
        if overlaps:
            writer.evaluate(transfers.wait_for_last_launch())
        with writer.when(self.group < self.consumers):
            if lending:
                writer.evaluate(wgmma.resize_registers(REGISTERS[self.consumers][1], grow=True))
            consume()
        with writer.otherwise():
            if lending:
                writer.evaluate(wgmma.resize_registers(REGISTERS[self.consumers][0], grow=False))
            with self._producer():
                produce()
            for _ in range(cluster_waits):
                self.sync_warp()
                self.sync_cluster()

    @contextmanager
    def _producer(self) -> Iterator[None]:
        with self.writer.when(self.warp == self.consumers * WARPS), self.writer.when(tma.elected()):
            yield

    def sync_warp(self) -> None:
        self.writer.evaluate(transfers.synchronise_warp())

    def sync_cluster(self, release: bool = False) -> None:
        self.writer.evaluate(cluster.arrive(release))
        self.writer.evaluate(cluster.wait())

    def sync_consumers(self) -> None:
        self.writer.evaluate(mbarrier.sync_named(1 + self.consumers, self.consumers * wgmma.THREADS))

    def sync_group(self) -> None:
        self.writer.evaluate(mbarrier.sync_named(2 + self.consumers + self.group, wgmma.THREADS))

    def ping_pong_wait(self) -> None:
        """Ping-pong: one consumer has the tensor cores at a time, which hides the others' epilogue or softmax."""
        self.writer.evaluate(mbarrier.sync_named(1 + self.group, 2 * wgmma.THREADS))

    def ping_pong_arrive(self) -> None:
        following = select(self.group == self.consumers - 1, 1, self.group + 2)
        self.writer.evaluate(mbarrier.arrive_named(following, 2 * wgmma.THREADS))


class TmaTiles:
    """One operand's tile in each stage of a pipeline. Each of `sharers` blocks loads a part and multicasts it.

    Several sources fill equal shares of the tile, one below another or else `side_by_side`.
    """

    def __init__(
        self,
        warpgroups: Warpgroups,
        source: TmaSource | list[TmaSource],
        stages: int,
        rows: int,
        columns: int,
        sharers: int = 1,
        side_by_side: bool = False,
    ) -> None:
        self._sources = source if isinstance(source, list) else [source]
        count, self._side_by_side = len(self._sources), side_by_side
        self._share = (rows, columns // count) if side_by_side else (rows // count, columns)
        self._writer, self._rows = warpgroups.writer, rows
        self._sharers, self._rank = sharers, warpgroups.rank
        views = [each.tensor_map(self._share[0] // sharers) for each in self._sources]
        self._panel = panel_of(views[0].dtype)
        self.bytes = tile_bytes(rows, columns, self._panel)
        self.address = warpgroups.writer.shared(stages * self.bytes, SWIZZLE_BYTES)
        self._maps = list(map(self._writer.tensor_map, views))
        self._prefetched = warpgroups.maps
        self._prefetched += self._maps

    def cropped(self, rows: int, columns: int) -> "TmaTiles":
        """The same tiles, of which `load` fills only this much. TMA is slow to fill what lies outside a tensor."""
        part = copy.copy(self)
        part._share = round_up(rows, 8 * self._sharers), round_up(columns, self._panel)
        part._maps = [self._writer.tensor_map(self._sources[0].tensor_map(part._share[0] // self._sharers))]
        self._prefetched += [each for each in part._maps if each is not self._maps[0]]
        return part

    @property
    def loaded_bytes(self) -> int:
        return len(self._sources) * tile_bytes(*self._share, self._panel)

    def load(self, state: "PipelineState", batch: Index, row: Index, column: Index, policy: Any = None) -> None:
        rows, columns = self._share
        own = self._rank * (rows // self._sharers) if self._sharers > 1 else 0
        for number, (source, tensor_map) in enumerate(zip(self._sources, self._maps, strict=True)):
            top, left = (0, number * columns) if self._side_by_side else (number * rows, 0)
            for panel in range(0, columns, self._panel):
                corner, tap = source.locate(batch, row + own, column + panel)
                destination = self.address + state.stage * self.bytes + self._offset(own + top, left + panel)
                self._writer.evaluate(tma.load(destination, tensor_map, corner, state.full, self._sharers, tap, policy))

    def descriptors(self, stage: Index, transposed: bool = False) -> Callable[[Index, Index], wgmma.Descriptor]:
        """A function from a row and a column of this stage's tile to the descriptor that starts there."""
        first = wgmma.describe(self.address, transposed, self._rows * wgmma.ROW_BYTES)
        first = first._replace(word=self._writer.let("descriptor", first.word + stage * (self.bytes // 16)))
        return lambda row, column: first.moved(self._offset(row, column))

    def _offset(self, row: Index, column: Index) -> Index:
        panel = self._panel
        return (row + column // panel * self._rows) * wgmma.ROW_BYTES + column % panel * (wgmma.ROW_BYTES // panel)


class TmaPipeline:
    """A ring of stages with two mbarriers each: full once its bytes have landed, empty once its readers are done."""

    def __init__(self, warpgroups: Warpgroups, stages: int, size: int, readers: int, blocks: int = 1) -> None:
        """`readers` warpgroups in each of `blocks` blocks read a stage of `size` bytes."""
        self.warpgroups, self.stages, self.size, self.blocks = warpgroups, stages, size, blocks
        self._arrivals = readers * WARPS * blocks
        self.full, self.empty = (warpgroups.writer.shared(stages * mbarrier.BYTES, mbarrier.BYTES) for _ in range(2))
        warpgroups.pipelines.append(self)

    def initialise(self) -> None:
        """By one warp, a lane for each stage."""
        writer, stage = self.warpgroups.writer, self.warpgroups.lane
        with writer.when(stage < self.stages):
            writer.evaluate(mbarrier.initialise(self.full + stage * mbarrier.BYTES, 1))
            writer.evaluate(mbarrier.initialise(self.empty + stage * mbarrier.BYTES, self._arrivals))

    def release(self, stage: Index, when: Any = True) -> None:
        """Every warp that read the stage calls this. Lane i tells block i."""
        writer, lane = self.warpgroups.writer, self.warpgroups.lane
        barrier = self.empty + stage * mbarrier.BYTES
        with writer.when(both(lane < self.blocks, when)):
            remote = self.blocks > 1
            arrive = mbarrier.arrive_in_cluster if remote else mbarrier.arrive
            writer.evaluate(arrive(cluster.address_in(lane, barrier) if remote else barrier))


class PipelineState:
    """One thread's position in a pipeline: the stage, and the phase, which flips each time that it wraps around."""

    def __init__(self, pipeline: TmaPipeline) -> None:
        self._pipeline, self._writer = pipeline, pipeline.warpgroups.writer
        self._stage, self._phase = self._writer.variable("stage", 0), self._writer.variable("phase", 0)
        self.stage = self._stage.value
        self.full = pipeline.full + self.stage * mbarrier.BYTES

    @contextmanager
    def acquire(self, size: Index = None) -> Iterator["PipelineState"]:
        """For the producer: wait until the next stage is empty. The body starts copies of it, or of `size` bytes."""
        self._wait_until_empty()
        self._writer.evaluate(mbarrier.expect(self.full, self._pipeline.size if size is None else size))
        yield self
        self.advance(1)

    def drain(self) -> None:
        """For the producer: wait until every stage is empty. An arrival at a block that has ended is a fault."""
        for _ in self._writer.loop("stage", self._pipeline.stages):
            self._wait_until_empty()
            self.advance(1)

    def wait(self) -> Index:
        """For a consumer: wait until the next stage is full, and give its number."""
        self._writer.evaluate(mbarrier.wait(self.full, self._phase.value))
        return self._writer.let("filled", self.stage)

    def wait_and_advance(self) -> Index:
        """The stage is to be released later."""
        stage = self.wait()
        self.advance(1)
        return stage

    def advance(self, count: int) -> None:
        laps, rest = divmod(count, self._pipeline.stages)
        ahead = self._writer.let("ahead", self.stage + rest)
        wraps = ahead >= self._pipeline.stages
        self._phase.set(self._phase.value ^ select(wraps, 1 - laps % 2, laps % 2))
        self._stage.set(select(wraps, ahead - self._pipeline.stages, ahead))

    def _wait_until_empty(self) -> None:
        self._writer.evaluate(mbarrier.wait(self._pipeline.empty + self.stage * mbarrier.BYTES, self._phase.value ^ 1))
