"""The fastest knobs of a blocked GEMM by the timing model, out of millions, in tens of milliseconds.

Each round prices fewer points more exactly: a lower bound on every way of sharing the output among the cores, then a
closed form on coarse and on fine blocks of k, and last the pipeline itself.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tilescout.family import Knobs, Ranges
from tilescout.schedules.npu.blocking import NpuBlocking

_SHARES = ("m_block", "n_block", "sharding", "k_split")
_BUFFERS = ("order", "sums", "out_depth", "multicast")
# These decide which tasks there are, so an array of points has one value of each.
_STRUCTURE = ("order", "edges", "epilogue", "input_in", "weight_in", "out_in")
_COARSE = {"k_block": (1, 4, 16), "depth": (1, 2)}
# The points that go on from each round.
_FIRST_SHARES, _MOST_SHARES, _REFINED, _SIMULATED = 24, 1000, 128, 64
# The simulation stops once the closed form promises less than this gain.
_WORTH_SIMULATING = 0.003
_AS_FAST = 0.01


class Pricing(Protocol):
    """One workload on one machine. Knobs are arrays, but for those of the structure and for `cycles`."""

    def plan(self, knobs: Knobs) -> NpuBlocking: ...

    def fits(self, knobs: Knobs) -> Any: ...

    def least_cycles(self, knobs: Knobs) -> Any: ...

    def rough_cycles(self, knobs: Knobs) -> Any: ...

    def cycles(self, knobs: Knobs) -> float: ...


def fastest_knobs(ranges: Ranges, pricing: Pricing) -> Knobs:
    """If nothing fits, the first value of each knob."""
    return _Ranking(ranges, pricing).fastest()


class _Ranking:
    """A set of points is a matrix with a column for each, which holds the position of each knob's value."""

    def __init__(self, ranges: Ranges, pricing: Pricing) -> None:
        self._ranges, self._pricing = ranges, pricing
        self._values = {name: np.array(values) for name, values in ranges.items()}
        self._row = {name: row for row, name in enumerate(ranges)}

    def fastest(self) -> Knobs:
        smallest = np.zeros((len(self._ranges), 1), np.int16)
        shares = self._shares(smallest)
        bounds = self._pricing.least_cycles(self._knobs(shares))
        order = np.argsort(bounds, kind="stable")[:_MOST_SHARES]
        shares, bounds = shares[:, order], bounds[order]
        points, times = self._coarse(shares[:, :_FIRST_SHARES])
        rest = shares[:, _FIRST_SHARES : np.searchsorted(bounds, times.min(initial=math.inf))]
        points, times = map(np.hstack, zip((points, times), self._coarse(rest), strict=True))
        if not times.size:
            return self._point(smallest[:, 0])
        points, times = self._best_of_each(points[:, np.argsort(times, kind="stable")[:_REFINED]], self._all(*_COARSE))
        best, least = points[:, 0], math.inf
        for column in np.argsort(times, kind="stable")[:_SIMULATED]:
            if times[column] > least * (1 - _WORTH_SIMULATING):
                break
            if (cycles := self._pricing.cycles(self._point(points[:, column]))) < least:
                best, least = points[:, column], cycles
        return self._widest_split(self._point(best), least)

    def _widest_split(self, knobs: Knobs, cycles: float) -> Knobs:
        """Of splits that the model can barely tell apart, the widest depends least on one core's own rates."""
        for split in reversed([each for each in self._ranges["k_split"] if each > knobs["k_split"] > 1]):
            wider = knobs | {"k_split": split}
            one_wave = math.prod(self._pricing.plan(wider).waves) == 1
            if one_wave and self._pricing.fits(wider) and self._pricing.cycles(wider) <= cycles * (1 + _AS_FAST):
                return wider
        return knobs

    def _shares(self, smallest: np.ndarray) -> np.ndarray:
        """The ways to share the output out, less those that cannot fit or that repeat another."""
        points = self._crossed(smallest, self._all(*_SHARES))
        knobs = self._knobs(points)
        plan = self._pricing.plan(knobs)
        target, blocks = plan.target, plan.blocks
        keep = plan.m_block * plan.n_block * plan.accumulator_tile_bytes <= max(
            target.l1_bytes, target.accumulator_bytes
        )
        # Splitting k is for the cores that the output leaves idle.
        keep &= self._useful("k_split", points, blocks.batches * blocks.m * blocks.n <= target.cores)
        along = np.where(knobs["sharding"] == "height", blocks.m > target.rows, blocks.n > target.columns)
        return points[:, keep & self._useful("sharding", points, along | (blocks.batches > 1))]

    def _coarse(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = self._crossed(shares, self._all(*_BUFFERS))
        knobs = self._knobs(points)
        plan = self._pricing.plan(knobs)
        (batches, rows, columns), order = plan.waves, self._values["order"][points[self._row["order"]]]
        twice = 2 * plan.m_block * plan.n_block * plan.accumulator_tile_bytes
        keep = self._useful("order", points, np.where(order == "weight", rows, columns) > 1)
        keep &= self._useful("out_depth", points, batches * rows * columns > 1)
        keep &= self._useful("sums", points, twice > plan.target.accumulator_bytes)
        keep &= self._useful("multicast", points, plan.cores[1] * plan.cores[2] > 1)
        nearest = {
            name: np.unique(np.searchsorted(self._values[name][:-1], wanted)) for name, wanted in _COARSE.items()
        }
        return self._best_of_each(points[:, keep], nearest)

    def _best_of_each(self, points: np.ndarray, choices: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each point with the best of these choices, and its rough time. Points that never fit are dropped."""
        count, crossed = math.prod(map(len, choices.values())), self._crossed(points, choices)
        times = np.full(crossed.shape[1], math.inf)
        for columns in self._alike(crossed):
            columns = columns[self._pricing.fits(self._knobs(crossed[:, columns]))]
            if columns.size:
                times[columns] = self._pricing.rough_cycles(self._knobs(crossed[:, columns]))
        best = times.reshape(-1, count).argmin(axis=1) + count * np.arange(points.shape[1])
        best = best[np.isfinite(times[best])]
        return crossed[:, best], times[best]

    def _alike(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """The columns of each set of points that have the same tasks."""
        kinds = 2 * points[self._row["order"]] + (self._values["k_split"][points[self._row["k_split"]]] > 1)
        return (np.flatnonzero(kinds == kind) for kind in np.flatnonzero(np.bincount(kinds)))

    def _useful(self, name: str, points: np.ndarray, condition: Any) -> np.ndarray:
        """Only a knob's first value needs no reason."""
        return (points[self._row[name]] == 0) | condition

    def _all(self, *names: str) -> dict[str, np.ndarray]:
        return {name: np.arange(len(self._ranges[name])) for name in names}

    def _crossed(self, points: np.ndarray, choices: Mapping[str, np.ndarray]) -> np.ndarray:
        for name, positions in choices.items():
            count, points = points.shape[1], points.repeat(len(positions), axis=1)
            points[self._row[name]] = np.tile(positions, count)
        return points

    def _knobs(self, points: np.ndarray) -> Knobs:
        return {
            name: self._ranges[name][row[0] if row.size else 0] if name in _STRUCTURE else self._values[name][row]
            for name, row in zip(self._ranges, points, strict=True)
        }

    def _point(self, positions: Sequence[int] | np.ndarray) -> Knobs:
        return {
            name: values[position] for (name, values), position in zip(self._ranges.items(), positions, strict=True)
        }
