"""The last corner of a large workload's output, as a workload of its own whose reference is quick."""

from typing import Any

import numpy as np

from tilescout.ops.attention import Attention
from tilescout.ops.conv2d import Conv2d, Convolution
from tilescout.ops.matmul import Matmul
from tilescout.ops.workload import Workload

# A smaller workload, and the part of each array that it has, where that is not all of it.
Subproblem = tuple[Workload, dict[str, Any]]

# Up to these sizes, a run and its reference take a few milliseconds.
_SMALL_FLOPS, _SMALL_BYTES = 2**26, 2**21
_ROWS, _COLUMNS, _CHANNELS, _SEQUENCES = 64, 128, 16, 3


def is_small(work: Workload) -> bool:
    return work.flops <= _SMALL_FLOPS and work.bytes <= _SMALL_BYTES


def corner_of(work: Workload) -> Subproblem:
    """A small workload is its own corner, and so is a user's function."""
    if is_small(work) or not work.flops:
        return work, {}
    if isinstance(work, Matmul):
        return _matmul(work)
    if isinstance(work, Convolution):
        return _convolution(work)
    return _attention(work) if isinstance(work, Attention) else (work, {})


def _matmul(work: Matmul) -> Subproblem:
    # Block floats share an exponent among sixteen columns.
    top, left = max(0, work.m - _ROWS), max(0, work.n - _COLUMNS) // 16 * 16
    batch, rows, columns, terms = () if work.batch is None else (np.s_[-1:],), np.s_[top:], np.s_[left:], np.s_[:]
    places = {
        "a": (*batch, rows),
        "b": (*batch, columns, terms) if work.trans_b else (*batch, terms, columns),
        **work.epilogue.parts((*batch, rows, columns)),
    }
    return work.replace(batch=work.batch and 1, m=work.m - top, n=work.n - left), places


def _convolution(work: Convolution) -> Subproblem:
    """The last output channels of the last image, in whole groups if there are several."""
    groups = min(work.groups, max(1, _CHANNELS // work.group_oc))
    ic, oc = groups * work.group_ic, min(work.oc, _CHANNELS) if work.groups == 1 else groups * work.group_oc
    image, whole = np.s_[-1:], np.s_[:]
    places = {
        "x": work.in_layout(image, np.s_[-ic:], whole, whole),
        "weight": np.s_[-oc:] if isinstance(work, Conv2d) else np.s_[-ic:, -(oc // groups) :],
        **work.epilogue.parts(work.in_layout(image, np.s_[-oc:], whole, whole)),
    }
    return work.replace(n=1, ic=ic, oc=oc, groups=groups), places


def _attention(work: Attention) -> Subproblem:
    """The last queries of the last head of the last sequences. A causal mask counts from the end, so it holds."""
    batch, q_len = min(work.batch, _SEQUENCES), min(work.q_len, _ROWS)
    sequences, head, rows, whole = np.s_[-batch:], np.s_[-1:], np.s_[-q_len:], np.s_[:]
    places = {
        **dict.fromkeys(("q", "out"), work.in_layout(sequences, head, rows, whole)),
        **dict.fromkeys("kv", work.in_layout(whole if work.page else sequences, head, whole, whole)),
        **dict.fromkeys(("lengths", "table"), sequences),
        "mask": (sequences, whole, rows),
    }
    return work.replace(batch=batch, heads=1, kv_heads=1, q_len=q_len, pages=work.pages), places
