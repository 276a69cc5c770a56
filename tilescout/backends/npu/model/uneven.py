"""Loops whose length depends on the core or on the iteration around them, as under a causal mask.

Such a loop is timed at its mean length on the busiest core. That is seldom whole, so it is rounded up, and each of its
tasks takes a share of its time.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tilescout.errors import ScheduleError
from tilescout.ir.loops import Loop, LoopNest, identity

# A length is evaluated at this many iterations of the loops around it, at most.
MOST_POINTS = 1 << 22
# A length that is read from memory is clamped, and so counts at its longest.
_LOADED = 1 << 30


@dataclass(frozen=True)
class Shares:
    """Of the iterations that `max_extent` implies, those that the busiest core runs, and that the mean core does."""

    busiest: float = 1.0
    mean: float = 1.0


def even_out(nest: LoopNest) -> dict[Loop, Shares]:
    """Set each uneven loop's `max_extent`, and return the shares of the statements in it."""
    shares: dict[Loop, Shares] = {}
    # The innermost go first, since they have the work that makes a core the busiest.
    for loop in reversed(list(nest.root.walk())):
        if _is_uneven(loop) and loop not in shares:
            shares |= _even_out(nest, loop.loops)
    return shares


def _is_uneven(loop: Loop) -> bool:
    if not isinstance(loop.node, tirx.For) or loop.extent is not None:
        return False
    length = loop.node.extent
    return not (isinstance(length, tirx.Min) and any(isinstance(each, tirx.IntImm) for each in (length.a, length.b)))


def _even_out(nest: LoopNest, loops: list[Loop]) -> dict[Loop, Shares]:
    counts = _iterations(nest, loops)
    busiest, shares, implied, outer = np.argmax(counts[-1]), {}, 1, 1.0
    for loop, count in zip(loops, counts, strict=True):
        if loop.kind == "parallel":
            continue
        own = float(count[busiest])
        if _is_uneven(loop):
            loop.max_extent = max(1, math.ceil(own / outer)) if outer else 1
        implied, outer = implied * loop.max_extent, own
        shares[loop] = Shares(own / implied, float(count.mean()) / implied) if implied else Shares()
    return shares


def _iterations(nest: LoopNest, loops: list[Loop]) -> list[np.ndarray]:
    """For each of a nest of loops, its iterations on each core."""
    buffers = (*nest.function.params, *getattr(getattr(nest.function.body, "block", None), "alloc_buffers", ()))
    values: dict[int, Any] = dict.fromkeys(map(identity, buffers), _LOADED)
    # Each loop adds an axis in front. The innermost's lengths are only summed.
    running, counts = np.ones((), bool), []
    for loop in loops:
        lengths = np.maximum(nest.evaluate(loop.node.extent, dict(values)), 0) * running
        counts.append(lengths)
        if loop is not loops[-1]:
            if (points := int(lengths.max()) * lengths.size) > MOST_POINTS:
                raise ScheduleError(
                    f"The loop {loops[-1].name} varies in length over {points:,} iterations of the loops around it, "
                    f"and the model takes {MOST_POINTS:,}. Use larger blocks."
                )
            values[identity(loop.variable)] = steps = np.arange(lengths.max()).reshape(-1, *[1] * lengths.ndim)
            running = steps < lengths
    grid = np.ones([loop.max_extent if loop.kind == "parallel" else 1 for loop in reversed(loops[:-1])], int)
    serial = [
        tuple(axis for axis in range(each.ndim) if loops[each.ndim - 1 - axis].kind != "parallel") for each in counts
    ]
    return [(each.sum(axes, keepdims=True) * grid).ravel() for each, axes in zip(counts, serial, strict=True)]
