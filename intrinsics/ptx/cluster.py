"""Clusters: blocks that run at the same time on neighbouring multiprocessors, and reach each other's shared memory."""

from typing import Any

from tilescout.intrinsics.ptx import instruction, value
from tilescout.ir.vectors import PrimExpr


def address_in(rank: Any, address: PrimExpr) -> PrimExpr:
    """The same offset in block `rank` of the cluster: distributed shared memory."""
    return value("mapa.shared::cluster.u32 $result, $address, $rank;", "int32", address=address, rank=rank)


def arrive(release: bool) -> PrimExpr:
    """With `release`, what this thread has written is visible to those that then wait. That costs a memory fence."""
    return instruction(f"barrier.cluster.arrive.{'release' if release else 'relaxed'};")


def wait() -> PrimExpr:
    """Until every thread of the cluster has arrived."""
    return instruction("barrier.cluster.wait.acquire;")
