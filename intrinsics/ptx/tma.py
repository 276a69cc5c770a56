"""The tensor memory accelerator (TMA): one thread asks, and it copies a box between global and shared memory.

Coordinates are innermost first. What lies outside the tensor, before it or after, loads as zero and is not stored.
"""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tilescout.intrinsics.ptx import instruction, value
from tilescout.ir.vectors import PrimExpr, constant

# A tensor's address and all its strides are multiples of this.
ALIGNMENT = 16


def swizzled(offset: Any, width: int) -> Any:
    """Where byte `offset` of a box lies if its rows are `width` bytes: eight rows of 16 bytes then cover all banks."""
    return offset ^ ((offset >> 7 & width // 16 - 1) << 4)


def elected() -> PrimExpr:
    """True in one lane of the warp. Under any other test, ptxas wraps each copy in a loop over lanes."""
    text = "{ .reg .pred chosen; elect.sync _|chosen, -1; selp.b32 $result, 1, 0, chosen; }"
    return value(text, "int32", volatile=True) != 0


def prefetch_map(tensor_map: PrimExpr) -> PrimExpr:
    return instruction("prefetch.tensormap [$map];", map=tensor_map)


def evict_first() -> PrimExpr:
    """The L2 policy for what is read once: it displaces more of its own kind, and not what others will read."""
    return value("createpolicy.fractional.L2::evict_first.b64 $result, 1.0;", "uint64")


def load(
    destination: PrimExpr,
    tensor_map: PrimExpr,
    corner: Sequence[Any],
    barrier: PrimExpr,
    blocks: int = 1,
    tap: Sequence[Any] = (),
    policy: PrimExpr | None = None,
) -> PrimExpr:
    """Copy a box to the same address in `blocks` blocks of the cluster, and count its bytes on each one's barrier.

    With an im2col map the box is a run of output pixels from `corner`, and `tap` is the offset within their windows.
    """
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{'.im2col' if tap else ''}"
    opcode += ".mbarrier::complete_tx::bytes"
    operands: dict[str, Any] = {}
    if tap:
        operands["tap"] = [tirx.Cast("uint16", constant(offset)) for offset in tap]
    if blocks > 1:
        opcode += ".multicast::cluster"
        operands["blocks"] = constant(2**blocks - 1, "uint16")
    if policy is not None:
        opcode += ".L2::cache_hint"
        operands["policy"] = policy
    text = f"{opcode} [$destination], [$map, $corner], [$barrier]{''.join(f', ${name}' for name in operands)};"
    return instruction(text, destination=destination, map=tensor_map, corner=list(corner), barrier=barrier, **operands)


def fence_stores() -> PrimExpr:
    """Let TMA see what this thread has written to shared memory."""
    return instruction("fence.proxy.async.shared::cta;")


def store(tensor_map: PrimExpr, corner: Sequence[Any], source: PrimExpr) -> PrimExpr:
    """Start copying a box out, as a group of its own."""
    text = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group [$map, $corner], [$source];"
    return instruction(f"{text} cp.async.bulk.commit_group;", map=tensor_map, corner=list(corner), source=source)


def wait_for_stores(pending: int) -> PrimExpr:
    """Until all but this thread's latest `pending` stores have read their shared memory."""
    return instruction(f"cp.async.bulk.wait_group.read {pending};")
