"""From an ONNX graph to tensors with fixed shapes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.errors import Error, ModelError
from tilescout.graph import (  # noqa: F401  (they register their converters)
    convert_arithmetic,
    convert_attention,
    convert_microsoft,
    convert_products,
    convert_quantised,
    convert_resize,
    convert_shapes,
)
from tilescout.graph.convert_relax import relax_converts, through_relax
from tilescout.graph.definitions import definition_of, is_defined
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
    results = _Scope(file, graph, graph.named, file.opsets).convert_graph(proto.graph)
    graph.outputs = {each.name: result for each, result in zip(proto.graph.output, results, strict=True)}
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


def _full_name(proto: Any) -> str:
    return f"{proto.domain}.{proto.op_type}" if _domain(proto) else proto.op_type


def require_supported(file: OnnxFile) -> None:
    """List every operator that has no converter, before any work is done."""
    missing = defaultdict(list)
    for proto in _nodes(file.proto.graph):
        op, domain = proto.op_type, _domain(proto)
        own = _full_name(proto) in (*CONVERTERS, "Constant", "If")
        if not (own or (not domain and is_defined(op, file.opsets.get("", 1))) or relax_converts(domain, op)):
            missing[_full_name(proto)].append(_name(proto))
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


@dataclass(frozen=True)
class _Scope:
    """The model's graph, one of its branches, or the definition of an operator."""

    file: OnnxFile
    graph: Graph
    names: dict[str, Any]
    opsets: dict[str, int]
    # In a definition, the model's node that it defines.
    owner: str = ""

    def convert_graph(self, body: Any) -> list[Tensor]:
        for weight in body.initializer:
            self.names[weight.name] = constant(self.file.array(weight))
        for proto in body.node:
            try:
                self.convert_node(proto)
            except ModelError:
                raise
            except Exception as error:
                # A malformed node can fail anywhere in a converter, in Relax or in NumPy.
                plain = isinstance(error, ValueError | Error)
                reason = ("" if plain else f"{type(error).__name__}: ") + str(error).strip().split("\n")[-1][:300]
                where = f"the {proto.op_type} node {_name(proto)} of {self.file.name}"
                raise ModelError(f"Cannot compile {where}: {reason.rstrip('.')}.") from error
        return [self._find(each.name, "the outputs") for each in body.output]

    def convert_node(self, proto: Any) -> None:
        label = self.owner or _name(proto)
        inputs = [self._find(name, f"node {label}") if name else None for name in proto.input]
        for each in filter(None, inputs):
            _usable(each)
        attributes = {each.name: _attribute(self.file, each) for each in proto.attribute}
        wanted = [bool(name) for name in proto.output]
        node = Node(proto.op_type, label, inputs, attributes, wanted, self.opsets.get("", 1), self.graph)
        results = self._results(proto, node)
        for number, name in enumerate(proto.output):
            if name:
                result = _usable(results[number])
                self.names[name] = result if result.size else filled(result.shape, 0, result.dtype)
                self.names[name].credit(label)

    def _find(self, name: str, user: str) -> Tensor:
        if name not in self.names:
            raise ModelError(f"{self.file.name} is damaged: nothing before {user} computes {name}.")
        return self.names[name]

    def _results(self, proto: Any, node: Node) -> list[Tensor]:
        """By the first that can: a converter, ONNX's reference on constants, ONNX's definition, or Relax."""
        if node.op == "Constant":
            ((kind, value),) = node.attributes.items()
            return [constant(value, "float32" if kind.startswith("value_float") else None)]
        if node.op == "If":
            if not node[0].known:
                raise ValueError("its condition depends on the values of the inputs")
            return self.convert_graph(node.get("then_branch" if node[0].scalar else "else_branch"))
        if converter := CONVERTERS.get(_full_name(proto)):
            with suppress(Declined):
                results = converter(node)
                return results if isinstance(results, list) else [results]
        if not _domain(proto):
            if all(each.known for each in filter(None, node.inputs)):
                return _evaluate(proto, node, self.opsets)
            if function := definition_of(proto, node):
                return self._expand(function, node)
        if not relax_converts(_domain(proto), node.op):
            raise ValueError(f"it needs this form of {node.op}, which is unsupported")
        return through_relax(proto, node, self.opsets)

    def _expand(self, function: Any, node: Node) -> list[Any]:
        names = {name: node[number] for number, name in enumerate(function.input)}
        opsets = {each.domain: each.version for each in function.opset_import}
        scope = _Scope(self.file, self.graph, names, opsets, node.name)
        for proto in function.node:
            scope.convert_node(proto)
        return [names.get(name) for name in function.output]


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
