"""Run models, and parts of them, in ONNX Runtime, and measure their noise."""

import math
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tilescout.errors import ModelError
from tilescout.graph.check.reference import Arrays, is_float
from tilescout.graph.onnx.reader import onnx, reads, type_proto

try:
    import onnxruntime
except ImportError:
    raise ModelError("Quantising needs the onnxruntime package. Install it: pip install onnxruntime") from None

# Larger weights are passed as inputs, so that a session neither copies nor packs them.
_MOST_EMBEDDED = 64
# Stands for an exact match, since JSON has no infinity.
_LEAST_NOISE = 1e-30


class Session:
    def __init__(self, proto: Any, threads: int, optimise: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without it, products of bytes saturate on a CPU that lacks VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._name, self._outputs = proto.graph.name, [each.name for each in proto.graph.output]
        try:
            self._session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no narrower base
            raise ModelError(f"ONNX Runtime cannot load {self._name}: {_brief(error)}") from None

    def run(self, feeds: Arrays, what: str = "a sample") -> Arrays:
        try:
            return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot run {self._name} on {what}: {_brief(error)}") from None


def tensors(
    frame: Any, nodes: Sequence[Any], constants: Arrays, known: Sequence[Arrays], wanted: Collection[str], threads: int
) -> Iterator[Arrays]:
    """The wanted tensors for each set of known ones, from as few of the nodes as they need."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if any(name in needed and name not in known[0] for name in node.output):
            kept.append(node)
            needed.update(reads(node))
    written = {name for node in kept for name in node.output}
    used = {name: constants[name] for name in needed & constants.keys()}
    fed = {name: x for name, x in used.items() if x.size > _MOST_EMBEDDED and x.dtype in (np.float32, np.int8)}
    given = (needed & known[0].keys()) - written
    inputs = [onnx.helper.make_value_info(name, type_proto(x)) for name, x in fed.items()]
    for name in given:
        element = onnx.helper.np_dtype_to_tensor_dtype(known[0][name].dtype)
        inputs.append(onnx.helper.make_tensor_value_info(name, element, [None] * known[0][name].ndim))
    embedded = [onnx.numpy_helper.from_array(x, name) for name, x in used.items() if name not in fed]
    outputs = [onnx.ValueInfoProto(name=name) for name in wanted]
    graph = onnx.helper.make_graph(kept[::-1], frame.graph.name, inputs, outputs, embedded)
    proto = onnx.helper.make_model(graph, opset_imports=frame.opset_import, ir_version=frame.ir_version)
    session = Session(proto, threads, optimise=False)
    for each in known:
        yield session.run(fed | {name: each[name] for name in given})


def noise_of(actual: Iterable[Arrays], expected: Sequence[Arrays]) -> float:
    """The power of the error over that of the signal, in all the samples together, for the worst float output."""
    powers = {name: np.zeros(2) for name, x in expected[0].items() if is_float(x)}
    for ours, theirs in zip(actual, expected, strict=True):
        for name, sums in powers.items():
            signal = theirs[name].astype(float)
            sums += np.square(ours[name] - signal).sum(), np.square(signal).sum()
    ratios = [np.nan_to_num(error / signal, nan=np.inf) for error, signal in powers.values() if signal]
    return float(np.clip(max(ratios, default=0), _LEAST_NOISE, 1 / _LEAST_NOISE))


def decibels(noise: float) -> float:
    """The SQNR that a share of noise amounts to."""
    return -10 * math.log10(max(noise, _LEAST_NOISE))


def _brief(error: Exception) -> str:
    return textwrap.shorten(str(error), 400, placeholder=" ...")
