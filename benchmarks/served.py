"""Time models as they are served, and print Markdown tables.

    python benchmarks/served.py range                    MiniLM, one file for batch 1..8 and length 1..512
    python benchmarks/served.py decode smollm2.onnx      a token, against ONNX Runtime and against reading memory once

examples/export_decoder.py writes the decoder, in float32 or with 4-bit weights.
With --file, an export is kept, and used again by the next run.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import empty_log
import model_zoo
import numpy as np
import onnx
import onnxruntime
from models import OPENVINO, command

import tilescout as ts
from tilescout.backends.cpu import limits
from tilescout.deploy import load
from tilescout.measure import timing
from tilescout.peers import openvino_cpu
from tilescout.report import units

RANGE = {"batch_size": "1..8", "sequence_length": "1..512"}
SIZES = ((1, 7), (1, 31), (1, 128), (2, 61), (3, 199), (8, 17), (8, 128), (1, 509), (4, 512))
LONGEST_STEP = 256
DECODER = {
    "batch_size": 1,
    "sequence_length": f"1..{LONGEST_STEP}",
    "past_sequence_length": "0..2047",
    "total_sequence_length": "1..2048",
}
CONTEXTS = (16, 256, 1024)
TOKENS_IN_A_ROUND = 8


def exported(path, shapes, options, folder, *more):
    file = options.file or folder / "model.tsk"
    if not file.exists():
        flags = [*(f"--shape={name}={size}" for name, size in shapes.items()), "--threads", options.threads, *more]
        _, took = command(empty_log.__file__, "export", path, *flags, "--logs", options.logs or folder, "-o", file)
        print(f"Compiled and checked in {units.duration(took)}.")
    share = file.stat().st_size / Path(path).stat().st_size
    print(f"The file has {units.size(file.stat().st_size)}, {share:.3f}x the model's.\n")
    return load(file)


def in_onnxruntime(path, threads):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, settings)


def time_range(options, folder):
    path = options.model or model_zoo.fetch("minilm", folder)[0]
    model, session, ratios = exported(path, RANGE, options, folder), in_onnxruntime(path, options.threads), []
    peers = {"ONNX Runtime": lambda inputs: session.run(None, inputs)}
    if OPENVINO:
        # No shape is given, so it too reads them at each call.
        peers["OpenVINO"] = openvino_cpu.infer_request(path, {}, options.threads).infer
    print(f"| batch | length | tilescout | {' | '.join(peers)} | against the faster | largest error |")
    print("|--:" * (5 + len(peers)) + "|")
    for shape in SIZES[: options.cases]:
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        calls = {"own": functools.partial(model, **inputs)} | {x: functools.partial(peers[x], inputs) for x in peers}
        # Each starts its threads on its first call. Once this thread is held to one CPU, they would inherit that.
        ours, theirs, *_ = [call() for call in calls.values()]
        error = np.abs(ours["last_hidden_state"] - theirs[0]).max() / np.abs(theirs[0]).max()
        with timing.threads_apart():
            *_, samples = itertools.islice(timing.take_turns(calls, 0.1, pause=True), options.rounds)
        ratios.append(min(timing.paired_ratio(samples[peer], samples["own"]) for peer in peers))
        times = " | ".join(units.duration(statistics.median(samples[name])) for name in calls)
        print(f"| {shape[0]} | {shape[1]} | {times} | {ratios[-1]:.2f}x | {error:.0e} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x. Lowest: {min(ratios):.2f}x.")


def bytes_read(path):
    """Of the weights that a token is multiplied by, and of the cache for each token before it."""
    graph = onnx.load(path, load_external_data=False).graph
    sizes = {
        x.name: onnx.helper.tensor_dtype_to_np_dtype(x.data_type).itemsize * np.prod(x.dims) for x in graph.initializer
    }
    sizes |= {node.output[0]: sizes.get(node.input[0], 0) for node in graph.node if node.op_type == "Transpose"}
    products = (node for node in graph.node if node.op_type in ("MatMul", "Gemm", "MatMulNBits"))
    weights = sum(sizes.get(name, 0) for node in products for name in node.input[1:])
    caches = (each.type.tensor_type.shape.dim for each in graph.input if each.name.startswith("past"))
    return int(weights), sum(4 * dims[1].dim_value * dims[3].dim_value for dims in caches)


class FedBack:
    """ONNX Runtime's session as a model with state. The cache goes round as its own tensors, with no copy."""

    def __init__(self, session):
        self._session = session
        self.reset()

    def reset(self):
        shapes = {each.name: each.shape for each in self._session.get_inputs() if each.name.startswith("past")}
        self._cache = self._wrapped({name: np.zeros((1, x[1], 0, x[3]), np.float32) for name, x in shapes.items()})

    def __call__(self, **inputs):
        logits, *cache = self._session.run_with_ort_values(None, self._wrapped(inputs) | self._cache)
        self._cache = dict(zip(self._cache, cache, strict=True))
        return {"logits": logits.numpy()}

    @staticmethod
    def _wrapped(arrays):
        return {name: onnxruntime.OrtValue.ortvalue_from_numpy(each) for name, each in arrays.items()}


class Decoding:
    def __init__(self, model):
        model.reset()
        self._model, self.seen = model, 0

    def step(self, count=1):
        positions, self.seen = np.arange(self.seen, self.seen + count)[None], self.seen + count
        mask = np.ones((1, self.seen), np.int64)
        return self._model(input_ids=100 + positions * 7 % 1000, position_ids=positions, attention_mask=mask)["logits"]

    def prefill(self, context):
        while self.seen < context:
            self.step(min(LONGEST_STEP, context - self.seen))


def seconds(call, times=1):
    """The median, once no other pool's threads are spinning."""
    timing.wait_until_idle()
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def time_decode(options, folder):
    weights, per_token = bytes_read(options.model)
    own = exported(options.model, DECODER, options, folder, "--state", "auto")
    models = {"own": own, "peer": FedBack(in_onnxruntime(options.model, options.threads))}
    probe = limits.bandwidth_probe(ts.target("cpu", options.threads), weights)
    # Each starts its threads on its first call, which must come before this thread is held to one CPU.
    ours, theirs = (Decoding(model).step(LONGEST_STEP) for model in models.values())
    probe.call()
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"A token reads {units.size(weights)} of weights. The logits differ from ONNX Runtime's by {error:.0e}.\n")
    print("| context | prefill, tokens/s | the peer's | a token | the peer's | speed-up | GB/s | over reading once |")
    print("|--:" * 8 + "|")
    for context in CONTEXTS[: options.cases]:
        runs = {name: Decoding(model) for name, model in models.items()}
        calls = {name: run.step for name, run in runs.items()} | {"probe": probe.call}
        samples, floors = {name: [] for name in calls}, []
        with timing.threads_apart():
            rates = [context / seconds(functools.partial(run.prefill, context)) for run in runs.values()]
            for _ in range(options.rounds):
                for name, call in calls.items():
                    samples[name].append(seconds(call, TOKENS_IN_A_ROUND))
                floors.append(samples["probe"][-1] * (weights + per_token * runs["own"].seen) / probe.amount)
        cells = [context, *map(round, rates), *(units.duration(statistics.median(samples[name])) for name in runs)]
        cells.append(f"{timing.paired_ratio(samples['peer'], samples['own']):.2f}x")
        cells.append(f"{probe.amount / statistics.median(samples['probe']) / 1e9:.1f}")
        cells.append(f"{timing.paired_ratio(samples['own'], floors):.2f}x")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("range", "decode"))
    parser.add_argument("model", nargs="?", metavar="MODEL.onnx", help="for `range`, by default it is downloaded")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--logs", help="take tuned kernels from this folder")
    parser.add_argument("--file", type=Path, metavar="MODEL.tsk")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", type=int, help="only the first so many rows")
    options = parser.parse_args()
    if options.what == "decode" and not options.model:
        parser.error("decode needs a model")
    with tempfile.TemporaryDirectory() as folder:
        {"range": time_range, "decode": time_decode}[options.what](options, Path(folder))


if __name__ == "__main__":
    main()
