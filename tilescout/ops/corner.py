"""The corners of a large workload's output, as a workload of its own whose reference is quick."""

from typing import Any

import numpy as np

from tilescout.ops.attention.workload import Attention, ScoredAttention
from tilescout.ops.contraction import Recognised
from tilescout.ops.conv2d import Conv2d, Convolution
from tilescout.ops.float8 import BLOCK
from tilescout.ops.matmul import Matmul
from tilescout.ops.normalisations import Normalisation
from tilescout.ops.workload import Workload

# A smaller workload, and the slice of each array that it uses. An array that is not listed is used whole.
Subproblem = tuple[Workload, dict[str, Any]]

# Up to these sizes, a run and its reference take a few milliseconds.
_SMALL_FLOPS, _SMALL_BYTES = 2**26, 2**21
_ROWS, _COLUMNS, _CHANNELS, _SEQUENCES = 64, 128, 16, 4


def is_small(work: Workload) -> bool:
    return work.flops <= _SMALL_FLOPS and work.bytes <= _SMALL_BYTES


def corner_of(work: Workload) -> Subproblem:
    """A small workload is its own corner."""
    if is_small(work) or not work.flops or isinstance(work, Recognised):
        return work, {}
    if isinstance(work, Normalisation):
        rows = _ends(work.rows, _SEQUENCES)
        return work.replace(rows=len(rows)), dict.fromkeys(("x", "out"), (rows,))
    if isinstance(work, Matmul):
        return _matmul(work)
    if isinstance(work, Convolution):
        return _convolution(work)
    return _attention(work) if isinstance(work, Attention) else (work, {})


def _ends(size: int, count: int, block: int = 1) -> np.ndarray:
    """About `count` indices from both ends, since a kernel has other code for its whole tiles than for its last."""
    tail = max(0, size - (count + 1) // 2) // block * block
    return np.r_[: min(count // 2, tail), tail:size]


def _crossed(part: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy would pair the rows with the columns."""
    return (*part[:-2], *np.ix_(*part[-2:])) if sum(isinstance(each, np.ndarray) for each in part) == 2 else part


def _blocks(index: Any) -> Any:
    return index[::BLOCK] // BLOCK if isinstance(index, np.ndarray) else index


def _matmul(work: Matmul) -> Subproblem:
    # Block floats share an exponent among sixteen columns.
    rows, columns = _ends(work.m, _ROWS), _ends(work.n, _COLUMNS, 16)
    if work.has_block_scales:
        columns = _ends(work.n, 2 * BLOCK, BLOCK)
    batch, terms = () if work.batch is None else (np.s_[-1:],), np.s_[:]
    slices = {
        "a": (*batch, rows),
        "b": (*batch, columns, terms) if work.trans_b else (*batch, terms, columns),
        **dict.fromkeys(("scales", "zeros") if work.coded else (), (columns,)),
        **{name: _crossed(part) for name, part in work.epilogue.parts((*batch, rows, columns)).items()},
    }
    if work.has_block_scales:
        slices |= {"a_scale": slices["a"], "b_scale": tuple(_blocks(each) for each in slices["b"])}
    return work.replace(batch=work.batch and 1, m=len(rows), n=len(columns)), slices


def _convolution(work: Convolution) -> Subproblem:
    """The first and last output channels of the last image, in whole groups if there are several."""
    groups = _ends(work.groups, max(1, _CHANNELS // work.group_oc))
    members = _ends(work.oc, _CHANNELS) if work.groups == 1 else np.arange(work.group_oc)
    ic = np.add.outer(groups * work.group_ic, np.arange(work.group_ic)).ravel()
    oc = np.add.outer(groups * work.group_oc, members).ravel()
    image, whole = np.s_[-1:], np.s_[:]
    slices = {
        "x": work.in_layout(image, ic, whole, whole),
        "weight": oc if isinstance(work, Conv2d) else np.ix_(ic, members),
        **work.epilogue.parts(work.in_layout(image, oc, whole, whole)),
    }
    return work.replace(n=1, ic=len(ic), oc=len(oc), groups=len(groups)), slices


def _attention(work: Attention) -> Subproblem:
    """The last queries, where a causal mask counts from, of the last head of the first and last sequences."""
    # The first sequences between them have every short length of the edge cases.
    sequences, q_len = np.unique([*range(min(work.batch, _SEQUENCES)), work.batch - 1]), min(work.q_len, _ROWS)
    # A score counts sequences from the first one given, so they must be neighbours.
    sequences = sequences[-1:] if isinstance(work, ScoredAttention) else sequences
    head, rows, whole = np.s_[-1:], np.s_[-q_len:], np.s_[:]
    slices = {
        **dict.fromkeys(("q", "out"), work.in_layout(sequences, head, rows, whole)),
        **dict.fromkeys("kv", work.in_layout(whole if work.page else sequences, head, whole, whole)),
        **dict.fromkeys(("lengths", "table"), sequences),
        "mask": (sequences, head, rows),
    }
    part = work.replace(batch=len(sequences), heads=1, kv_heads=1, q_len=q_len, pages=work.pages)
    return part.starting_at(int(sequences[0]), work.heads - 1, work.q_len - q_len), slices
