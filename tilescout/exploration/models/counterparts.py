"""Which float tensor a quantised one stands for."""

from tilescout.graph.onnx.reader import OnnxFile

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


def float_counterparts(file: OnnxFile) -> dict[str, tuple[str, float, float]]:
    """For each tensor of a quantised model: its name in the float model, its scale and its zero point."""
    weights = {each.name: each for each in file.proto.graph.initializer}
    counterparts = {}
    for node in file.proto.graph.node:
        for name in node.output:
            counterparts[name] = (_original(name), 1.0, 0.0)
        if (number := _SCALE_INPUT.get(node.op_type)) is not None:
            factors = [file.array(weights[name]) for name in node.input[number : number + 2] if name in weights]
            if factors and all(each.size == 1 for each in factors):
                source = node.input[0] if node.op_type == "QuantizeLinear" else node.output[0]
                scale, zero, *_ = (*(float(each.item()) for each in factors), 0.0)
                counterparts[node.output[0]] = (_original(source), scale, zero)
    return counterparts


def _original(name: str) -> str:
    return next((name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)), name)
