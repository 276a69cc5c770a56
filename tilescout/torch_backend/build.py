"""One region as a model, for one set of weights and one range of sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from tilescout.deploy.model import Model
from tilescout.errors import OperandError
from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.tensor import Graph, Shape, Tensor, constant
from tilescout.ir.sizes import Extent, evaluate, highest, lowest, symbols_of
from tilescout.torch_backend.convert import Sizes, convert, extent, stand_in
from tilescout.torch_backend.replay import Replay
from tilescout.torch_backend.weights import as_array

_IN_RANGE = "indices in range"


class _Output(NamedTuple):
    name: str
    # As it is stored, and then the order of axes that gives PyTorch's shape, if that is another.
    shape: Shape
    order: Shape | None
    dtype: torch.dtype


class Build:
    """`sizes` has a number or a range for each symbol, and `example` a number. `constants` are places in `given`."""

    def __init__(
        self,
        module: GraphModule,
        given: Sequence[Any],
        constants: Sequence[int],
        sizes: Sizes,
        example: Mapping[str, int],
        device: torch.device,
        compile_graph: Callable[[Graph], Model],
    ) -> None:
        self.sizes, self._example = sizes, example
        self._inputs: list[tuple[str, int, Shape | None]] = []
        self._device, graph, values = device, Graph(own_buffers=device.type == "cuda"), {}
        for place, node in enumerate(each for each in module.graph.nodes if each.op == "placeholder"):
            values[node] = constant(as_array(given[place])) if place in constants else self._input(graph, node, place)
        for node in module.graph.nodes:
            if node.op == "call_function":
                values[node] = convert(node, values.__getitem__, sizes, graph)
        (results,) = module.graph.output_node().args
        self._single = isinstance(results, torch.fx.Node)
        self._outputs = [self._output(graph, each, values[each]) for each in ([results] if self._single else results)]
        self._guarded = _guards_as_output(graph)
        # A model reads its sizes from the axes of its inputs, so a size that is none gets an empty one.
        axes = {size for each in graph.inputs.values() for size in each.shape}
        self._bare = [each.name for each in symbols_of(list(sizes.values())) if each.size not in axes]
        graph.inputs |= {name: Tensor("input", (), (sizes[name], 0), "float32") for name in self._bare}
        self.model = compile_graph(graph)
        self._replay = Replay(self.model) if device.type == "cuda" else None

    def serves(self, sizes: Mapping[str, int]) -> bool:
        """Symbols that share a range must be equal."""
        return all(
            lowest(own) <= sizes[name] == evaluate(own, sizes) <= highest(own) for name, own in self.sizes.items()
        )

    def covers(self, other: "Build") -> bool:
        return all(self.serves({name: end(size) for name, size in other.sizes.items()}) for end in (lowest, highest))

    def __call__(
        self, given: Sequence[Any], sizes: Mapping[str, int], current: Callable[[], bool] | None = None
    ) -> Any:
        """None if an index is out of range, so that PyTorch can raise its own error. A GPU asserts instead.

        Also None if `current`, which is asked while a GPU is already working, finds that the weights may have changed.
        """
        device = self._device
        inputs = {name: given[at].permute(order) if order else given[at] for name, at, order in self._inputs}
        inputs |= {name: torch.empty((sizes[name], 0), dtype=torch.float32, device="cpu") for name in self._bare}
        out, results = {}, []
        for each in self._outputs:
            if not isinstance(each, _Output):
                results.append(evaluate(each, sizes))
                continue
            shape = evaluate(each.shape, sizes) if sizes else each.shape
            out[each.name] = stored = torch.empty(shape, dtype=each.dtype, device=device)
            results.append(stored.permute(each.order) if each.order else stored)
        if self._guarded:
            out[_IN_RANGE] = torch.empty((), dtype=torch.int32, device=device)
        try:
            self._replay(inputs, out, sizes) if self._replay else self.model(out=out, **inputs)
        except OperandError:
            return None
        if current and not current():
            return None
        if self._guarded and device.type == "cuda":
            torch._assert_async(out[_IN_RANGE], "An index is out of range.")
        elif self._guarded and not out[_IN_RANGE]:
            return None
        return results[0] if self._single else tuple(results)

    def _input(self, graph: Graph, node: torch.fx.Node, place: int) -> Any:
        """A tensor is read in the order in which it is stored."""
        x = stand_in(node.meta["val"], self.sizes)
        if not isinstance(x, Tensor) or x.empty:
            return x
        name, order = f"input_{place}", self._stored_order(node.meta["val"], x.shape)
        self._inputs.append((name, place, order))
        shape = tuple(x.shape[axis] for axis in order) if order else x.shape
        graph.inputs[name] = stored = Tensor("input", (), shape, x.dtype, source=node.name)
        return algebra.in_layout(stored, _inverse(order)) if order else stored

    def _output(self, graph: Graph, node: torch.fx.Node, x: Any) -> Any:
        """A tensor gets the strides that PyTorch expects, on which the views after it rely."""
        if not isinstance(x, Tensor):
            return x
        order = self._stored_order(node.meta["val"], x.shape)
        graph.outputs[node.name] = stored = algebra.transpose(x, order) if order else x
        stored.credit(node.name)
        return _Output(node.name, stored.shape, order and _inverse(order), node.meta["val"].dtype)

    def _stored_order(self, value: torch.Tensor, shape: Shape) -> Shape | None:
        strides = [extent(stride, self._example) for stride in value.stride()]
        order = tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))
        moving = [axis for axis in order if shape[axis] != 1]
        return None if moving == sorted(moving) or 0 in strides else order


def _inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def _guards_as_output(graph: Graph) -> bool:
    """Reading the indices back, as a model does, would make each call wait for the GPU."""
    verdicts = [reshape(_is_inside(each.indices, each.extent), (each.indices.size,)) for each in graph.guards]
    if verdicts:
        graph.outputs[_IN_RANGE] = reshape(algebra.reduce("min", algebra.concat(verdicts, 0), [0]), ())
        graph.outputs[_IN_RANGE].credit(_IN_RANGE)
    graph.guards = []
    return bool(verdicts)


def _is_inside(indices: Tensor, extent: Extent) -> Tensor:
    """The indices are read once, so that what computes them joins the same pass."""
    near = apply("minimum", apply("maximum", indices, -extent - 1), extent)
    distance = apply("abs", apply("add", apply("multiply", near, 2), 1))
    return cast(apply("less", distance, 2 * extent), "int32")
