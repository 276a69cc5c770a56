"""A network cut into the stages of a pipeline, and when each microbatch passes through each."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.network import Network, Value
from tilescout.backends.npu.planning.plan import dram_bytes

# A stage may end where fewest bytes are live: at these shares of all places, each of which is tried.
_NARROWEST = (0.1, 0.4, 1.0)
_BISECTIONS = 16


class Passage(NamedTuple):
    """When a stage begins a microbatch, and when it begins to send the results on."""

    start: float
    sent: float


def passages(stages: Sequence[float], sends: Sequence[float], microbatches: int) -> list[list[Passage]]:
    """By stage and microbatch. A stage sends one's results while it computes the next."""
    found, arrivals = [], [0.0] * microbatches
    for seconds, send in zip(stages, sends, strict=True):
        own, free, link_free = [], 0.0, 0.0
        for arrival in arrivals:
            free = (start := max(free, arrival)) + seconds
            own.append(Passage(start, max(free, link_free)))
            link_free = own[-1].sent + send
        found.append(own)
        arrivals = [each.sent + send for each in own]
    return found


def latency(stages: Sequence[float], sends: Sequence[float], microbatches: int) -> float:
    """When the last of `passages` ends: the first passes through everything, and the slowest step paces the rest."""
    return sum(stages) + sum(sends) + (microbatches - 1) * max(*stages, *sends)


class Stager:
    """A place is a number of layers, and stages are given by the places between them, with the two ends."""

    def __init__(self, network: Network, floats: FloatFormat) -> None:
        self._network, self._size = network, floats.size
        position = {layer: number for number, layer in enumerate(network.layers)}
        # The first and last layer that touch each tensor.
        self._lives = {
            value: (
                position[network.writers.get(value) or readers[0]],
                position[(readers or [network.writers[value]])[-1]],
            )
            for value, readers in network.readers.items()
        }
        # For each place, the computed tensors that later layers read.
        self.live: list[tuple[Value, ...]] = [()]
        for number, layer in enumerate(network.layers):
            self.live.append(tuple(x for x in (*self.live[-1], layer.output) if self._lives[x][1] > number))
        self._activations = dram_bytes(network, floats, dict.fromkeys(network.layers, ()))["activations"]
        self._weights = self._before([value for value in self._lives if value.constant])
        self._state = self._before([value for value in network.state if value in self._lives])
        self._shared = [value for value, (first, last) in self._lives.items() if value.constant and first < last]
        # A collective stays with the layer before it.
        inner = [place for place, layer in enumerate(network.layers) if place and layer.link_seconds is None]
        widths = {place: sum(map(self._size, self.live[place])) for place in inner}
        ranked = sorted(widths.values())
        limits = {ranked[int(share * (len(ranked) - 1))] for share in _NARROWEST if ranked}
        self._places = [[place for place in inner if widths[place] <= limit] for limit in sorted(limits)]

    def memory(self, first: int, end: int, microbatches: int) -> float:
        """No less than a stage's DRAM. A weight that earlier stages read too is held again."""
        again = (x for x in self._shared if self._lives[x][0] < first <= self._lives[x][1])
        weights = self._weights[end] - self._weights[first] + sum(map(self._size, again))
        return weights + microbatches * (self._state[end] - self._state[first]) + self._activations

    def balanced(self, seconds: Sequence[float], count: int, microbatches: int, room: float) -> list[list[int]]:
        """A few ways to make `count` stages that fit, each with its slowest stage as fast as can be.

        `seconds` has the time before each place.
        """
        end = len(self._network.layers)
        if count == 1:
            return [[0, end]] if self.memory(0, end, microbatches) <= room else []
        found = []
        for places in (each for each in self._places if len(each) >= count - 1):
            low, high = seconds[-1] / count, 2 * seconds[-1]
            best = self._filled(places, seconds, count, high, microbatches, room)
            for _ in range(_BISECTIONS if best else 0):
                tried = self._filled(places, seconds, count, middle := (low + high) / 2, microbatches, room)
                best, low, high = (tried, low, middle) if tried else (best, middle, high)
            found += [best] if best else []
        return found

    def stage(self, first: int, end: int) -> Network:
        whole, own = self._network, self._network.layers[first:end]
        used = {value for layer in own for value in (*layer.inputs, layer.output)}
        leaving = dict.fromkeys((*whole.outputs, *self.live[end]))
        outputs = tuple(x for x in leaving if x in whole.writers and first <= self._lives[x][0] < end)
        return Network(whole.name, own, outputs, whole.state & used, whole.sizes)

    def _filled(
        self, places: list[int], seconds: Sequence[float], count: int, limit: float, microbatches: int, room: float
    ) -> list[int] | None:
        """Each stage takes all that the limit and its memory allow, and leaves a place for each later one."""

        def overfull(end: int) -> bool:
            return seconds[end] - seconds[found[-1]] > limit or self.memory(found[-1], end, microbatches) > room

        found, taken = [0], 0
        for later in reversed(range(count - 1)):
            if (reached := bisect.bisect_left(places, True, taken, len(places) - later, key=overfull)) == taken:
                return None
            found.append(places[(taken := reached) - 1])
        return None if overfull(len(self._network.layers)) else [*found, len(self._network.layers)]

    def _before(self, values: list[Value]) -> list[float]:
        """For each place, the bytes of those that a layer before it touches."""
        sizes = [0.0] * len(self._network.layers)
        for value in values:
            sizes[self._lives[value][0]] += self._size(value)
        return [0.0, *itertools.accumulate(sizes)]
