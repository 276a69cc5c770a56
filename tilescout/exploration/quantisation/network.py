"""A float model in a form that is easy to edit: its layers own their weights, with BatchNorm folded in."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilescout.errors import ModelError
from tilescout.graph.check.reference import Arrays, NoReference, Reference
from tilescout.graph.onnx.reader import OnnxFile, onnx, reads

# The first in which DequantizeLinear takes a scale for each channel, and the container that came with it.
_LEAST_OPSET, _LEAST_IR_VERSION = 13, 7
_MOST_WEIGHT_BYTES = 2 * 10**9
_QUANTISED_OPERATORS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")


@dataclass(eq=False)
class Step:
    node: Any
    # Only those that are not constants.
    inputs: list[str]
    output: str

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def op(self) -> str:
        return f"{self.node.domain}.{self.node.op_type}".removeprefix("ai.onnx").removeprefix(".")

    def attribute(self, name: str, default: Any) -> Any:
        given = (onnx.helper.get_attribute_value(each) for each in self.node.attribute if each.name == name)
        return next(given, default)


@dataclass(eq=False)
class Layer(Step):
    """A convolution or a matmul with constant weights, which have the output channels first."""

    weight: np.ndarray
    bias: np.ndarray

    @property
    def axis(self) -> int:
        """Of the channels, in its input and its output."""
        return 1 if self.op == "Conv" else -1

    @property
    def grouped(self) -> np.ndarray:
        """The weights as (groups, outputs of a group, inputs of a group, taps)."""
        groups = self.attribute("group", 1)
        return self.weight.reshape(groups, len(self.weight) // groups, self.weight.shape[1], -1)

    def scale_outputs(self, gain: np.ndarray, shift: np.ndarray | float = 0.0) -> None:
        if (gain != 1).any():
            self.weight = (self.weight * gain.reshape(-1, *[1] * (self.weight.ndim - 1))).astype(np.float32)
        self.bias = (self.bias * gain + shift).astype(np.float32)

    def scale_inputs(self, gain: np.ndarray) -> None:
        grouped = self.grouped
        self.weight = (grouped * gain.reshape(len(grouped), 1, -1, 1)).reshape(self.weight.shape).astype(np.float32)


@dataclass
class Network:
    # The model without its nodes and its weights.
    frame: Any
    steps: list[Step]
    constants: Arrays
    # Of every tensor, for one sample.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The tensors whose channels are scaled, against the user's model.
    equalised: set[str] = field(default_factory=set)

    @property
    def outputs(self) -> list[str]:
        return [each.name for each in self.frame.graph.output]

    @property
    def layers(self) -> list[Layer]:
        return [step for step in self.steps if isinstance(step, Layer)]

    @cached_property
    def readers(self) -> dict[str, list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            for name in step.inputs:
                found[name].append(step)
        return found

    @cached_property
    def writers(self) -> dict[str, Step]:
        return {step.output: step for step in self.steps}

    def only_reader(self, tensor: str) -> Step | None:
        return self.readers[tensor][0] if len(self.readers[tensor]) == 1 and tensor not in self.outputs else None


def self_contained(file: OnnxFile) -> Any:
    """A copy with its external weights inside it, in an opset that has per-channel scales."""
    if found := [node for node in file.proto.graph.node if node.op_type in _QUANTISED_OPERATORS]:
        raise ModelError(f"{file.name} is quantised already: it has a {found[0].op_type} node. Give the float model.")
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    graph = proto.graph
    tensors = [*graph.initializer, *(each.t for node in graph.node for each in node.attribute if each.HasField("t"))]
    size = sum(np.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in tensors)
    if size > _MOST_WEIGHT_BYTES:
        raise ModelError(f"{file.name} has {size / 1e9:.1f} GB of weights. The most that can be quantised is 2 GB.")
    for each in (each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL):
        each.CopyFrom(onnx.numpy_helper.from_array(file.array(each), each.name))
    graph.name, proto.ir_version = file.name, max(proto.ir_version, _LEAST_IR_VERSION)
    graph.ClearField("input")
    graph.input.extend(file.inputs)
    return proto


def read_network(proto: Any) -> Network:
    """From a self-contained model, whose nodes and weights it takes away."""
    file = OnnxFile(_in_least_opset(proto), None)
    graph, reference = file.proto.graph, Reference(file)
    constants = {each.name: file.array(each) for each in graph.initializer}
    steps, names = [], set[str]()
    for node in graph.node:
        if not (inputs := [name for name in reads(node) if name not in constants]):
            with suppress(NoReference):
                constants |= reference.run(node, {name: constants[name] for name in reads(node)})
                continue
        step = Step(onnx.NodeProto.FromString(node.SerializeToString()), inputs, next(filter(None, node.output)))
        step.node.name = fresh_name(node.name or step.output, names)
        steps.append(_as_layer(step, constants) or step)
    for part in ("node", "initializer", "value_info"):
        graph.ClearField(part)
    network = Network(onnx.ModelProto.FromString(file.proto.SerializeToString()), steps, constants)
    if not network.layers:
        raise ModelError(f"{file.name} has nothing to quantise: no Conv, MatMul or Gemm has constant float32 weights.")
    return network


def folded(network: Network) -> Network:
    """With each BatchNorm, bias or scale that follows a layer as part of that layer. It needs the shapes."""
    absorbed = set()
    for layer in network.layers:
        while (step := network.only_reader(layer.output)) and (affine := _affine(step, layer, network)):
            layer.scale_outputs(*affine)
            layer.output = step.output
            absorbed.add(step)
    steps = [step for step in network.steps if step not in absorbed]
    read = {*network.outputs, *(name for step in steps if not isinstance(step, Layer) for name in reads(step.node))}
    constants = {name: value for name, value in network.constants.items() if name in read}
    return Network(network.frame, steps, constants, network.shapes)


def fresh_name(wanted: str, taken: set[str]) -> str:
    """One that is not among those taken, which it joins."""
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


def _in_least_opset(proto: Any) -> Any:
    if (opset := OnnxFile(proto, None).opsets.get("", _LEAST_OPSET)) >= _LEAST_OPSET:
        return proto
    try:
        return onnx.version_converter.convert_version(proto, _LEAST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"{proto.graph.name} has opset {opset}, and cannot be converted to {_LEAST_OPSET}, which per-channel "
            f"scales need. Export it again in a later opset. ONNX says: {error}"
        ) from None


def _as_layer(step: Step, constants: Arrays) -> Layer | None:
    if step.op not in ("Conv", "MatMul", "Gemm") or step.attribute("transA", 0):
        return None
    x, *others = filter(None, step.node.input)
    if x in constants or not all(name in constants for name in others):
        return None
    weight, bias = constants[others[0]], constants[others[1]] if others[1:] else np.zeros((), np.float32)
    if weight.dtype != np.float32 or not weight.size or weight.ndim not in ((3, 4) if step.op == "Conv" else (2,)):
        return None
    if step.op != "Conv" and not step.attribute("transB", 0):
        weight = weight.T
    if bias.size not in (1, *bias.shape[-1:]):
        return None
    layer = Layer(step.node, step.inputs, step.output, weight, np.zeros(len(weight), np.float32))
    if step.op == "Gemm":
        layer.scale_outputs(np.array(step.attribute("alpha", 1.0)))
        bias = bias * np.float32(step.attribute("beta", 1.0))
        layer.node.ClearField("attribute")
    layer.bias += bias.reshape(-1)
    return layer


def _affine(step: Step, layer: Layer, network: Network) -> tuple[np.ndarray, np.ndarray] | None:
    """The gain and the shift for each of the layer's channels, if that is all that the step does to its result."""
    shape, channels = network.shapes[layer.output], len(layer.weight)
    given = [network.constants.get(name) for name in step.node.input if name != layer.output]
    values, axis = [each.astype(float) for each in given if each is not None], layer.axis % len(shape)
    if len(values) != len(given) or network.shapes.get(step.output) != shape:
        return None
    if step.op == "BatchNormalization" and axis == 1 and len(values) == 4 and not step.attribute("training_mode", 0):
        weight, bias, mean, variance = values
        gain = weight / np.sqrt(variance + step.attribute("epsilon", 1e-5))
        return gain, bias - mean * gain
    if step.op not in ("Add", "Mul") or len(values) != 1 or not np.isfinite(values[0]).all():
        return None
    if values[0].size not in (1, ((1,) * len(shape) + values[0].shape)[axis - len(shape)]):
        return None
    vector = np.broadcast_to(values[0].reshape(-1), channels)
    return (vector, np.zeros(channels)) if step.op == "Mul" else (np.ones(channels), vector)
