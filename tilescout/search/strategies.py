"""Decide which candidates to measure next."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from tilescout.errors import TuningError, suggest
from tilescout.family import Candidate
from tilescout.logs.record import Record, ranked
from tilescout.search.model import Predictor
from tilescout.search.space import Space
from tilescout.search.transfer import Neighbour, best_knobs

NAMES = ("xgboost", "random")
# A family with no more combinations than this is ranked whole.
_SMALL_FAMILY = 512
# In a larger one, the model ranks the points around this many of the fastest records, and some from anywhere.
_PARENTS = 4
_RANDOM_POINTS = 48
# The share of trials that ignore the model, so that it keeps learning.
_EXPLORATION = 0.1
# Neighbours up to this many doublings away are worth a trial.
_REACH = 6.0
# The descent starts when this share of the budget is spent, or after this many trials without a gain of 1%.
_DESCENT_FROM = 0.8
_PATIENCE = 96


def require_name(name: str) -> None:
    if name not in NAMES:
        raise TuningError(f"There is no strategy {name!r}. {suggest(name, NAMES)}")


class Strategy(ABC):
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._random = space, random.Random(seed)

    @abstractmethod
    def propose(
        self, records: Sequence[Record], taken: Collection[Candidate], count: int, spent: float
    ) -> list[Candidate]:
        """Up to `count` candidates that are not `taken`; none ends the search. `spent` is a share of the budget."""

    @cached_property
    def _small_families(self) -> dict[str, list[Candidate]]:
        space = self._space
        return {family: list(space.points(family)) for family in space.families if space.size(family) <= _SMALL_FAMILY}

    def _anywhere(self, count: int) -> list[Candidate]:
        """Random points of the large families."""
        large = [family for family in self._space.families if family not in self._small_families]
        draws = (self._space.sample(family, self._random) for family in itertools.islice(itertools.cycle(large), count))
        return list(filter(None, draws))


class RandomSearch(Strategy):
    """A family at random, then one of its legal points."""

    def propose(
        self, records: Sequence[Record], taken: Collection[Candidate], count: int, spent: float
    ) -> list[Candidate]:
        pools: dict[str, list[Candidate]] = {}
        for point in dict.fromkeys(itertools.chain(*self._small_families.values(), self._anywhere(16 * count))):
            if point not in taken:
                pools.setdefault(point.family, []).append(point)
        chosen: list[Candidate] = []
        while len(chosen) < count and any(pools.values()):
            pool = self._random.choice([each for each in pools.values() if each])
            chosen.append(pool.pop(self._random.randrange(len(pool))))
        return chosen


class GuidedSearch(Strategy):
    """The log's best guesses and the defaults, then what the model ranks highest, then a descent from the leader."""

    def __init__(
        self, space: Space, seed: int, near: list[Neighbour], model: Predictor, hints: Sequence[Candidate] = ()
    ) -> None:
        super().__init__(space, seed)
        self.model = model
        defaults, borrowed = space.defaults(), best_knobs(space, near, _REACH, 3)
        self._starts = list(dict.fromkeys([*hints, *guesses(space, near, self.model)[:2], *defaults, *borrowed]))

    def propose(
        self, records: Sequence[Record], taken: Collection[Candidate], count: int, spent: float
    ) -> list[Candidate]:
        chosen = [point for point in self._starts if point not in taken][:count]
        leaders = (each.candidate for each in ranked(records))
        parents = list(itertools.islice(filter(self._space.contains, leaders), _PARENTS))
        stalled = bool(parents) and _trials_without_gain(records) >= _PATIENCE
        if parents and (stalled or spent >= _DESCENT_FROM):
            steps = [point for point in self._steps(parents[0]) if point not in taken and point not in chosen]
            chosen += self._ranked(steps, ())[: count - len(chosen)]
        if len(chosen) == count or stalled:
            return chosen
        near = dict.fromkeys(point for parent in parents or self._starts[:_PARENTS] for point in self._around(parent))
        everything = itertools.chain(near, *self._small_families.values(), self._anywhere(_RANDOM_POINTS))
        pool = self._ranked(
            [each for each in dict.fromkeys(everything) if each not in taken and each not in chosen], near
        )
        while pool and len(chosen) < count:
            explore = self._random.random() < _EXPLORATION
            chosen.append(pool.pop(self._random.randrange(len(pool)) if explore else 0))
        return chosen

    def _ranked(self, pool: list[Candidate], near: Collection[Candidate]) -> list[Candidate]:
        """Best first. Noise breaks the ties that trees leave, and without a model it alone decides."""
        scores = {
            point: float(score) + self._random.gauss(0, 0.01) + 0.02 * (point in near)
            for point, score in zip(pool, self.model.predict(pool), strict=True)
        }
        return sorted(pool, key=scores.__getitem__, reverse=True)

    def _steps(self, point: Candidate) -> Iterator[Candidate]:
        """One knob moved to the next value on either side, or to any other if its values are words."""
        for moved in self._space.neighbours(point):
            [(name, value)] = moved.knobs.items() - point.knobs.items()
            values = self._space.ranges[point.family][name]
            if isinstance(value, str) or abs(values.index(value) - values.index(point.knobs[name])) == 1:
                yield moved

    def _around(self, parent: Candidate) -> list[Candidate]:
        """One knob away, and some two away, since knobs such as a tile's two sides only move together."""
        points = list(itertools.islice(self._space.neighbours(parent), 40))
        ranges = self._space.ranges[parent.family]
        free = [name for name, values in ranges.items() if len(values) > 1]
        for _ in range(32):
            names = self._random.sample(free, min(2, len(free)))
            point = Candidate(parent.family, parent.knobs | {name: self._random.choice(ranges[name]) for name in names})
            if self._space.legal(point):
                points.append(point)
        return points


def guesses(space: Space, near: list[Neighbour], model: Predictor, reach: float = _REACH) -> list[Candidate]:
    """The near shapes' best knobs and the defaults, in the model's order."""
    borrowed = best_knobs(space, near, reach, 6)
    # Knobs that were measured on this very shape, or nearly, count for more than the model's opinion.
    closeness = 0.1 / (1 + 4 * near[0].distance) if near else 0.0
    bonus = dict.fromkeys(borrowed[:1], closeness)
    pool = list(dict.fromkeys([*space.defaults(), *borrowed]))
    scores = dict(zip(pool, model.predict(pool), strict=True))
    ranked = sorted(pool, key=lambda point: -scores[point] - bonus.get(point, 0.0))
    if space.target.modelled or not pool or not space.estimate(pool[0]) or (near and near[0].is_twin):
        return ranked
    estimates = {point: seconds for point in pool if (seconds := space.estimate(point))}
    # A few more rows can add a whole wave of tiles, which another shape's records do not show.
    return list(dict.fromkeys([*sorted(estimates, key=estimates.__getitem__), *ranked]))


def _trials_without_gain(records: Sequence[Record]) -> int:
    best, since = math.inf, 0
    for record in records:
        since += 1
        if record.score < 0.99 * best:
            best, since = record.score, 0
    return since
