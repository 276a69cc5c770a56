"""Load a bias, a residual or a mask in the layout of wgmma's accumulators: each lane holds pairs of neighbours."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tilescout.intrinsics import ptx
from tilescout.intrinsics.ptx.arithmetic import join
from tilescout.ir.builder import Index, select
from tilescout.ir.vectors import PrimExpr, constant
from tilescout.schedules.cuda.common.writer import Global, moved


def load_pair(array: Global, start: Index, offset: Index, valid: Sequence[Any], aligned: bool) -> PrimExpr:
    """Two bytes or two halves in one word, zero where they are not valid.

    An `aligned` pair starts at an even offset and is valid as a whole. Without a branch, many such loads overlap.
    """
    if not aligned:
        stored = [array.load(start + offset + each, valid[each]) for each in (0, 1)]
        return join(stored if array.itemsize == 2 else [*stored, *[constant(0, "uint8")] * 2])
    text = f"""{{ .reg .pred valid; setp.ne.b32 valid, $valid, 0; mov.b32 $result, 0;
        @valid ld.global.nc.u{16 * array.itemsize} $result, [$address]; }}"""
    address = moved(array.address(start), offset * array.itemsize)
    return ptx.value(text, "uint32", volatile=True, valid=select(valid[0], 1, 0), address=address)


def prefetch(array: Global, offset: Index) -> PrimExpr:
    """Bring an element's cache line into L2."""
    return ptx.instruction("prefetch.global.L2 [$address];", address=array.address(offset))


def flags(pair: PrimExpr) -> list[PrimExpr]:
    return [(pair & tirx.const(0xFF << shift, "uint32")) != 0 for shift in (0, 8)]
