"""Moves between a GPU's global memory, shared memory and registers. Most are calls to evaluate as statements."""

from collections.abc import Sequence

from tilescout.intrinsics.ptx import Written, instruction, value
from tilescout.ir.vectors import PrimExpr

# The widest access, in bytes. Every access is aligned to its own size.
CHUNK = 16


def load(space: str, words: Sequence[PrimExpr], address: PrimExpr) -> PrimExpr:
    """One, two or four 32-bit registers from "shared", "global", or "global.nc" if the launch does not write it."""
    return instruction(f"ld.{space}{_vector(words)}.b32 $words, [$address];", words=Written(words), address=address)


def load_once(address: PrimExpr, dtype: str) -> PrimExpr:
    """A 16-bit or 32-bit value from global memory, whose line the caches then evict first."""
    return value(f"ld.global.cs.b{dtype[-2:]} $result, [$address];", dtype, address=address)


def store_bytes(address: PrimExpr, word: PrimExpr) -> PrimExpr:
    """The lower two of a word's, to shared memory."""
    return instruction("st.shared.b16 [$address], $word;", address=address, word=word)


def store(space: str, address: PrimExpr, words: Sequence[PrimExpr]) -> PrimExpr:
    return instruction(f"st.{space}{_vector(words)}.b32 [$address], $words;", address=address, words=words)


def copy_async(destination: PrimExpr, source: PrimExpr, size: PrimExpr | None = None) -> PrimExpr:
    """Start copying a chunk from global to shared memory. With a `size` of 0 nothing is read, and zeros are written."""
    text = f"cp.async.cg.shared.global.L2::128B [$destination], [$source], {CHUNK}"
    if size is None:
        return instruction(f"{text};", destination=destination, source=source)
    return instruction(f"{text}, $size;", destination=destination, source=source, size=size)


def commit_copies() -> PrimExpr:
    """Make one group of the copies that this thread has started since the last."""
    return instruction("cp.async.commit_group;")


def wait_for_copies(pending: int) -> PrimExpr:
    """Until no more than the latest `pending` of this thread's groups are unfinished."""
    return instruction(f"cp.async.wait_group {pending};")


def synchronise_warp() -> PrimExpr:
    return instruction("bar.warp.sync -1;")


def wait_for_last_launch() -> PrimExpr:
    """What a launch that overlaps the one before it does before it reads that one's results. Needs sm_90."""
    return instruction("griddepcontrol.wait;")


def start_next_launch() -> PrimExpr:
    """Let a launch that overlaps this one start before this one ends. Needs sm_90."""
    return instruction("griddepcontrol.launch_dependents;")


def _vector(words: Sequence[PrimExpr]) -> str:
    return f".v{len(words)}" if len(words) > 1 else ""
