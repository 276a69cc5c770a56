"""The warp-wide tensor core instructions of sm_80 and later.

One mma accumulates 16 rows by 8 columns, over 32 bytes of k. With `lane = 4 * g + q`, a thread holds the accumulators
at rows g and g + 8 and columns 2q and 2q + 1, and word q of each 16 bytes of A's row g or B's column g.
"""

import itertools
from collections.abc import Sequence

from tilescout.intrinsics.ptx import Updated, Written, instruction
from tilescout.ir.dtypes import BYTES, HALVES, TYPES
from tilescout.ir.vectors import PrimExpr

ROWS, COLUMNS, DEPTH_BYTES = 16, 8, 32
# The types of A and B that it multiplies.
FACTORS = {*((half, half) for half in HALVES), *itertools.product(BYTES, BYTES)}
Fragment = Sequence[PrimExpr]


def multiply(accumulators: Fragment, a: Fragment, b: Fragment, a_type: str, b_type: str) -> PrimExpr:
    """accumulators[4] += a[4] @ b[2]."""
    left, right = TYPES[a_type], TYPES[b_type]
    total = TYPES[left.accumulator].ptx
    form = f"m{ROWS}n{COLUMNS}k{8 * DEPTH_BYTES // left.bits}.row.col.{total}.{left.ptx}.{right.ptx}.{total}"
    text = f"mma.sync.aligned.{form} $sums, $left, $right, $sums;"
    return instruction(text, memory=False, sums=Updated(accumulators), left=a, right=b)


def load_matrices(words: Fragment, address: PrimExpr, transposed: bool = False) -> PrimExpr:
    """Four 8x8 matrices of 16-bit values from shared memory. Lane 8i + r gives the address of row r of matrix i."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 $words, [$address];"
    return instruction(text, words=Written(words), address=address)
