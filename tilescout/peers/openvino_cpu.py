"""OpenVINO, held to the workload's precision and threads, and with its telemetry out of reach."""

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilescout.ir.dtypes import BYTES
from tilescout.measure.timing import Call
from tilescout.ops import Attention, Matmul, Workload
from tilescout.ops.attention.scoring import PRODUCT
from tilescout.peers import Unsupported
from tilescout.peers.onnx_graph import PeerGraph, causal_from_start

_TELEMETRY = "openvino_telemetry"
_FLOATS = {"float32": "f32", "bfloat16": "bf16"}
_GEMM_LAYERS = ("FullyConnected", "MatMul", "Convolution", "Deconvolution")
# By default it takes bfloat16 or float16 where the CPU has them, and quantises activations and attention's cache.
_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
    "PERFORMANCE_HINT": "LATENCY",
    "NUM_STREAMS": "1",
    # Otherwise it may use fewer threads than it is given, and pins the caller's.
    "ENABLE_HYPER_THREADING": "YES",
    "ENABLE_CPU_PINNING": "NO",
}


@functools.cache
def library() -> Any:
    """Importing OpenVINO reports the import over the network, unless its telemetry package cannot be imported."""
    absent, present = _TELEMETRY not in sys.modules, sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        sys.modules[_TELEMETRY] = present  # type: ignore[assignment]
        if absent:
            del sys.modules[_TELEMETRY]


def infer_request(model: Any, feeds: dict[str, np.ndarray], threads: int) -> Any:
    """A network, or an ONNX model's bytes or path, compiled for these inputs, which it reads in place."""
    openvino = library()
    core = openvino.Core()
    network = model if isinstance(model, openvino.Model) else core.read_model(model)
    network.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in feeds.items()})
    settings = _SETTINGS | {"INFERENCE_NUM_THREADS": str(threads)}
    if any(array.dtype.name == "bfloat16" for array in feeds.values()):
        settings |= dict.fromkeys(("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"), "bf16")
    compiled = core.compile_model(network, "CPU", settings)
    request = compiled.create_infer_request()
    for name, array in feeds.items():
        request.set_tensor(name, _tensor(array))
    return request


def _tensor(array: np.ndarray) -> Any:
    openvino = library()
    if array.dtype.name == "bfloat16":
        return openvino.Tensor(array.view(np.uint16), openvino.Shape(array.shape), openvino.Type.bf16)
    return openvino.Tensor(array, shared_memory=array.flags.writeable)


@contextmanager
def prepare(work: Workload, inputs: dict[str, np.ndarray], threads: int) -> Iterator[Call]:
    quantised = work.dtype in BYTES
    if not (work.out_dtype in ("float32", "int32") if quantised else work.out_dtype == work.dtype in _FLOATS):
        raise Unsupported("it is held to float32, to bfloat16, and to int8 with results of 32 bits")
    if isinstance(work, Matmul) and work.activations == "int8":
        raise Unsupported("it rounds activations in another way")
    if quantised and not work.inputs[1].constant:
        raise Unsupported("its int8 kernels are for constant weights")
    # On a row that the mask hides wholly its own operator gives NaN, and its reading of ONNX's gives 0.
    if isinstance(work, Attention) and not (work.mask or work.shown or work.score != PRODUCT):
        model, feeds, out = _attention(work), inputs, np.empty(work.output.shape, inputs["q"].dtype)
    else:
        graph = PeerGraph(work, inputs, dequantised=quantised)
        model, feeds, out = graph.serialised(), graph.feeds, graph.out
    request = infer_request(model, feeds, threads)
    if quantised and not _multiplies_bytes(request):
        raise Unsupported("it would multiply these bytes as floats")
    request.set_output_tensor(_tensor(out))
    result = _IntegerResult(out) if work.out_dtype == "int32" else out

    def call() -> Any:
        request.infer(share_outputs=True)
        return result

    yield call


def _multiplies_bytes(request: Any) -> bool:
    layers = (each.get_rt_info() for each in request.get_compiled_model().get_runtime_model().get_ops())
    gemms = (each for each in layers if each["layerType"].astype(str) in _GEMM_LAYERS)
    return all(each["runtimePrecision"].astype(str) in ("u8", "i8") for each in gemms)


class _IntegerResult:
    """Its int8 kernels write float32. The result is converted when it is checked, which is not timed."""

    def __init__(self, floats: np.ndarray) -> None:
        self._floats = floats

    def __dlpack__(self, **options: Any) -> Any:
        return self._floats.astype(np.int32).__dlpack__(**options)


def _attention(work: Attention) -> Any:
    """With its own operator, which broadcasts grouped keys where its reading of ONNX's copies them."""
    causal = causal_from_start(work)
    op, order, groups = library().opset13, list(work.in_layout(0, 1, 2, 3)), work.batch * work.kv_heads
    element = getattr(library().Type, _FLOATS[work.dtype])
    given = {each.name: op.parameter(list(each.shape), element, name=each.name) for each in work.inputs}
    operands = [op.transpose(given[name], order) for name in "qkv"]
    if work.group > 1:
        operands = [op.reshape(each, [groups, -1, 0, 0], True) for each in operands]
    scale = op.convert(op.constant(np.float32(work.scale)), element)
    result = op.scaled_dot_product_attention(*operands, scale=scale, causal=causal)
    result = op.reshape(result, [work.batch, work.heads, 0, 0], True)
    return library().Model(op.transpose(result, order), list(given.values()))
