"""ONNX's type and shape inference, run on one node at a time."""

import functools
from typing import Any

import numpy as np

from tilescout.graph.onnx.node import Node
from tilescout.graph.onnx.reader import dtype_of, onnx, type_proto
from tilescout.graph.tensor import Tensor

# A type, and a shape in which None is a size that is not known. The whole shape is None if its rank is not.
TensorType = tuple[str, tuple[int | None, ...] | None]
# Larger constants are inputs of the model, so that they are not copied.
_MOST_INLINE_ELEMENTS = 1024


def model_of(proto: Any, node: Node, opsets: dict[str, int]) -> tuple[Any, dict[str, Tensor]]:
    """A model of this one node with the outputs that are wanted, and the tensors that are its inputs."""
    single = onnx.NodeProto()
    single.CopyFrom(proto)
    single.domain = "" if proto.domain == "ai.onnx" else proto.domain
    single.input[:] = ["" if tensor is None else f"x{number}" for number, tensor in enumerate(node.inputs)]
    single.output[:] = [f"y{number}" if wanted else "" for number, wanted in enumerate(node.wanted)]
    while single.output and not single.output[-1]:
        single.output.pop()
    declared, weights, parameters = [], [], {}
    for name, tensor in zip(single.input, node.inputs, strict=True):
        if tensor is None:
            continue
        if tensor.known and tensor.size <= _MOST_INLINE_ELEMENTS:
            weights.append(onnx.numpy_helper.from_array(np.array(tensor.data), name))
        else:
            declared.append(onnx.helper.make_value_info(name, type_proto(tensor)))
            parameters[name] = tensor
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in single.output if name]
    graph = onnx.helper.make_graph([single], "node", declared, outputs, weights)
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=imports), parameters


def infer_types(proto: Any, node: Node, opsets: dict[str, int], strict: bool = True) -> dict[int, TensorType]:
    """Each output's type and shape, by its number. Outputs that ONNX cannot infer are left out."""
    try:
        model = onnx.shape_inference.infer_shapes(model_of(proto, node, opsets)[0], strict_mode=strict)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(f"ONNX finds it invalid: {str(error).strip().rpartition('Error] ')[2]}") from None
    types: dict[int, TensorType] = {}
    for value in (*model.graph.output, *model.graph.value_info):
        if (declared := value.type.tensor_type).elem_type:
            sizes = tuple(each.dim_value if each.HasField("dim_value") else None for each in declared.shape.dim)
            types[int(value.name[1:])] = dtype_of(declared.elem_type), sizes if declared.HasField("shape") else None
    return types


def require_valid_types(node: Node) -> None:
    """The operands that share a type in one of ONNX's operators must agree, and be of a kind that it takes.

    Any width of that kind is taken, since it has only one meaning.
    """
    if not onnx.defs.has(node.op, node.opset):
        return
    formals = onnx.defs.get_schema(node.op, node.opset).inputs
    bound: dict[str, str] = {}
    for number, (formal, tensor) in enumerate(
        zip([*formals, *formals[-1:] * len(node.inputs)], node.inputs, strict=False)
    ):
        if tensor is None:
            continue
        if _kind(tensor.dtype) not in _kinds_taken(node.op, formal.name):
            raise ValueError(f"its input {number} is {tensor.dtype}, which {node.op} does not take")
        if "(" not in formal.type_str and (first := bound.setdefault(formal.type_str, tensor.dtype)) != tensor.dtype:
            raise ValueError(f"its inputs must have one type, not {first} and {tensor.dtype}")


@functools.cache
def _kinds_taken(op: str, operand: str) -> set[str]:
    """In any version of the operator."""
    schemas = (
        onnx.defs.get_schema(op, at) for at in range(onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(op, at)
    )
    return {_kind(name) for schema in schemas for each in schema.inputs if each.name == operand for name in each.types}


def _kind(type_name: str) -> str:
    return next((kind for kind in ("float", "int", "bool") if kind in type_name), "other")


def fits(shape: tuple[int, ...], sizes: tuple[int | None, ...] | None) -> bool:
    if sizes is None:
        return True
    return len(shape) == len(sizes) and all(size in (None, own) for own, size in zip(shape, sizes, strict=True))
