"""Converters for quantised operators. Each is an exact integer product between scalings, which fuse into it later."""

from tilescout.errors import WorkloadError
from tilescout.graph import algebra, codes
from tilescout.graph.algebra import along, apply, cast, channels_first, channels_last, reshape
from tilescout.graph.kernels import computed_by, integer_product, matmul, with_vectors
from tilescout.graph.onnx.converters.products import convolution
from tilescout.graph.onnx.node import Node, axis_of, converts
from tilescout.graph.onnx.reader import dtype_of
from tilescout.graph.tensor import Tensor, constant
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import FLOAT8S, NIBBLES, is_integer
from tilescout.ops import pooling


@converts("QuantizeLinear", "DequantizeLinear")
def _quantise_or_dequantise(node: Node) -> Tensor:
    x, scale, asked = node[0], node[1], node.get("output_dtype")
    quantises = node.op == "QuantizeLinear"
    zero = node[2] or constant(0, (dtype_of(asked) if asked else "uint8") if quantises else x.dtype)
    if zero.dtype in NIBBLES:
        if quantises:
            raise ValueError(f"the type {zero.dtype} is supported only for weights that are stored in it")
        x, zero = (constant(each.data.astype(NIBBLES[each.dtype])) for each in (x, zero))
    if not (is_integer(zero.dtype) or zero.dtype in FLOAT8S):
        raise ValueError(f"quantised values must be float8e4m3fn, bytes or other integers, not {zero.dtype}")
    axis = axis_of(node.get("axis", 1), x.rank) if scale.size > 1 else 0
    op, block = "quantise" if quantises else "dequantise", node.get("block_size")
    if quantises and zero.dtype in FLOAT8S:
        step = codes.spread(scale, axis, block, x.shape[axis]) if block else along(scale, axis, x.rank)
        result = codes.to_float8(apply("divide", cast(x, step.dtype), step), zero.dtype, node.get("saturate", 1))
    elif block and scale.size > 1:
        result = _by_block(op, x, scale, zero, axis, block)
    else:
        result = apply(op, x, *(along(each, axis, x.rank) for each in (scale, zero)))
    return cast(result, dtype_of(asked)) if asked else result


def _by_block(op: str, x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int) -> Tensor:
    shape = algebra.resized(x.shape, axis, ceil_div(x.shape[axis], max(block, 1)))
    if block < 1 or scale.shape != shape or zero.shape not in (shape, ()):
        raise ValueError(f"with block_size={block}, its scale and its zero point should have the shape {shape}")
    if op == "dequantise" and x.known and scale.known and zero.known:
        return Tensor(codes.BY_BLOCK, (x, scale, zero), x.shape, scale.dtype, {"axis": axis, "block": block})
    return codes.by_block(op, x, scale, zero, axis, block)


@converts("DynamicQuantizeLinear")
def _dynamic_quantise(node: Node) -> list[Tensor]:
    x = cast(node[0], "float32")
    if x.empty:
        return [cast(x, "uint8"), constant(1, "float32"), constant(0, "uint8")]
    stored = x.inputs[0] if algebra.layout_of(x) else x
    extremes = computed_by(pooling.Extremes(size=x.size, dtype="float32"), (2,), stored)
    lowest, highest = (algebra.view(extremes, (), ((None, side, 0),)) for side in (0, 1))
    scale = apply("where", apply("equal", lowest, highest), 1, apply("divide", apply("subtract", highest, lowest), 255))
    zero = apply("quantise", apply("subtract", 0, lowest), scale, constant(0, "uint8"))
    return [apply("quantise", x, scale, zero), scale, zero]


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    return with_vectors(lambda a, b: _integer_matmul(a, node[2], b, node[3]), node[0], node[1])


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs

    def product(a: Tensor, b: Tensor) -> Tensor:
        try:
            accumulator = _integer_matmul(a, a_zero, b, b_zero)
        except WorkloadError:
            accumulator = matmul(_centred(a, _by_row(a_zero)), _centred(b, b_zero))
        return _requantised(accumulator, _by_row(a_scale), b_scale, _by_row(scale), _by_row(zero))

    return with_vectors(product, a, b)


@converts("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    return channels_first(_integer_convolution(node, node[2], node[1], node[3]))


@converts("QLinearConv")
def _qlinear_conv(node: Node) -> Tensor:
    _, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero = node.inputs[:8]
    try:
        accumulator = _integer_convolution(node, x_zero, weight, weight_zero)
    except WorkloadError:
        floats = _centred(channels_last(node[0]), x_zero), _centred(weight, along(weight_zero, 0, weight.rank))
        accumulator = convolution(node, weight.shape)(*floats)
    accumulator = accumulator if node[8] is None else apply("add", accumulator, cast(node[8], accumulator.dtype))
    return channels_first(_requantised(accumulator, x_scale, weight_scale, scale, zero))


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    """As floats, for a sum so long that it could overflow an integer kernel."""
    return apply("subtract", cast(x, "float32"), cast(zero, "float32"))


def _by_row(x: Tensor) -> Tensor:
    return reshape(x, (x.size, 1)) if x.rank == 1 and x.size > 1 else x


def _integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return integer_product(matmul, a, _by_row(a_zero or constant(0)), b, b_zero or constant(0))


def _integer_convolution(node: Node, x_zero: Tensor | None, weight: Tensor, weight_zero: Tensor | None) -> Tensor:
    if node[0].rank not in (3, 4):
        raise ValueError("quantised convolution is supported in one and two dimensions")
    product, image = convolution(node, weight.shape), channels_last(node[0])
    return integer_product(product, image, x_zero or constant(0), weight, weight_zero or constant(0))


def _requantised(accumulator: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    both = apply("multiply", cast(first, "float32"), cast(second, "float32"))
    return apply("quantise", apply("multiply", cast(accumulator, "float32"), both), cast(scale, "float32"), zero)
