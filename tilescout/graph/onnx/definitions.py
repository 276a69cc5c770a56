"""ONNX defines many operators as functions of simpler ones, which is exact and needs no converter."""

from typing import Any

from tilescout.graph.onnx.node import Node
from tilescout.graph.onnx.reader import onnx, type_proto


def is_defined(op: str, opset: int) -> bool:
    return _schema(op, opset) is not None


def definition_of(proto: Any, node: Node) -> Any:
    """The node's function, with its attributes filled in, or None."""
    if (schema := _schema(node.op, node.opset)) is None:
        return None
    fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    # The newest definition that the model's opset allows, else the oldest.
    version = max((each for each in (*fixed, *dependent) if each <= node.opset), default=min(*fixed, *dependent, 999))
    if version in fixed:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [type_proto(each).SerializeToString() for each in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(text)
    values = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    values |= {each.name: each for each in proto.attribute}
    for inner in function.node:
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            name, value = attribute.name, values.get(attribute.ref_attr_name)
            if value is None:
                inner.attribute.remove(attribute)
            else:
                attribute.CopyFrom(value)
                attribute.name = name
    return function if function.node else None


def _schema(op: str, opset: int) -> Any:
    try:
        schema = onnx.defs.get_schema(op, opset, "")
    except onnx.defs.SchemaError:
        return None
    return schema if schema.function_opset_versions or schema.context_dependent_function_opset_versions else None
