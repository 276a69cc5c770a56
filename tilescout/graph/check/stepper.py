"""Run a compiled model one step at a time, and read out the tensors of its ONNX graph."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tilescout.deploy.model import Model
from tilescout.graph import algebra
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir.dtypes import HALVES, numpy_type
from tilescout.ir.sizes import evaluate


def holders(graph: Graph) -> dict[str, Tensor]:
    """For each ONNX name whose values are still stored after fusion, the tensor whose memory holds them."""
    stored = {*graph.computed(), *graph.inputs.values(), *(each.before for each in graph.state.values())}
    found = {}
    for name, tensor in _named(graph).items():
        while tensor not in stored and _only_rearranges(tensor):
            tensor = tensor.inputs[0]
        if tensor in stored or tensor.folded:
            found[name] = tensor
    return found


def _named(graph: Graph) -> dict[str, Tensor]:
    return (
        graph.named
        | {name: x for name, x in graph.outputs.items() if name not in graph.kept_outputs}
        | {each.output: each.after for each in graph.state.values()}
    )


def step_tensors(graph: Graph, model: Model) -> list[Tensor]:
    """The tensor that each step computes. A step that packs an operand counts as the kernel that follows it."""
    computed, served = graph.computed()[::-1], []
    for step in model._plan.steps:
        served.append(computed[-1] if step.function.startswith("prepare_") else computed.pop())
    return served


class Stepper:
    """One inference, a step at a time, that goes only as far as the tensors asked for.

    `feeds` has the inputs, and the values that the model's state holds.
    """

    def __init__(self, graph: Graph, model: Model, feeds: Mapping[str, np.ndarray]) -> None:
        assert model._executor is not None
        self.holders = holders(graph)
        self._named, self._executor, self._plan = _named(graph), model._executor, model._plan
        self._steps = zip(model._plan.steps, step_tensors(graph, model), strict=True)
        self._held = {tensor: feeds[name] for name, tensor in graph.inputs.items()}
        self._held |= {each.before: feeds[name] for name, each in graph.state.items()}
        self._filled = {each.output: each.shape for each in graph.state.values() if each.in_place}
        self._unread = Counter(self.holders.values())
        self._model, self.sizes = model, model._begin({name: feeds[name] for name in graph.inputs})
        # Shapes are not known until every size has been measured.
        unmeasured = set(graph.measured.values())
        while unmeasured:
            unmeasured.discard(self._advance())

    def take(self, name: str) -> np.ndarray:
        """Each name can be taken once, so that its memory is freed."""
        holder = self.holders[name]
        while not holder.folded and holder not in self._held:
            self._advance()
        values = self._held.get(holder, holder.data)
        if holder.op == "sizes":
            values = np.array(evaluate(values.tolist(), self.sizes), holder.dtype)
        self._unread[holder] -= 1
        if not self._unread[holder]:
            self._held.pop(holder, None)
        values = _rearranged(self._named[name], holder, values, self.sizes)
        return (
            values[tuple(map(slice, evaluate(self._filled[name], self.sizes)))].copy()
            if name in self._filled
            else values
        )

    def outputs(self) -> dict[str, np.ndarray]:
        """What a call would return. The state moves on, as it would."""
        for step, _ in self._steps:
            self._model._sequence([step])()
        results = {slot.name: self._executor.read(slot.at(self.sizes)) for slot in self._plan.outputs}
        self._model._commit(self.sizes)
        return results

    def _advance(self) -> Tensor:
        step, tensor = next(self._steps)
        self._model._sequence([step])()
        if self._unread[tensor] and not step.function.startswith("prepare_"):
            slot = step.arguments[len(tensor.inputs) + tensor.attributes.get("result", 0)]
            self._held[tensor] = self._executor.read(slot.at(self.sizes))
        return tensor


def _only_rearranges(tensor: Tensor) -> bool:
    """An NPU's results are widened only where the CPU reads them."""
    widens = tensor.op == "cast" and tensor.dtype == "float32" and tensor.inputs[0].dtype in HALVES
    return widens or tensor.op == "reshape" or bool(algebra.layout_of(tensor))


def _rearranged(tensor: Tensor, holder: Tensor, values: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    if tensor is holder:
        return values.reshape(evaluate(tensor.shape, sizes))
    values = _rearranged(tensor.inputs[0], holder, values, sizes)
    if order := algebra.layout_of(tensor):
        return values.transpose(order)
    return values.reshape(evaluate(tensor.shape, sizes)).astype(numpy_type(tensor.dtype), copy=False)
