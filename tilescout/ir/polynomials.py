"""Polynomials that stand in for library functions."""

import functools
from collections.abc import Callable

import numpy as np


@functools.cache
def chebyshev_fit(function: Callable[[float], float], degree: int, reach: float) -> tuple[float, ...]:
    """Coefficients, lowest first, that interpolate at the Chebyshev points of [-reach, reach]: nearly the best."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[-reach, reach])
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32).tolist())
