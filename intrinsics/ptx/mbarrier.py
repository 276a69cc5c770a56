"""Hopper's barriers in shared memory, and the named barriers that order warpgroups.

An mbarrier's phase ends when the expected threads have arrived and the expected bytes have landed. It then starts over.
"""

from typing import Any

from tilescout.intrinsics.ptx import instruction
from tilescout.ir.vectors import PrimExpr

BYTES = 8


def initialise(barrier: PrimExpr, arrivals: int) -> PrimExpr:
    return instruction("mbarrier.init.shared::cta.b64 [$barrier], $arrivals;", barrier=barrier, arrivals=arrivals)


def fence_initialisation() -> PrimExpr:
    """Make this thread's new barriers visible to TMA and the cluster, once it has synchronised."""
    return instruction("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")


def expect(barrier: PrimExpr, size: int) -> PrimExpr:
    """Arrive, and keep the phase open until `size` more bytes have landed."""
    return instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;", barrier=barrier, size=size)


def arrive(barrier: PrimExpr) -> PrimExpr:
    return instruction("mbarrier.arrive.shared::cta.b64 _, [$barrier];", barrier=barrier)


def arrive_in_cluster(barrier: PrimExpr) -> PrimExpr:
    """For an address from `cluster.address_in`."""
    return instruction("mbarrier.arrive.shared::cluster.b64 _, [$barrier];", barrier=barrier)


def wait(barrier: PrimExpr, parity: Any) -> PrimExpr:
    """Until the latest phase of this parity has ended. On a new barrier, parity 1 passes at once."""
    text = """{ .reg .pred ended;
        waiting: mbarrier.try_wait.parity.shared::cta.b64 ended, [$barrier], $parity;
        @!ended bra waiting; }"""
    return instruction(text, barrier=barrier, parity=parity)


def sync_named(number: Any, threads: int) -> PrimExpr:
    """Wait at a named barrier, from 1 to 15, until `threads` have arrived."""
    return instruction(f"bar.sync $number, {threads};", number=number)


def arrive_named(number: Any, threads: int) -> PrimExpr:
    """Arrive at a named barrier without waiting."""
    return instruction(f"bar.arrive $number, {threads};", number=number)
