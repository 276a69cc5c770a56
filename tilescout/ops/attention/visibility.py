"""Which keys a mask of positions shows to each query. The mask is evaluated, so its spelling does not matter."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from tilescout.ir.expression import Expression, evaluate
from tilescout.ops.attention.scoring import HEAD, SEQUENCE, positions_at

# The mask is evaluated at this many positions at a time. One with more than the most would take minutes.
_CHUNK, _MOST_POSITIONS = 1 << 20, 1 << 31


class Visibility(NamedTuple):
    """For each query, over all sequences and heads. An empty range starts at kv_len and ends at 0."""

    # It sees no key outside this range.
    first: np.ndarray
    end: np.ndarray
    # It sees every key of this range.
    shown_first: np.ndarray
    shown_end: np.ndarray
    # The fewest keys that it sees, and the mean.
    least: np.ndarray
    mean: np.ndarray


@functools.lru_cache(maxsize=64)
def visibility(mask: Expression, batch: int, heads: int, q_len: int, kv_len: int) -> Visibility:
    planes = list(
        itertools.product(range(batch if SEQUENCE in mask.loads else 1), range(heads if HEAD in mask.loads else 1))
    )
    if len(planes) * q_len * kv_len > _MOST_POSITIONS:
        return Visibility(*(np.full(q_len, each) for each in (0, kv_len, kv_len, 0, 0, kv_len)))
    chunks, step, keys = [], max(1, _CHUNK // kv_len), np.arange(kv_len)
    for start in range(0, q_len, step):
        queries = np.arange(start, min(start + step, q_len))[:, None]
        anywhere, everywhere = (np.full((len(queries), kv_len), each) for each in (False, True))
        counts = []
        for plane in planes:
            shown = np.broadcast_to(evaluate(mask, positions_at(*plane, queries, keys, kv_len)), anywhere.shape)
            anywhere |= shown
            everywhere &= shown
            counts.append(shown.sum(axis=1, dtype=np.int32))
        chunks.append((*_hull(anywhere), *_last_run(everywhere), np.min(counts, axis=0), np.mean(counts, axis=0)))
    return Visibility(*map(np.concatenate, zip(*chunks, strict=True)))


def _hull(shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    some, keys = shown.any(axis=1), shown.shape[1]
    return np.where(some, shown.argmax(axis=1), keys), np.where(some, keys - shown[:, ::-1].argmax(axis=1), 0)


def _last_run(shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    end = _hull(shown)[1]
    starts = shown.copy()
    starts[:, 1:] &= ~shown[:, :-1]
    return np.where(end > 0, _hull(starts)[1] - 1, shown.shape[1]), end


class Staircase(NamedTuple):
    """clamp(query // tread * rise + offset, lowest, highest): a bound that a kernel finds in a few instructions."""

    tread: int
    rise: int
    offset: int
    lowest: int
    highest: int

    def unclamped(self, query: Any) -> Any:
        return query // self.tread * self.rise + self.offset

    @classmethod
    def above(cls, values: np.ndarray) -> "Staircase":
        """At a query, it is at least the values of that query and of all earlier ones."""
        values = np.maximum.accumulate(values)
        stairs, gaps = cls._along(values)
        return stairs._replace(offset=int(max(gaps[values > stairs.lowest], default=0)))

    @classmethod
    def below(cls, values: np.ndarray) -> "Staircase":
        """At a query, it is at most the values of that query and of all later ones."""
        values = np.minimum.accumulate(values[::-1])[::-1]
        stairs, gaps = cls._along(values)
        return stairs._replace(offset=int(min(gaps[values < stairs.highest], default=0)))

    @classmethod
    def _along(cls, values: np.ndarray) -> tuple["Staircase", np.ndarray]:
        """Stairs with the usual step of some rising values, and how far each value is above them."""
        steps = np.flatnonzero(np.diff(values))
        tread = int(np.median(np.diff(steps))) if len(steps) > 1 else int(steps[0]) + 1 if len(steps) else 1
        rise = int(np.median(np.diff(values)[steps])) if len(steps) else 0
        # Kernels count in 32 bits.
        stairs = cls(tread, min(rise, 2**30 // (len(values) + 256)), 0, int(values[0]), int(values[-1]))
        return stairs, values - stairs.unclamped(np.arange(len(values)))
