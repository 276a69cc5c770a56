"""ONNX Runtime with all its optimisations, on a graph of one workload whose constants are initialisers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tilescout.measure.timing import Call
from tilescout.ops import Attention, Conv2d, Conv2dTranspose, Matmul, Workload
from tilescout.ops.contraction import Contraction
from tilescout.peers import Unsupported

# The first with Attention.
_OPSET = 23


class _Graph:
    def __init__(self, constants: dict[str, np.ndarray]) -> None:
        self.nodes: list[Any] = []
        self.constants = constants

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output


@contextmanager
def prepare(work: Workload, inputs: dict[str, np.ndarray], threads: int) -> Iterator[Call]:
    if (work.dtype, work.out_dtype) not in (("float32", "float32"), ("int8", "int32"), ("uint8", "int32")):
        raise Unsupported("its CPU kernels are for float32, and for int8 with int32 sums")
    graph = _Graph({each.name: inputs[each.name] for each in work.inputs if each.constant})
    feeds = {name: array for name, array in inputs.items() if name not in graph.constants}
    if isinstance(work, Attention):
        result = _attention(graph, work)
    elif isinstance(work, Matmul):
        result = _epilogue(graph, work, _matmul(graph, work))
    elif isinstance(work, Conv2d | Conv2dTranspose) and not work.quantised:
        result = _epilogue(graph, work, _convolution(graph, work))
    else:
        raise Unsupported(f"it has no such {work.op}")

    def declare(name: str, array: np.ndarray) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    out = np.empty(work.output.shape, work.out_dtype)
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    proto = helper.make_graph(
        graph.nodes, work.op, [declare(*feed) for feed in feeds.items()], [declare(result, out)], constants
    )
    model = helper.make_model_gen_version(proto, opset_imports=[helper.make_opsetid("", _OPSET)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    # Bound buffers are its quickest call: nothing is allocated or converted.
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(result, "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    yield call


def _matmul(graph: _Graph, work: Matmul) -> str:
    axes = [1, 0] if work.batch is None else [0, 2, 1]
    b = graph.add("Transpose", "b", perm=axes) if work.trans_b else "b"
    if work.quantised:
        graph.constants["zero_point"] = np.array(work.zero_point, work.dtype)
    product = graph.add("MatMulInteger", "a", b, "zero_point") if work.quantised else graph.add("MatMul", "a", b)
    return graph.add("Add", product, "bias") if work.bias else product


def _convolution(graph: _Graph, work: Conv2d | Conv2dTranspose) -> str:
    x = "x" if work.layout == "nchw" else graph.add("Transpose", "x", perm=[0, 3, 1, 2])
    options = {"strides": work.stride, "pads": work.pad, "dilations": work.dilation, "group": work.groups}
    if isinstance(work, Conv2dTranspose):
        options["output_padding"] = work.output_pad
    op = "Conv" if isinstance(work, Conv2d) else "ConvTranspose"
    y = graph.add(op, x, "weight", *["bias"][: work.bias], kernel_shape=work.kernel, **options)
    return y if work.layout == "nchw" else graph.add("Transpose", y, perm=[0, 2, 3, 1])


def _epilogue(graph: _Graph, work: Contraction, value: str) -> str:
    value = graph.add("Add", value, "residual") if work.residual else value
    return value if work.act == "none" else graph.add(work.act.capitalize(), value)


def _attention(graph: _Graph, work: Attention) -> str:
    causal = work.causal and work.q_len > 1
    if work.lengths or work.page or (causal and work.q_len != work.kv_len):
        raise Unsupported("it has no paged cache, and aligns its causal mask the other way")

    def swapped(name: str) -> str:
        return name if work.layout == "bhld" else graph.add("Transpose", name, perm=[0, 2, 1, 3])

    operands = [*map(swapped, "qkv"), *["mask"][: bool(work.mask)]]
    return swapped(graph.add("Attention", *operands, is_causal=int(causal), scale=work.scale))
