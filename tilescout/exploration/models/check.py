"""Compare a compiled model with ONNX Runtime, layer by layer."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout import backends
from tilescout.backends import Target
from tilescout.deploy.model import Model
from tilescout.errors import ModelError, OperandError
from tilescout.exploration.models.counterparts import float_counterparts
from tilescout.graph.check.reference import Reference
from tilescout.graph.check.samples import empty_state, sample_inputs, sample_sizes
from tilescout.graph.check.segments import segments
from tilescout.graph.check.stepper import Stepper
from tilescout.graph.compile import compile_graph
from tilescout.graph.onnx.reader import OnnxFile, Shapes, Source
from tilescout.graph.onnx.state import StateNames
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir.dtypes import TYPES
from tilescout.ir.sizes import Size
from tilescout.logs.store import Folder, Store
from tilescout.report.display import Block, Displayable, Paragraph, Table

# The least SQNR in decibels, by the narrowest type in the model. Rounding to it leaves a healthy layer well above.
_LEAST_SQNR = {name: float(each.least_sqnr) for name, each in TYPES.items() if each.least_sqnr}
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
class ModelCheck(Displayable):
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
        yield Paragraph(f"{self.model} against {self.reference}", strong=True)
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
            yield Paragraph(
                f"The first layer that diverges is {first.layer} ({first.op}), at the tensor {first.tensor}: "
                f"{_decibels(first.sqnr)}, below {self.least_sqnr:g} dB."
            )
        else:
            lowest = _decibels(min(each.sqnr for each in self.layers))
            yield Paragraph(f"No layer diverges: the lowest SQNR is {lowest}, and the limit is {self.least_sqnr:g} dB.")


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
    winograd: bool = True,
    state: StateNames = None,
    fallback: str | None = None,
) -> ModelCheck:
    """ONNX Runtime runs the same file, or `against`: the float model that it was quantised from."""
    machine, store, file = backends.resolve(target, threads), Store(logs), OnnxFile.read(model)
    other = file if against is None else OnnxFile.read(against)
    # With a range, the given inputs are one call of the model that would be deployed.
    ranged = any(".." in str(each) for each in (shapes or {}).values())
    known = {} if ranged else {name: array.shape for name, array in (inputs or {}).items()}
    graph = optimised_graph(file, {**known, **(shapes or {})}, machine, store, winograd, state, fallback)
    if least_sqnr is None:
        types = {tensor.dtype for tensor in graph.order()}
        least_sqnr = min((limit for dtype, limit in _LEAST_SQNR.items() if dtype in types), default=_MOST_SQNR)
    compiled = compile_graph(graph, file.name, machine, store)
    feeds = _accepted_inputs(compiled, graph, inputs)
    stepper, reference = Stepper(graph, compiled, feeds), Reference(other)
    names = _shown(graph, stepper.holders)
    counterparts = {name: (name, 1.0, 0.0) for name in names} | ({} if against is None else float_counterparts(file))
    theirs = _reference_values(reference, feeds, {counterparts[name][0] for name in names})

    operators = {node.name or node.output[0]: node.op_type for node in file.proto.graph.node if node.output}
    layers = []
    for name in names:
        (counterpart, scale, zero), values = counterparts[name], stepper.take(name)
        if (expected := theirs.get(counterpart)) is None or expected.shape != values.shape:
            continue
        # Bytes whose scale is not known cannot be compared with floats.
        if values.dtype.kind not in "iu" or expected.dtype.kind != "f" or scale != 1:
            layer = stepper.holders[name].source
            figures = _agreement((values.astype(np.float64) - zero) * scale, expected.astype(np.float64))
            layers.append(Agreement(layer, operators.get(layer, "input"), name, *figures))
    if not layers:
        raise ModelError(f"{file.name} and {other.name} have no tensor of the same name and shape to compare.")
    who = reference.description + ("" if against is None else f" on {other.name}")
    return ModelCheck(file.name, who, least_sqnr, layers)


def _accepted_inputs(model: Model, graph: Graph, given: Mapping[str, np.ndarray] | None) -> dict[str, np.ndarray]:
    """A call finds what is wrong with the given ones, and random ones that lead to an index out of range."""
    sizes = sample_sizes(graph)[-1]
    for name in graph.inputs.keys() & (given or {}):
        axes = zip(graph.inputs[name].shape, (given or {})[name].shape, strict=False)
        sizes |= {size.symbol.name: length for size, length in axes if isinstance(size, Size) and size.symbol}
    try:
        model(**(feeds := sample_inputs(graph, given, sizes=sizes)))
    except OperandError:
        model(**(feeds := sample_inputs(graph, given, mild=True, sizes=sizes)))
    model.reset()
    return feeds | empty_state(graph, sizes)


def _shown(graph: Graph, holders: dict[str, Tensor]) -> list[str]:
    """The outputs, and one name for each layer's result: its reshapes would repeat the same figures."""
    names, unseen = [], set(graph.computed())
    for name, holder in holders.items():
        if name in graph.outputs or (holder in unseen and holder.size not in (0, 1)):
            names.append(name)
            unseen.discard(holder)
    return names


def _reference_values(reference: Reference, feeds: dict[str, np.ndarray], names: set[str]) -> dict[str, np.ndarray]:
    """Those of the named tensors that the model has. It runs from its own results, so differences add up."""
    if missing := [each.name for each in reference.file.inputs if each.name not in feeds]:
        raise ModelError(f"{reference.file.name} takes {', '.join(missing)}, which the compiled model does not.")
    values = {}
    for segment in segments(reference, feeds, names):
        if segment.failure:
            raise ModelError(f"{reference.file.name} cannot be checked: {segment.failure}")
        values[segment.name] = segment.values[segment.name]
    return values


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
