"""Run a compiled model to time it."""

import time
from collections.abc import Callable
from typing import Any

from tilescout.deploy.model import Model


def from_empty_state(model: Model, inputs: dict[str, Any]) -> None:
    model.reset()
    model(**inputs)


def layer_timer(model: Model, inputs: dict[str, Any]) -> Callable[[], list[float]]:
    """Times a whole pass, a layer at a time, so that each finds the caches as it would in an inference."""
    calls = [model._sequence([step]) for step in model._plan.steps]

    def timed_pass() -> list[float]:
        model.reset()
        model._begin(inputs)
        times = []
        for call in calls:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return times

    return timed_pass
