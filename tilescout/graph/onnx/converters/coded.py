"""Converters for ONNX Runtime's operators on weights of a few bits."""

import math

import numpy as np

from tilescout.graph import algebra, codes
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.codes import moved, spread, unpacked
from tilescout.graph.kernels import matmul, with_vectors
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.node import Node, axis_of, converts
from tilescout.graph.tensor import Shape, Tensor, constant
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import FLOATS, NIBBLES
from tilescout.ops.weight_formats import WEIGHT_FORMATS

_BY_BITS = {each.bits: each for each in WEIGHT_FORMATS.values()}
# The accuracy level that lets activations be rounded to int8.
_INT8_LEVEL = 4


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(node: Node) -> Tensor:
    a, zeros, group_of, bias = node[0], node[3], node[4], node[5]
    k, n, block, bits = node.get("K", 0), node.get("N", 0), node.get("block_size", 0), _bits(node)
    if min(k, n, block) < 1 or a.shape[-1:] != (k,) or a.dtype not in FLOATS:
        raise ValueError(f"K={k}, N={n} and block_size={block} do not suit an A of {a.dtype}{list(a.shape)}")
    if node.get("weight_prepacked"):
        raise ValueError("its weights are laid out for one of ONNX Runtime's CUDA kernels")
    groups = ceil_div(k, block)
    stored = _shaped("B", node[1], (n, groups * block * bits // 8), "uint8")
    scales = _shaped("scales", node[2], (n, groups), a.dtype)
    if zeros is not None and zeros.dtype == "uint8":
        zeros = unpacked(_shaped("zero_points", zeros, (n, ceil_div(groups * bits, 8)), "uint8"), bits, groups)
    if (form := _BY_BITS.get(bits)) and group_of is None and (zeros is None or zeros.dtype == "uint8"):
        b = moved(algebra.narrow(stored, 1, range(ceil_div(k * bits, 8))), form.lowest, form.storage)
        zeros = zeros and moved(zeros, form.lowest, form.storage)
        activations = "int8" if node.get("accuracy_level") == _INT8_LEVEL else "float"
        product = codes.coded_matmul(a, form, b, scales, zeros, group=block, activations=activations)
    else:
        zeros = constant(np.full((n, groups), 2 ** (bits - 1))) if zeros is None else reshape(zeros, (n, groups))
        if group_of is not None:
            node.guard(group_of := algebra.narrow(group_of, 0, range(k)), groups)
        zero, scale = (
            gather(each, group_of, 1) if group_of else spread(each, 1, block, k)
            for each in (cast(zeros, a.dtype), scales)
        )
        weights = apply("multiply", apply("subtract", cast(unpacked(stored, bits, k), a.dtype), zero), scale)
        product = with_vectors(matmul, a, algebra.swap_last(weights))
    return product if bias is None else apply("add", product, bias)


@converts("com.microsoft.GatherBlockQuantized")
def _gather_block_quantised(node: Node) -> Tensor:
    """The table stays packed, and only the rows that are taken are decoded."""
    data, indices, scales, zeros = (node[number] for number in range(4))
    bits, block, last = _bits(node), node.get("block_size", 128), data.rank - 1
    axes = axis_of(node.get("gather_axis", 0), data.rank), axis_of(node.get("quantize_axis", 1), data.rank)
    if axes != (0, last) or not last:
        raise ValueError("it is supported where it gathers along the first axis, and the blocks lie along the last")
    if data.dtype in NIBBLES:
        bits, length, offset = 4, data.shape[-1], 8 * (data.dtype == "int4")
        data, zeros = (each and _as_bytes(each, offset) for each in (data, zeros))
    else:
        length, offset = data.shape[-1] * 8 // bits, 2 ** (bits - 1)
    groups = ceil_div(length, max(block, 1))
    node.guard(indices, data.shape[0])
    scale = gather(_shaped("scales", scales, (*data.shape[:-1], groups), scales.dtype), indices, 0)
    zero = constant(offset, "uint8") if zeros is None else unpacked(gather(zeros, indices, 0), bits, groups)
    rows = unpacked(gather(data, indices, 0), bits, length)
    return codes.by_block("dequantise", rows, scale, zero, rows.rank - 1, block)


def _as_bytes(nibbles: Tensor, offset: int) -> Tensor:
    return constant(_BY_BITS[4].packed(nibbles.data.astype(np.int8) + offset))


def _bits(node: Node) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        raise ValueError(f"bits={bits} is unsupported: it takes 2, 4 or 8")
    return bits


def _shaped(name: str, tensor: Tensor, shape: Shape, dtype: str) -> Tensor:
    if (tensor.size, tensor.dtype) != (math.prod(shape), dtype):
        raise ValueError(f"its {name} is {tensor.dtype}{list(tensor.shape)}, and should hold {dtype}{list(shape)}")
    return reshape(tensor, shape)
