"""Run one ONNX node with ONNX Runtime or ONNX's own evaluator, independently of the converters and the rewrites."""

import textwrap
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilescout.graph.onnx.inference import TensorType, infer_types
from tilescout.graph.onnx.node import Node
from tilescout.graph.onnx.reader import OnnxFile, onnx, type_proto
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir import dtypes
from tilescout.ir.dtypes import HALVES

Arrays = dict[str, np.ndarray]
RUNTIME, EVALUATOR = "ONNX Runtime", "onnx.reference"
# For each integer product, the input numbers of (factor, zero point) twice, and of the result's zero point.
_BYTES = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (((0, 2), (1, 3)), None)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (((0, 2), (3, 5)), 7)),
    "QGemm": (((0, 2), (3, 5)), 8),
    "MatMulIntegerToFloat": (((0, 4), (1, 5)), None),
    "DynamicQuantizeMatMul": (((1, 3),), None),
    "QAttention": (((0, 6), (1, 7)), None),
}


class NoReference(Exception):
    """Neither reference can run a node."""


def is_float(array: np.ndarray) -> bool:
    return dtypes.is_float(array.dtype.name)


class Reference:
    """A node at a time, with its weights as inputs: nothing is fused, and no second copy of the model is made."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self._used: set[str] = set()
        self._imports = [onnx.helper.make_opsetid(domain, version) for domain, version in file.opsets.items()]
        self._sessions: dict[bytes, Any] = {}

    @property
    def description(self) -> str:
        """The references that have been used."""
        return " and ".join(sorted(self._used)) or RUNTIME

    def run(self, node: Any, given: Mapping[str, np.ndarray], precisely: bool = False) -> Arrays:
        """16-bit floats are computed in float32 and then rounded: ONNX Runtime has few kernels for them."""
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return {node.output[0]: self.file.array(node.attribute[0].t)}
        if node.op_type == "MatMulNBits" and not precisely:
            given = _with_rounded_activations(node, given)
        half = next((each.dtype for each in given.values() if each.dtype.name in HALVES), None)
        if half is None or node.op_type == "If":
            return self._run_first_able(node, given)
        widened = {name: x.astype(np.float32) if x.dtype.name in HALVES else x for name, x in given.items()}
        types = self.infer_types(node, {name: Tensor("input", (), x.shape, x.dtype.name) for name, x in given.items()})
        with np.errstate(all="ignore"):
            return {
                name: x.astype(types[name][0] if name in types else half) if x.dtype == np.float32 else x
                for name, x in self._run_first_able(node, widened).items()
            }

    def run_precisely(self, node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
        """A second opinion, by ONNX's evaluator in float64 where it can."""
        try:
            return self._by_evaluator(node, {name: x.astype(float) if is_float(x) else x for name, x in given.items()})
        except Exception:  # it raises whatever NumPy does
            return self.run(node, given, precisely=True)

    def infer_types(self, node: Any, inputs: Mapping[str, Tensor]) -> dict[str, TensorType]:
        """The type and the shape of each output, as far as ONNX infers them from the node alone."""
        tensors, wanted = [inputs.get(name) for name in node.input], list(map(bool, node.output))
        try:
            types = infer_types(node, Node(node.op_type, node.name, tensors, {}, wanted, 0, Graph()), self.file.opsets)
        except ValueError:
            return {}
        return {node.output[number]: inferred for number, inferred in types.items()}

    def _run_first_able(self, node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
        runners: dict[str, Callable[..., Arrays]] = {RUNTIME: self._by_runtime, EVALUATOR: self._by_evaluator}
        problems = []
        for name in [EVALUATOR] if _could_crash(node, given) else runners:
            try:
                results = runners[name](node, given)
            except Exception as error:  # their errors share no narrower base
                problems.append(textwrap.shorten(str(error), 200, placeholder=" ..."))
            else:
                self._used.add(name)
                return results
        raise NoReference(f"no reference can run the {node.op_type} node {node.name or node.output[0]}: {problems[0]}")

    def _by_runtime(self, node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
        import onnxruntime

        single, feeds = _canonical(node, given)
        signed_result = _make_unsigned(single, feeds)
        if (model := self._model(single, feeds).SerializeToString()) not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # There is a session for each distinct node, so none may keep threads or memory.
            options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
            self._sessions[model] = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        results = self._sessions[model].run(None, feeds)
        return _by_name(node, [np.asarray(results[0] ^ 128).view(np.int8)] if signed_result else results)

    def _by_evaluator(self, node: Any, given: Mapping[str, np.ndarray]) -> Arrays:
        from onnx.reference import ReferenceEvaluator

        single, feeds = _canonical(node, given)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            # Some of its operators write to their inputs.
            copies = {name: each.copy() for name, each in feeds.items()}
            return _by_name(node, ReferenceEvaluator(self._model(single, feeds)).run(None, copies))

    def _model(self, node: Any, feeds: Arrays) -> Any:
        inputs = [onnx.helper.make_value_info(name, type_proto(each)) for name, each in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        # ONNX Runtime refuses a newer container than it knows, even if the operators in it are old.
        body = onnx.helper.make_graph([node], "node", inputs, outputs)
        return onnx.helper.make_model(body, opset_imports=self._imports, ir_version=10)


def _canonical(node: Any, given: Mapping[str, np.ndarray]) -> tuple[Any, Arrays]:
    """The node and its inputs under canonical names, so that equal nodes share a session."""
    single = onnx.NodeProto()
    single.CopyFrom(node)
    # Its branches know the tensors around them by name.
    if any(each.HasField("g") for each in node.attribute):
        return single, dict(given)
    single.name = single.doc_string = ""
    single.ClearField("metadata_props")
    single.input[:] = [name and f"x{number}" for number, name in enumerate(node.input)]
    single.output[:] = [name and f"y{number}" for number, name in enumerate(node.output)]
    feeds = {new: given[old] for new, old in zip(single.input, node.input, strict=True) if old}
    if node.op_type == "Attention" and not node.domain and "x3" in feeds:
        # ONNX Runtime refuses a mask that the queries share, and the evaluator takes its one row for the first query.
        feeds["x3"] = np.broadcast_to(feeds["x3"], np.broadcast_shapes(feeds["x3"].shape, (feeds["x0"].shape[-2], 1)))
    return single, feeds


def _with_rounded_activations(node: Any, given: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """What MatMulNBits does at accuracy level 4. ONNX Runtime does it only where the weights are not inputs."""
    settings, a = {each.name: each.i for each in node.attribute}, given[node.input[0]]
    if settings.get("accuracy_level") != 4:
        return given
    blocks = np.split(a.astype(np.float32), range(settings["block_size"], a.shape[-1], settings["block_size"]), -1)
    with np.errstate(all="ignore"):
        for block in blocks:
            largest = np.abs(block).max(axis=-1, keepdims=True)
            block[...] = np.where(largest == 0, 0, np.rint(block * (127 / largest)) * (largest / 127))
    return {**given, node.input[0]: np.concatenate(blocks, -1).astype(a.dtype)}


def _make_unsigned(node: Any, feeds: Arrays) -> bool:
    """Move a product's int8 operands and zero points up by 128, and say whether its result has moved too.

    On AVX2, ONNX Runtime's products saturate unless both factors are unsigned.
    """
    factors, result_zero = _BYTES.get(node.op_type, ((), None))
    signed = {name for name, each in feeds.items() if factors and each.dtype == np.int8}
    for factor, zero in factors:
        if f"x{factor}" in signed and f"x{zero}" not in feeds:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            node.input[zero], feeds[f"x{zero}"] = f"x{zero}", np.array(128, np.uint8)
    feeds.update({name: np.asarray(feeds[name].view(np.uint8) ^ 128) for name in signed})
    return f"x{result_zero}" in signed


def _could_crash(node: Any, given: Mapping[str, np.ndarray]) -> bool:
    """ONNX Runtime does not validate these operands, and would crash the process."""
    if node.op_type in ("Div", "Mod") and not is_float(divisor := given[node.input[1]]):
        return bool(np.isin(divisor, (0, -1)).any())
    if node.op_type == "GroupQueryAttention":
        # Nor is its result defined for the padding of a prompt.
        last, total = given[node.input[5]], given[node.input[6]]
        return bool(((last + 1 < given[node.input[0]].shape[1]) | (last >= total)).any())
    return node.op_type == "MaxUnpool" or (node.op_type != "Resize" and not all(x.size for x in given.values()))


def _by_name(node: Any, results: list[Any]) -> Arrays:
    return dict(zip(filter(None, node.output), map(np.asarray, results), strict=True))
