"""The table of ways to combine many terms into one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.ir.dtypes import TYPES, is_float
from tilescout.ir.operation import Form


@dataclass(frozen=True)
class Reducer:
    numpy: np.ufunc
    # Takes an `Emitter`, the accumulator and a term.
    combine: Form
    # What an accumulator starts from. An infinity stands for an integer type's limit.
    start: float

    def identity(self, dtype: str) -> Any:
        lowest, highest = TYPES[dtype].limits
        return self.start if is_float(dtype) else int(min(max(self.start, lowest), highest))


def _by(operation: str) -> Form:
    return lambda emit, accumulator, term: emit.apply(operation, accumulator, term)


REDUCERS = {
    "sum": Reducer(np.add, _by("add"), 0.0),
    "prod": Reducer(np.multiply, _by("multiply"), 1.0),
    "max": Reducer(np.maximum, _by("maximum"), -math.inf),
    "min": Reducer(np.minimum, _by("minimum"), math.inf),
    # One instruction each. They pass over a NaN on every target, with the operands in this order.
    "max_number": Reducer(np.fmax, lambda emit, accumulator, term: emit.node("max", term, accumulator), -math.inf),
    "min_number": Reducer(np.fmin, lambda emit, accumulator, term: emit.node("min", term, accumulator), math.inf),
}
