"""From an ONNX graph to tensors with fixed shapes."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilescout.errors import Error, ModelError
from tilescout.graph.algebra import cast, reshape, widened
from tilescout.graph.onnx.converters.relax import relax_converts, through_relax
from tilescout.graph.onnx.definitions import definition_of, is_defined
from tilescout.graph.onnx.inference import fits, infer_types, model_of, require_valid_types
from tilescout.graph.onnx.node import CONVERTERS, Declined, Node, axis_of
from tilescout.graph.onnx.reader import OnnxFile, Shapes, dtype_of, onnx
from tilescout.graph.tensor import Graph, Tensor, constant, filled
from tilescout.ir.dtypes import BLOCK_FLOATS, FLOATS, NIBBLES, TYPES
from tilescout.ops.fields import MOST_ELEMENTS

_TYPES = TYPES.keys() - BLOCK_FLOATS
_NODES_LISTED = 5
# Folding one would give every call the same draw.
_RANDOM = ("Random", "Bernoulli")
# Their definitions sum over a whole batch, which overflows in float16.
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def import_graph(file: OnnxFile, shapes: Shapes | None) -> Graph:
    proto = file.proto
    require_supported(file)
    graph = Graph()
    for value, (name, shape) in zip(file.inputs, file.input_shapes(shapes).items(), strict=True):
        try:
            tensor = Tensor("input", (), shape, dtype_of(value.type.tensor_type.elem_type), source=name)
            graph.inputs[name] = graph.named[name] = _validated(tensor)
        except (KeyError, ValueError) as error:
            raise ModelError(f"The input {name} of {file.name} cannot be used: {error}.") from None
    results = _Scope(file, graph, graph.named, file.opsets).convert_graph(proto.graph)
    graph.outputs = {each.name: result for each, result in zip(proto.graph.output, results, strict=True)}
    for name, result in graph.outputs.items():
        if result.dtype not in _TYPES:
            raise ModelError(f"The output {name} of {file.name} has the type {result.dtype}, which is unsupported.")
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
    names: MutableMapping[str, Any]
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
        inputs = [_constant_if_empty(self._find(name, f"node {label}")) if name else None for name in proto.input]
        attributes = {each.name: _attribute(self.file, each) for each in proto.attribute}
        wanted = [bool(name) for name in proto.output]
        node = Node(proto.op_type, label, inputs, attributes, wanted, self.opsets.get("", 1), self.graph)
        if not (self.owner or _domain(proto)):
            require_valid_types(node)
        results = self._results(proto, _with_modern_broadcasting(node))
        for number, name in enumerate(proto.output):
            if name:
                self.names[name] = _constant_if_empty(results[number])
                self.names[name].credit(label)

    def _find(self, name: str, user: str) -> Tensor:
        if name not in self.names:
            raise ModelError(f"{self.file.name} is damaged: nothing before {user} computes {name}.")
        return self.names[name]

    def _results(self, proto: Any, node: Node) -> list[Tensor]:
        """Try in order: a converter, constant folding, the operator's function definition in ONNX, and Relax."""
        if node.op == "Constant":
            ((kind, value),) = node.attributes.items()
            return [constant(value, "float32" if kind.startswith("value_float") else None)]
        if node.op == "If":
            if not node[0].known:
                raise ValueError("its condition depends on the values of the inputs")
            # A branch has its own scope, whose names may shadow outer ones.
            branch = replace(self, names=ChainMap({}, self.names))
            return branch.convert_graph(node.get("then_branch" if node[0].scalar else "else_branch"))
        if converter := CONVERTERS.get(_full_name(proto)):
            with suppress(Declined):
                results = converter(node)
                return results if isinstance(results, list) else [results]
        if not _domain(proto):
            # A loss's definition is exact near zero, and ONNX's reference is not.
            if node.op in _LOSSES:
                return self._expand_widened(proto, node)
            if all(each.known for each in filter(None, node.inputs)) and not node.op.startswith(_RANDOM):
                return _fold_constant_node(proto, node, self.opsets)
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

    def _expand_widened(self, proto: Any, node: Node) -> list[Any]:
        wide = replace(node, inputs=[widened(each) if each and each.dtype in FLOATS else each for each in node.inputs])
        return [each and cast(each, node[0].dtype) for each in self._expand(definition_of(proto, wide), wide)]


def _with_modern_broadcasting(node: Node) -> Node:
    """Before opset 7, `axis` said where the second operand's axes lie among the first's."""
    if node.opset >= 7 or not node.get("broadcast") or "axis" not in node.attributes or node[1].size == 1:
        return node
    first, second = node.inputs
    axis = axis_of(node.get("axis"), first.rank)
    if axis + second.rank > first.rank:
        raise ValueError(f"the shape {second.shape} does not fit in {first.shape} from axis {axis}")
    return replace(node, inputs=[first, reshape(second, second.shape + (1,) * (first.rank - axis - second.rank))])


def _fold_constant_node(proto: Any, node: Node, opsets: dict[str, int]) -> list[Any]:
    """Fold a node of constants with ONNX's own reference, which often gives a wider type than it should."""
    from onnx.reference import ReferenceEvaluator

    # Not strict: the evaluator accepts more than shape inference does, such as a Range of 1-D tensors.
    types, (model, parameters) = infer_types(proto, node, opsets, strict=False), model_of(proto, node, opsets)
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(model).run(None, {name: np.array(each.data) for name, each in parameters.items()})
    results: list[Any] = [None] * len(node.wanted)
    for number, value in zip(np.flatnonzero(node.wanted).tolist(), map(constant, values), strict=True):
        dtype, sizes = types.get(number, (value.dtype, None))
        if not fits(value.shape, sizes):
            raise ValueError(f"ONNX's reference gives the shape {value.shape}, and its inference {sizes}")
        results[number] = cast(value, dtype)
    return results


def _attribute(file: OnnxFile, attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return file.array(value)
    return value.decode() if isinstance(value, bytes) else value


def _constant_if_empty(tensor: Tensor) -> Tensor:
    """A tensor of no elements is a constant, so that no layer reads or writes one."""
    return tensor if _validated(tensor).size else filled(tensor.shape, 0, tensor.dtype)


def _validated(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _TYPES and not (tensor.known and tensor.dtype in NIBBLES):
        raise ValueError(f"the type {tensor.dtype} is unsupported")
    if tensor.size > MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {tensor.shape} is too large: the limit is {MOST_ELEMENTS:,} elements")
    return tensor
