"""The models that benchmarks/models.py times, each as a file, its shapes and sample inputs."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

MINILM = "Xenova/all-MiniLM-L6-v2"
NAMES = ("minilm", "minilm-int8", "resnet50")


def fetch(name, folder):
    """The path of a model and inputs for it."""
    generator = np.random.default_rng(0)
    if name == "resnet50":
        path = Path(folder, "resnet50.onnx")
        if not path.exists():
            onnx.save(with_random_weights("resnet50"), path)
        return path, {"gpu_0/data_0": generator.standard_normal((1, 3, 224, 224), np.float32)}
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(MINILM, "onnx/model.onnx" if name == "minilm" else "onnx/model_quantized.onnx"))
    ids = generator.integers(1000, 30000, (1, 128))
    return path, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def with_random_weights(name):
    """One of the graphs that ONNX ships without weights, with weights that keep activations near 1."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, generator = model.graph, np.random.default_rng(0)
    arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    shapes = {node.output[0]: arrays[node.input[0]] for node in graph.node if node.op_type == "ConstantOfShape"}
    shapes |= {name: array.shape for name, array in arrays.items() if array.dtype == np.float32}
    norms = [node for node in nodes if node.op_type == "BatchNormalization"]
    positive = {name for node in norms for name in (node.input[1], node.input[4])}
    for weight, shape in shapes.items():
        if weight in positive:
            values = generator.uniform(0.7, 1.3, shape)
        else:
            values = generator.standard_normal(shape) * (0.1 if len(shape) < 2 else np.prod(shape[1:]) ** -0.5)
        arrays[weight] = values.astype(np.float32)
    used = {name for node in nodes for name in node.input}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name in used]
    inputs = [each for each in graph.input if each.name not in arrays]
    rebuilt = onnx.helper.make_graph(nodes, name, inputs, graph.output, weights)
    return onnx.helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=7)
