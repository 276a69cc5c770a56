"""The XGBoost cost model. It is fitted from records whenever it is needed, and never saved."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilescout.logs.record import Record
from tilescout.space import Candidate, Space

# With fewer trials than this, trees only repeat the mean.
_FEWEST_RECORDS = 6
_ROUNDS = 40
_SETTINGS = {"max_depth": 4, "eta": 0.2, "min_child_weight": 0.5, "colsample_bynode": 0.5, "nthread": 1, "verbosity": 0}


class CostModel:
    """Predicts a candidate's speed as a share of the best seen."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._seed = space, seed
        self._rows: dict[Candidate, dict[str, float]] = {}
        self._columns: dict[str, int] = {}
        self._booster: Any = None

    @property
    def fitted(self) -> bool:
        return self._booster is not None

    def fit(self, records: Sequence[Record]) -> None:
        usable = [record for record in records if self._space.contains(record.candidate)]
        if len(usable) < _FEWEST_RECORDS or not any(record.ok for record in usable):
            return
        import xgboost

        speeds = np.array([1 / record.seconds if record.ok and record.seconds else 0.0 for record in usable])
        speeds /= speeds.max()
        rows = [self._row(record.candidate) for record in usable]
        self._columns = {name: column for column, name in enumerate(sorted({name for row in rows for name in row}))}
        # Only the order near the top matters.
        data = xgboost.DMatrix(self._matrix(rows), label=speeds, weight=0.25 + speeds**2, nthread=1)
        self._booster = xgboost.train(_SETTINGS | {"seed": self._seed % 2**31}, data, _ROUNDS)

    def predict(self, candidates: Sequence[Candidate]) -> np.ndarray:
        if not self.fitted or not candidates:
            return np.zeros(len(candidates))
        return self._booster.inplace_predict(self._matrix([self._row(candidate) for candidate in candidates]))

    def _row(self, candidate: Candidate) -> dict[str, float]:
        if candidate not in self._rows:
            row = self._space.features(candidate) | {f"family={candidate.family}": 1.0}
            for name, value in candidate.knobs.items():
                row |= {f"{name}={value}": 1.0} if isinstance(value, str) else {f"knob {name}": value}
            self._rows[candidate] = row
        return self._rows[candidate]

    def _matrix(self, rows: Sequence[dict[str, float]]) -> np.ndarray:
        return np.array([[row.get(name, math.nan) for name in self._columns] for row in rows], np.float32)
