"""The long tail of operators, through Relax's importer and its passes: a node becomes TensorIR functions."""

import contextlib
import dataclasses
import functools
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

from tilescout.graph.algebra import cast, reshape
from tilescout.graph.onnx.inference import TensorType, fits, infer_types, model_of
from tilescout.graph.onnx.node import Node
from tilescout.graph.onnx.reader import onnx
from tilescout.graph.tensor import Tensor, constant, filled, is_ranged
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import SizeError

# One float32 accumulator stays within about 2e-5 of a sum this long.
_LONGEST_FLOAT32_SUM = 2048
# A 3x3x3 window of 512 channels is shorter than this, and so keeps the speed of float32.
_LONGEST_FLOAT32_WINDOW = 16384
# Their results have no fixed shape, are not tensors, or need a library beyond the runtime.
_DYNAMIC = ("Sequence", "Optional", "NonZero", "Unique", "Compress", "AllClassNMS")
# Relax accepts these forms, and gives other values than ONNX's own tests expect.
_WRONG_WHEN: dict[str, Callable[[Node], Any]] = {"RoiAlign": lambda node: node.get("mode") == "max"}


@functools.cache
def _operators() -> set[str]:
    from tvm.relax.frontend.onnx import onnx_frontend

    names = filter(onnx.defs.has, onnx_frontend._get_convert_map())
    return {name for name in names if not any(part in name for part in _DYNAMIC)}


def relax_converts(domain: str, op: str) -> bool:
    """Only ONNX's own operators, since Relax's results are checked against ONNX's shape inference."""
    return not domain and op in _operators()


def through_relax(proto: Any, node: Node, opsets: dict[str, int]) -> list[Any]:
    if node.op in _WRONG_WHEN and _WRONG_WHEN[node.op](node):
        raise ValueError("this combination of its attributes is unsupported")
    if any(is_ranged(each.shape) for each in filter(None, node.inputs)):
        raise SizeError("it runs through Relax, which is given only fixed sizes")
    types = infer_types(proto, node, opsets)
    if any(wanted and number not in types for number, wanted in enumerate(node.wanted)):
        raise ValueError("ONNX cannot infer the types of its outputs")
    dtype, sizes = types[0]
    if len(types) == 1 and sizes and 0 in sizes and None not in sizes:
        return [filled([size or 0 for size in sizes], 0, dtype)]
    # Relax sums in one accumulator of its operands' type.
    working = "float64" if _has_long_sums(node) else "float32"
    widened = [cast(each, working) if each and each.dtype in FLOATS else each for each in node.inputs]
    results = dict(enumerate(_lower(proto, dataclasses.replace(node, inputs=widened), opsets)))
    return [
        _validated(results.get(number), number, types[number], working) if wanted else None
        for number, wanted in enumerate(node.wanted)
    ]


def _has_long_sums(node: Node) -> bool:
    if node.op in ("Conv", "ConvTranspose"):
        channels = node[0].shape[1] // node.get("group", 1)
        return channels * math.prod(node[1].shape[2:]) > _LONGEST_FLOAT32_WINDOW
    return node.op == "Einsum" and _einsum_terms(node) > _LONGEST_FLOAT32_SUM


def _einsum_terms(node: Node) -> int:
    """The number of products in each sum."""
    given, arrow, kept = node.get("equation").replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for labels, x in zip(given.split(","), node.inputs, strict=True):
        front, _, back = labels.partition("...")
        sizes |= dict(zip(front + back, x.shape[: len(front)] + x.shape[x.rank - len(back) :], strict=True))
    return math.prod(size for label, size in sizes.items() if (label not in kept if arrow else given.count(label) > 1))


def _validated(result: Tensor | None, number: int, inferred: TensorType, working: str) -> Tensor:
    """A result of Relax's, if it has the type and the shape that ONNX infers."""
    dtype, sizes = inferred
    if result is None:
        raise ValueError(f"its output {number} is unsupported")
    if result.dtype != (working if dtype in FLOATS else dtype) or not fits(result.shape, sizes):
        found = f"{result.dtype} {result.shape}"
        raise ValueError(f"Relax makes its output {number} {found}, where ONNX infers {dtype} {sizes}")
    return cast(result, dtype)


def _lower(proto: Any, node: Node, opsets: dict[str, int]) -> list[Tensor]:
    from tvm import relax, transform
    from tvm.relax.frontend.onnx import from_onnx

    model, parameters = model_of(proto, node, opsets)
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
    values: dict[Any, Any] = dict(zip(main.params, parameters.values(), strict=True))
    for block in main.body.blocks:
        for binding in block.bindings:
            values[binding.var] = _translate(binding.value, values, module)
    results = _translate(main.body.body, values, module)
    return results if isinstance(results, list) else [results]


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
    types = [(tuple(map(int, each.ty.shape)), str(each.ty.dtype.dtype)) for each in function.params]
    inputs = tuple(reshape(tensor, shape) for tensor, (shape, _) in zip(inputs, types, strict=False))
    results = [
        Tensor("relax", inputs, shape, dtype, {"function": function, "result": number, "name": value.args[0].name_hint})
        for number, (shape, dtype) in enumerate(types[len(inputs) :])
    ]
    return results if isinstance(value.ty, relax.TupleType) else results[0]
