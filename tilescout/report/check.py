"""Compare a compiled model with ONNX Runtime, layer by layer."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout import targets
from tilescout.errors import ModelError
from tilescout.graph import algebra
from tilescout.graph.compile import compile_graph
from tilescout.graph.optimise import optimised_graph
from tilescout.graph.reader import OnnxFile, Shapes, Source
from tilescout.graph.samples import sample_inputs
from tilescout.graph.tensor import Graph
from tilescout.logs.store import Folder, Store
from tilescout.report.check_reference import float_counterparts, run_reference
from tilescout.report.display import Block, Table, Text, View
from tilescout.targets import Target

# The least SQNR in decibels, by the narrowest type in the model. Rounding to it leaves a healthy layer well above.
_LEAST_SQNR = {"int8": 10.0, "uint8": 10.0, "bfloat16": 25.0, "float16": 35.0, "float32": 70.0}
# Stands for an exact match, since JSON has no infinity.
_MOST_SQNR = 300.0


@dataclass(frozen=True)
class Agreement:
    layer: str
    op: str
    tensor: str
    cosine: float
    sqnr: float
    largest_error: float | None


@dataclass(frozen=True, repr=False)
class Comparison(View):
    model: str
    reference: str
    least_sqnr: float
    layers: list[Agreement]

    @property
    def first_divergent(self) -> Agreement | None:
        return next((each for each in self.layers if each.sqnr < self.least_sqnr), None)

    def to_json(self) -> dict[str, Any]:
        first = self.first_divergent
        return dataclasses.asdict(self) | {"ok": first is None, "first_divergent": first and dataclasses.asdict(first)}

    def _blocks(self) -> Iterable[Block]:
        yield Text(f"{self.model} against {self.reference}", strong=True)
        rows = [
            (
                each.layer,
                each.op,
                each.tensor,
                f"{each.cosine:.7f}",
                _decibels(each.sqnr),
                "<" * (each.sqnr < self.least_sqnr),
            )
            for each in self.layers
        ]
        yield Table(("layer", "op", "tensor", "cosine", "SQNR", ""), rows)
        if first := self.first_divergent:
            yield Text(
                f"The first layer that diverges is {first.layer} ({first.op}), at the tensor {first.tensor}: "
                f"{_decibels(first.sqnr)}, below {self.least_sqnr:g} dB."
            )
        else:
            lowest = _decibels(min(each.sqnr for each in self.layers))
            yield Text(f"No layer diverges: the lowest SQNR is {lowest}, and the limit is {self.least_sqnr:g} dB.")


def check_model(
    model: Source,
    against: Source | None = None,
    *,
    target: str | Target = "cpu",
    shapes: Shapes | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
    least_sqnr: float | None = None,
    threads: int | None = None,
    logs: Folder = None,
) -> Comparison:
    """ONNX Runtime runs the same file, or `against`: the float model that it was quantised from."""
    machine, store, file = targets.resolve(target, threads), Store(logs), OnnxFile.read(model)
    other = file if against is None else OnnxFile.read(against)
    known = {name: array.shape for name, array in (inputs or {}).items()}
    graph = optimised_graph(file, {**known, **(shapes or {})}, machine, store)
    if least_sqnr is None:
        types = {tensor.dtype for tensor in graph.order()}
        least_sqnr = min((limit for dtype, limit in _LEAST_SQNR.items() if dtype in types), default=_MOST_SQNR)
    feeds, orders = sample_inputs(graph, inputs), _expose_layers(graph)
    ours = compile_graph(graph, file.name, machine, store)(**feeds)

    operators = {node.name or node.output[0]: node.op_type for node in file.proto.graph.node if node.output}
    counterparts = {name: (name, 1.0, 0.0) for name in ours} | ({} if against is None else float_counterparts(file))
    theirs = run_reference(other, feeds, {counterparts[name][0] for name in ours})
    layers = []
    for name, values in ours.items():
        counterpart, scale, zero = counterparts[name]
        # Bytes whose scale is not known cannot be compared with floats.
        if counterpart in theirs and values.dtype.kind in "iu" and theirs[counterpart].dtype.kind == "f" and scale == 1:
            continue
        values = (values.transpose(orders[name]) if name in orders else values).astype(np.float64)
        if counterpart in theirs and theirs[counterpart].shape == values.shape:
            layer = graph.outputs[name].storage.source
            figures = _agreement((values - zero) * scale, theirs[counterpart].astype(np.float64))
            layers.append(Agreement(layer, operators.get(layer, "input"), name, *figures))
    if not layers:
        raise ModelError(f"{file.name} and {other.name} have no tensor of the same name and shape to compare.")
    return Comparison(file.name, "ONNX Runtime" + ("" if against is None else f" on {other.name}"), least_sqnr, layers)


def _expose_layers(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Make an output of every named tensor that is still computed, and say which of them are channels-last.

    This comes after fusion, so what is checked is what would be deployed.
    """
    computed, orders, exposed = set(graph.computed()), {}, {}
    for name, tensor in graph.named.items():
        if name not in graph.outputs and (order := algebra.layout_of(tensor)):
            tensor, orders[name] = tensor.inputs[0], order
        if name in graph.outputs or (tensor.storage in computed and tensor.size > 1):
            exposed[name] = tensor
            # Its reshapes would repeat the same figures.
            computed.discard(tensor.storage)
    graph.outputs = exposed
    return orders


def _agreement(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float, float | None]:
    """The cosine, the ratio of signal to noise in decibels, and the largest difference."""
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return 0.0, -_MOST_SQNR, None
    actual, expected = actual[finite], expected[finite]
    own, signal, noise = (float(np.linalg.norm(each)) for each in (actual, expected, actual - expected))
    if not noise:
        return 1.0, _MOST_SQNR, 0.0
    cosine = float(actual @ expected) / (own * signal) if own and signal else 0.0
    sqnr = min(20 * math.log10(signal / noise), _MOST_SQNR) if signal else -_MOST_SQNR
    return cosine, sqnr, float(np.abs(actual - expected).max())


def _decibels(sqnr: float) -> str:
    return "exact" if sqnr == _MOST_SQNR else "no signal" if sqnr == -_MOST_SQNR else f"{sqnr:.1f} dB"
