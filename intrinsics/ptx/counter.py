"""Counters in global memory, by which one block tells another that its results are written."""

from tilescout.intrinsics.ptx import instruction
from tilescout.ir.vectors import PrimExpr


def arrive(counter: PrimExpr) -> PrimExpr:
    """Add one. Whoever sees that also sees the earlier writes of this thread, and of those it synchronised with."""
    return instruction("red.release.gpu.global.add.u32 [$counter], 1;", counter=counter)


def wait(counter: PrimExpr, count: int) -> PrimExpr:
    """Until it has reached `count`."""
    text = """{ .reg .pred early; .reg .b32 seen;
        waiting: ld.acquire.gpu.global.u32 seen, [$counter];
        setp.lt.u32 early, seen, $count; @early bra waiting; }"""
    return instruction(text, counter=counter, count=count)
