"""Even out the channels of a tensor, so that one scale suits them all. The float model's results do not change.

A channel is divided by a factor, and the weights that read it are multiplied by the same. Where only ReLUs, pools and
adds lie between layers, the division joins the weights before it: cross-layer equalisation (Nagel et al., 2019).
Elsewhere it joins the pass that quantises the tensor, as in SmoothQuant (Xiao et al., 2023).
"""

import math
from collections.abc import Collection, Iterable

import numpy as np

from tilescout.exploration.quantisation.calibration import Channels, Statistics
from tilescout.exploration.quantisation.network import Layer, Network, Step
from tilescout.exploration.quantisation.placement import Edge, is_residual_add
from tilescout.graph.check.reference import Arrays

# For these, f(x * gain) = f(x) * gain with any positive gain for each channel.
_ACTIVATIONS = ("Relu", "LeakyRelu", "Identity")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
# How much of the unevenness moves into the weights.
_STRENGTHS = (0.5, 0.65, 0.8)
# A channel that was quiet on the samples may be loud on other inputs, so none counts as less than this share.
_QUIETEST = 1 / 32
# Nor as quieter than a typical channel, unless so many values of each were seen.
_TRUSTED_COUNT = 4096
# Equalising must be expected to cut the noise to this share.
_WORTHWHILE = 0.8


def equalise(
    network: Network, seen: dict[Channels, Statistics], edges: Collection[Edge], largest_weight: int
) -> Arrays:
    """Changes the layers and the statistics. Gives the gains that remain to be applied as a tensor is quantised."""
    across, remaining, done = [], {}, set()
    for layer in network.layers:
        if (name := layer.inputs[0]) in done:
            continue
        group = _scalable_together(network, name, layer.axis)
        done |= (names := group or {name})
        readers = [step for step in network.layers if step.inputs[0] in names]
        alone = all(isinstance(step, Layer) and step.axis == layer.axis for step, read in edges if read == name)
        possible = group or (alone and not _stays_in_bytes(network, name, edges))
        if not possible or (gain := _best_gain(readers, seen, largest_weight)) is None:
            continue
        if group:
            across.append((group, readers, gain))
        else:
            remaining[name] = gain
    for group, readers, gain in across:
        network.equalised |= group
        for layer in network.layers:
            if layer.output in group:
                layer.scale_outputs(gain)
            if layer in readers:
                layer.scale_inputs(1 / gain)
    for name, gain in [*remaining.items(), *((name, gain) for group, _, gain in across for name in group)]:
        seen |= {key: each.scaled(gain) for key, each in seen.items() if key[0] == name}
    return remaining


def _stays_in_bytes(network: Network, tensor: str, edges: Collection[Edge]) -> bool:
    """Whether it may be written as bytes, so that no pass quantises it."""
    step = network.writers.get(tensor)
    if step and step.op in ("Relu", "Clip"):
        step = network.writers.get(step.inputs[0])
    return step is not None and any((step, name) in edges for name in step.inputs)


def _scalable_together(network: Network, tensor: str, axis: int) -> set[str] | None:
    """The tensors whose channels would be scaled with this one's, if nothing but layers writes and reads them."""

    def passes_gain(step: Step) -> bool:
        return step.op in _ACTIVATIONS or (step.op in _POOLS and axis == 1) or is_residual_add(network, step)

    group, waiting = set(), [tensor]
    while waiting:
        if (name := waiting.pop()) in group:
            continue
        if name in network.outputs or name not in network.writers:
            return None
        group.add(name)
        for step in (network.writers[name], *network.readers[name]):
            if passes_gain(step):
                waiting += [*step.inputs, step.output]
            elif not isinstance(step, Layer) or step.axis != axis:
                return None
    return group


def _best_gain(readers: list[Layer], seen: dict[Channels, Statistics], largest_weight: int) -> np.ndarray | None:
    inputs = [seen[layer.inputs[0], layer.axis] for layer in readers]
    largest = [np.abs(layer.grouped).max(3) for layer in readers]
    squares = [np.square(layer.grouped).sum((1, 3)).ravel() for layer in readers]
    powers = [np.square(each.rows).mean(0) for each in inputs]

    def noise(gain: np.ndarray) -> float:
        """In the readers' results, from rounding the activations and the weights, up to a constant factor."""
        total = 0.0
        for layer, x, weights, square, power in zip(readers, inputs, largest, squares, powers, strict=True):
            step = (max((x.highest * gain).max(), 0) - min((x.lowest * gain).min(), 0)) / 255
            weight_steps = (weights / gain.reshape(len(weights), 1, -1)).max(2) / largest_weight
            signal = (power * gain**2).reshape(len(weights), -1).sum(1) * layer.grouped.shape[3]
            total += float(step) ** 2 * (square / gain**2).sum() + np.square(weight_steps).sum(1) @ signal
        return total

    loudness = _relative(np.maximum(each.highest, -each.lowest) for each in inputs)
    doubt = math.sqrt(_TRUSTED_COUNT / max(each.count for each in inputs))
    loudness = np.maximum(loudness, min(doubt * np.quantile(loudness, 0.75), 1))
    weight = _relative(each.max(1).ravel() for each in largest)
    best = min((weight ** (1 - strength) / loudness**strength for strength in _STRENGTHS), key=noise)
    return best.astype(np.float32) if noise(best) < _WORTHWHILE * noise(np.ones_like(best)) else None


def _relative(magnitudes: Iterable[np.ndarray]) -> np.ndarray:
    largest = np.max(list(magnitudes), 0)
    return np.maximum(largest / (largest.max() or 1), _QUIETEST)
