"""One workload as an ONNX model whose constants are initialisers, for the libraries that read ONNX."""

import functools
from typing import Any

import numpy as np
from onnx import defs, helper, numpy_helper

from tilescout.ir.dtypes import numpy_type
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.spellings import offered_by, spelt_with
from tilescout.ops import Attention, Conv2d, Conv2dTranspose, Matmul, Workload
from tilescout.ops.contraction import Contraction
from tilescout.ops.normalisations import Norm, Normalisation
from tilescout.ops.weight_formats import CodedWeights
from tilescout.peers import Unsupported
from tilescout.peers.activations import interpret

# The first opsets with Gelu, and with Attention and RMSNormalization. Older libraries read only older opsets.
_OPSET, _LATER_OPSET = 20, 23
# The groups that MatMulNBits has kernels for.
_BLOCKS = (16, 32, 64, 128, 256)
_NAMES = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min"}


class PeerGraph:
    """`feeds` are the model's inputs. With `dequantised`, bytes are multiplied as a quantiser's model spells it."""

    def __init__(self, work: Workload, inputs: dict[str, np.ndarray], dequantised: bool = False) -> None:
        self.work, self.dequantised = work, dequantised
        self.nodes: list[Any] = []
        self.constants = {each.name: inputs[each.name] for each in work.inputs if each.constant}
        self.feeds = {name: array for name, array in inputs.items() if name not in self.constants}
        self.out = np.empty(work.output.shape, numpy_type("float32" if dequantised else work.out_dtype))
        if isinstance(work, Attention):
            self.result = _attention(self, work)
        elif isinstance(work, Normalisation):
            options = {"epsilon": work.epsilon} if isinstance(work, Norm) else {}
            self.result = self.add(work.onnx_name, "x", *work.vectors, **options)
        elif isinstance(work, Matmul):
            self.result = _epilogue(self, work, _matmul(self, work))
        elif isinstance(work, Conv2d | Conv2dTranspose) and (dequantised or not work.quantised):
            self.result = _epilogue(self, work, _convolution(self, work))
        else:
            raise Unsupported(f"it has no such {work.op}")

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: str) -> str:
        self.constants[name := f"constant_{len(self.constants)}"] = np.array(value, dtype)
        return name

    def serialised(self) -> bytes:
        def declare(name: str, array: np.ndarray) -> Any:
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

        inputs = [declare(*feed) for feed in self.feeds.items()]
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        proto = helper.make_graph(self.nodes, self.work.op, inputs, [declare(self.result, self.out)], constants)
        known = all(node.domain or defs.has(node.op_type, _OPSET) for node in self.nodes)
        opset = helper.make_opsetid("", _OPSET if known else _LATER_OPSET)
        model = helper.make_model_gen_version(proto, opset_imports=[opset])
        model.opset_import.extend(helper.make_opsetid(each, 1) for each in {node.domain for node in self.nodes} - {""})
        return model.SerializeToString()


def _factors(graph: PeerGraph, work: Contraction, activations: str, weights: str, channel_axis: int) -> tuple[str, str]:
    if not graph.dequantised:
        return activations, weights
    one, zero_point = graph.constant(1, "float32"), graph.constant(work.zero_point, work.dtype)
    # OpenVINO takes a model for quantised only if something is quantised in it. It drops the round trip.
    floats = graph.add("DequantizeLinear", activations, one, zero_point)
    return (
        graph.add("DequantizeLinear", graph.add("QuantizeLinear", floats, one, zero_point), one, zero_point),
        graph.add("DequantizeLinear", weights, "scale" if work.scaled else one, axis=channel_axis),
    )


def _bias(graph: PeerGraph) -> str:
    return graph.constant(graph.constants["bias"], "float32") if graph.dequantised else "bias"


def _matmul_n_bits(graph: PeerGraph, work: Matmul, coded: CodedWeights) -> str:
    form, constants = coded.format, graph.constants
    block = coded.group if coded.groups > 1 else max(_BLOCKS[0], 1 << (coded.group - 1).bit_length())
    if block not in _BLOCKS:
        raise Unsupported(f"its groups are powers of two from {_BLOCKS[0]} to {_BLOCKS[-1]}")

    def unsigned(stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.int16) - form.lowest).astype(np.uint8)

    padding = coded.groups * block // form.per_byte - coded.row_bytes
    constants["b"] = np.pad(unsigned(constants["b"]), ((0, 0), (0, padding))).reshape(work.n, coded.groups, -1)
    if coded.has_zeros:
        constants["zeros"] = unsigned(form.packed(constants["zeros"]))
    options = {"K": work.k, "N": work.n, "bits": form.bits, "block_size": block, "domain": "com.microsoft"}
    operands = ["a", *(each.name for each in coded.operands)]
    product = graph.add("MatMulNBits", *operands, **options, accuracy_level=4 if work.activations == "int8" else 1)
    return graph.add("Add", product, "bias") if work.bias else product


def _matmul(graph: PeerGraph, work: Matmul) -> str:
    if work.coded:
        return _matmul_n_bits(graph, work, work.coded)
    axes = [1, 0] if work.batch is None else [0, 2, 1]
    a, b = _factors(graph, work, "a", graph.add("Transpose", "b", perm=axes) if work.trans_b else "b", len(axes) - 1)
    if work.quantised and not graph.dequantised:
        product = graph.add("MatMulInteger", a, b, graph.constant(work.zero_point, work.dtype))
    else:
        product = graph.add("MatMul", a, b)
    return graph.add("Add", product, _bias(graph)) if work.bias else product


def _convolution(graph: PeerGraph, work: Conv2d | Conv2dTranspose) -> str:
    x = "x" if work.layout == "nchw" else graph.add("Transpose", "x", perm=[0, 3, 1, 2])
    options = {"strides": work.stride, "pads": work.pad, "dilations": work.dilation, "group": work.groups}
    if isinstance(work, Conv2dTranspose):
        options["output_padding"] = work.output_pad
    op = "Conv" if isinstance(work, Conv2d) else "ConvTranspose"
    factors = _factors(graph, work, x, "weight", int(op == "ConvTranspose"))
    y = graph.add(op, *factors, *[_bias(graph)] if work.bias else [], kernel_shape=work.kernel, **options)
    return y if work.layout == "nchw" else graph.add("Transpose", y, perm=[0, 2, 3, 1])


def _epilogue(graph: PeerGraph, work: Contraction, value: str) -> str:
    value = graph.add("Add", value, "residual") if work.residual else value
    return (
        value
        if work.act == "none"
        else interpret(spelt_with(work.act, offered_by("onnx")), value, functools.partial(_elementwise, graph))
    )


def _elementwise(graph: PeerGraph, name: str, *operands: str | float) -> str:
    op, options = ACTIVATIONS[name].libraries["onnx"] if name in ACTIVATIONS else (_NAMES.get(name, name.title()), {})
    # Options that are not attributes are further inputs, such as the bounds of Clip.
    attributes = {key: value for key, value in options.items() if key in defs.get_schema(op, _OPSET).attributes}
    inputs = [*operands, *(value for key, value in options.items() if key not in attributes)]
    names = (each if isinstance(each, str) else graph.constant(each, graph.out.dtype.name) for each in inputs)
    return graph.add(op, *names, **attributes)


def causal_from_start(work: Attention) -> bool:
    """Whether to ask for a causal mask, which these libraries align with the first key and not the last."""
    causal = work.causal and work.q_len > 1 and not work.window
    if work.lengths or work.page or (causal and work.q_len != work.kv_len):
        raise Unsupported("it has no paged cache, and aligns its causal mask the other way")
    return causal


def _attention(graph: PeerGraph, work: Attention) -> str:
    causal = causal_from_start(work)
    if work.scoring != Attention.scoring or (work.window and work.mask):
        raise Unsupported("it takes one mask, and no change to the scores but a softcap")

    def swapped(name: str) -> str:
        return name if work.layout == "bhld" else graph.add("Transpose", name, perm=[0, 2, 1, 3])

    operands = [*map(swapped, "qkv"), *["mask"][: bool(work.mask)]]
    if work.window:
        band = np.tri(work.q_len, work.kv_len, work.kv_len - work.q_len, bool)
        operands.append(graph.constant(np.triu(band, work.kv_len - work.q_len - work.window + 1), "bool"))
    return swapped(graph.add("Attention", *operands, is_causal=int(causal), scale=work.scale, softcap=work.softcap))
