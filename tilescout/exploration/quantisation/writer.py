"""Write a network as ONNX, with some layers in standard QDQ form.

ONNX Runtime's writer would round every weight again for each of the many models that a search tries.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilescout.exploration.quantisation.calibration import Quantiser, Statistics
from tilescout.exploration.quantisation.network import Layer, Network, Step, fresh_name
from tilescout.exploration.quantisation.placement import Edge, ceiling
from tilescout.graph.check.reference import Arrays
from tilescout.graph.onnx.reader import onnx, reads

# A bias of more steps than this is no longer a whole number of them in float32, and would not join the kernel.
_MOST_BIAS_STEPS = 4e5
_LEAST_SCALE = 1e-20


class IntegerWeights(NamedTuple):
    codes: np.ndarray
    scale: np.ndarray
    # In steps of the sum, which are the weights' scale times the input's.
    bias: np.ndarray

    @classmethod
    def of(
        cls, layer: Layer, seen: Statistics, quantiser: Quantiser, gain: np.ndarray | None, largest: int
    ) -> "IntegerWeights":
        """The bias makes up for the mean error that rounding the weights and the input leaves in each channel."""
        if gain is not None:
            (layer := dataclasses.replace(layer)).scale_inputs(1 / gain)
        weight = layer.grouped
        least = np.maximum(np.abs(layer.bias) / quantiser.scale / _MOST_BIAS_STEPS, _LEAST_SCALE)
        scale = np.maximum(np.abs(weight).max((2, 3)) / largest, least.reshape(weight.shape[:2]))
        codes = np.rint(weight / scale[..., None, None])
        rounded_mean = seen.mean + (quantiser.rounded(seen.rows) - seen.rows).mean(0)
        exact, rounded = (
            np.einsum("goit,gi->go", factor, mean.reshape(len(weight), -1))
            for factor, mean in ((weight, seen.mean), (codes, rounded_mean))
        )
        steps = (layer.bias + (exact - rounded * scale).ravel()) / (scale.ravel() * quantiser.scale)
        return cls(codes.astype(np.int8).reshape(layer.weight.shape), scale.ravel(), np.rint(steps).astype(np.int32))


@dataclass
class Encoding:
    """How every tensor and every layer would be quantised."""

    quantisers: dict[str, Quantiser] = field(default_factory=dict)
    # Gains for each channel, applied to a tensor as it is quantised.
    gains: Arrays = field(default_factory=dict)
    weights: dict[Layer, IntegerWeights] = field(default_factory=dict)


class Writer:
    """The `nodes` and `constants` of a network in which these edges carry bytes."""

    def __init__(self, network: Network, encoding: Encoding | None = None, edges: Collection[Edge] = ()) -> None:
        self._network, self._encoding, self._edges = network, encoding or Encoding(), edges
        self.nodes: list[Any] = []
        self.constants = dict(network.constants)
        # For each node's name, the steps that it serves.
        self.owners: dict[str, list[Step]] = {}
        self._taken = {*network.shapes, *network.constants, *network.writers, *(step.name for step in network.steps)}
        self._dequantised: dict[str, str] = {}
        self._saturated: dict[str, str] = {}
        self._float_weights: dict[Any, str] = {}
        for step in network.steps:
            if self._is_saturation(step):
                self._saturated[step.output] = step.inputs[0]
                continue
            renamed = {name: self._through_bytes(name) for name in step.inputs if (step, name) in edges}
            self._serving = [step]
            if isinstance(step, Layer):
                self._layer(step, renamed.get(step.inputs[0], step.inputs[0]))
            else:
                self._copy(step, [renamed.get(name, name) for name in step.node.input], step.node.output)

    def model(self) -> Any:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._network.frame)
        proto.graph.node.extend(self.nodes)
        # `tilescout check --against` pairs tensors by name, so only those that keep their values keep their names.
        taken = set(self._taken)
        names = {name: fresh_name(f"{name}_equalised", taken) for name in sorted(self._network.equalised)}
        names |= {before: names.get(after, after) for after, before in self._saturated.items()}
        for node in proto.graph.node:
            node.input[:], node.output[:] = ([names.get(x, x) for x in each] for each in (node.input, node.output))
        read = {*self._network.outputs, *(name for node in self.nodes for name in reads(node))}
        for name in (name for name in self.constants if name in read):
            proto.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(self.constants[name], name))
        return proto

    def _is_saturation(self, step: Step) -> bool:
        """Whether it is an activation that the quantisation after it performs anyway."""
        name, network = step.output, self._network
        if not (top := ceiling(network, step)) or name in network.outputs or name in self._encoding.gains:
            return False
        if not network.readers[name] or any((each, name) not in self._edges for each in network.readers[name]):
            return False
        if step.inputs[0] not in network.writers or not network.only_reader(step.inputs[0]):
            return False
        low, high = self._encoding.quantisers[name].limits
        return low == 0 and high <= top * (1 + 1e-6)

    def _through_bytes(self, name: str) -> str:
        if name not in self._dequantised:
            self._serving = [each for each in self._network.readers[name] if (each, name) in self._edges]
            x, quantiser = self._saturated.get(name, name), self._encoding.quantisers[name]
            if (gain := self._encoding.gains.get(name)) is not None:
                trailing = len(self._network.shapes[name]) - 2 if self._serving[0].op == "Conv" else 0
                gain = gain.reshape(-1, *[1] * trailing)
                x = self._add("Mul", [x, self._constant(f"{name}_gain", gain)], f"{name}_equalised")
            factors = [self._constant(f"{name}_{key}", value) for key, value in quantiser._asdict().items()]
            stem = f"{name}_equalised" if gain is not None or name in self._network.equalised else name
            codes = self._add("QuantizeLinear", [x, *factors], f"{stem}_quantized")
            rounded = self._add("DequantizeLinear", [codes, *factors], f"{stem}_DequantizeLinear_Output")
            self._dequantised[name] = rounded
        return self._dequantised[name]

    def _layer(self, layer: Layer, x: str) -> None:
        name, convolves = layer.name, layer.op == "Conv"
        if (layer, layer.inputs[0]) in self._edges:
            codes, scale, steps = self._encoding.weights[layer]
            weight = self._stored(f"{name}_weight", codes if convolves else codes.T, scale, 0 if convolves else 1)
            step = scale * self._encoding.quantisers[layer.inputs[0]].scale
            if layer.op == "MatMul":
                bias = self._constant(f"{name}_bias", steps.astype(np.float32) * step)
            else:
                bias = self._stored(f"{name}_bias", steps, step, 0)
        else:
            values = layer.weight if convolves else layer.weight.T
            # Layers that shared their weights, and have not changed them, still do.
            if (key := (values.ctypes.data, values.shape, values.strides)) not in self._float_weights:
                self._float_weights[key] = self._constant(f"{name}_weight", values)
            weight = self._float_weights[key]
            bias = self._constant(f"{name}_bias", layer.bias) if layer.bias.any() else ""
        if layer.op != "MatMul" or not bias:
            self._copy(layer, [x, weight, bias] if bias else [x, weight], [layer.output])
        else:
            self._copy(layer, [x, weight], [product := fresh_name(f"{name}_product", self._taken)])
            self._add("Add", [product, bias], f"{name}_biased")
            self.nodes[-1].output[0] = layer.output

    def _stored(self, name: str, codes: np.ndarray, scale: np.ndarray, axis: int) -> str:
        parts = {"quantized": codes, "scale": scale, "zero_point": np.zeros(len(scale), codes.dtype)}
        inputs = [self._constant(f"{name}_{key}", value) for key, value in parts.items()]
        return self._add("DequantizeLinear", inputs, name, axis=axis)

    def _constant(self, name: str, value: np.ndarray) -> str:
        self.constants[name := fresh_name(name, self._taken)] = np.asarray(value, order="C")
        return name

    def _add(self, op: str, inputs: list[str], output: str, **attributes: int) -> str:
        output = fresh_name(output, self._taken)
        self.nodes.append(onnx.helper.make_node(op, inputs, [output], output, **attributes))
        self.owners[output] = self._serving
        return output

    def _copy(self, step: Step, inputs: list[str], outputs: list[str]) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(step.node)
        node.input[:], node.output[:] = inputs, outputs
        self.nodes.append(node)
        self.owners[step.name] = self._serving
