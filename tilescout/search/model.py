"""The XGBoost cost model. It is fitted from records whenever it is needed, and never saved.

It predicts speed as a share of the workload's best. A prior learns that from other shapes, once. A few more trees
then learn from this workload's own trials where the prior is wrong, which is quick enough to repeat for each batch.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tilescout.backends import Target
from tilescout.errors import Error
from tilescout.family import Candidate, families
from tilescout.logs.record import Record, fastest
from tilescout.search.features import Features, Row, columns_of, matrix
from tilescout.search.space import Space
from tilescout.search.transfer import Neighbour

# With fewer trials than this, trees only repeat the mean.
_FEWEST_RECORDS = 4
_COMMON = {"nthread": 1, "verbosity": 0, "colsample_bynode": 0.5, "max_bin": 64}
# Shallow, since deeper trees learn what is peculiar to each shape that they have seen.
_PRIOR = {"max_depth": 4, "eta": 0.1, "min_child_weight": 4.0, "subsample": 0.7}, 80
_OWN = {"max_depth": 4, "eta": 0.2, "min_child_weight": 0.3}, 25
# What the model says of every point before it has learnt anything.
_UNKNOWN = 0.5
_MOST_PRIORS = 8
_priors: dict[object, "_Trees | None"] = {}


class _Trees:
    def __init__(
        self, rows: Sequence[Row], shares: np.ndarray, plan: tuple[dict[str, Any], int], seed: int, known: Any = 0.0
    ) -> None:
        """The trees are fitted to the residual of the predictions in `known`."""
        import xgboost

        self._columns = columns_of(rows)
        # Only the order near the top matters.
        data = xgboost.DMatrix(matrix(rows, self._columns), label=shares - known, weight=0.25 + shares**2, nthread=1)
        self._booster = xgboost.train(_COMMON | plan[0] | {"seed": seed % 2**31}, data, plan[1])

    def predict(self, rows: Sequence[Row]) -> np.ndarray:
        return self._booster.inplace_predict(matrix(rows, self._columns))


class Predictor(Protocol):
    def predict(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """A score for each, the higher the faster."""


class CostModel:
    def __init__(self, space: Space, near: Sequence[Neighbour], seed: int = 0) -> None:
        self._space, self._seed = space, seed
        self._features = Features(space)
        self._prior = _prior(space, near)
        self._expected: dict[Candidate, float] = {}
        self._own: _Trees | None = None
        # The seconds of a point whose share is 1, once a trial has given a scale.
        self._unit: float | None = None

    @property
    def fitted(self) -> bool:
        return self._prior is not None or self._own is not None

    def fit(self, records: Sequence[Record]) -> None:
        """Learn from the workload's own trials."""
        usable = [record for record in records if self._space.contains(record.candidate)]
        if not (best := fastest(usable)):
            return
        self._unit = best.seconds
        if len(usable) >= _FEWEST_RECORDS:
            candidates, shares = [record.candidate for record in usable], _shares(usable)
            expected = self._by_prior(candidates)
            rows = [self._features.row(each) | {"prior": one} for each, one in zip(candidates, expected, strict=True)]
            self._own = _Trees(rows, shares, _OWN, self._seed + len(usable), expected)

    def predict(self, candidates: Sequence[Candidate]) -> np.ndarray:
        expected = self._by_prior(candidates)
        if self._own is None or not candidates:
            return expected
        rows = [self._features.row(each) | {"prior": one} for each, one in zip(candidates, expected, strict=True)]
        return expected + self._own.predict(rows)

    def seconds(self, candidates: Sequence[Candidate]) -> list[float | None]:
        if not self.fitted or self._unit is None:
            return [None] * len(candidates)
        return [float(f"{self._unit / max(share, 0.01):.4g}") for share in self.predict(candidates)]

    def _by_prior(self, candidates: Sequence[Candidate]) -> np.ndarray:
        if self._prior is None:
            return np.full(len(candidates), _UNKNOWN)
        if new := [each for each in candidates if each not in self._expected]:
            self._expected.update(zip(new, self._prior.predict(list(map(self._features.row, new))), strict=True))
        return np.array([self._expected[each] for each in candidates], np.float64)


def _prior(space: Space, near: Sequence[Neighbour]) -> _Trees | None:
    """Trees fitted to other workloads' records. Cached, because each of a model's layers asks for the same ones."""
    contents = frozenset((each.work, len(each.records), each.records[-1].time) for each in near)
    key = space.target, contents, tuple(families(space.work, space.target).values())
    if key not in _priors:
        if len(_priors) >= _MOST_PRIORS:
            del _priors[next(iter(_priors))]
        _priors[key] = _fit_prior(space.target, sorted(near, key=lambda each: each.records[0].group))
    return _priors[key]


def _fit_prior(target: Target, near: Sequence[Neighbour]) -> _Trees | None:
    rows: list[Row] = []
    labels = []
    for neighbour in near:
        # A family that fails on another workload must not stop this one.
        with contextlib.suppress(Error):
            space = Space(neighbour.work, target)
            usable = [record for record in neighbour.records if space.contains(record.candidate)]
            if len(usable) >= _FEWEST_RECORDS and fastest(usable):
                rows += list(map(Features(space).row, (record.candidate for record in usable)))
                labels.append(_shares(usable))
    return _Trees(rows, np.concatenate(labels), _PRIOR, 0) if rows else None


def _shares(records: Sequence[Record]) -> np.ndarray:
    speeds = np.array([1 / record.score for record in records])
    return speeds / speeds.max()
