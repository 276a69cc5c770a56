"""Arithmetic on a number or a NumPy array of them, so that one formula prices one schedule or thousands at once.

Numbers stay Python's own, which TVM and JSON take and which the simulation adds several times faster.
"""

from typing import Any

import numpy as np


def larger(first: Any, *others: Any) -> Any:
    for other in others:
        first = np.maximum(first, other) if _has_array(first, other) else max(first, other)
    return first


def smaller(first: Any, other: Any) -> Any:
    return np.minimum(first, other) if _has_array(first, other) else min(first, other)


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def rounded_up(value: Any) -> Any:
    return np.ceil(value) if isinstance(value, np.ndarray) else -int(-value // 1)


def always(condition: Any) -> bool:
    return bool(condition.all() if isinstance(condition, np.ndarray) else condition)


def _has_array(first: Any, second: Any) -> bool:
    return isinstance(first, np.ndarray) or isinstance(second, np.ndarray)
