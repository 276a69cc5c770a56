"""Quantise ResNet-50 and MiniLM with tilescout and with ONNX Runtime's quantize_static, and compare SQNR and speed.

python benchmarks/quantize.py FOLDER               quantise, judge and time; the models stay in FOLDER
python benchmarks/quantize.py FOLDER --only time   time the models that are there

It needs the extra `examples`, and torch, transformers, scikit-image, scikit-learn and matplotlib.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import logging
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import quantize_samples
from onnxruntime import quantization

import tilescout as ts
from tilescout.measure import timing
from tilescout.report import units

MODELS = {"resnet50": quantize_samples.resnet50, "minilm": quantize_samples.minilm}
ROUNDS, TURN_SECONDS = 15, 0.25
# quantize_static's calibrator, and whether it is held to the products with weights, whose results then stay float.
# That spares a transformer's attention and norms. A convolution without a quantised result would not run in integers.
PEERS = {
    "resnet50": {"min-max": ("MinMax", False), "percentile": ("Percentile", False)},
    "minilm": {"min-max": ("MinMax", False), "min-max, weights' matmuls": ("MinMax", True)}
    | {"percentile, weights' matmuls": ("Percentile", True)},
}


class Reader(quantization.CalibrationDataReader):
    """With a range, so that the calibrator need not hold every sample's tensors at once."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def set_range(self, start_index, end_index):
        self.left = iter(self.samples[start_index:end_index])

    def get_next(self):
        return next(self.left, None)


def quantize_static(source, samples, path, method, products_only):
    """QDQ, with uint8 activations and per-channel int8 weights, after the preprocessing that it recommends."""
    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quant_pre_process(model, path, skip_symbolic_shape=True)
    graph, options = onnx.load(path).graph, {"CalibStridedMinMax": 1, "CalibTensorRangeSymmetric": False}
    weights = {each.name for each in graph.initializer}
    products = [node.name for node in graph.node if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights]
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            path,
            path,
            Reader(samples),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            op_types_to_quantize=["MatMul", "Gemm"] if products_only else None,
            nodes_to_quantize=products if products_only else None,
            extra_options=options | {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"] * products_only},
        )


def in_onnxruntime(path, threads, exact=False):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, settings)
    return lambda sample: session.run(None, sample)[0]


def in_tilescout(path, sample, options):
    shapes = {name: each.shape for name, each in sample.items()}
    model = ts.compile(path, shapes=shapes, threads=options.threads, logs=options.logs)
    return lambda sample: next(iter(model(**sample).values()))


def runners(name, sample, options, exact=False):
    """Without VNNI, ONNX Runtime's fast sums saturate on the peers' weights. So that they are at their best, they are
    timed with those sums and judged with `exact` ones. tilescout's model always runs with the defaults.
    """
    ours, peers = options.folder / f"{name}.tilescout.onnx", enumerate(PEERS[name])
    files = {f"quantize_static, {peer}": options.folder / f"{name}.peer{number}.onnx" for number, peer in peers}
    found = {label: in_onnxruntime(path, options.threads, exact) for label, path in files.items()}
    found["ts.quantize, in ONNX Runtime"] = in_onnxruntime(ours, options.threads)
    return found | {"ts.quantize": in_tilescout(ours, sample, options)}


def quantise(name, options):
    """Both see the same samples, and are judged on others."""
    source, samples, unseen = MODELS[name](options.folder, options.samples)
    np.savez(options.folder / f"{name}.npz", **unseen[0])
    for number, settings in enumerate(PEERS[name].values()):
        if not (path := options.folder / f"{name}.peer{number}.onnx").exists():
            quantize_static(source, samples, path.with_suffix(".draft.onnx"), *settings)
            path.with_suffix(".draft.onnx").rename(path)
    started, path = time.perf_counter(), options.folder / f"{name}.tilescout.onnx"
    result = ts.quantize(source, samples, path, min_sqnr=options.min_sqnr, threads=options.threads, logs=options.logs)
    print(f"{result}\n\nts.quantize took {time.perf_counter() - started:.0f} s.\n", flush=True)
    expected, sqnr = np.array(list(map(in_onnxruntime(source, options.threads), unseen)), float), {}
    for label, run in runners(name, unseen[0], options, exact=True).items():
        error = np.array(list(map(run, unseen))) - expected
        sqnr[label] = 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(error))
        print(f"{name}, {label}: {sqnr[label]:.1f} dB", flush=True)
    (options.folder / f"{name}.json").write_text(json.dumps(sqnr))


def compare(name, options):
    sample = dict(np.load(options.folder / f"{name}.npz"))
    sqnr = json.loads((options.folder / f"{name}.json").read_text())
    calls = {label: functools.partial(run, sample) for label, run in runners(name, sample, options).items()}
    # Each starts its threads on its first call. Once this thread is held to one CPU, they would inherit that.
    for call in calls.values():
        call()
    with timing.threads_apart():
        *_, times = itertools.islice(timing.take_turns(calls, TURN_SECONDS, pause=True), ROUNDS)
    print(f"\n| {name} | SQNR | time | tilescout's speed against it |\n|---|--:|--:|--:|")
    for label, own in times.items():
        took = f"{units.duration(statistics.median(own))} ±{timing.spread(own) / 2:.0%}"
        print(f"| {label} | {sqnr[label]:.1f} dB | {took} | {timing.paired_ratio(own, times['ts.quantize']):.2f}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--only", choices=("quantise", "time"))
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--min-sqnr", type=float, default=20)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--logs", help="take kernels from this folder")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    print(f"ONNX Runtime {onnxruntime.__version__}, {options.threads} threads\n")
    for name in options.models:
        if options.only != "time":
            quantise(name, options)
        if options.only != "quantise":
            compare(name, options)


if __name__ == "__main__":
    main()
