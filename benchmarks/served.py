"""Time models as they are served, and print Markdown tables.

    python benchmarks/served.py range                    MiniLM, one file for batch 1..8 and length 1..512
    python benchmarks/served.py decode smollm2.onnx      a token, against reading the weights and the cache once

examples/export_decoder.py writes the decoder. With --file, an export is kept, and used again by the next run.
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
DECODER = {
    "batch_size": 1,
    "sequence_length": "1..256",
    "past_sequence_length": "0..2047",
    "total_sequence_length": "1..2048",
}
CONTEXTS = (16, 256, 1024)
TOKENS_IN_A_ROUND = 8


def exported(path, shapes, options, folder, *more):
    file = options.file or folder / "model.tsk"
    if not file.exists():
        flags = [*(f"--shape={name}={size}" for name, size in shapes.items()), "--threads", options.threads, *more]
        _, seconds = command(empty_log.__file__, "export", path, *flags, "--logs", options.logs or folder, "-o", file)
        print(f"Compiled and checked in {units.duration(seconds)}.")
    share = file.stat().st_size / Path(path).stat().st_size
    print(f"The file has {units.size(file.stat().st_size)}, {share:.3f}x the model's.\n")
    return load(file)


def time_range(options, folder):
    path = options.model or model_zoo.fetch("minilm", folder)[0]
    model, settings = exported(path, RANGE, options, folder), onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session, ratios = onnxruntime.InferenceSession(path, settings), []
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
    sizes = {each.name: 4 * np.prod(each.dims) for each in graph.initializer}
    sizes |= {node.output[0]: sizes.get(node.input[0], 0) for node in graph.node if node.op_type == "Transpose"}
    weights = sum(sizes.get(node.input[1], 0) for node in graph.node if node.op_type in ("MatMul", "Gemm"))
    caches = (each.type.tensor_type.shape.dim for each in graph.input if each.name.startswith("past"))
    return int(weights), sum(4 * dims[1].dim_value * dims[3].dim_value for dims in caches)


def time_decode(options, folder):
    weights, per_token = bytes_read(options.model)
    model = exported(options.model, DECODER, options, folder, "--state", "auto")
    probe, seen = limits.bandwidth_probe(ts.target("cpu", options.threads), weights), 0

    def step(count):
        nonlocal seen
        ids, positions = np.full((1, count), 42), np.arange(seen, seen := seen + count)[None]
        model(input_ids=ids, position_ids=positions, attention_mask=np.ones((1, seen), np.int64))

    def seconds(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    print("| context | prefill, tokens/s | a token | bandwidth, GB/s | reading once | ratio |\n" + "|--:" * 6 + "|")
    for context in CONTEXTS[: options.cases]:
        model.reset()
        seen, tokens, bandwidths, ratios = 0, [], [], []
        prefill = sum(seconds(lambda: step(min(256, context - seen))) for _ in range(0, context, 256))  # noqa: B023
        for _ in range(options.rounds):
            tokens.append(statistics.median(seconds(lambda: step(1)) for _ in range(TOKENS_IN_A_ROUND)))
            bandwidths.append(probe.amount / statistics.median(seconds(probe.call) for _ in range(TOKENS_IN_A_ROUND)))
            ratios.append(tokens[-1] * bandwidths[-1] / (weights + per_token * seen))
        token, bandwidth, ratio = map(statistics.median, (tokens, bandwidths, ratios))
        cells = units.duration(token), f"{bandwidth / 1e9:.1f}", units.duration(token / ratio), f"{ratio:.2f}x"
        print(f"| {context} | {context / prefill:.0f} | {' | '.join(cells)} |", flush=True)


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
