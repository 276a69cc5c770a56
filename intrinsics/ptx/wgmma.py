"""Hopper's warpgroup matrix instruction: accumulators[64, n] += A[64, 16] @ B[16, n], asynchronously.

Four warps issue it together. Warp w holds rows 16w to 16w + 15 of the accumulators, as `position` says. An operand in
shared memory has rows of 128 bytes, swizzled as TMA writes them, and is named by a descriptor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilescout.intrinsics.ptx import Updated, Written, instruction
from tilescout.ir.dtypes import TYPES
from tilescout.ir.vectors import PrimExpr

THREADS = 128
ROWS = 64
WARP_ROWS = 16
DEPTH = 16
MOST_COLUMNS = 256
ROW_BYTES = 128
# A descriptor's upper word: groups of eight rows are 1024 bytes apart, and the swizzle is 128 bytes wide.
_LAYOUT = (8 * ROW_BYTES >> 4) | 1 << 30


class Descriptor(NamedTuple):
    """An operand in shared memory. It is k-major, or m- or n-major if it is `transposed`."""

    # The lower word, which is all that varies.
    word: Any
    transposed: bool = False

    def moved(self, offset: Any) -> "Descriptor":
        return Descriptor(self.word + offset // 16, self.transposed)


def describe(address: PrimExpr, transposed: bool, panel_bytes: int) -> Descriptor:
    """A transposed operand wider than a row goes on `panel_bytes` later."""
    # In a cluster, the upper bits of a shared address are the block's rank.
    return Descriptor(((address & 0x3FFFF) >> 4) + ((panel_bytes >> 4 if transposed else 1) << 16), transposed)


def position(lane: Any, register: Any) -> tuple[Any, Any]:
    """The row, among its warp's 16, and the column of one of a lane's accumulators."""
    return (lane >> 2) + register // 2 % 2 * 8, (lane & 3) * 2 + (register // 4 * 8 + register % 2)


def multiply(
    accumulators: Sequence[PrimExpr],
    a: Descriptor | list[PrimExpr],
    b: Descriptor,
    a_type: str,
    b_type: str,
    add: Any,
) -> PrimExpr:
    """`a` may be four words that hold 16 columns of accumulators as `a_type`. If `add` is 0, it overwrites."""
    shared = isinstance(a, Descriptor)
    order = f"{int(a.transposed)}, " if isinstance(a, Descriptor) else ""
    text = f"""{{ .reg .pred adding; .reg .b64 a, b; setp.ne.b32 adding, $add, 0;
        {f"mov.b64 a, {{$left, {_LAYOUT}}};" * shared} mov.b64 b, {{$right, {_LAYOUT}}};
        wgmma.mma_async.sync.aligned.m{ROWS}n{2 * len(accumulators)}k{DEPTH}.f32.{TYPES[a_type].ptx}.{TYPES[b_type].ptx}
        $sums, {"a" if shared else "$left"}, b, adding, 1, 1, {order}{int(b.transposed)}; }}"""
    first = a.word if isinstance(a, Descriptor) else a
    # Accumulators that are certain to be overwritten need not be kept alive until here.
    use = Written if isinstance(add, int) and not add else Updated
    return instruction(text, sums=use(list(accumulators)), left=first, right=b.word, add=add)


def fence(registers: Sequence[PrimExpr] = ()) -> PrimExpr:
    """Before a group of wgmmas. Ordinary writes to `registers` are kept ahead of it."""
    return instruction("wgmma.fence.sync.aligned;", registers=Updated(list(registers)))


def commit() -> PrimExpr:
    return instruction("wgmma.commit_group.sync.aligned;")


def wait(pending: int, registers: Sequence[PrimExpr] = ()) -> PrimExpr:
    """Until all but the latest `pending` groups are done. Reads of `registers` are kept behind it."""
    return instruction(f"wgmma.wait_group.sync.aligned {pending};", registers=Updated(list(registers)))


def store_matrices(address: PrimExpr, words: Sequence[PrimExpr]) -> PrimExpr:
    """Write a warp's 16 by 16 accumulators, packed in pairs. Lane i addresses row i % 16, column i // 16 * 8."""
    return instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$address], $words;", address=address, words=words)


def resize_registers(count: int, grow: bool) -> PrimExpr:
    """Give each thread of this warpgroup `count` registers, from or to the block's pool."""
    return instruction(f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")
