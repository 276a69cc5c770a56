"""What a plan is made for: a list of layers, with shapes and types but no values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilescout.ops import Workload


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Two are the same only if they are one object."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # A weight, which is on the chip before an inference starts.
    constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    # None for an operator that only the host has.
    work: Workload | None
    # In the order of the workload's inputs. A reshape is no layer, so a shape may differ from its operand's.
    inputs: tuple[Value, ...]
    output: Value
    # What to call a layer that has no workload.
    op: str = ""

    @property
    def label(self) -> str:
        return self.work.label if self.work else self.op


@dataclass(frozen=True)
class Network:
    name: str
    # Each after those that it reads. What they read and none of them computes is a weight or an input.
    layers: tuple[Layer, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def readers(self) -> dict[Value, list[Layer]]:
        """Of every tensor, in order."""
        found: dict[Value, list[Layer]] = {}
        for layer in self.layers:
            for value in dict.fromkeys(layer.inputs):
                found.setdefault(value, []).append(layer)
            found[layer.output] = []
        return found

    @cached_property
    def writers(self) -> dict[Value, Layer]:
        return {layer.output: layer for layer in self.layers}


def read_network(model: Any, shapes: Mapping[str, Any] | None) -> Network:
    """From an .onnx file or a ModelProto, whose weights need not exist."""
    from tilescout.graph.onnx.stand_ins import WeightlessFile
    from tilescout.graph.passes.optimise import optimised_graph
    from tilescout.graph.tensor import in_order

    file = WeightlessFile.read(model)
    graph = optimised_graph(file, shapes, None, None)
    values, layers = {}, []
    for tensor in in_order(graph.outputs.values()):
        if tensor.op != "reshape":
            values[tensor] = value = Value(tensor.source, tensor.shape, tensor.dtype, tensor.known)
        if tensor.op not in ("input", "constant", "reshape"):
            inputs, about = tuple(values[each.storage] for each in tensor.inputs), tensor.attributes
            layers.append(Layer(tensor.source, about.get("work"), inputs, value, about.get("name", "")))
    return Network(file.name, tuple(layers), tuple(values[each.storage] for each in graph.outputs.values()))
