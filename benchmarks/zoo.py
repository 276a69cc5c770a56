"""Time published architectures, untuned, against the faster of ONNX Runtime and OpenVINO, with their slowest layers.

python benchmarks/zoo.py FOLDER

The folder keeps the exported models, which takes torch, transformers and onnxscript, and the compiled ones. Those are
compiled again when tilescout's source has changed. The exit status is 1 if a model is refused or wrong.
"""

import argparse
import functools
import hashlib
import importlib.util
import itertools
import statistics
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from tilescout.deploy import load
from tilescout.exploration.models.clocks import layer_timer
from tilescout.measure import timing
from tilescout.peers import openvino_cpu
from tilescout.report import units

NAMES = (
    *("bert-small", "distilbert", "t5-small", "distilgpt2", "smollm2-135m", "whisper-tiny", "wav2vec2-base"),
    *("vit-tiny", "swin-tiny", "convnext-tiny", "mobilenet-v2", "resnet18", "detr-resnet50", "yolos-tiny"),
    *("bert-small.optimised", "vit-tiny.float16", "resnet18.qdq", "mobilenet-v2.qdq"),
)
# The least agreement with ONNX Runtime, in decibels, as in `tilescout check`.
LEAST_SQNR = {"": 70, "optimised": 70, "float16": 35, "qdq": 10}
TURN_SECONDS, LAYER_PASSES = 0.1, 3
HERE = Path(__file__).parent
HEADINGS = ("model", "ONNX Runtime", "OpenVINO", "tilescout", "against the faster", "agreement")


@functools.cache
def source_digest():
    folders = (HERE.parent / each for each in ("tilescout", "schedules", "intrinsics"))
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def compiled(name, options):
    """The path of its checked file, or None if it is refused."""
    source = options.folder / f"{name}.onnx"
    key = hashlib.sha256(f"{source_digest()} {source.stat().st_mtime} {options.threads}".encode()).hexdigest()[:12]
    if not (path := options.folder / f"{name}@{key}.tsk").exists():
        for stale in options.folder.glob(f"{name}@*.tsk"):
            stale.unlink()
        settings = ["--threads", str(options.threads), "--logs", options.folder / "no logs", "-o", path]
        command = [sys.executable, HERE / "empty_log.py", "export", source, *settings]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            return None
    return path


def sqnr(actual, expected):
    noise = np.sum((actual.astype(float) - expected) ** 2)
    return 10 * np.log10(np.sum(expected.astype(float) ** 2) / max(noise, 1e-300))


def contenders(source, model, inputs, threads):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    calls = {"ONNX Runtime": functools.partial(onnxruntime.InferenceSession(source, settings).run, None, inputs)}
    if importlib.util.find_spec("openvino"):
        try:
            calls["OpenVINO"] = openvino_cpu.infer_request(source, inputs, threads).infer
        except RuntimeError as error:
            print(f"OpenVINO refuses {source.name}: {str(error)[-300:]}", file=sys.stderr)
    return calls | {"tilescout": functools.partial(model, **inputs)}


def slowest_layers(model, inputs, count):
    timed_pass, seconds, runs = layer_timer(model, inputs), Counter(), Counter()
    passes = [timed_pass() for _ in range(LAYER_PASSES)]
    for layer, *times in zip(model.layers, *passes, strict=True):
        label = f"{layer['workload'] or layer['op']}  [{layer['schedule']}]"
        seconds[label] += statistics.median(times)
        runs[label] += 1
    return [
        f"{taken / seconds.total():6.1%} {runs[label]:3} x {units.duration(taken / runs[label]):>8}  {label}"
        for label, taken in seconds.most_common(count)
    ]


def measure(name, path, options):
    """Print its row. Gives its speed against the faster peer, whether it is right, and its slowest layers."""
    architecture, _, form = name.partition(".")
    inputs, model = dict(np.load(options.folder / f"{architecture}.inputs.npz")), load(path)
    calls = contenders(options.folder / f"{name}.onnx", model, inputs, options.threads)
    # Each starts its threads on its first call. Once this thread is held to one CPU, they would inherit that.
    results = {kind: call() for kind, call in calls.items()}
    agreement = np.min(list(map(sqnr, results["tilescout"].values(), results["ONNX Runtime"])))
    with timing.threads_apart():
        *_, samples = itertools.islice(timing.take_turns(calls, TURN_SECONDS, pause=True), options.rounds)
        layers = slowest_layers(model, inputs, options.layers)
    own, right = samples["tilescout"], agreement >= LEAST_SQNR[form]
    ratio = min(timing.paired_ratio(each, own) for each in samples.values() if each is not own)
    times = (
        f"{units.duration(statistics.median(each))} ±{timing.spread(each) / 2:.0%}" if each else "-"
        for each in map(samples.get, HEADINGS[1:4])
    )
    verdict = f"{agreement:.0f} dB" + ", WRONG" * (not right)
    print(f"| {' | '.join((name, *times, f'**{ratio:.2f}x**', verdict))} |", flush=True)
    return ratio, right, layers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=NAMES, help="any of architectures.py, perhaps with a form")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="0 only exports, compiles and checks")
    parser.add_argument("--layers", type=int, default=6, help="how many of each model's slowest to list")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    # In a process of its own, so that PyTorch's threads are gone before anything is timed.
    export = [sys.executable, HERE / "zoo_export.py", options.folder, *options.models]
    subprocess.run(export, stdout=sys.stderr, check=True)
    with ThreadPoolExecutor(options.threads) as pool:
        paths = dict(zip(options.models, pool.map(lambda name: compiled(name, options), options.models), strict=True))
    failed = [name for name, path in paths.items() if path is None]
    if options.rounds and len(failed) < len(paths):
        print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
        results = {name: measure(name, path, options) for name, path in paths.items() if path}
        ratios = [ratio for ratio, _, _ in results.values()]
        print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}x, and the least {min(ratios):.2f}x.")
        for name, (_, right, layers) in results.items():
            print("", name, *layers, sep="\n")
            failed += [] if right else [name]
    sys.exit(f"Refused or wrong: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    sys.modules["torch"] = None  # TVM's runtime would import it
    main()
