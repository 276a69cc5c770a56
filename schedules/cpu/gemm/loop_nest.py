"""The Goto/BLIS loop nest of a GEMM, C = A B. Matmul and convolution differ only in where A and B come from.

A micro-panel of A is called a strip: `rows` rows. One of B is called a panel: `vectors` vectors of columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilescout.family import Knobs
from tilescout.ir.builder import Index, ceil_div, known, select, smaller
from tilescout.ir.sizes import Extent, highest
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, grid_of
from tilescout.schedules.cpu.gemm.micro_kernel import micro_kernel, prefetch_slices
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, tile_for
from tilescout.schedules.cpu.matrix import Matrix, padded_stride, prefetch_block
from tilescout.schedules.cpu.tasks import each_task_with, share
from tilescout.schedules.cpu.writer import Array, Writer, index


@dataclass(frozen=True)
class MicroPanel:
    """A strip or a panel, over one block of k."""

    batch: Index
    number: Index
    k_start: Index
    k_steps: Index
    # Of a strip: its first row, and its height.
    row: Index = 0
    rows: Index = 0


@dataclass(frozen=True)
class InPlaceOperand:
    """Read without packing. `view` gives a strip as rows by k, and a panel as k steps by columns."""

    view: Callable[[MicroPanel], Matrix]
    # Whether a ragged panel ends with its last column, so that loads must be masked.
    ragged: bool = False
    # Whether it was packed ahead of time, so that the next panel is contiguous and can be prefetched.
    prepacked: bool = False


@dataclass(frozen=True)
class PackedOperand:
    """Each task packs it into a buffer of its own."""

    pack: Callable[[MicroPanel, Matrix], None]
    # Whether a strip's buffer has neighbouring rows side by side, as a transposed A has.
    by_columns: bool = False


@dataclass(frozen=True)
class GatheredOperand:
    """An A whose rows lie anywhere. It calls the micro-kernel itself, given a strip, a panel and what to prefetch."""

    accumulate: Callable[[RegisterTile, MicroPanel, Matrix, Sequence[Matrix]], None]


OperandA = InPlaceOperand | PackedOperand | GatheredOperand
OperandB = InPlaceOperand | PackedOperand
# Stores a finished tile, given its batch, row and column.
TileStore = Callable[[RegisterTile, Index, Index, Index], None]


def write_gemm(
    writer: Writer,
    gemm: CpuGemm,
    knobs: Knobs,
    a: OperandA,
    b: OperandB | Sequence[OperandB],
    store: TileStore,
    output: Callable[[Index], Matrix] | None = None,
) -> None:
    """`output` gives the matrix that `store` writes for a batch, to prefetch during the last block of k.

    A GEMM of several products takes a B of the same kind for each.
    """
    _GemmNest(writer, gemm, knobs, a, b if isinstance(b, Sequence) else [b], store, output).write()


@dataclass
class _CacheBlock:
    """The micro-panels of one operand that a task takes, and its packing buffer."""

    source: OperandA
    name: str
    # The buffer's layout: elements in a micro-panel and in its rows, and the micro-panels that it holds.
    size: int
    row_stride: int
    slots: int
    buffer: Array | None = None
    first: Index = 0
    count: Index = 0

    def allocate(self, writer: Writer, dtype: str) -> None:
        if isinstance(self.source, PackedOperand):
            self.buffer = writer.scratch(f"{self.name}s", self.slots * self.size, dtype)

    def assign(self, writer: Writer, total: Extent, parts: Extent, part: Index) -> None:
        start, stop = share(total, parts, part)
        if not known(total):
            start, stop = writer.opaque(start), writer.opaque(stop)
        self.first = writer.let("first", start)
        self.count = total // parts if total % parts == 0 else writer.let("count", stop - start)

    def pack(self, micro_panel: MicroPanel, slot: Index) -> None:
        if isinstance(self.source, PackedOperand):
            self.source.pack(micro_panel, self.view(micro_panel, slot))

    def view(self, micro_panel: MicroPanel, slot: Index) -> Matrix:
        if isinstance(self.source, InPlaceOperand):
            return self.source.view(micro_panel)
        assert self.buffer is not None
        if isinstance(self.source, PackedOperand) and self.source.by_columns:
            return Matrix(self.buffer, slot * self.size, 1, self.size // self.row_stride)
        return Matrix(self.buffer, slot * self.size, self.row_stride)


@dataclass
class _GemmNest:
    """Tasks over blocks of m and n, then blocks of k, then the macro-kernel's two loops around the micro-kernel."""

    writer: Writer
    gemm: CpuGemm
    knobs: Knobs
    a: OperandA
    b: Sequence[OperandB]
    store: TileStore
    output: Callable[[Index], Matrix] | None

    def __post_init__(self) -> None:
        grid = self.grid = grid_of(self.gemm, self.knobs)
        depth, self.by_rows = self.gemm.unit.depth, self.knobs["order"] == "rows"
        stride, panel_size = (
            padded_stride(grid.block_steps) * depth,
            padded_stride(grid.block_steps * grid.width) * depth,
        )
        self.strips = _CacheBlock(self.a, "strip", grid.rows * stride, stride, 1 if self.by_rows else grid.block_strips)
        slots = grid.block_panels if self.by_rows else 1
        self.products = [_CacheBlock(each, "panel", panel_size, grid.width * depth, slots) for each in self.b]
        # The first stands for them all in the loops.
        self.panels = self.products[0]

    def write(self) -> None:
        writer, gemm, grid = self.writer, self.gemm, self.grid
        for task, partials in each_task_with(writer, grid.tasks, gemm.threads, self._allocate):
            batch, across, down = writer.unflatten(task, batch=gemm.batches, across=grid.across, down=grid.down)
            self.strips.assign(writer, grid.strips, grid.down, down)
            self.panels.assign(writer, grid.panels, grid.across, across)
            for k_block in writer.loop("step_block", grid.k_blocks):
                self._macro_kernel(batch, k_block, partials)

    def _allocate(self) -> Array | None:
        """A thread's packing buffers. Returns its buffer for partial sums, if k takes several blocks."""
        grid, unit = self.grid, self.gemm.unit
        self.strips.allocate(self.writer, unit.left_dtype)
        for panels in self.products:
            panels.allocate(self.writer, unit.right_dtype)
        # Kept apart from the output, tile after tile: that works for any output type and layout, and reads in order.
        size = grid.block_strips * grid.block_panels * grid.rows * grid.width * len(self.b)
        return self.writer.scratch("partial", size, unit.accumulator_dtype) if grid.k_blocks > 1 else None

    def _macro_kernel(self, batch: Index, k_block: Index, partials: Array | None) -> None:
        """One micro-panel of the outer operand stays in L1, while the inner operand's block streams from L2."""
        writer, grid, total = self.writer, self.grid, self.gemm.k_steps
        k_start, k_steps = writer.let("k_start", k_block * grid.block_steps), grid.block_steps
        if total != grid.k_blocks * grid.block_steps:
            k_steps = writer.let("k_steps", smaller(k_steps, total - k_start))

        def micro_panel(block: _CacheBlock, slot: Index) -> MicroPanel:
            number = writer.let(block.name, block.first + slot)
            return MicroPanel(batch, number, k_start, k_steps, *(grid.strip(number) if block is self.strips else ()))

        def pack(block: _CacheBlock, which: MicroPanel, slot: Index) -> None:
            for each in self.products if block is self.panels else [block]:
                each.pack(which, slot)

        outer, inner = (self.strips, self.panels) if self.by_rows else (self.panels, self.strips)
        if inner.buffer:
            for slot in writer.loop("slot", inner.count):
                pack(inner, micro_panel(inner, slot), slot)
        for outer_slot in writer.loop("outer", outer.count):
            resident = micro_panel(outer, outer_slot)
            pack(outer, resident, 0)
            for slot in writer.loop("inner", inner.count):
                streamed = micro_panel(inner, slot)
                strip, panel = (resident, streamed) if self.by_rows else (streamed, resident)
                start = writer.let("saved", (outer_slot * inner.slots + slot) * (grid.rows * grid.width * len(self.b)))
                partial = Matrix(partials, start, self.gemm.target.lanes) if partials else None
                self._tile(strip, panel, slot, k_block, partial)

    def _tile(self, strip: MicroPanel, panel: MicroPanel, slot: Index, k_block: Index, partial: Matrix | None) -> None:
        """A register tile, in a version for each ragged edge."""
        writer, gemm, grid = self.writer, self.gemm, self.grid
        row, column = strip.row, panel.number * grid.width
        b = [each.view(panel, slot if self.by_rows else 0) for each in self.products]
        upcoming = [ahead for each in self.b for ahead in self._next_panel(each, strip, panel, k_block)]
        self._prefetch_output(strip.batch, row, column, k_block)
        for rows in grid.each_height(writer, strip.number):
            for columns in writer.lengths(panel.number, gemm.n, grid.width):
                tile = tile_for(writer, gemm.target.lanes, rows, columns, gemm.unit, len(b))
                if isinstance(self.a, GatheredOperand):
                    self.a.accumulate(tile, strip, b[0], upcoming)
                else:
                    a = self.strips.view(strip, 0 if self.by_rows else slot).rows(writer, rows)
                    masked = isinstance(self.b[0], InPlaceOperand) and self.b[0].ragged
                    micro_kernel(writer, tile, a, b, strip.k_steps, self.knobs, masked, upcoming)
                self._finish(tile, partial, k_block, strip.batch, row, column)

    def _finish(self, tile: RegisterTile, partial: Matrix | None, k_block: Index, *position: Index) -> None:
        """Add the earlier blocks' partial sums. Store the tile after the last block of k, and else save it.

        `partial` has a row for each accumulator.
        """
        if partial is None:
            self.store(tile, *position)
            return
        offsets = {key: partial.offset(number, 0) for number, key in enumerate(tile.indices())}
        with self.writer.when(k_block > 0):
            for key, offset in offsets.items():
                tile[key] += partial.array.load(offset, tile.lanes)
        with self.writer.when(k_block < self.grid.k_blocks - 1):
            for key, offset in offsets.items():
                partial.array.store(offset, tile[key])
        with self.writer.otherwise():
            self.store(tile, *position)

    def _next_panel(self, b: OperandB, strip: MicroPanel, panel: MicroPanel, k_block: Index) -> list[Matrix]:
        """This strip's slice of the panel that replaces this one in the cache: the same task's, or the next task's."""
        if not (isinstance(b, InPlaceOperand) and b.prepacked):
            return []
        grid, first, count = self.grid, self.panels.first, self.panels.count
        same_k = False if self.by_rows else panel.number + 1 < first + count
        more_k = k_block < grid.k_blocks - 1
        number = select(
            same_k, panel.number + 1, (panel.number if self.by_rows else first) + select(more_k, index(0), count)
        )
        k_start = select(same_k, panel.k_start, select(more_k, panel.k_start + grid.block_steps, index(0)))
        following = b.view(MicroPanel(panel.batch, number, k_start, 0))
        strips, own = ceil_div(grid.strips, grid.down), strip.number - self.strips.first
        return prefetch_slices(following, grid.block_steps, strips, own, grid.width // self.gemm.target.lanes)

    def _prefetch_output(self, batch: Index, row: Index, column: Index, k_block: Index) -> None:
        if self.output is None:
            return
        gemm, grid = self.gemm, self.grid
        with self.writer.when(k_block >= grid.k_blocks - 1):
            # For an output that fits L2 it is a loss.
            if highest(4 * gemm.batches * gemm.m * gemm.n) > gemm.threads * gemm.target.l2_bytes:
                prefetch_block(self.writer, self.output(batch).at(row, column), grid.rows, grid.width + 1)
