"""Write the zoo's models as NAME.onnx, with their inputs in NAME.inputs.npz. A file that exists is kept.

python benchmarks/zoo_export.py FOLDER bert-small resnet18.qdq

A name is an architecture, as PyTorch's exporter writes it, or that and the form which ONNX Runtime's tools give it.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def export(name, folder, path):
    import architectures
    import torch

    module, inputs = architectures.build(name)
    np.savez(folder / f"{name}.inputs.npz", **{key: each.numpy() for key, each in inputs.items()})
    torch.onnx.export(module, tuple(inputs.values()), path, input_names=[*inputs], external_data=False, verbose=False)


def optimised(source, inputs, path):
    """By the optimiser for transformers, and then by those of a session's passes that suit any machine."""
    from onnxruntime.transformers import optimizer

    fused = optimizer.optimize_model(str(source), "bert", opt_level=0).model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(fused.SerializeToString(), options)


def float16(source, inputs, path):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def qdq(source, inputs, path):
    """As ONNX Runtime advises for x86: uint8 activations, and weights of 7 bits, whose products cannot saturate."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter([inputs])

        def get_next(self):
            return next(self.samples, None)

    kind = quantization.QuantType.QUInt8
    quantization.quantize_static(source, path, Reader(), per_channel=True, reduce_range=True, activation_type=kind)


FORMS = {each.__name__: each for each in (optimised, float16, qdq)}


def write(name, folder):
    path, draft = folder / f"{name}.onnx", folder / f"{name}.draft.onnx"
    if not path.exists():
        architecture, _, form = name.partition(".")
        if form:
            source = write(architecture, folder)
            FORMS[form](source, dict(np.load(folder / f"{architecture}.inputs.npz")), draft)
        else:
            export(name, folder, draft)
        draft.rename(path)
    return path


if __name__ == "__main__":
    for each in sys.argv[2:]:
        write(each, Path(sys.argv[1]))
