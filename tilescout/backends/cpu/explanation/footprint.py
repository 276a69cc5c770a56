"""The memory that each loop around a statement touches, worked out from its indices."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tilescout.ir.loops import BufferAccess, Loop, LoopNest, identity

LINE_BYTES = 64
# Past this many separate runs of bytes, a loop's iterations are assumed not to overlap.
_MOST_RUNS = 1 << 18
# Addresses this far apart share a set of L1.
_L1_WAY_BYTES = 4096


@dataclass(frozen=True)
class WorkingSet:
    """The cache lines that one whole run of a loop touches, in bytes for each array."""

    loop: str
    trips: int
    arrays: dict[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.arrays.values())


@dataclass(frozen=True)
class AccessPattern:
    """How the innermost loop strides through one array."""

    array: str
    stride_bytes: int
    used_bytes: int
    line_bytes: int

    def stays_in(self, l1_bytes: int) -> bool:
        """A stride that is a multiple of a power of two uses only some of the cache's sets."""
        aliasing = max(1, math.gcd(self.stride_bytes, _L1_WAY_BYTES) // LINE_BYTES)
        return self.line_bytes * aliasing <= l1_bytes


class Footprints:
    """For the statements directly inside one loop."""

    def __init__(self, nest: LoopNest, loop: Loop) -> None:
        self._evaluate, self._levels = nest.evaluate, _levels(loop)
        self._groups: dict[int, list[BufferAccess]] = {}
        for access in loop.accesses:
            self._groups.setdefault(identity(access.buffer), []).append(access)

    def working_sets(self) -> list[WorkingSet]:
        """From the innermost loop outwards."""
        sizes = {group[0].name: self._sizes(group, self._levels) for group in self._groups.values()}
        return [
            WorkingSet(loop.name, trips, {name: each[depth] for name, each in sizes.items()})
            for depth, (loop, trips) in enumerate(self._levels)
        ]

    def patterns(self) -> list[AccessPattern]:
        patterns = []
        for group in self._groups.values() if self._levels else ():
            first, trips = group[0], self._levels[0][1]
            offsets = self._offsets(first, *self._levels[0])
            used = min(trips, len(offsets)) * len(self._starts(group)) * first.bytes
            stride = int(offsets[1] - offsets[0]) if len(offsets) > 1 else 0
            patterns.append(AccessPattern(first.name, stride, used, self._sizes(group, self._levels[:1])[0]))
        return patterns

    def carried_accumulators(self) -> int:
        """The elements in memory that every iteration updates: loop-carried dependencies."""
        stores = [[each for each in group if each.store] for group in self._groups.values() if self._levels]
        return sum(
            len(self._starts(each)) for each in stores if each and len(self._offsets(each[0], *self._levels[0])) == 1
        )

    def _starts(self, group: list[BufferAccess]) -> np.ndarray:
        return np.unique([self._evaluate(access.indices[-1], {}) * access.element_bytes for access in group])

    def _offsets(self, access: BufferAccess, loop: Loop, trips: int) -> np.ndarray:
        """The distinct offsets in bytes that a loop adds to an access."""
        values = {} if loop.variable is None else {identity(loop.variable): np.arange(min(trips, _MOST_RUNS))}
        offsets = np.unique(self._evaluate(access.indices[-1], values)) * access.element_bytes
        return offsets - offsets[0]

    def _sizes(self, group: list[BufferAccess], levels: list[tuple[Loop, int]]) -> list[int]:
        first, index = group[0], group[0].indices[-1]
        starts, length = self._starts(group), first.bytes
        if isinstance(index, tirx.Ramp) and (stride := self._evaluate(index.stride, {})) != 1:
            length = first.element_bytes
            starts = np.unique(starts[:, None] + np.arange(first.elements) * stride * length)
        starts, ends = _merged(starts, starts + length)
        whole = math.prod(self._evaluate(size, {}) for size in first.buffer.ty.shape) * first.element_bytes
        sizes, copies = [], 1
        for loop, trips in levels:
            offsets = self._offsets(first, loop, trips)
            if len(starts) * len(offsets) > _MOST_RUNS:
                copies *= len(offsets)
            else:
                starts, ends = _merged((starts[:, None] + offsets).ravel(), (ends[:, None] + offsets).ravel())
            first_lines, last_lines = _merged(starts // LINE_BYTES, -(-ends // LINE_BYTES))
            sizes.append(int(min(copies * LINE_BYTES * (last_lines - first_lines).sum(), max(whole, LINE_BYTES))))
        return sizes


def traffic(sets: list[WorkingSet], runs: float, capacity: int) -> float:
    """The bytes that a cache fetches while the innermost loop's body runs `runs` times.

    A loop reuses what it has touched only if one of its iterations fits in the cache.
    """
    for each in sets:
        runs /= each.trips
        if each.bytes > capacity:
            return each.bytes * runs
    return 0.0


def _levels(innermost: Loop) -> list[tuple[Loop, int]]:
    """The loops around a statement with their trip counts. A queue of tasks is one loop over them all."""
    levels = []
    loops = reversed(innermost.loops)
    for loop in loops:
        trips = loop.trips
        launch = next((each for each in loop.outwards() if each.kind == "parallel"), None)
        if loop.kind == "while" and launch and launch.parent:
            trips = loop.runs / max(launch.parent.runs, 1)
            next(each for each in loops if each is launch)
        levels.append((loop, max(1, round(trips))))
    return levels


def _merged(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    gaps = starts[1:] > ends[:-1]
    return starts[np.r_[True, gaps]], ends[np.r_[gaps, True]]
