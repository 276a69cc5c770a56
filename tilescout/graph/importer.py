"""From an ONNX graph to tensors with fixed shapes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilescout.errors import Error, ModelError
from tilescout.graph import (  # noqa: F401  (they register their converters)
    convert_arithmetic,
    convert_attention,
    convert_products,
    convert_quantised,
    convert_shapes,
)
from tilescout.graph.convert_relax import relax_converts, through_relax
from tilescout.graph.node import CONVERTERS, FLOATS, Declined, Node
from tilescout.graph.reader import OnnxFile, Shapes, dtype_of, onnx
from tilescout.graph.tensor import Graph, Tensor, constant, filled
from tilescout.ops.fields import MOST_ELEMENTS

_TYPES = {*FLOATS, "float64", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_NODES_LISTED = 5


def import_graph(file: OnnxFile, shapes: Shapes | None) -> Graph:
    proto = file.proto
    require_supported(file)
    graph = Graph()
    for value, (name, shape) in zip(file.inputs, file.input_shapes(shapes).items(), strict=True):
        try:
            tensor = Tensor("input", (), shape, dtype_of(value.type.tensor_type.elem_type), source=name)
            graph.inputs[name] = graph.named[name] = _usable(tensor)
        except (KeyError, ValueError) as error:
            raise ModelError(f"The input {name} of {file.name} cannot be used: {error}.") from None
    graph.outputs = dict(
        zip((each.name for each in proto.graph.output), _convert(file, proto.graph, graph), strict=True)
    )
    return graph


def _nodes(body: Any) -> Iterator[Any]:
    for proto in body.node:
        yield proto
        if proto.op_type == "If":
            for branch in proto.attribute:
                yield from _nodes(branch.g)


def _name(proto: Any) -> str:
    return proto.name or next(iter(proto.output), proto.op_type)


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def require_supported(file: OnnxFile) -> None:
    """List every operator that has no converter, before any work is done."""
    missing = defaultdict(list)
    for proto in _nodes(file.proto.graph):
        op, domain = proto.op_type, _domain(proto)
        if not ((not domain and op in (*CONVERTERS, "Constant", "If")) or relax_converts(domain, op)):
            missing[f"{domain}.{op}" if domain else op].append(_name(proto))
    if missing:
        lines = (
            f"\n  {op}: {', '.join(names[:_NODES_LISTED])}"
            + (f" and {len(names) - _NODES_LISTED} more" if len(names) > _NODES_LISTED else "")
            for op, names in missing.items()
        )
        raise ModelError(
            f"{file.name} has unsupported operators, in these nodes:{''.join(lines)}\n"
            "Export the model without them, or cut it around them with onnx.utils.extract_model."
        )


def _convert(file: OnnxFile, body: Any, graph: Graph) -> list[Tensor]:
    """Convert a graph or a branch, and give its outputs."""

    def find(name: str, user: str) -> Tensor:
        if name not in graph.named:
            raise ModelError(f"{file.name} is damaged: nothing before {user} computes {name}.")
        return graph.named[name]

    for weight in body.initializer:
        graph.named[weight.name] = constant(file.array(weight))
    for proto in body.node:
        inputs = [find(name, f"node {_name(proto)}") if name else None for name in proto.input]
        try:
            attributes = {each.name: _attribute(file, each) for each in proto.attribute}
            wanted = [bool(name) for name in proto.output]
            node = Node(proto.op_type, _name(proto), inputs, attributes, wanted, file.opsets.get("", 1), graph)
            for each in filter(None, inputs):
                _usable(each)
            results = _results(file, proto, node)
            for number, name in enumerate(proto.output):
                if name:
                    result = _usable(results[number])
                    graph.named[name] = result if result.size else filled(result.shape, 0, result.dtype)
                    graph.named[name].credit(node.name)
        except ModelError:
            raise
        except Exception as error:
            # A malformed node can fail anywhere in a converter, in Relax or in NumPy.
            plain = isinstance(error, ValueError | Error)
            reason = ("" if plain else f"{type(error).__name__}: ") + str(error).strip().split("\n")[-1][:300]
            raise ModelError(
                f"Cannot compile the {proto.op_type} node {_name(proto)} of {file.name}: {reason.rstrip('.')}."
            ) from error
    return [find(each.name, "the outputs") for each in body.output]


def _results(file: OnnxFile, proto: Any, node: Node) -> list[Tensor]:
    if node.op == "Constant":
        ((kind, value),) = node.attributes.items()
        return [constant(value, "float32" if kind.startswith("value_float") else None)]
    if node.op == "If":
        if not node[0].known:
            raise ValueError("its condition depends on the values of the inputs")
        return _convert(file, node.get("then_branch" if node[0].scalar else "else_branch"), node.graph)
    if not _domain(proto):
        try:
            if node.op in CONVERTERS:
                results = CONVERTERS[node.op](node)
                return results if isinstance(results, list) else [results]
        except Declined:
            pass
        if all(each.known for each in filter(None, node.inputs)):
            return _evaluate(proto, node, file.opsets)
    return through_relax(proto, node, file.opsets)


def _evaluate(proto: Any, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    """Fold a node of constants with ONNX's own reference."""
    from onnx.reference import ReferenceEvaluator

    feeds = {name: np.array(each.data) for name, each in zip(proto.input, node.inputs, strict=True) if name}
    inputs, outputs = ([onnx.helper.make_empty_tensor_value_info(n) for n in names] for names in (feeds, proto.output))
    body = onnx.helper.make_graph([proto], "node", inputs, outputs)
    return list(map(constant, ReferenceEvaluator(body, opsets=opsets).run(None, feeds)))


def _attribute(file: OnnxFile, attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return file.array(value)
    return value.decode() if isinstance(value, bytes) else value


def _usable(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _TYPES:
        raise ValueError(f"the type {tensor.dtype} is unsupported")
    if tensor.size > MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {tensor.shape} is too large: the limit is {MOST_ELEMENTS:,} elements")
    return tensor
