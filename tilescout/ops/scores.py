"""How attention's scores are scaled and masked, in TensorIR. The definition and the CPU's and CUDA's kernels use it."""

import math

from tilescout.ir.builder import Index, select
from tilescout.ir.vectors import Expression, Let, constant_like
from tilescout.ops.attention import FILL, Attention


def in_base_two(work: Attention) -> bool:
    """Whether a kernel may fold log2(e) into the scale. The lowest float in an additive mask would overflow."""
    return not work.adds_mask


def score_scale(work: Attention) -> float:
    """What q @ k is multiplied by, in a kernel that follows `in_base_two`."""
    return work.scale * math.log2(math.e) if in_base_two(work) else work.scale


def mask_offset(work: Attention, sequence: Index, query: Index, key: Index) -> Index:
    return (sequence * work.q_len + query) * work.kv_len + key


def add_mask(work: Attention, score: Expression, term: Expression, let: Let = lambda _, value: value) -> Expression:
    """A scaled score under its entry in an additive mask."""
    if work.mask != "fill":
        return score + term
    term = let("term", term)
    return select(term <= constant_like(FILL, term), term, score + term)
