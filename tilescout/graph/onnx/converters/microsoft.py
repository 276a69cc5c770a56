"""ONNX Runtime's contrib operators, in terms of ONNX's. QLinearX is dequantise, X, quantise."""

import dataclasses
import itertools
from typing import Any

from tilescout.graph import algebra
from tilescout.graph.algebra import along, apply, cast, reshape
from tilescout.graph.onnx.converters.relax import through_relax
from tilescout.graph.onnx.node import CONVERTERS, Node, converts
from tilescout.graph.onnx.reader import onnx
from tilescout.graph.tensor import Tensor, constant, filled

_PREFIX = "com.microsoft."
_QLINEAR = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


@converts(*(f"{_PREFIX}QLinear{op}" for op in _QLINEAR))
def _qlinear(node: Node) -> Tensor:
    if node.get("channels_last"):
        raise ValueError("channels_last is unsupported: quantise the model before ONNX Runtime optimises it")
    op = node.op.removeprefix("QLinear")
    count = 2 if op in ("Add", "Mul") else 1
    inputs = [_dequantised(node, 3 * number) for number in range(count)]
    return _quantised(node, _convert(op, node, inputs), 3 * count, node[0].dtype)


@converts(f"{_PREFIX}QLinearConcat")
def _concat(node: Node) -> Tensor:
    inputs = [_dequantised(node, first) for first in range(2, len(node.inputs), 3)]
    return _quantised(node, _convert("Concat", node, inputs), 0, node[2].dtype)


@converts(f"{_PREFIX}QGemm")
def _gemm(node: Node) -> Tensor:
    axis = 0 if node.get("transB") else 1
    weights = apply("dequantise", node[3], along(node[4], axis, 2), along(node[5], axis, 2))
    result = _convert("Gemm", node, [_dequantised(node, 0), weights])
    if node[6] is not None:
        step = apply("multiply", apply("multiply", node[1], node[4]), node.get("alpha", 1.0))
        result = apply("add", result, apply("multiply", cast(node[6], "float32"), step))
    return result if node[7] is None else _quantised(node, result, 7, node[0].dtype)


@converts(*(f"{_PREFIX}{op}" for op in ("Gelu", "BiasGelu", "FastGelu")))
def _gelu(node: Node) -> Tensor:
    x = node[0] if node[1] is None else apply("add", node[0], node[1])
    return _convert("Gelu", node, [x], approximate="tanh" if node.op == "FastGelu" else "none")


@converts(f"{_PREFIX}QuickGelu")
def _quick_gelu(node: Node) -> Tensor:
    """With an alpha of 1, this is how ONNX Runtime's optimiser writes SiLU."""
    return apply("multiply", node[0], apply("sigmoid", apply("multiply", node[0], node.get("alpha", 1.702))))


@converts(f"{_PREFIX}SkipLayerNormalization")
def _skip_layer_normalization(node: Node) -> list[Tensor]:
    total = apply("add", node[0], node[1])
    total = total if node[4] is None else apply("add", total, node[4])
    return [*_convert("LayerNormalization", node, [total, node[2], node[3]], epsilon=node.get("epsilon", 1e-12)), total]


@converts(f"{_PREFIX}SkipSimplifiedLayerNormalization")
def _skip_rms_normalization(node: Node) -> list[Tensor]:
    total = apply("add", node[0], node[1])
    total = total if node[3] is None else apply("add", total, node[3])
    result, factor = _convert("RMSNormalization", node, [total, node[2]], epsilon=node.get("epsilon", 1e-12))
    return [result, filled(factor.shape, 0, "float32"), factor, total]


@converts(f"{_PREFIX}MatMulInteger16")
def _matmul_integer(node: Node) -> list[Tensor]:
    dtype = "uint32" if node[0].dtype == node[1].dtype == "uint16" else "int32"
    product = dataclasses.replace(node, op="MatMul", inputs=[cast(each, dtype) for each in node.inputs], opset=13)
    return through_relax(onnx.helper.make_node("MatMul", [], []), product, {"": 13})


@converts(f"{_PREFIX}Attention")
def _attention(node: Node) -> list[Tensor]:
    if node[4] or node[6] or node.get("do_rotary") or node.get("past_present_share_buffer"):
        raise ValueError("a past and rotary embedding are unsupported")
    packed, heads = _convert("MatMul", node, node.inputs[:2]), node.get("num_heads")
    packed = packed if node[2] is None else apply("add", packed, node[2])
    edges = itertools.accumulate(node.get("qkv_hidden_sizes", [packed.shape[2] // 3] * 3), initial=0)
    q, k, v = (algebra.narrow(packed, 2, range(*pair)) for pair in itertools.pairwise(edges))
    bias, (batch, length, _) = node[5], q.shape
    if (mask := node[3]) is not None:
        if mask.shape not in ((batch, length), (batch, length, length)):
            raise ValueError("its mask must have a value for each key, or for each query and key")
        hidden = apply("less_equal", reshape(mask, (batch, 1, mask.size // (batch * length), length)), 0)
        fill = apply("where", hidden, node.get("mask_filter_value", -10000.0), constant(0, q.dtype))
        bias = fill if bias is None else apply("add", bias, fill)
    scale = node.get("scale") or (q.shape[2] // heads) ** -0.5
    options = {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": node.get("unidirectional"), "scale": scale}
    result, *present, _ = _convert("Attention", node, [q, k, v, bias], **options)
    if not any(node.wanted[1:]):
        return [result]
    return [result, algebra.concat([algebra.with_rank(each, 5) for each in present], 0)]


def _convert(op: str, node: Node, inputs: list[Any], **attributes: Any) -> Any:
    opset, attributes = node.get("opset", node.opset), node.attributes | attributes
    return CONVERTERS[op](dataclasses.replace(node, op=op, inputs=inputs, attributes=attributes, opset=opset))


def _dequantised(node: Node, first: int) -> Tensor:
    """From three inputs: the bytes, their scale and their zero point."""
    return apply("dequantise", node[first], node[first + 1], node[first + 2] or constant(0, node[first].dtype))


def _quantised(node: Node, values: Tensor, scale: int, dtype: str) -> Tensor:
    return apply("quantise", values, node[scale], node[scale + 1] or constant(0, dtype))
