"""The operators that ONNX Runtime's quantiser writes beside QLinearConv. Each is a float one between scalings."""

import dataclasses
from typing import Any

from tilescout.graph.algebra import along, apply, cast
from tilescout.graph.node import CONVERTERS, Node, converts
from tilescout.graph.tensor import Tensor, constant

_PREFIX = "com.microsoft."
_WRAPPED = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


@converts(*(f"{_PREFIX}QLinear{op}" for op in _WRAPPED))
def _wrapped(node: Node) -> Tensor:
    if node.get("channels_last"):
        raise ValueError("channels_last is unsupported: quantise the model before ONNX Runtime optimises it")
    op = node.op.removeprefix("QLinear")
    count = 2 if op in ("Add", "Mul") else 1
    inputs = [_floats(node, 3 * number) for number in range(count)]
    return _bytes(node, _as(op, node, inputs), 3 * count, node[0].dtype)


@converts(f"{_PREFIX}QLinearConcat")
def _concat(node: Node) -> Tensor:
    inputs = [_floats(node, first) for first in range(2, len(node.inputs), 3)]
    return _bytes(node, _as("Concat", node, inputs), 0, node[2].dtype)


@converts(f"{_PREFIX}QGemm")
def _gemm(node: Node) -> Tensor:
    axis = 0 if node.get("transB") else 1
    weights = apply("dequantise", node[3], along(node[4], axis, 2), along(node[5], axis, 2))
    result = _as("Gemm", node, [_floats(node, 0), weights])
    if node[6] is not None:
        step = apply("multiply", apply("multiply", node[1], node[4]), node.get("alpha", 1.0))
        result = apply("add", result, apply("multiply", cast(node[6], "float32"), step))
    return result if node[7] is None else _bytes(node, result, 7, node[0].dtype)


def _as(op: str, node: Node, inputs: list[Any]) -> Tensor:
    return CONVERTERS[op](dataclasses.replace(node, op=op, inputs=inputs, opset=node.get("opset", node.opset)))


def _floats(node: Node, first: int) -> Tensor:
    """From three inputs: the bytes, their scale and their zero point."""
    return apply("dequantise", node[first], node[first + 1], node[first + 2] or constant(0, node[first].dtype))


def _bytes(node: Node, values: Tensor, scale: int, dtype: str) -> Tensor:
    return apply("quantise", values, node[scale], node[scale + 1] or constant(0, dtype))
