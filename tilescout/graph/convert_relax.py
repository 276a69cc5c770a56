"""The long tail of operators, through Relax's importer and its passes: a node becomes TensorIR functions."""

import contextlib
import dataclasses
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tilescout.graph.algebra import cast, reshape
from tilescout.graph.node import Node
from tilescout.graph.reader import onnx
from tilescout.graph.tensor import Tensor, constant

# Their results have no fixed shape, are not tensors, or need a library beyond the runtime.
_DYNAMIC = ("Sequence", "Optional", "NonZero", "Unique", "Compress", "NonMaxSuppression", "AllClassNMS", "TopK")
# Relax converts these as Microsoft's operators, and the rest as ONNX's.
_MICROSOFT = ("FastGelu", "BiasGelu", "Gelu", "SkipLayerNormalization", "MatMulInteger16", "Attention")
# Relax accepts these forms, and gives other values than ONNX's own tests expect.
_WRONG_WHEN: dict[str, Callable[[Node], Any]] = {
    "AveragePool": lambda node: node.get("ceil_mode") and node.get("count_include_pad"),
    "BitShift": lambda node: node[0].dtype.startswith("int"),
    "Mod": lambda node: "float" in node[0].dtype and not node.get("fmod"),
    "RoiAlign": lambda node: node.get("mode") == "max",
}
# Larger constants are passed to the importer as inputs, so that it does not copy them.
_MOST_INLINE_ELEMENTS = 1024


@functools.cache
def _operators() -> set[str]:
    from tvm.relax.frontend.onnx import onnx_frontend

    return {name for name in onnx_frontend._get_convert_map() if not any(part in name for part in _DYNAMIC)}


def relax_converts(domain: str, op: str) -> bool:
    return op in _MICROSOFT if domain == "com.microsoft" else not domain and op in _operators()


def through_relax(proto: Any, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    if node.op in _WRONG_WHEN and _WRONG_WHEN[node.op](node):
        raise ValueError("this combination of its attributes is unsupported")
    # Relax would sum halves as halves.
    half = next((each.dtype for each in filter(None, node.inputs) if each.dtype in ("float16", "bfloat16")), None)
    widened = [cast(each, "float32") if each and each.dtype == half else each for each in node.inputs]
    results = _lower(proto, dataclasses.replace(node, inputs=widened), opsets)
    return [cast(each, half) if half and each.dtype == "float32" else each for each in results]


def _lower(proto: Any, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    from tvm import relax, transform
    from tvm.relax.frontend.onnx import from_onnx

    model, parameters = _model_of(proto, node, opsets)
    passes = relax.transform
    pipeline = [
        passes.DecomposeOpsForInference(),
        passes.LegalizeOps(),
        passes.AnnotateTIROpPattern(),
        passes.FoldConstant(),
        passes.FuseOps(),
        passes.FuseTIR(),
    ]
    # The importer prints what it then raises.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        module = transform.Sequential(pipeline)(from_onnx(model, opset=node.opset))
    main = module["main"]
    values: dict[Any, Any] = dict(zip(main.params, parameters, strict=True))
    for block in main.body.blocks:
        for binding in block.bindings:
            values[binding.var] = _translate(binding.value, values, module)
    results = _translate(main.body.body, values, module)
    return results if isinstance(results, list) else [results]


def _model_of(proto: Any, node: Node, opsets: dict[str, int]) -> tuple[Any, list[Tensor]]:
    """A model of this one node, and the tensors that are its inputs."""
    single = onnx.NodeProto()
    single.CopyFrom(proto)
    single.input[:] = ["" if tensor is None else f"x{number}" for number, tensor in enumerate(node.inputs)]
    single.output[:] = [f"y{number}" for number in range(len(proto.output))]
    declared, weights, parameters = [], [], []
    for name, tensor in zip(single.input, node.inputs, strict=True):
        if tensor is None:
            continue
        if tensor.known and tensor.size <= _MOST_INLINE_ELEMENTS:
            weights.append(onnx.numpy_helper.from_array(np.array(tensor.data), name))
        else:
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
            declared.append(onnx.helper.make_tensor_value_info(name, element, tensor.shape))
            parameters.append(tensor)
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in single.output]
    graph = onnx.helper.make_graph([single], "node", declared, outputs, weights)
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=imports), parameters


def _translate(value: Any, values: dict[Any, Any], module: Any) -> Any:
    """A Relax expression as a tensor, or a list of them."""
    from tvm import ir, relax

    if isinstance(value, relax.Var):
        return values[value]
    if isinstance(value, ir.GenericConst):
        return constant(value.value.numpy())
    if isinstance(value, relax.Tuple):
        return [_translate(each, values, module) for each in value.fields]
    if isinstance(value, relax.TupleGetItem):
        return _translate(value.tuple_value, values, module)[value.index]
    name = getattr(getattr(value, "op", None), "name", type(value).__name__)
    if name != "relax.call_tir" or len(value.args) != 2:
        raise ValueError(f"Relax lowers it to {name}, which has no kernel of a fixed shape")
    function, inputs = module[value.args[0]], tuple(_translate(value.args[1], values, module))
    forms = [(tuple(map(int, each.ty.shape)), str(each.ty.dtype.dtype)) for each in function.params]
    inputs = tuple(reshape(tensor, shape) for tensor, (shape, _) in zip(inputs, forms, strict=False))
    results = [
        Tensor("relax", inputs, shape, dtype, {"function": function, "result": number, "name": value.args[0].name_hint})
        for number, (shape, dtype) in enumerate(forms[len(inputs) :])
    ]
    return results if isinstance(value.ty, relax.TupleType) else results[0]
