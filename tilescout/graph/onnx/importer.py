"""From an ONNX graph to tensors whose shapes are fixed, or follow from the sizes of the inputs."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilescout.errors import Error, ModelError
from tilescout.graph.algebra import cast, reshape, widened
from tilescout.graph.extents import Unequal
from tilescout.graph.onnx.converters.relax import relax_converts, through_relax
from tilescout.graph.onnx.definitions import definition_of, is_defined
from tilescout.graph.onnx.fallback import REMEDY, Fallback
from tilescout.graph.onnx.inference import fits, infer_types, model_of, require_valid_types
from tilescout.graph.onnx.input_shapes import input_shapes
from tilescout.graph.onnx.node import CONVERTERS, Declined, Node, axis_of
from tilescout.graph.onnx.reader import OnnxFile, Shapes, dtype_of, onnx
from tilescout.graph.onnx.state import StateNames, keep_state, starting_empty, state_names
from tilescout.graph.tensor import Graph, Shape, Tensor, constant, filled, in_order
from tilescout.ir.dtypes import BLOCK_FLOATS, FLOATS, NIBBLES, TYPES
from tilescout.ir.sizes import Extent, SizeError, Symbol, evaluate, highest, lowest, symbol, symbols_of
from tilescout.ops.fields import MOST_ELEMENTS

_TYPES = TYPES.keys() - BLOCK_FLOATS
_NODES_LISTED = 5
# Folding one would give every call the same draw.
_RANDOM = ("Random", "Bernoulli")
# Their definitions sum over a whole batch, which overflows in float16.
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def import_graph(file: OnnxFile, shapes: Shapes | None, state: StateNames = None, fallback: str | None = None) -> Graph:
    if fallback not in (None, "onnxruntime"):
        raise ModelError(f'The only fallback is "onnxruntime", and not {str(fallback)[:40]!r}.')
    if not fallback:
        require_supported(file)
    names, trusting, doubting = state_names(file, state), input_shapes(file, shapes), input_shapes(file, shapes, False)
    if doubting != trusting:
        # Exporters name a mask's length "past_sequence_length + 1", although it grows with the number of new tokens.
        # That shows as a refusal, or as a condition that narrows one dimension's range.
        with suppress(ModelError):
            graph = _import_solving(file, trusting, names, bool(fallback))
            if all(len(symbols_of(each)) > 1 for each in graph.conditions):
                return graph
    return _import_solving(file, doubting, names, bool(fallback))


def _import_solving(file: OnnxFile, shapes: dict[str, Shape], state: dict[str, str], falls_back: bool) -> Graph:
    """Where a node needs two sizes to be equal, start again with a condition that makes them so. Calls check it."""
    conditions: dict[Extent, str] = {}
    kept, slices_fit = {each.name for each in symbols_of([shapes[name] for name in state.values()])}, False
    weights: dict[str, Tensor] = {}
    while True:
        try:
            graph = _import(file, shapes, Graph(conditions=dict(conditions)), weights, slices_fit, falls_back)
        except ModelError as error:
            if not isinstance(error.__cause__, Unequal):
                raise
            if solved := _solved(error.__cause__.difference, shapes, kept):
                defined, formula = solved
                words = f"{defined.name}, which is {formula}, to be from {defined.lowest} to {defined.highest}"
                conditions |= dict.fromkeys((formula - defined.lowest, defined.highest - formula), words)
                changes = {defined.name: formula}
            elif slices_fit:
                raise
            else:
                slices_fit, changes = True, {}
        else:
            keep_state(graph, state)
            if not (changes := starting_empty(graph)):
                graph.conditions = {each: words for each, words in graph.conditions.items() if lowest(each) < 0}
                return graph
        shapes = evaluate(shapes, changes)
        conditions = {evaluate(each, changes): words for each, words in conditions.items()}


def _solved(difference: Extent, shapes: dict[str, Shape], kept: set[str]) -> tuple[Symbol, Extent] | None:
    """A dimension, and the sum of others that it must be for the difference to be 0. The state's are defined last."""
    order = [each.name for shape in shapes.values() for each in symbols_of(shape)]
    if any(each.name not in order for each in symbols_of(difference)):
        return None
    for each in sorted(symbols_of(difference), key=lambda each: (each.name in kept, -order.index(each.name))):
        own = symbol(each.name, each.lowest, each.highest)
        for formula in (own - difference, own + difference):
            others = symbols_of(formula)
            if others and each not in others and lowest(formula) >= 0:
                return each, formula
    return None


def _import(
    file: OnnxFile,
    shapes: dict[str, Shape],
    graph: Graph,
    weights: dict[str, Tensor],
    slices_fit: bool,
    falls_back: bool,
) -> Graph:
    """`weights` keeps what is read, for the next attempt."""
    proto = file.proto
    for value, (name, shape) in zip(file.inputs, shapes.items(), strict=True):
        try:
            tensor = Tensor("input", (), shape, dtype_of(value.type.tensor_type.elem_type), source=name)
            graph.inputs[name] = graph.named[name] = validated(tensor)
        except (KeyError, ValueError) as error:
            raise ModelError(f"The input {name} of {file.name} cannot be used: {error}.") from None
    fallback = Fallback(file, graph) if falls_back else None
    graph.outputs = _Scope(file, graph, graph.named, file.opsets, slices_fit).convert_graph(
        proto.graph, weights, fallback
    )
    if fallback:
        fallback.finish()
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
            f"{REMEDY} Or export the model without them, or cut it around them with onnx.utils.extract_model."
        )


@dataclass(frozen=True)
class _Scope:
    """The model's graph, one of its branches, or the definition of an operator."""

    file: OnnxFile
    graph: Graph
    names: MutableMapping[str, Any]
    opsets: dict[str, int]
    slices_fit: bool
    # In a definition, the model's node that it defines.
    owner: str = ""

    def convert_graph(
        self, body: Any, weights: dict[str, Tensor], fallback: Fallback | None = None
    ) -> dict[str, Tensor]:
        for weight in body.initializer:
            if weight.name not in weights:
                weights[weight.name] = constant(self.file.array(weight))
            self.names[weight.name] = weights[weight.name]
        for proto in body.node:
            if fallback:
                self._convert_or_fall_back(proto, fallback)
            else:
                self._convert_or_refuse(proto, f" {REMEDY}")
        names = (each.name for each in body.output if not (fallback and each.name in fallback.kept))
        return {name: self._find(name, "the outputs") for name in names}

    def _convert_or_refuse(self, proto: Any, remedy: str = "") -> None:
        try:
            self.convert_node(proto)
        except ModelError:
            raise
        except Exception as error:
            # A malformed node can fail anywhere in a converter, in Relax or in NumPy.
            where = f"the {proto.op_type} node {_name(proto)} of {self.file.name}"
            remedy = "" if isinstance(error, Unequal) else remedy
            raise ModelError(f"Cannot compile {where}: {self._reason(proto, error)}.{remedy}") from error

    def _convert_or_fall_back(self, proto: Any, fallback: Fallback) -> None:
        if fallback.must_take(proto):
            fallback.take(proto, _name(proto))
            return
        graph = self.graph
        before = list(graph.guards), dict(graph.conditions), dict(graph.measured)
        try:
            self._convert_or_refuse(proto)
        except ModelError as refusal:
            if isinstance(refusal.__cause__, Unequal):
                raise
            graph.guards, graph.conditions, graph.measured = before
            fallback.take(proto, _name(proto), refusal)

    def convert_node(self, proto: Any) -> None:
        label = self.owner or _name(proto)
        inputs = [_constant_if_empty(self._find(name, f"node {label}")) if name else None for name in proto.input]
        attributes = {each.name: _attribute(self.file, each) for each in proto.attribute}
        wanted = [bool(name) for name in proto.output]
        node = Node(
            proto.op_type, label, inputs, attributes, wanted, self.opsets.get("", 1), self.graph, self.slices_fit
        )
        if not (self.owner or _domain(proto)):
            require_valid_types(node)
        results = self._results(proto, _with_modern_broadcasting(node))
        for number, name in enumerate(proto.output):
            if name:
                self.names[name] = _constant_if_empty(results[number])
                self.names[name].credit(label)

    def _reason(self, proto: Any, error: Exception) -> str:
        plain = isinstance(error, ValueError | Error)
        reason = ("" if plain else f"{type(error).__name__}: ") + str(error).strip().split("\n")[-1][:300].rstrip(".")
        given = [self.names[name] for name in proto.input if name in self.names]
        ranged = symbols_of([(each.shape, each.data.tolist() if each.op == "sizes" else ()) for each in given])
        if not ranged or (plain and not isinstance(error, SizeError)):
            return reason
        names = " or ".join(each.name for each in ranged)
        return f"{reason if plain else 'it cannot take a size that is read at call time'}. Give {names} one size"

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
                by_sizes = all(each.folded for each in in_order([node[0]]) if not each.inputs)
                raise ValueError(f"its condition depends on the {'sizes' if by_sizes else 'values'} of the inputs")
            # A branch has its own scope, whose names may shadow outer ones.
            branch = replace(self, names=ChainMap({}, self.names))
            body = node.get("then_branch" if node[0].scalar else "else_branch")
            found = branch.convert_graph(body, {})
            return [found[each.name] for each in body.output]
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
        scope = _Scope(self.file, self.graph, names, opsets, self.slices_fit, node.name)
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
    return filled(tensor.shape, 0, tensor.dtype) if validated(tensor).empty else tensor


def validated(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _TYPES and not (tensor.known and tensor.dtype in NIBBLES):
        raise ValueError(f"the type {tensor.dtype} is unsupported")
    if highest(tensor.size) > MOST_ELEMENTS:
        shape = tuple(map(highest, tensor.shape))
        raise ValueError(f"a tensor of shape {shape} is too large: the limit is {MOST_ELEMENTS:,} elements")
    return tensor
