"""A model's plan for one chip: which layers the chip runs, how, and the commands of one inference."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tilescout.backends.npu.planning import dispatch
from tilescout.backends.npu.planning.dispatch import Command, Dispatcher, Span
from tilescout.backends.npu.planning.energy import static_joules
from tilescout.backends.npu.planning.formats import FloatFormat
from tilescout.backends.npu.planning.network import Layer, Network, Value
from tilescout.backends.npu.planning.placement import Placer, Reshard, Step
from tilescout.backends.npu.planning.pricing import Pricer
from tilescout.backends.npu.target import Npu
from tilescout.ir.dtypes import FLOATS, TYPES
from tilescout.ops import Workload


class Crossing(NamedTuple):
    value: Value
    to_chip: bool
    # None for one of the model's outputs.
    reader: Layer | None


@dataclass(frozen=True)
class Plan:
    network: Network
    floats: FloatFormat
    steps: list[Step]
    # Why each layer on the host is there.
    reasons: dict[Layer, str]
    # The time on the host's link of some inputs and outputs, over what their size takes. With 0, one does not cross.
    link_loads: Mapping[Value, float] = field(default_factory=dict)
    # How many chips' parts of a layer the host computes, if the layer is its own.
    host_loads: Mapping[Layer, int] = field(default_factory=dict)
    # The seconds that a collective saves by running beside the layer before it.
    hidden: Mapping[Layer, float] = field(default_factory=dict)

    @property
    def chip(self) -> Npu:
        return self.floats.chip

    def size(self, value: Value) -> float:
        """In bytes, on the chip."""
        return self.floats.size(value)

    @cached_property
    def commands(self) -> dict[Command, Step | Reshard | Crossing]:
        """In order, each with what it does."""
        return dict(self._commands())

    @cached_property
    def spans(self) -> dict[Command, Span]:
        """Of a warm inference."""
        dispatcher = Dispatcher(self.chip)
        dispatcher.run(self.commands)
        return dict(zip(self.commands, dispatcher.run(self.commands), strict=True))

    @property
    def seconds(self) -> float:
        return sum(span.total for span in self.spans.values())

    @property
    def breakdown(self) -> dict[str, float]:
        """Parts that add up to `seconds`."""
        parts = dict.fromkeys(("kernels", "dispatch", "resharding", "link", "host"), 0.0)
        for command, span in self.spans.items():
            own = "resharding" if isinstance(self.commands[command], Reshard) else "kernels"
            if isinstance(step := self.commands[command], Step) and step.layer.link_seconds is not None:
                own = "communication"
                parts.setdefault(own, 0.0)
            parts[{"program": own, "crossing": "link", "host": "host"}[command.kind]] += span.seconds
            parts["dispatch"] += span.gap + span.launch
        return parts

    @property
    def cold_seconds(self) -> float:
        """The first inference also uploads the weights, and compiles each distinct program."""
        upload = dispatch.crossing_seconds(self.memory["weights"], self.chip) if self.memory["weights"] else 0.0
        return upload + sum(span.total for span in Dispatcher(self.chip).run(self.commands))

    @property
    def interval_seconds(self) -> float:
        """Between inferences in a stream. A second queue moves the inputs and outputs of one while another runs."""
        crossings = ((command, each) for command, each in self.commands.items() if isinstance(each, Crossing))
        ends = sum(command.seconds for command, each in crossings if self._is_end(each))
        overlaps = self.chip.command_queues > 1 and self.chip.dispatch_mode != "slow"
        return max(self.seconds - ends, ends) if overlaps else self.seconds

    @cached_property
    def joules(self) -> dict[str, float]:
        """On the chip and in its DRAM, by where it is spent."""
        spent: Counter[str] = Counter()
        for each in self.commands.values():
            if isinstance(each, Crossing):
                spent.update({"dram": self.size(each.value) * self.chip.dram_pj_per_byte * 1e-12})
            elif each.price:
                spent.update(each.price.joules)
        return dict(spent) | {"static": static_joules(self.chip, self.seconds)}

    @cached_property
    def memory(self) -> dict[str, int]:
        """Of the chip's DRAM: the weights, the most activations that are live at once, and any state."""
        on_chip = (step for step in self.steps if step.layer not in self.reasons)
        return dram_bytes(self.network, self.floats, {step.layer: step.resident for step in on_chip})

    def _is_end(self, crossing: Crossing) -> bool:
        return crossing.reader is None or crossing.value not in self.network.writers

    def _commands(self) -> Iterator[tuple[Command, Step | Reshard | Crossing]]:
        crossed: set[Value] = set()

        def crossings(values: tuple[Value, ...], reader: Layer | None) -> Iterator[tuple[Command, Crossing]]:
            to_chip = reader is not None and reader not in self.reasons
            for value in values:
                writer, crossing = self.network.writers.get(value), Crossing(value, to_chip, reader)
                elsewhere = (writer is not None and writer not in self.reasons) != to_chip
                if value in self.network.state and writer is None:
                    elsewhere = not to_chip
                if elsewhere and not value.constant and value not in crossed:
                    crossed.add(value)
                    if load := self.link_loads.get(value, 1) if self._is_end(crossing) else 1:
                        seconds = dispatch.crossing_seconds(load * self.size(value), self.chip)
                        yield Command("crossing", value.name, seconds), crossing

        for step in self.steps:
            layer = step.layer
            yield from crossings(layer.inputs, layer)
            for each in step.reshards:
                yield Command("program", f"reshard {each.value.name}", each.price.seconds, each.price), each
            if step.price:
                yield Command("program", layer.name, step.price.seconds, step.price), step
            elif layer.link_seconds is not None:
                # The dispatcher adds the launch, which a collective's time includes.
                seconds = max(
                    0.0, layer.link_seconds - self.hidden.get(layer, 0.0) - dispatch.launch_seconds(self.chip)
                )
                yield Command("program", layer.name, seconds, (layer.op, layer.output.size)), step
            else:
                seconds = self.host_loads.get(layer, 1) * _host_seconds(layer, self.chip)
                yield Command("host", layer.name, seconds), step
        yield from crossings(tuple(x for x in self.network.outputs if x not in self.network.state), None)


def dram_bytes(network: Network, floats: FloatFormat, in_l1: Mapping[Layer, Container[Value]]) -> dict[str, int]:
    """`in_l1` has the layers that the chip runs, each with those of its operands that take no DRAM."""
    weights = {value for layer in in_l1 for value in layer.inputs if value.constant}
    live: dict[Value, float] = {}
    most, outputs = 0.0, set(network.outputs)
    for layer in network.layers:
        for value in (*layer.inputs, layer.output) if layer in in_l1 else ():
            if not (value.constant or value in in_l1[layer] or value in network.state):
                live[value] = floats.size(value)
        most = max(most, sum(live.values()))
        for value in layer.inputs:
            if network.readers[value][-1] is layer and value not in outputs:
                live.pop(value, None)
    state = {"state": round(sum(map(floats.size, network.state)))} if network.state else {}
    return {"weights": round(sum(map(floats.size, weights))), "activations": round(most)} | state


def plan_network(network: Network, pricer: Pricer) -> tuple[Plan, Plan]:
    """The plan across layers, and the one that takes each layer alone. Neither need fit DRAM."""
    works, reasons = _divided(network, pricer)
    placer = Placer(network, works, pricer)
    across, alone = (
        Plan(network, pricer.floats, steps, reasons) for steps in (placer.across_layers(), placer.layer_by_layer())
    )
    # The search prices dispatch by its steady state, and a queue can do better than that.
    return min(across, alone, key=lambda plan: plan.seconds), alone


def _divided(network: Network, pricer: Pricer) -> tuple[dict[Layer, Workload], dict[Layer, str]]:
    """The chip's layers with their workloads in its types, and the host's with the reasons."""
    works, reasons = {}, {}
    converted: dict[Workload, Workload] = {}
    for layer in network.layers:
        if layer.work is None:
            if layer.link_seconds is None:
                reasons[layer] = "No NPU kernel computes it."
            continue
        if layer.work not in converted:
            converted[layer.work] = pricer.floats.convert(layer.work)
        work, types = converted[layer.work], {each.dtype for each in (*layer.inputs, layer.output)}
        if work.light and ("float64" in types or (pricer.floats.name is None and not types.isdisjoint(FLOATS))):
            reasons[layer] = f"The NPU lacks its floats. It has: {', '.join(pricer.floats.chip.types)}."
        elif pricer.fastest(work):
            works[layer] = work
        else:
            reasons[layer] = pricer.refusal(work)
    for layer in _stranded(network, works):
        del works[layer]
        reasons[layer] = "It lies among the host's layers, and is not worth two crossings."
    return works, reasons


def _stranded(network: Network, works: dict[Layer, Workload]) -> Iterator[Layer]:
    """The groups of the chip's light layers that touch the host's layers, and none of the chip's heavy ones."""
    waiting = {layer for layer, work in works.items() if work.light}
    while waiting:
        group, borders = [waiting.pop()], set()
        for layer in group:
            writers = (network.writers[each] for each in layer.inputs if each in network.writers)
            near = {*writers, *network.readers[layer.output]}
            group += near & waiting
            waiting -= near
            borders |= near
        borders -= {*group}
        if borders and not any(each in works or each.link_seconds is not None for each in borders):
            yield from group


def _host_seconds(layer: Layer, chip: Npu) -> float:
    operands = (*layer.inputs, layer.output)
    flops = layer.work.flops if layer.work else max(each.size for each in operands)
    return dispatch.host_seconds(flops, sum(each.size * TYPES[each.dtype].bytes for each in operands), chip)
