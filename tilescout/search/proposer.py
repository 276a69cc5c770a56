"""Decide which candidates to measure next."""

import itertools
import random
from collections.abc import Sequence

from tilescout.logs.record import Record
from tilescout.search.model import CostModel
from tilescout.space import Candidate, Space

# The model ranks the points around this many of the fastest records.
_PARENTS = 4
_RANDOM_POINTS = 48
# The share of trials that ignore the model, so that it keeps learning.
_EXPLORATION = 0.15


class Proposer:
    """First the starting points, then whatever the model ranks highest near the leaders and across the space."""

    def __init__(self, space: Space, starts: Sequence[Candidate], seed: int) -> None:
        self._space, self._starts = space, list(dict.fromkeys(starts))
        self._random = random.Random(seed)
        self.model = CostModel(space, seed)

    def propose(self, records: Sequence[Record], count: int) -> list[Candidate]:
        """Up to `count` candidates that no record holds. None are left when the space is exhausted."""
        tried = {record.candidate for record in records}
        chosen = [candidate for candidate in self._starts if candidate not in tried][:count]
        if len(chosen) == count:
            return chosen
        leaders = sorted((each for each in records if each.ok), key=lambda record: record.seconds or 0.0)
        parents = [record.candidate for record in leaders if self._space.contains(record.candidate)][:_PARENTS]
        near = [point for parent in parents or chosen for point in self._around(parent)]
        pool = [point for point in dict.fromkeys(near + self._anywhere()) if point not in tried and point not in chosen]
        nearby = set(near)
        # Noise breaks the ties that trees leave, and before there is a model it alone decides, near the leaders.
        scores = {
            point: float(score) + self._random.gauss(0, 0.01) + 0.02 * (point in nearby)
            for point, score in zip(pool, self.model.predict(pool), strict=True)
        }
        pool.sort(key=scores.__getitem__)
        while pool and len(chosen) < count:
            explore = self._random.random() < _EXPLORATION
            chosen.append(pool.pop(self._random.randrange(len(pool)) if explore else -1))
        return chosen

    def _around(self, parent: Candidate) -> list[Candidate]:
        """One knob away, and some two away, since knobs such as a tile's two sides only move together."""
        points = list(itertools.islice(self._space.neighbours(parent), 48))
        ranges = self._space.ranges[parent.family]
        for _ in range(32):
            names = self._random.sample(sorted(ranges), min(2, len(ranges)))
            point = Candidate(parent.family, parent.knobs | {name: self._random.choice(ranges[name]) for name in names})
            if self._space.legal(point):
                points.append(point)
        return points

    def _anywhere(self) -> list[Candidate]:
        families = itertools.islice(itertools.cycle(self._space.families), _RANDOM_POINTS)
        return [point for family in families if (point := self._space.sample(family, self._random))]
