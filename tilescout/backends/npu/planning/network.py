"""What a plan is made for: a list of layers, with shapes and types but no values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from tilescout.ir.dtypes import is_float
from tilescout.ir.sizes import evaluate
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
    # None for a collective, and for an operator that only the host has.
    work: Workload | None
    # In the order of the workload's inputs. A reshape is no layer, so a shape may differ from its operand's.
    inputs: tuple[Value, ...]
    output: Value
    # What to call a layer that has no workload.
    op: str = ""
    # The time of a collective, in which the chip exchanges its input with other chips.
    link_seconds: float | None = None

    @property
    def label(self) -> str:
        return self.work.label if self.work else self.op


@dataclass(frozen=True)
class Network:
    name: str
    # Each after those that it reads. What they read and none of them computes is a weight or an input.
    layers: tuple[Layer, ...]
    outputs: tuple[Value, ...]
    # The inputs and outputs that stay in DRAM from one inference to the next.
    state: frozenset[Value] = frozenset()
    # What the dimensions that have ranges were taken to be.
    sizes: Mapping[str, int] = field(default_factory=dict)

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


def read_network(model: Any, shapes: Mapping[str, Any] | None, state: Any = None) -> Network:
    """From an .onnx file or a ModelProto, whose weights need not exist. With state, each range is at its top."""
    from tilescout.graph.check.samples import largest_sizes
    from tilescout.graph.onnx.stand_ins import WeightlessFile
    from tilescout.graph.passes.optimise import optimised_graph
    from tilescout.graph.tensor import in_order

    file = WeightlessFile.read(model)
    graph = optimised_graph(file, shapes, None, None, state=state)
    sizes = largest_sizes(graph)
    fixed = cache(lambda ranged: evaluate(ranged, sizes) if sizes else ranged)
    results = [*graph.outputs.values(), *(each.after for each in graph.state.values())]
    values, layers, settled = {}, [], set()
    for tensor in (each for each in in_order(results) if each.op != "reshape"):
        computed = tensor.op not in ("input", "constant")
        # Lengths and positions that follow from the sizes alone are constants, now that the sizes are fixed.
        if sizes and computed and not is_float(tensor.dtype) and all(x.storage in settled for x in tensor.inputs):
            settled.add(tensor)
        constant = tensor.known or tensor in settled
        values[tensor] = value = Value(tensor.source, fixed(tensor.shape), tensor.dtype, constant)
        if computed and tensor not in settled:
            inputs, about = tuple(values[each.storage] for each in tensor.inputs), tensor.attributes
            layers.append(Layer(tensor.source, fixed(about.get("work")), inputs, value, about.get("name", "")))
    kept = (x.storage for each in graph.state.values() for x in (each.before, each.after))
    outputs = tuple(values[each.storage] for each in results)
    return Network(file.name, tuple(layers), outputs, frozenset(values[x] for x in kept if x in values), sizes)
