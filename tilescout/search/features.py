"""A candidate as the numbers that the cost model sees."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from tilescout.family import Candidate
from tilescout.search.space import Space
from tilescout.search.transfer import size_of

Row = dict[str, float]


class Features:
    """The family's own figures, the knobs, how far each is from its default, and the workload's sizes."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._rows: dict[Candidate, Row] = {}
        self._defaults = {each.family: each.knobs for each in space.defaults()}
        work = space.work.principal
        self._shape = {"work flops": math.log2(work.flops + 1), "work intensity": work.flops / max(1, work.bytes)}
        for field in dataclasses.fields(work):
            value = getattr(work, field.name)
            if isinstance(value, bool):
                self._shape[f"work {field.name}"] = value
            elif (size := size_of(value)) is not None:
                self._shape[f"work {field.name}"] = size
            elif isinstance(value, str) and len(value) < 20 and field.name not in work.hints:
                self._shape[f"work {field.name}={value}"] = 1.0

    def row(self, candidate: Candidate) -> Row:
        if candidate not in self._rows:
            family = candidate.family
            row = self._shape | self.space.features(candidate)
            row |= {f"family={family}": 1.0, "family rank": [*self.space.families, family].index(family)}
            ranges = self.space.ranges.get(family, {})
            moved = 0
            for name, value in candidate.knobs.items():
                row |= {f"{name}={value}": 1.0} if isinstance(value, str) else {f"knob {name}": value}
                # A default is worked out from the machine and the shape, so steps from it carry over between shapes.
                values, default = ranges.get(name, ()), self._defaults.get(family, {}).get(name)
                if value in values and default in values:
                    row[f"steps {name}"] = values.index(value) - values.index(default)
                    moved += value != default
            self._rows[candidate] = row | {"knobs moved": moved}
        return self._rows[candidate]


def columns_of(rows: Iterable[Row]) -> list[str]:
    return sorted({name for row in rows for name in row})


def matrix(rows: Sequence[Row], columns: Sequence[str]) -> np.ndarray:
    """XGBoost takes NaN as missing, and refuses infinity."""
    table = np.array([[row.get(name, math.nan) for name in columns] for row in rows], np.float64)
    return table.reshape(len(rows), len(columns)).clip(-1e30, 1e30).astype(np.float32)
