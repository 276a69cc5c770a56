"""Which axis of each layer the chips share: cuts spread through the graph, and a beam search picks among them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.network import Layer, Network, Value
from tilescout.backends.npu.planning.parallel.axes import Axis, axes_of
from tilescout.backends.npu.planning.parallel.roofline import rough_seconds
from tilescout.ops import Attention, Workload, movement

_BEAM = 24
# Costs are whole ticks, so that equal layers meet equal beams and are searched once.
_TICKS_PER_SECOND = 1e9
# The seconds of a collective, by its name and the bytes of the whole tensor.
Collective = Callable[[str, float], float]
# How a live tensor is cut, as a period and the pieces that it allows. None if every chip has all of it.
_Held = tuple[int, int] | None
_Beam = tuple[tuple[tuple[_Held, ...], int], ...]


class Cut(NamedTuple):
    # None if every chip computes the whole layer.
    axis: Axis | None
    # Of the result. Partial sums get one from a reduce-scatter, and none from an all-reduce.
    period: int | None

    def needs(self, layer: Layer) -> Iterator[tuple[int, int | None]]:
        """The number and period of each input. Chips may add any parts of a residual to their partial sums."""
        for number in range(len(layer.inputs)):
            if not (self.axis and self.axis.summed and layer.work and layer.work.inputs[number].name == "residual"):
                yield number, self.axis.periods[number] if self.axis else None


@dataclass(frozen=True, eq=False)
class _Choices:
    """Equal layers share one."""

    cuts: tuple[Cut, ...]
    needs: tuple[tuple[tuple[int, int | None], ...], ...]
    work: Workload | None
    # In bytes, of each input and then the output.
    sizes: tuple[float, ...]


def data_cuts(network: Network, floats: FloatFormat) -> dict[Layer, Cut] | None:
    """Cuts that leave the weights whole and need no communication. None if there are none."""
    offered = _offered(network, _data_axes)
    for layer in reversed(network.layers):
        cuts = [Cut(axis, axis.periods[-1]) for axis in offered[layer]]
        for reader in network.readers[layer.output]:
            places = [number for number, each in enumerate(reader.inputs) if each is layer.output]
            cuts = [
                cut for cut in cuts if any(all(x.periods[n] == cut.period for n in places) for x in offered[reader])
            ]
        offered[layer] = [cut.axis for cut in cuts if cut.axis]

    def options(layer: Layer) -> list[Cut]:
        heavy = layer.work and not layer.work.light and (isinstance(layer.work, Attention) or layer.inputs[1].constant)
        return [*(Cut(axis, axis.periods[-1]) for axis in offered[layer]), *[Cut(None, None)] * (not heavy)]

    return _Search(floats, 2, None).best(network, options)


def tensor_cuts(network: Network, floats: FloatFormat, chips: int, collective: Collective) -> dict[Layer, Cut]:
    """Every weight that can be cut is. The other layers are cut where that saves time."""
    offered = _offered(network, _tensor_axes)

    def options(layer: Layer) -> list[Cut]:
        readers = network.readers[layer.output]
        wanted = {axis.periods[each.inputs.index(layer.output)] for each in readers for axis in offered[each]}
        scattered = (None, *sorted(filter(None, wanted)))
        cuts = [Cut(axis, x) for axis in offered[layer] for x in (scattered if axis.summed else axis.periods[-1:])]
        weight = _weight(layer)
        must = weight is not None and any(axis.periods[weight] for axis in offered[layer])
        return cuts if must else [Cut(None, None), *cuts]

    found = _Search(floats, chips, collective).best(network, options)
    assert found is not None
    return found


def _weight(layer: Layer) -> int | None:
    """Which input is a constant factor, or a table of embeddings."""
    factors = (
        () if not layer.work else (0,) if isinstance(layer.work, movement.Gather) else (1, 0) * (not layer.work.light)
    )
    return next((number for number in factors if layer.inputs[number].constant), None)


def _data_axes(layer: Layer, axes: list[Axis]) -> list[Axis]:
    if layer.work is None:
        # Whatever it computes, the host can take a part of each tensor from each chip, and deal out the result.
        periods = (*(None if each.constant else each.size for each in layer.inputs), layer.output.size)
        return [Axis("batch", math.gcd(*filter(None, periods)), periods, ())]
    weight = _weight(layer)
    return [x for x in axes if not (x.summed or x.kv_heads or (weight is not None and x.periods[weight]))]


def _tensor_axes(layer: Layer, axes: list[Axis]) -> list[Axis]:
    weight = _weight(layer)
    return [axis for axis in axes if weight is not None and axis.periods[weight]] or axes


def _offered(network: Network, allowed: Callable[[Layer, list[Axis]], list[Axis]]) -> dict[Layer, list[Axis]]:
    """The axes of heavy layers and of those with no choice, and every axis that continues their cuts, either way."""
    known = functools.cache(axes_of)
    whole = {layer: allowed(layer, known(layer.work) if layer.work else []) for layer in network.layers}
    found: dict[Layer, dict[Axis, None]] = {layer: {} for layer in network.layers}
    seeds = (x for x in network.layers if x.work and (not x.work.light or _weight(x) is not None or len(whole[x]) == 1))
    waiting = [(layer, axis) for layer in seeds for axis in whole[layer]]
    periods: dict[Value, set[int]] = defaultdict(set)
    while waiting:
        layer, axis = waiting.pop()
        if axis in found[layer]:
            continue
        found[layer][axis] = None
        for value, period in zip((*layer.inputs, layer.output), axis.periods, strict=True):
            if period and value in network.writers and period not in periods[value]:
                periods[value].add(period)
                for other in (network.writers[value], *network.readers[value]):
                    place = (*other.inputs, other.output).index(value)
                    waiting += [(other, part) for each in whole[other] if (part := each.inner(place, period))]
    return {layer: sorted(axes, key=lambda axis: (axis.name, axis.extent)) for layer, axes in found.items()}


class _Search:
    """A state is how each live tensor is cut. Inputs and weights come in whatever parts their readers want."""

    def __init__(self, floats: FloatFormat, chips: int, collective: Collective | None) -> None:
        self._floats, self._chips, self._collective = floats, chips, collective
        self._advanced, self._ticks = functools.cache(self._advance), functools.cache(self._own_ticks)

    def best(self, network: Network, options: Callable[[Layer], list[Cut]]) -> dict[Layer, Cut] | None:
        choices_of = functools.cache(_Choices)
        live: list[Value] = []
        beam: _Beam = (((), 0),)
        trail = []
        for layer in network.layers:
            cuts, sizes = tuple(options(layer)), tuple(map(self._floats.size, (*layer.inputs, layer.output)))
            choices = choices_of(cuts, tuple(tuple(cut.needs(layer)) for cut in cuts), layer.work, sizes)
            slots = tuple(live.index(each) if each in live else None for each in layer.inputs)
            live.append(layer.output)
            stays = tuple(slot for slot, x in enumerate(live) if network.readers[x][-1:] not in ([], [layer]))
            beam, origins = self._advanced(beam, choices, slots, stays)
            if not beam:
                return None
            live = [live[slot] for slot in stays]
            trail.append(origins)
        found, place = {}, 0
        for layer, origins in zip(reversed(network.layers), reversed(trail), strict=True):
            place, found[layer] = origins[place]
        return found

    def _advance(
        self, beam: _Beam, choices: _Choices, slots: tuple[int | None, ...], stays: tuple[int, ...]
    ) -> tuple[_Beam, list[tuple[int, Cut]]]:
        """The beam after a layer, cheapest first, and where each of its states came from."""
        best: dict[tuple[_Held, ...], tuple[int, int, Cut]] = {}
        for place, (before, spent) in enumerate(beam):
            for number, cut in enumerate(choices.cuts):
                if (outcome := self._after(list(before), choices, number, slots)) is not None:
                    state, ticks = tuple(outcome[0][slot] for slot in stays), spent + outcome[1]
                    if state not in best or ticks < best[state][0]:
                        best[state] = ticks, place, cut
        kept = sorted(best.items(), key=lambda pair: pair[1][0])[:_BEAM]
        return tuple((state, way[0] - kept[0][1][0]) for state, way in kept), [way[1:] for _, way in kept]

    def _after(
        self, held: list[_Held], choices: _Choices, number: int, slots: tuple[int | None, ...]
    ) -> tuple[list[_Held], int] | None:
        axis, result = choices.cuts[number]
        pieces, seconds = axis.extent if axis else 1, 0.0
        for operand, period in choices.needs[number]:
            if (slot := slots[operand]) is None or (own := held[slot]) is None:
                continue
            if axis and own[0] == period:
                pieces = pieces if operand and axis.repeats_keys(self._chips) else math.gcd(pieces, own[1])
            elif self._collective:
                seconds += self._collective("all_gather", choices.sizes[operand])
                held[slot] = None
            else:
                return None
        ticks = round(seconds * _TICKS_PER_SECOND) + self._ticks(choices, number, pieces)
        return [*held, (result, result if axis.summed else pieces) if axis and result else None], ticks

    def _own_ticks(self, choices: _Choices, number: int, pieces: int) -> int:
        axis, result = choices.cuts[number]
        if choices.work is None:
            return 0
        share = float(axis.largest_share(self._chips, pieces)) if axis else 1
        seconds = rough_seconds(choices.work, self._floats, share, axis.periods if axis else ())
        if axis and axis.summed and self._collective:
            seconds += self._collective("reduce_scatter" if result else "all_reduce", choices.sizes[-1])
        return round(seconds * _TICKS_PER_SECOND)
