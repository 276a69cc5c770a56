"""Tiles in shared memory that cp.async fills and ldmatrix reads, both without bank conflicts."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tilescout.intrinsics.ptx import mma, transfers
from tilescout.intrinsics.ptx.transfers import CHUNK
from tilescout.ir.builder import Index, ceil_div, select
from tilescout.ir.vectors import PrimExpr
from tilescout.schedules.cuda.common.writer import KernelWriter

# The 32 banks hold this many chunks side by side.
_LINE = 8


def pitch(chunks: int) -> int:
    """Bytes from one row to the next. A width that cannot be swizzled is padded to an odd number of chunks."""
    return CHUNK * (chunks if _swizzles(chunks) else chunks | 1)


class SharedTile:
    """`stages` copies of `rows` rows of `chunks` chunks. The same chunk of 8 successive rows covers all the banks."""

    def __init__(self, writer: KernelWriter, stages: int, rows: int, chunks: int) -> None:
        self._writer, self._rows, self._chunks = writer, rows, chunks
        self.start = writer.shared(stages * rows * pitch(chunks), _LINE * CHUNK)
        self._lane = writer.let("lane", writer.thread % 32)

    def fill(self, stage: Index, source: Callable[[Index, Index], tuple[PrimExpr, Any]], absent: int = 0) -> None:
        """Start the copies. `source(row, chunk)` gives an address, and whether to read it or write `absent`."""
        writer, total = self._writer, self._rows * self._chunks
        for each in writer.unrolled("each", ceil_div(total, writer.threads)):
            if writer.threads % self._chunks == 0:
                # Written so that nvcc sees that a thread keeps to one column.
                row, chunk = writer.unflatten(writer.thread, writer.threads, self._chunks)
                row = writer.let("row", row + each * (writer.threads // self._chunks))
            else:
                row, chunk = writer.unflatten(each * writer.threads + writer.thread, total, self._chunks)
            with writer.when(total % writer.threads == 0 or row < self._rows):
                (address, valid), shared = source(row, chunk), writer.let("to", self.address(stage, row, chunk))
                if valid is not True and not absent:
                    writer.evaluate(transfers.copy_async(shared, address, select(valid, CHUNK, 0)))
                    continue
                with writer.when(valid):
                    writer.evaluate(transfers.copy_async(shared, address))
                with writer.otherwise():
                    writer.evaluate(transfers.store("shared", shared, [repeated(absent)] * 4))

    def load_a(self, words: mma.Fragment, stage: Index, row: Index, chunk: Index) -> None:
        """One mma's A fragment, from 16 rows and two chunks."""
        lane = self._lane
        self._writer.evaluate(mma.load_matrices(words, self.address(stage, row + lane % 16, chunk + lane // 16)))

    def load_b(self, words: mma.Fragment, stage: Index, row: Index, chunk: Index, transposed: bool = False) -> None:
        """Two mmas' B fragments. The tile's rows lie along n, or if `transposed` along k."""
        lane = self._lane
        down, across = (lane % 16, lane // 16) if transposed else (lane // 16 * 8 + lane % 8, lane // 8 % 2)
        self._writer.evaluate(mma.load_matrices(words, self.address(stage, row + down, chunk + across), transposed))

    def address(self, stage: Index, row: Index, chunk: Index) -> PrimExpr:
        if _swizzles(self._chunks):
            width = min(self._chunks, _LINE)
            chunk = chunk ^ (row // (_LINE // width) % width)
        return self.start + (stage * self._rows + row) * pitch(self._chunks) + chunk * CHUNK


def repeated(byte: int) -> PrimExpr:
    return tirx.const(byte % 256 * 0x01010101, "uint32")


def _swizzles(chunks: int) -> bool:
    return chunks % _LINE == 0 or chunks in (2, 4)
