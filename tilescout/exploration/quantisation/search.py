"""Choose the layers that stay in float: those that cost the most accuracy for the least time."""

import bisect
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

LayerT = TypeVar("LayerT")
# Gains below this share of the largest are the same to a clock.
_LEAST_GAIN = 0.01
_MOST_RETURNS = 6


class Search(Generic[LayerT]):
    """`measure` gives the model's noise with some layers in float. It is slow, so it is called about log2(n) times.

    The layers' noises roughly add up. That gives the order to try them in, and only a measurement decides.
    """

    def __init__(
        self,
        noises: Mapping[LayerT, float],
        gains: Mapping[LayerT, float],
        measure: Callable[[frozenset[LayerT]], float],
    ) -> None:
        self._noises, self._gains, self._measure = noises, gains, measure
        least = _LEAST_GAIN * max(map(abs, gains.values())) or 1.0
        self.order = sorted(noises, key=lambda layer: -noises[layer] / max(gains[layer], least))
        self.tried: dict[frozenset[LayerT], float] = {}

    def noise(self, floats: frozenset[LayerT]) -> float:
        if floats not in self.tried:
            self.tried[floats] = self._measure(floats)
        return self.tried[floats]

    def forecast(self) -> list[tuple[float, float]]:
        """The time given up and the noise left, as layers return to float in order, if noises did simply add up."""
        scale = self.noise(frozenset()) / sum(self._noises.values())
        splits = ((self.order[:count], self.order[count:]) for count in range(len(self.order) + 1))
        return [
            (sum(self._gains[each] for each in floats), scale * sum(self._noises[each] for each in others))
            for floats, others in splits
        ]

    def float_layers(self, most_noise: float, always: frozenset[LayerT]) -> frozenset[LayerT] | None:
        """None if even the float model has more noise."""
        order = [layer for layer in self.order if layer not in always]

        def holds(count: int) -> bool:
            return self.noise(always.union(order[:count])) <= most_noise

        count = 0 if holds(0) else bisect.bisect_left(range(len(order)), True, key=holds)
        if not holds(count):
            return None
        # The last to join may have mended so much that earlier ones can return to integers.
        floats, budget = always.union(order[:count]), len(self.tried) + _MOST_RETURNS
        spare = order[: max(count - 1, 0)][::-1]
        while spare and len(self.tried) < budget:
            room, returning = most_noise - self.noise(floats), []
            for layer in spare:
                if self._noises[layer] <= room:
                    room -= self._noises[layer]
                    returning.append(layer)
            if not returning:
                break
            if self.noise(fewer := floats.difference(returning)) <= most_noise:
                floats, spare = fewer, [layer for layer in spare if layer not in returning]
            else:
                spare = returning[: len(returning) // 2]
        return floats
