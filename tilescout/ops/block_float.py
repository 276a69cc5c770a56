"""Block floating point: sixteen neighbours share the largest one's exponent, and each keeps a sign and a mantissa."""

import numpy as np

from tilescout.ir.dtypes import TYPES

# Groups below 2**-100 share that exponent, which keeps the step a normal float32.
_LOWEST = 2.0**-100


def rounded(values: np.ndarray, form: str) -> np.ndarray:
    """The float64 values that `form` keeps, with groups along the last axis: ties go to even, and it saturates."""
    length, bits, block = values.shape[-1], TYPES[form].mantissa, TYPES[form].block
    padded = np.pad(values.astype(np.float64), [(0, 0)] * (values.ndim - 1) + [(0, -length % block)])
    groups = padded.reshape(*padded.shape[:-1], padded.shape[-1] // block, block)
    _, exponent = np.frexp(np.abs(groups).max(axis=-1, keepdims=True, initial=_LOWEST))
    step = np.ldexp(1.0, exponent - bits)
    kept = np.clip(np.rint(groups / step), 1 - 2**bits, 2**bits - 1) * step
    return kept.reshape(padded.shape)[..., :length]
