"""Prepare a float model for quantisation, and measure what quantising each layer costs."""

from collections.abc import Collection, Iterator, Sequence

from tilescout.exploration.quantisation.calibration import (
    CALIBRATORS,
    Channels,
    IntegerTypes,
    Quantiser,
    Range,
    observe,
)
from tilescout.exploration.quantisation.equalisation import equalise
from tilescout.exploration.quantisation.network import Layer, Network, Step
from tilescout.exploration.quantisation.placement import (
    Edge,
    after_activation,
    byte_edges,
    is_residual_add,
    joined_layer,
)
from tilescout.exploration.quantisation.runtime import Session, noise_of, tensors
from tilescout.exploration.quantisation.samples import Samples
from tilescout.exploration.quantisation.writer import Encoding, IntegerWeights, Writer
from tilescout.graph.check.reference import Arrays

# How many samples the calibrators are compared on, and how many each layer's sensitivity is measured on.
_TRIAL_SAMPLES, _PROBES = 16, 4


def every_tensor(network: Network, inputs: Sequence[Arrays], threads: int) -> Iterator[Arrays]:
    writer, names = Writer(network), [name for step in network.steps for name in _results(step)]
    runs = tensors(network.frame, writer.nodes, writer.constants, inputs, names, threads)
    return (given | found for given, found in zip(inputs, runs, strict=True))


def calibrate(network: Network, samples: Samples, types: IntegerTypes, threads: int) -> tuple[str, Encoding]:
    """Equalises the network. Gives the calibrator that suits it best, and the encoding from that."""
    edges, writer = byte_edges(network, network.layers), Writer(network)
    channels = _channels(network, edges)
    names = list(dict.fromkeys(name for name, _ in channels))
    runs = tensors(network.frame, writer.nodes, writer.constants, samples.inputs, names, threads)
    seen = observe(runs, len(samples.inputs), channels)
    dtype, largest = types
    gains, trials = equalise(network, seen, edges, largest), []
    for method, calibrator in CALIBRATORS.items():
        ranges = _fitted(network, {name: calibrator(each, dtype) for (name, _), each in seen.items()})
        quantisers = {name: Quantiser.covering(limits, dtype) for name, limits in ranges.items()}
        encoding = Encoding(quantisers, gains)
        for layer in network.layers:
            x = layer.inputs[0]
            encoding.weights[layer] = IntegerWeights.of(
                layer, seen[x, layer.axis], quantisers[x], gains.get(x), largest
            )
        noise = noise_in(Writer(network, encoding, edges), samples.first(_TRIAL_SAMPLES), threads)
        trials.append((noise, method, encoding))
    return min(trials, key=lambda each: each[0])[1:]


def noise_in(writer: Writer, samples: Samples, threads: int) -> float:
    """Of the very model that would be written."""
    return noise_of(map(Session(writer.model(), threads).run, samples.inputs), samples.outputs)


def sensitivities(network: Network, encoding: Encoding, samples: Samples, threads: int) -> dict[Layer, float]:
    """The noise in the outputs when each layer alone is quantised. Only what follows the layer is run again."""
    probes, edges, found = samples.first(_PROBES), byte_edges(network, network.layers), {}
    values = list(every_tensor(network, probes.inputs, threads))
    for layer in network.layers:
        # A residual add is in bytes for the sake of the layer that it joins.
        adds = [step for step in network.readers[layer.output] if step.op == "Add"]
        own = {(step, name) for step, name in edges if step is layer or step in adds}
        changed = {layer.output}
        for step in network.steps:
            if not changed.isdisjoint(step.inputs):
                changed.update(_results(step))
        known = [{name: x for name, x in each.items() if name not in changed} for each in values]
        writer = Writer(network, encoding, own)
        runs = tensors(network.frame, writer.nodes, writer.constants, known, list(probes.outputs[0]), threads)
        found[layer] = noise_of(runs, probes.outputs)
    return found


def _fitted(network: Network, ranges: dict[str, Range]) -> dict[str, Range]:
    """Fitted to what a tensor's only reader keeps of it."""
    for step in (step for step in network.steps if ranges.keys() >= set(step.inputs)):
        private = [name for name in step.inputs if network.only_reader(name)]
        if step.op in ("MaxPool", "Concat") and step.output in ranges:
            # With one scale on both sides, it also works on the bytes themselves.
            ranges |= dict.fromkeys(private, ranges[step.output])
        elif is_residual_add(network, step) and after_activation(network, step.output) != step.output:
            # A term so low that the other cannot lift it gives zero after the ReLU.
            for name, other in zip(step.inputs, step.inputs[::-1], strict=True):
                if name in private:
                    ranges[name] = max(ranges[name][0], -ranges[other][1]), ranges[name][1]
    return ranges


def _results(step: Step) -> list[str]:
    return [step.output] if isinstance(step, Layer) else list(filter(None, step.node.output))


def _channels(network: Network, edges: Collection[Edge]) -> list[Channels]:
    """Each tensor that may be quantised, in the model's order, with the axis on which layers see its channels."""
    read, found = {name for _, name in edges}, []
    for step in network.steps:
        layer = step if isinstance(step, Layer) else joined_layer(network, step, network.layers)
        if layer and all((step, name) in edges for name in step.inputs):
            names = (*step.inputs, after_activation(network, step.output))
            found += [(name, layer.axis) for name in names if name in read]
    return list(dict.fromkeys(found))
