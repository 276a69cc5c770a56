"""What ONNX Runtime computes inside a model, and which float tensor a quantised one stands for."""

from collections.abc import Collection, Mapping

import numpy as np

from tilescout.errors import ModelError
from tilescout.graph.reader import OnnxFile, onnx

# Where each operator that gives bytes has their scale. Their zero point follows it.
_SCALE_INPUT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    **{f"QLinear{op}": 6 for op in ("Conv", "MatMul", "Add", "Mul")},
    **{f"QLinear{op}": 3 for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")},
}
# What ONNX Runtime's quantiser appends to the names of the float model.
_SUFFIXES = ("_quantized", "_QuantizeLinear_Input", "_DequantizeLinear_Output")


def run_reference(file: OnnxFile, feeds: Mapping[str, np.ndarray], names: Collection[str]) -> dict[str, np.ndarray]:
    """Those of the named tensors that the model has."""
    try:
        import onnxruntime
    except ImportError:
        raise ModelError("Checking a model needs ONNX Runtime. Install it: pip install onnxruntime") from None
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    wanted = [name for node in proto.graph.node for name in node.output if name in names]
    declared = {each.name for each in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in declared)
    # ONNX Runtime refuses a newer container than it knows, even if the operators in it are old.
    proto.ir_version = min(proto.ir_version, max(4, onnx.helper.find_min_ir_version_for(proto.opset_import, True)))

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Each operator as it is written, and with integer products that do not saturate on AVX2.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    # Read here, so that the rule on where they may be is the same for both.
    external = [each for each in proto.graph.initializer if each.data_location == onnx.TensorProto.EXTERNAL]
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(np.array(file.array(each))) for each in external]
    try:
        if external:
            options.add_external_initializers([each.name for each in external], weights)
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return dict(zip(wanted, session.run(wanted, dict(feeds)) if wanted else (), strict=True))
    except Exception as error:  # its errors share no narrower base
        raise ModelError(f"ONNX Runtime cannot run {file.name}: {str(error).strip()[:400]}") from None


def float_counterparts(file: OnnxFile) -> dict[str, tuple[str, float, float]]:
    """For each tensor of a quantised model: its name in the float model, its scale and its zero point."""
    weights = {each.name: each for each in file.proto.graph.initializer}
    counterparts = {}
    for node in file.proto.graph.node:
        for name in node.output:
            counterparts[name] = (_original(name), 1.0, 0.0)
        if (place := _SCALE_INPUT.get(node.op_type)) is not None:
            factors = [file.array(weights[name]) for name in node.input[place : place + 2] if name in weights]
            if factors and all(each.size == 1 for each in factors):
                source = node.input[0] if node.op_type == "QuantizeLinear" else node.output[0]
                scale, zero, *_ = (*(float(each.item()) for each in factors), 0.0)
                counterparts[node.output[0]] = (_original(source), scale, zero)
    return counterparts


def _original(name: str) -> str:
    return next((name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)), name)
