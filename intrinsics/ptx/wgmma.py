"""Hopper's warpgroup matrix instruction: accumulators[64, n] += A[64, k] @ B[k, n], asynchronously.

Four warps issue it together. Warp w holds rows 16w to 16w + 15 of the accumulators, as `position` says. An operand in
shared memory has rows of 128 bytes, swizzled as TMA writes them, and is named by a descriptor. k is 32 bytes: 16
halves, or 32 values of 8 bits, which must be k-major.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilescout.intrinsics.ptx import Updated, Written, instruction
from tilescout.ir.dtypes import BYTES, FLOAT8S, HALVES, TYPES
from tilescout.ir.vectors import PrimExpr

THREADS = 128
ROWS = 64
WARP_ROWS = 16
# For halves.
DEPTH = 16
DEPTH_BYTES = 32
MOST_COLUMNS = 256
ROW_BYTES = 128
# The types of A and B that it multiplies.
FACTORS = {*((each, each) for each in (*HALVES, *FLOAT8S)), *itertools.product(BYTES, BYTES)}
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
    left, right = TYPES[a_type], TYPES[b_type]
    shape = f"m{ROWS}n{2 * len(accumulators)}k{8 * DEPTH_BYTES // left.bits}"
    # Floats have a sign for each operand, and halves also say how each lies.
    orders = [int(each.transposed) for each in (a, b) if isinstance(each, Descriptor) and a_type in HALVES]
    options = "".join(f", {each}" for each in ([] if a_type in BYTES else [1, 1, *orders]))
    text = f"""{{ .reg .pred adding; .reg .b64 a, b; setp.ne.b32 adding, $add, 0;
        {f"mov.b64 a, {{$left, {_LAYOUT}}};" * shared} mov.b64 b, {{$right, {_LAYOUT}}};
        wgmma.mma_async.sync.aligned.{shape}.{TYPES[left.accumulator].ptx}.{left.ptx}.{right.ptx}
        $sums, {"a" if shared else "$left"}, b, adding{options}; }}"""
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


def store_matrices(address: PrimExpr, words: Sequence[PrimExpr], transposed: bool = False) -> PrimExpr:
    """Write a warp's 16 by 16 accumulators, packed in pairs. Lane i addresses row i % 16, column i // 16 * 8.

    If each 8 by 8 of them is `transposed`, it addresses column i // 16 * 8 + i % 8, from row i & 8.
    """
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$address], $words;"
    return instruction(text, address=address, words=words)


def resize_registers(count: int, grow: bool) -> PrimExpr:
    """Give each thread of this warpgroup `count` registers, from or to the block's pool."""
    return instruction(f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")
