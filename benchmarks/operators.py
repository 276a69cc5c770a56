"""Time the operators of detection and speech models beside ONNX Runtime, and print a Markdown table.

    python benchmarks/operators.py [--target cuda] [--threads 2] [WORD ...]

Each is a model of one node, and a time is that of a whole call from NumPy arrays. ONNX Runtime runs on the CPU whatever
the target, so for a GPU the table has the time of the layers alone too. Words choose the cases whose names have them.
"""

import argparse
import statistics

import numpy as np
import onnx
import onnxruntime

import tilescout as ts
from tilescout.exploration.models.explain import layer_seconds
from tilescout.measure import timing
from tilescout.report import units

ROUNDS, TURN_SECONDS = 5, 0.1
random = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * random.standard_normal(shape)).astype(np.float32)


def top_k(rows, length, k):
    return "y, indices = TopK(x, k)", {"x": normal(rows, length)}, {"k": [k]}


def suppression(boxes, classes, least_score, most):
    """Boxes crowd around 50 objects, and a hundredth of the scores are above a quarter."""
    centres = random.uniform(0, 600, (50, 2))[random.integers(0, 50, boxes)] + normal(boxes, 2, scale=10)
    halves = random.uniform(20, 40, (boxes, 2))
    inputs = {"boxes": np.float32([np.hstack([centres - halves, centres + halves])])}
    inputs["scores"] = random.random((1, classes, boxes), np.float32) ** 138
    numbers = {"most": [most], "iou": np.float32([0.5]), "least": np.float32([least_score])}
    return "y = NonMaxSuppression(boxes, scores, most, iou, least)", inputs, numbers


def recurrent(op, steps, sequences, hidden, directions=1):
    """As PyTorch exports it, with as many inputs as units."""
    rows = hidden * (4 if op == "LSTM" else 3)
    weights = {name: normal(directions, rows, hidden, scale=hidden**-0.5) for name in "wr"}
    attributes = f"hidden_size={hidden}" + ', direction="bidirectional"' * (directions - 1)
    body = f"y = {op}<{attributes}{', linear_before_reset=1' * (op == 'GRU')}>(x, w, r, b)"
    return body, {"x": normal(steps, sequences, hidden)}, weights | {"b": normal(directions, 2 * rows)}


def pillars(count, channels, cells):
    body = """indices = Expand(cell, shape) size = Identity(whole) canvas = ConstantOfShape(size)
        y = ScatterElements<axis=1>(canvas, indices, x)"""
    inputs = {"cell": random.choice(cells, count, replace=False), "x": normal(channels, count)}
    return body, inputs, {"shape": [channels, count], "whole": [channels, cells]}


def deformable(channels, size):
    inputs = {
        "x": normal(1, channels, size, size),
        "offsets": normal(1, 18, size, size),
        "mask": normal(1, 9, size, size),
    }
    weights = {"w": normal(channels, channels, 3, 3, scale=0.05), "b": normal(channels)}
    return "y = DeformConv<pads=[1, 1, 1, 1]>(x, w, offsets, b, mask)", inputs, weights


CASES = {
    "TopK, 50 of 50,257": lambda: top_k(1, 50257, 50),
    "TopK, 300 of 672,000": lambda: top_k(1, 672000, 300),
    "TopK, 1,000 of 8,400": lambda: top_k(1, 8400, 1000),
    "TopK, 4 of 64 in 2,048 rows": lambda: top_k(2048, 64, 4),
    "NonMaxSuppression, 8,400 boxes in 80 classes": lambda: suppression(8400, 80, 0.25, 100),
    "NonMaxSuppression, 5,000 boxes, none pruned": lambda: suppression(5000, 1, -1, 1000),
    "LSTM, 100 steps of 128 units, bidirectional": lambda: recurrent("LSTM", 100, 1, 128, 2),
    "LSTM, 200 steps of 256 units": lambda: recurrent("LSTM", 200, 1, 256),
    "LSTM, 50 steps of 512 units, batch 16": lambda: recurrent("LSTM", 50, 16, 512),
    "GRU, 200 steps of 256 units, bidirectional": lambda: recurrent("GRU", 200, 1, 256, 2),
    "Scatter, 12,000 pillars of 64 onto 496x432": lambda: pillars(12000, 64, 496 * 432),
    "DeformConv, 64 channels of 128x128": lambda: deformable(64, 128),
    "DeformConv, 256 channels of 32x32": lambda: deformable(256, 32),
}


def model_of(body, inputs, weights):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]> model () => (y) {{ {body} }}')
    for name, array in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def row(case, target, threads):
    body, inputs, weights = case()
    proto, options = model_of(body, inputs, weights), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Or its threads would hold the cores in our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    model = ts.compile(proto, target, threads=threads if target.startswith("cpu") else None)
    calls = (lambda: model(**inputs)["y"], lambda: session.run(None, inputs)[0])
    np.testing.assert_allclose(*(call() for call in calls), 1e-4, 1e-4, strict=True)
    rounds = [[timing.wall_clock(call, TURN_SECONDS) for call in calls] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return *map(units.duration, (theirs, ours, sum(layer_seconds(model, inputs)))), f"{theirs / ours:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print("| case | ONNX Runtime | tilescout | its layers alone | speed |\n|---|--:|--:|--:|--:|")
    for name, case in CASES.items():
        if any(word in name for word in options.words):
            print("|", " | ".join((name, *row(case, options.target, options.threads))), "|", flush=True)


if __name__ == "__main__":
    main()
