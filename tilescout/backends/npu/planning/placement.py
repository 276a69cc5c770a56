"""Each layer's schedule, and each tensor's memory and sharding: a beam search over what is live in L1."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilescout.backends.npu.planning.dispatch import steady_seconds
from tilescout.backends.npu.planning.network import Layer, Network, Value
from tilescout.backends.npu.planning.pricing import Price, Pricer, Schedule, Sharding
from tilescout.ops import Workload

# The beam keeps this many of the fastest partial plans, and up to as many slower ones that hold less.
_BEAM = 8
# Where dispatch hides every kernel, a faster one still wins the tie.
_TIE_BREAK = 0.01
Held = dict[Value, Sharding]


class Reshard(NamedTuple):
    value: Value
    reader: Layer
    before: Sharding
    after: Sharding
    price: Price


@dataclass(frozen=True)
class Step:
    layer: Layer
    # Neither is set for a layer on the host.
    schedule: Schedule | None = None
    price: Price | None = None
    # The programs that run just before it.
    reshards: tuple[Reshard, ...] = ()
    # Its operands that lie in L1.
    resident: Held = dataclasses.field(default_factory=dict)
    # The most of one core's L1 that is in use meanwhile: every live tensor, and the kernel's buffers.
    l1_bytes: int = 0


class _Partial(NamedTuple):
    seconds: float
    held: Held
    step: Step | None = None
    earlier: "_Partial | None" = None


class Placer:
    def __init__(self, network: Network, works: Mapping[Layer, Workload], pricer: Pricer) -> None:
        """`works` has the layers that the chip runs, in its types."""
        self._network, self._works, self._pricer, self._chip = network, works, pricer, pricer.chip
        self._interleaved = Sharding("interleaved", 0, self._chip.cores)

    def layer_by_layer(self) -> list[Step]:
        """Each layer's fastest schedule, from DRAM to DRAM."""
        steps = []
        for layer in self._network.layers:
            schedule = self._pricer.fastest(self._works[layer]) if layer in self._works else None
            price = self._pricer.price(schedule, frozenset()) if schedule else None
            steps.append(Step(layer, schedule, price, l1_bytes=price.buffer_bytes if price else 0))
        return steps

    def across_layers(self) -> list[Step]:
        beam = [_Partial(0.0, {})]
        for layer in self._network.layers:
            best: dict[frozenset[tuple[Value, Sharding]], _Partial] = {}
            outputs = {schedule: self._homes(layer, schedule) for schedule in self._schedules(layer)}
            for partial in beam:
                for longer in self._extended(partial, layer, outputs):
                    key = frozenset(longer.held.items())
                    if key not in best or longer.seconds < best[key].seconds:
                        best[key] = longer
            beam = self._pruned(list(best.values()))
        last: _Partial | None = beam[0]
        steps = []
        while last and last.step:
            steps.append(last.step)
            last = last.earlier
        return self._with_weights(steps[::-1])

    def size(self, value: Value) -> float:
        return self._pricer.floats.size(value)

    def shard_bytes(self, held: Held) -> int:
        return sum(math.ceil(self.size(value) / sharding.cores) for value, sharding in held.items())

    def _schedules(self, layer: Layer) -> list[Schedule]:
        return self._pricer.schedules(self._works[layer]) if layer in self._works else []

    def _homes(self, layer: Layer, schedule: Schedule) -> list[Sharding | None]:
        """Where a schedule can write. None is DRAM, which is all that the host reaches."""
        value, readers = layer.output, self._network.readers[layer.output]
        if value in self._network.outputs or not readers or not all(each in self._works for each in readers):
            return [None]
        if schedule.shardings[-1]:
            return [None, schedule.shardings[-1]]
        place = readers[0].inputs.index(value)
        wanted = (each.shardings[place] or self._interleaved for each in self._schedules(readers[0]))
        return [None, *dict.fromkeys(wanted)]

    def _extended(
        self, partial: _Partial, layer: Layer, outputs: dict[Schedule, list[Sharding | None]]
    ) -> Iterator[_Partial]:
        """Every way to run the layer after a partial plan, within L1."""
        if not outputs:
            yield _Partial(partial.seconds, partial.held, Step(layer, l1_bytes=self.shard_bytes(partial.held)), partial)
        for schedule, homes in outputs.items():
            operands = schedule.work.inputs
            names = frozenset(each.name for each, x in zip(operands, layer.inputs, strict=True) if x in partial.held)
            if any(each.name in schedule.pinned and each.name not in names for each in operands):
                continue
            held, reshards, peak = self._resharded(partial.held, layer, schedule)
            seconds = partial.seconds + sum(self._seconds(each.price) for each in reshards)
            for home in homes:
                during = held | {layer.output: home} if home else held
                if max(peak, tensors := self.shard_bytes(during)) > self._chip.l1_bytes:
                    continue
                price = self._pricer.price(schedule, names | {schedule.work.output.name} if home else names)
                if (needed := max(peak, tensors + price.buffer_bytes)) <= self._chip.l1_bytes:
                    own = {value: during[value] for value in (*layer.inputs, layer.output) if value in during}
                    live = {x: each for x, each in during.items() if self._network.readers[x][-1] is not layer}
                    step = Step(layer, schedule, price, reshards, own, needed)
                    yield _Partial(seconds + self._seconds(price), live, step, partial)

    def _resharded(self, held: Held, layer: Layer, schedule: Schedule) -> tuple[Held, tuple[Reshard, ...], int]:
        """The tensors as the schedule wants them, the moves to that, and the room for a tensor beside its copy."""
        reshards, peak = [], 0
        for value, wanted in zip(layer.inputs, schedule.shardings, strict=False):
            if wanted and value in held and not held[value].serves(wanted):
                peak = max(peak, self.shard_bytes(held) + self.shard_bytes({value: wanted}))
                reshards.append(Reshard(value, layer, held[value], wanted, self._pricer.reshard(self.size(value))))
                held = held | {value: wanted}
        return held, tuple(reshards), peak

    def _pruned(self, partials: list[_Partial]) -> list[_Partial]:
        """The plan that holds nothing always stays, since any layer can follow it."""
        partials.sort(key=lambda each: each.seconds)
        leaner, least = [], min(self.shard_bytes(each.held) for each in partials[:_BEAM])
        for partial in partials[_BEAM:]:
            if (size := self.shard_bytes(partial.held)) < least:
                leaner.append(partial)
                least = size
        return partials[:_BEAM] + leaner[:-1][:_BEAM] + leaner[-1:]

    def _with_weights(self, steps: list[Step]) -> list[Step]:
        """A weight in L1 stays from one inference to the next, so it gets only the room that no step needs."""
        free = room = self._chip.l1_bytes - max((step.l1_bytes for step in steps), default=0)
        offers = [(*offer, number) for number, step in enumerate(steps) if (offer := self._pinned(step, free))]
        for _, size, step, number in sorted(offers, key=lambda offer: -offer[0] / offer[1]):
            if size <= free:
                steps[number], free = step, free - size
        return [dataclasses.replace(step, l1_bytes=step.l1_bytes + room - free) for step in steps]

    def _pinned(self, step: Step, free: int) -> tuple[float, int, Step] | None:
        """The seconds gained, the room taken and the step, with its largest weight in L1."""
        layer, schedule = step.layer, step.schedule
        weights = [each for each in layer.inputs if each.constant and self._network.readers[each] == [layer]]
        if not (schedule and step.price and weights):
            return None
        weight = max(weights, key=self.size)
        pin = {weight: schedule.shardings[layer.inputs.index(weight)] or self._interleaved}
        if not 0 < (size := self.shard_bytes(pin)) <= free:
            return None
        resident = step.resident | pin
        operands = zip((*schedule.work.inputs, schedule.work.output), (*layer.inputs, layer.output), strict=True)
        price = self._pricer.price(schedule, frozenset(each.name for each, value in operands if value in resident))
        gain = self._seconds(step.price) - self._seconds(price)
        return (gain, size, dataclasses.replace(step, price=price, resident=resident)) if gain > 0 else None

    def _seconds(self, price: Price) -> float:
        return steady_seconds(price.seconds, self._chip) + _TIE_BREAK * price.seconds
