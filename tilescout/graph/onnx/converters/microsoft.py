"""ONNX Runtime's contrib operators, in terms of ONNX's. QLinearX is dequantise, X, quantise."""

import dataclasses
from typing import Any

from tilescout.graph import algebra
from tilescout.graph.algebra import along, apply, cast, reshape
from tilescout.graph.onnx.converters.relax import through_relax
from tilescout.graph.onnx.node import CONVERTERS, Node, converts
from tilescout.graph.onnx.reader import onnx
from tilescout.graph.tensor import Tensor, constant, filled

PREFIX = "com.microsoft."
_QLINEAR = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


@converts(*(f"{PREFIX}QLinear{op}" for op in _QLINEAR))
def _qlinear(node: Node) -> Tensor:
    if node.get("channels_last"):
        raise ValueError("channels_last is unsupported: quantise the model before ONNX Runtime optimises it")
    op = node.op.removeprefix("QLinear")
    count = 2 if op in ("Add", "Mul") else 1
    inputs = [_dequantised(node, 3 * number) for number in range(count)]
    return _quantised(node, node.convert(op, inputs), 3 * count, node[0].dtype)


@converts(f"{PREFIX}QLinearConcat")
def _concat(node: Node) -> Tensor:
    inputs = [_dequantised(node, first) for first in range(2, len(node.inputs), 3)]
    return _quantised(node, node.convert("Concat", inputs), 0, node[2].dtype)


@converts(f"{PREFIX}QGemm")
def _gemm(node: Node) -> Tensor:
    axis = 0 if node.get("transB") else 1
    weights = apply("dequantise", node[3], along(node[4], axis, 2), along(node[5], axis, 2))
    result = node.convert("Gemm", [_dequantised(node, 0), weights])
    if node[6] is not None:
        step = apply("multiply", apply("multiply", node[1], node[4]), node.get("alpha", 1.0))
        result = apply("add", result, apply("multiply", cast(node[6], "float32"), step))
    return result if node[7] is None else _quantised(node, result, 7, node[0].dtype)


@converts(*(f"{PREFIX}{op}" for op in ("Gelu", "BiasGelu", "FastGelu")))
def _gelu(node: Node) -> Tensor:
    x = biased(node[0], node[1])
    return node.convert("Gelu", [x], approximate="tanh" if node.op == "FastGelu" else "none")


@converts(f"{PREFIX}QuickGelu")
def _quick_gelu(node: Node) -> Tensor:
    """With an alpha of 1, this is how ONNX Runtime's optimiser writes SiLU."""
    return apply("multiply", node[0], apply("sigmoid", apply("multiply", node[0], node.get("alpha", 1.702))))


@converts(f"{PREFIX}SkipLayerNormalization")
def _skip_layer_normalization(node: Node) -> list[Tensor]:
    total = apply("add", biased(node[0], node[4]), node[1])
    return [*node.convert("LayerNormalization", [total, node[2], node[3]], epsilon=node.get("epsilon", 1e-12)), total]


@converts(f"{PREFIX}SkipSimplifiedLayerNormalization")
def _skip_rms_normalization(node: Node) -> list[Tensor]:
    total = apply("add", biased(node[0], node[3]), node[1])
    result, factor = node.convert("RMSNormalization", [total, node[2]], epsilon=node.get("epsilon", 1e-12))
    return [result, filled(factor.shape, 0, "float32"), factor, total]


@converts(f"{PREFIX}MatMulInteger16")
def _matmul_integer(node: Node) -> list[Tensor]:
    dtype = "uint32" if node[0].dtype == node[1].dtype == "uint16" else "int32"
    product = dataclasses.replace(node, op="MatMul", inputs=[cast(each, dtype) for each in node.inputs], opset=13)
    return through_relax(onnx.helper.make_node("MatMul", [], []), product, {"": 13})


@converts(f"{PREFIX}EmbedLayerNormalization")
def _embed_layer_normalization(node: Node) -> list[Tensor]:
    def looked_up(table: Tensor, ids: Tensor) -> Tensor:
        # The optimiser narrows the model's int64 ids, and a gather would widen them again.
        narrowed = ids.op == "cast" and ids.inputs[0].dtype == "int64"
        return node.convert("Gather", [table, ids.inputs[0] if narrowed else ids])

    (batch, length), rows = node[0].shape, node[3].shape[0]
    total = biased(looked_up(node[2], node[0]), node[1] and looked_up(node[4], node[1]))
    if node[8] is None:
        node.assume(rows - length, f"{length} to be at most {rows}, the number of positions,")
    total = apply("add", total, algebra.part(node[3], 0, 0, length) if node[8] is None else looked_up(node[3], node[8]))
    result, *_ = node.convert("LayerNormalization", [total, node[5], node[6]], epsilon=node.get("epsilon", 1e-12))
    if node[7] is None:
        return [result, filled((batch,), 0, "int32"), total]
    return [result, reshape(algebra.reduce("sum", cast(apply("equal", node[7], 1), "int32"), [1]), (batch,)), total]


@converts(f"{PREFIX}BiasAdd")
def _bias_add(node: Node) -> Tensor:
    return biased(biased(node[0], node[1]), node[2])


@converts(f"{PREFIX}BiasSplitGelu")
def _bias_split_gelu(node: Node) -> Tensor:
    x, half = biased(node[0], node[1]), node[0].shape[2] // 2
    gate = node.convert("Gelu", [algebra.part(x, 2, half, half)])
    return apply("multiply", algebra.part(x, 2, 0, half), gate)


@converts(f"{PREFIX}GemmFastGelu")
def _gemm_fast_gelu(node: Node) -> Tensor:
    return node.convert("Gelu", [biased(node.convert("MatMul", node.inputs[:2]), node[2])], approximate="tanh")


@converts(f"{PREFIX}FusedMatMul", f"{PREFIX}TransposeMatMul")
def _fused_matmul(node: Node) -> Tensor:
    def factor(x: Tensor, name: str) -> Tensor:
        x = algebra.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1)) if node.get(f"transBatch{name}") else x
        return algebra.swap_last(x) if node.get(f"trans{name}") and x.rank > 1 else x

    product = node.convert("MatMul", [factor(node[0], "A"), factor(node[1], "B")])
    return apply("multiply", product, node.get("alpha", 1.0))


@converts(f"{PREFIX}FusedGemm")
def _fused_gemm(node: Node) -> Tensor:
    parameters = {name: node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    given = {name: value for name, value in parameters.items() if value is not None}
    return _activated(node, node.convert("Gemm", node.inputs), given)


@converts(f"{PREFIX}FusedConv")
def _fused_conv(node: Node) -> Tensor:
    names = ("min", "max") if node.get("activation") == "Clip" else ("alpha", "beta")
    parameters = dict(zip(names, node.get("activation_params", ()), strict=False))
    return _activated(node, biased(node.convert("Conv", node.inputs[:3]), node[3]), parameters)


def _activated(node: Node, x: Tensor, parameters: dict[str, float]) -> Tensor:
    name = node.get("activation", "Identity")
    if name not in CONVERTERS:
        raise ValueError(f"the activation {name} is unsupported")
    return dataclasses.replace(node, attributes=parameters).convert(name, [x])


@converts(f"{PREFIX}MatMulIntegerToFloat")
def _matmul_integer_to_float(node: Node) -> Tensor:
    return scaled_integer_matmul(node, *(node[number] for number in range(7)))


@converts(f"{PREFIX}DynamicQuantizeMatMul")
def _dynamic_quantise_matmul(node: Node) -> Tensor:
    a, scale, zero = node.convert("DynamicQuantizeLinear", [node[0]])
    return scaled_integer_matmul(node, a, node[1], scale, node[2], zero, node[3], node[4])


def scaled_integer_matmul(node: Node, *operands: Any) -> Tensor:
    """From both factors, both scales, both zero points and a bias."""
    a, b, a_scale, b_scale, a_zero, b_zero, bias = operands
    sums = cast(node.convert("MatMulInteger", [a, b, a_zero, b_zero]), "float32")
    scales = apply("multiply", cast(a_scale, "float32"), cast(b_scale, "float32"))
    return biased(cast(apply("multiply", sums, scales), a_scale.dtype), bias)


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else apply("add", x, bias)


def _dequantised(node: Node, first: int) -> Tensor:
    """From three inputs: the bytes, their scale and their zero point."""
    return apply("dequantise", node[first], node[first + 1], node[first + 2] or constant(0, node[first].dtype))


def _quantised(node: Node, values: Tensor, scale: int, dtype: str) -> Tensor:
    return apply("quantise", values, node[scale], node[scale + 1] or constant(0, dtype))
