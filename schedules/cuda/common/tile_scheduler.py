"""The tile scheduler: how a GEMM is cut into tiles, the order of the tiles, and how split-K divides each."""

from collections.abc import Sequence

from tilescout.ir.builder import Index, ceil_div, larger, select, smaller
from tilescout.ir.sizes import highest
from tilescout.ir.vectors import constant
from tilescout.schedules.cuda.common.gemm import Gemm
from tilescout.schedules.cuda.common.writer import KernelWriter, divide


def sizes_for(length: int, sizes: Sequence[int]) -> list[int]:
    """The tile sizes up to the first that covers `length`, and at least two."""
    return [size for index, size in enumerate(sizes) if index < 2 or sizes[index - 1] < length]


class TileScheduler:
    """A tile is `rows` by `columns` outputs and a k tile is `depth` deep. `splits` blocks share a tile's k tiles."""

    def __init__(self, gemm: Gemm, rows: int, columns: int, depth: int, splits: int, band: int) -> None:
        self._splits, self._band = splits, band
        # One batch's tiles.
        self.down, self.across = ceil_div(gemm.m, rows), ceil_div(gemm.n, columns)
        self.tiles = gemm.batches * self.down * self.across
        self.k_tiles = ceil_div(gemm.k, depth)
        self.k_tiles_per_split = ceil_div(self.k_tiles, splits)

    def rasterise(self, writer: KernelWriter, tile: Index, serpentine: bool = False) -> tuple[Index, Index]:
        """The row and the column, in tiles, of a batch's tile number `tile`.

        Tiles go column by column within bands of rows, so the blocks of a wave share more of A and B in L2. With
        `serpentine`, every other band runs backwards, and so starts on the columns of B that are still there.
        """
        height = min(self._band, highest(self.down))
        band, within = writer.unflatten(tile, ceil_div(self.down, height), height * self.across)
        # The last band may be shorter. Dividing by a variable height gives mma its shortest mainloop, while a
        # persistent block, which comes here for each tile, chooses between two divisions by constants.
        rest = self.down % height
        if not serpentine:
            own = writer.let("height", smaller(height, self.down - band * height)) if rest else height
            return band * height + within % own, within // own
        column, row = divide(within, height)
        if rest:
            last = band == constant(self.down // height)
            column, row = (
                select(last, *each) for each in zip(divide(within, larger(rest, 1)), (column, row), strict=True)
            )
        return row + band * height, select(band % 2 == 1, self.across - 1 - column, column)

    def first_k_tile(self, split: Index, equal: bool = False) -> Index:
        """Where a split starts, and so where the one before it stops. Their lengths differ by one at most.

        With `equal` they all take `k_tiles_per_split`, for a mainloop of constant length that masks what is past k.
        """
        return split * self.k_tiles_per_split if equal else split * self.k_tiles // self._splits
