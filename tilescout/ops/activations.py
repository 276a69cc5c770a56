"""The activations that an epilogue can apply: each one's reference and definition."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilescout.errors import ScheduleError

_Form = TypeVar("_Form")


class Activation(NamedTuple):
    reference: Callable[[np.ndarray], np.ndarray]
    definition: Callable[[Any], Any]


def _relu(value: Any) -> Any:
    from tvm import tirx

    zero = tirx.const(0, str(value.ty.dtype))
    # TVM's maximum may drop a NaN.
    return tirx.max(zero, value) if str(value.ty.dtype) == "int32" else tirx.Select(value < zero, zero, value)


def _gelu(value: Any) -> Any:
    from tvm import tirx

    return value * 0.5 * (1 + tirx.erf(value * math.sqrt(0.5)))


def _gelu_reference(values: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr  # slow to import

    return values * ndtr(values)


ACTIVATIONS = {
    "none": Activation(lambda values: values, lambda value: value),
    "relu": Activation(lambda values: np.maximum(values, 0), _relu),
    "gelu": Activation(_gelu_reference, _gelu),
}


def form_of(name: str, forms: Mapping[str, _Form]) -> _Form:
    """A target's own form of an activation. One that it lacks must not pass for the identity."""
    if name not in forms:
        raise ScheduleError(f"it has no form of act={name}, only of {', '.join(forms)}.")
    return forms[name]
