"""Check each layer of a compiled model against the ONNX nodes that it replaces, on the inputs that it received.

The reference starts afresh from every tensor that the model stores, so rounding does not spread from layer to layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tilescout.deploy.execution_plan import ON_HOST, RECEIVE
from tilescout.deploy.model import Model
from tilescout.errors import BuildError, OperandError
from tilescout.graph.check.reference import Reference, is_float
from tilescout.graph.check.rounding import Comparator
from tilescout.graph.check.samples import Sizes, empty_state, sample_inputs, sample_sizes
from tilescout.graph.check.segments import Segment, segments
from tilescout.graph.check.stepper import Stepper, holders
from tilescout.graph.check.undefined import why_undefined
from tilescout.graph.onnx.inference import TensorType, fits
from tilescout.graph.onnx.reader import OnnxFile, reads
from tilescout.graph.tensor import Graph, Tensor, constant, is_ranged
from tilescout.ir.sizes import evaluate


@dataclass(frozen=True)
class Findings:
    # The references that gave the expected values.
    against: str
    # The layers that could not be checked, each with the reason.
    doubts: dict[Tensor, str]
    # How many calls were made, each with sizes of its own.
    calls: int


def verify(file: OnnxFile, graph: Graph, model: Model) -> Findings:
    """Raises BuildError at the first layer that differs."""
    check, calls = (
        _ModelCheck(file, graph, model.session() if graph.ranges or graph.state else model),
        sample_sizes(graph),
    )
    doubts = check.run(calls)
    if doubts:
        doubts = {name: why for name, why in check.run(calls, mild=True).items() if name in doubts}
    by_layer = {layer: why for name, why in doubts.items() for layer in check.layers_behind(name)}
    seen = {layer for name in check.holders for layer in check.layers_behind(name)}
    seen |= {each for each in graph.computed() if each.op in ON_HOST}
    seen |= {each.inputs[0].storage for each in graph.measured.values()}
    unseen = dict.fromkeys((each for each in graph.computed() if each not in seen), "it only serves a check of indices")
    return Findings(check.reference.description, by_layer | unseen, len(calls))


class _ModelCheck:
    def __init__(self, file: OnnxFile, graph: Graph, model: Model) -> None:
        self.reference, self.holders = Reference(file), holders(graph)
        self._file, self._graph, self._model = file, graph, model
        self._stored = set(self.holders.values())
        self._constants = {name for name, tensor in graph.named.items() if tensor.folded}
        # With the shapes of the call that is being checked.
        self._named = graph.named

    def run(self, calls: list[Sizes], mild: bool = False) -> dict[str, str]:
        """The tensors that none of these calls can check, each with the reason."""
        graph, found, state = self._graph, [], dict[str, np.ndarray]()
        for sizes in calls:
            empty = empty_state(graph, sizes)
            if any(name not in state or state[name].shape != each.shape for name, each in empty.items()):
                self._model.reset()
                state = empty
            feeds = sample_inputs(graph, mild=mild, sizes=sizes) | state
            try:
                doubts, written = self._run_once(feeds)
            except OperandError as error:
                # A size that the data decide may be too small for a later layer, or ONNX Runtime may refuse a value.
                if not any(step.on_host for step in self._model._plan.steps):
                    raise
                found.append(dict.fromkeys(self.holders, f"the sample inputs are refused: {str(error).rstrip('.')}"))
                continue
            found.append(doubts)
            state = {name: (feeds | written)[each.output] for name, each in graph.state.items()}
        return {name: why for name, why in found[-1].items() if all(name in each for each in found)}

    def _run_once(self, feeds: Mapping[str, np.ndarray]) -> tuple[dict[str, str], dict[str, np.ndarray]]:
        """The doubts, and the outputs with the new state."""
        stepper, doubts, written = Stepper(self._graph, self._model, feeds), {}, {}
        self._named = {name: _at(tensor, stepper.sizes) for name, tensor in self._graph.named.items()}
        wanted = {*self._graph.outputs, *(each.output for each in self._graph.state.values())}
        for segment in segments(self.reference, feeds, self.holders):
            actual = stepper.take(segment.name)
            # What ONNX Runtime computed is the reference's own, and may be random.
            if self.holders[segment.name].op != RECEIVE:
                self._require_inferred_types(segment)
                if doubt := segment.failure or self._compare(segment, actual):
                    doubts[segment.name] = doubt
            segment.values[segment.name] = actual
            if segment.name in wanted:
                written[segment.name] = actual
        for name, returned in stepper.outputs().items():
            if name in written and returned.tobytes() != written[name].tobytes():
                self._fail(name, "is overwritten by a later layer")
        return doubts, written

    def layers_behind(self, name: str) -> list[Tensor]:
        """The layers between a tensor and the stored ones before it, earliest first."""
        found: dict[Tensor, None] = {}
        stack = [self.holders[name]] if name in self.holders else []
        while stack:
            if (tensor := stack.pop()) not in found and (tensor.inputs or tensor.op == "kernel"):
                found[tensor] = None
                stack += [each.storage for each in tensor.inputs if each.storage not in self._stored]
        return list(found)[::-1]

    def _compare(self, segment: Segment, actual: np.ndarray) -> str | None:
        name, expected = segment.name, segment.values[segment.name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return self._compare_types(segment, actual)
        dtypes = {each.dtype for layer in self.layers_behind(name) for each in (layer, *layer.inputs)}
        dtypes |= {segment.values[each].dtype.name for each in (name, *_read_by(segment))}
        comparator = Comparator(self.reference, segment, self._constants, dtypes)
        undefined = partial(why_undefined, segment, self._constants, self._file.opsets.get("", 1))
        if not (wrong := comparator.wrong(actual)).any():
            blind = is_float(expected) and np.count_nonzero(expected != expected) > expected.size // 2
            return undefined(wrong) if blind else None
        if doubt := undefined(wrong):
            return doubt
        position = tuple(np.argwhere(wrong)[0].tolist())
        values = f"at {list(position)} it is {actual[position]!s}, and should be {expected[position]!s}"
        self._fail(name, f"is wrong in {np.count_nonzero(wrong):,} of {wrong.size:,} values: {values}")

    def _compare_types(self, segment: Segment, actual: np.ndarray) -> str:
        """The shapes or types differ. That is an error unless ONNX's shape inference agrees with the model."""
        expected = segment.values[segment.name]
        if self._inferred(segment.nodes[-1]).get(segment.name) == (actual.dtype.name, actual.shape):
            return "the reference gives another shape or type than ONNX infers"
        types = (_spell(each.shape, each.dtype.name) for each in (actual, expected))
        self._fail(segment.name, "is {}, and should be {}".format(*types))

    def _require_inferred_types(self, segment: Segment) -> None:
        wanted = {segment.name, *_read_by(segment)}
        for node in segment.nodes:
            for name, (dtype, shape) in self._inferred(node).items():
                ours, theirs = self._named.get(name), segment.values.get(name)
                if ours is None or name not in wanted or (ours.dtype == dtype and fits(ours.shape, shape)):
                    continue
                # Shape inference can be wrong too, so the reference's result overrules it.
                if theirs is None or (theirs.shape, theirs.dtype.name) != (ours.shape, ours.dtype):
                    self._fail(name, f"is {_spell(ours.shape, ours.dtype)}, and ONNX infers {_spell(shape, dtype)}")

    def _inferred(self, node: Any) -> dict[str, TensorType]:
        return (
            {} if node.op_type in ("Constant", "If", "Loop", "Scan") else self.reference.infer_types(node, self._named)
        )

    def _fail(self, name: str, problem: str) -> NoReturn:
        node = next(each for each in self._file.proto.graph.node if name in each.output)
        label = node.name or node.output[0]
        layers = " or ".join(dict.fromkeys(each.source for each in self.layers_behind(name))) or label
        raise BuildError(
            f"{self._file.name} compiled to a wrong model. The first layer that differs is {layers}: the result {name} "
            f"of the {node.op_type} node {label} {problem}. `tilescout check` shows every layer. To take the model as "
            "it is, pass check=False or --no-check."
        )


def _at(tensor: Tensor, sizes: Sizes) -> Tensor:
    if tensor.op == "sizes":
        return constant(evaluate(tensor.data.tolist(), sizes), tensor.dtype)
    return Tensor("input", (), evaluate(tensor.shape, sizes), tensor.dtype) if is_ranged(tensor.shape) else tensor


def _read_by(segment: Segment) -> Iterator[str]:
    return (name for node in segment.nodes for name in reads(node))


def _spell(shape: Any, dtype: str) -> str:
    return dtype + ("" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]")
