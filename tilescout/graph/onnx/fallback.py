"""Give the nodes that cannot be compiled to ONNX Runtime, in as few regions as there can be.

A region's inputs are each sent, it is run, and each of its results is received. Every one of those is a layer, so
that its time can be seen. A value whose shape is not known, or that is no tensor of numbers, stays with ONNX Runtime,
and so does every node that reads it.
"""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilescout.deploy.execution_plan import RECEIVE, RUN, SEND
from tilescout.deploy.host_steps import open_session
from tilescout.errors import ModelError, TargetError
from tilescout.graph.onnx.reader import OnnxFile, dtype_of, onnx, reads
from tilescout.graph.tensor import Graph, Tensor, in_order
from tilescout.ir.dtypes import numpy_type
from tilescout.ir.sizes import Extent

REMEDY = 'To run such nodes in ONNX Runtime, pass fallback="onnxruntime" or --fallback onnxruntime.'
# The number of the last region that a value needs, and whether a tunable kernel has come between.
_Place = tuple[int, bool]


class Fallback:
    def __init__(self, file: OnnxFile, graph: Graph) -> None:
        self._file, self._graph = file, graph
        self._taken: set[str] = set()
        # The types of the values that stay with ONNX Runtime.
        self.kept: dict[str, str] = {}
        body = file.proto.graph
        self._declared = {each.name: each.type.tensor_type for each in (*body.value_info, *body.output)}

    def must_take(self, node: Any) -> bool:
        return any(name in self.kept for name in reads(node))

    def take(self, node: Any, label: str, refusal: ModelError | None = None) -> None:
        """Its results get the types and the shapes that ONNX Runtime infers."""
        given, wanted = reads(node), list(filter(None, node.output))
        if missing := [name for name in given if name not in self._graph.named and name not in self.kept]:
            raise ModelError(f"{self._file.name} is damaged: nothing before node {label} computes {missing[0]}.")
        try:
            results = open_session(self._model([node], given, wanted)).get_outputs()
        except TargetError:
            raise
        except Exception as error:  # its errors share no narrower base
            ours = refusal or f"The node {label} of {self._file.name} reads a value that only ONNX Runtime can hold."
            raise ModelError(f"{ours} ONNX Runtime cannot run it either: {textwrap.shorten(str(error), 300)}") from None
        sizes = {str(size): size for name in given if name not in self.kept for size in self._graph.named[name].shape}
        self._taken.update(wanted)
        for result in results:
            dtype, shape = _dtype(result.type), self._shape(result, sizes, node)
            if dtype is None or shape is None:
                self.kept[result.name] = result.type
            else:
                attributes = {"name": result.name}
                self._graph.named[result.name] = Tensor(RECEIVE, (), shape, dtype, attributes, source=label)

    def finish(self) -> None:
        """Join the nodes into regions, and connect each to the graph."""
        graph, places = self._graph, self._places()
        runs = {number: _token(RUN) for number in range(1, 1 + max(places.values(), default=(0,))[0])}
        for name in self._taken & graph.named.keys():
            graph.named[name].inputs = (runs[places[name][0]],)
        outputs = [each.name for each in self._file.proto.graph.output]
        wanted = {name for name in outputs if name in self.kept}
        graph.kept_outputs = {name: _dtype(self.kept[name]) or self.kept[name] for name in outputs if name in wanted}
        graph.outputs = {name: runs[places[name][0]] if name in wanted else graph.outputs[name] for name in outputs}
        for number, run in reversed(runs.items()):
            wanted |= {each["name"] for each in in_order(graph.roots) if each.op == RECEIVE}
            results = sorted(name for name in wanted if places[name][0] == number)
            nodes, given = self._region(results, number, places)
            sent = [name for name in given if name not in self.kept and not graph.named[name].known]
            earlier = [name for name in given if name in self.kept]
            wanted.update(earlier)
            run.inputs = tuple(_token(SEND, graph.named[name], name=name) for name in sent)
            run.inputs += tuple(runs[places[name][0]] for name in earlier)
            run.attributes = {"model": self._model(nodes, given, results), "nodes": tuple(x.op_type for x in nodes)}
            run.credit(f"region {number}")

    def _places(self) -> dict[str, _Place]:
        """A node joins the earliest region that it can. Only a kernel that is worth a boundary parts two regions."""
        named = self._graph.named
        heavy = {each.source for each in in_order(named.values()) if each.op == "kernel" and not each["work"].light}
        places: dict[str, _Place] = {}
        for node in self._file.proto.graph.node:
            number, parted = max((places.get(name, (0, True)) for name in reads(node)), default=(0, True))
            if self._taken.intersection(node.output):
                place = number + parted, False
            else:
                place = number, parted or (node.name or node.output[0]) in heavy
            places |= {name: place for name in node.output if name and not (name in named and named[name].known)}
        return places

    def _region(self, results: list[str], number: int, places: dict[str, _Place]) -> tuple[list[Any], list[str]]:
        """Its nodes, among which are the light ones between those that it must have, and what they read."""
        needed, nodes = dict.fromkeys(results), []
        for node in reversed(self._file.proto.graph.node):
            if any(name in needed and places.get(name) == (number, False) for name in node.output):
                nodes.append(node)
                needed |= dict.fromkeys(reads(node))
        own = {name for node in nodes for name in node.output}
        return nodes[::-1], [name for name in needed if name not in own]

    def _model(self, nodes: list[Any], given: Iterable[str], results: Iterable[str]) -> bytes:
        helper, inputs, weights = onnx.helper, [], []
        for name in given:
            if name in self.kept:
                inputs.append(helper.make_value_info(name, _type_proto(self.kept[name])))
            elif (tensor := self._graph.named[name]).known:
                weights.append(onnx.numpy_helper.from_array(np.array(tensor.data), name))
            else:
                shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
                element = helper.np_dtype_to_tensor_dtype(numpy_type(tensor.dtype))
                inputs.append(helper.make_tensor_value_info(name, element, shape))
        body = helper.make_graph(nodes, "region", inputs, [onnx.ValueInfoProto(name=x) for x in results], weights)
        return helper.make_model(body, opset_imports=self._file.proto.opset_import, ir_version=10).SerializeToString()

    def _shape(self, result: Any, sizes: dict[str, Extent], node: Any) -> tuple[Extent, ...] | None:
        """As inferred or else as the file declares it, if that is fixed. Each call checks it."""
        inferred = [size if isinstance(size, int) else sizes.get(size) for size in result.shape]
        # No axes may also mean an unknown number of them.
        if inferred and None not in inferred:
            return tuple(size for size in inferred if size is not None)
        declared = self._declared.get(result.name)
        if declared is None or not declared.HasField("shape") or node.op_type in _SHAPED_BY_DATA:
            return None
        shape = tuple(each.dim_value for each in declared.shape.dim)
        return shape if min(shape, default=1) > 0 and not self._graph.ranges else None


# An exporter may declare the shapes that its one example gave them.
_SHAPED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression")


def _token(op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    """It holds nothing, and puts its step in order."""
    return Tensor(op, inputs, (1,), "uint8", attributes)


def _element(text: str) -> int:
    return onnx.TensorProto.DataType.Value(text.removeprefix("tensor(").removesuffix(")").upper())


def _dtype(text: str) -> str | None:
    """Of a tensor that NumPy can take from ONNX Runtime, which spells a type as in "tensor(float)"."""
    dtype = dtype_of(_element(text)) if text.startswith("tensor(") else "object"
    return (
        dtype if dtype in np.sctypeDict and dtype != "object" and not dtype.startswith(("bfloat", "float8")) else None
    )


def _type_proto(text: str) -> Any:
    if text.startswith("seq("):
        return onnx.helper.make_sequence_type_proto(_type_proto(text[4:-1]))
    return onnx.helper.make_tensor_type_proto(_element(text), None)
