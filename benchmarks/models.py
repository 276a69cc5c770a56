"""Compile and tune whole models, and print a Markdown table of them against ONNX Runtime, and OpenVINO if installed.

python benchmarks/models.py --threads 2 --seconds 120
"""

import argparse
import functools
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import empty_log
import model_zoo
import numpy as np
import onnxruntime

from tilescout.deploy import load
from tilescout.measure import timing
from tilescout.peers import openvino_cpu
from tilescout.report import units

ROUNDS, TURN_SECONDS = 15, 0.25
OPENVINO = importlib.util.find_spec("openvino") is not None
# Loads a model in a new process, runs it, and prints the load's time and the process's memory.
PROBE = """
import json, sys, time
import numpy as np, psutil
path, inputs, threads = sys.argv[1], dict(np.load(sys.argv[2])), int(sys.argv[3])
if path.endswith(".tsk"):
    sys.modules["torch"] = None  # as on a machine without it
    from tilescout.deploy import load
    def open_model():
        model = load(path, threads)
        return lambda: model(**inputs)
else:
    import onnxruntime
    def open_model():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, inputs)
start = time.perf_counter()
run = open_model()
seconds = time.perf_counter() - start
for _ in range(3):
    run()
resident = psutil.Process().memory_info().rss
peak = next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"load": seconds, "resident": resident, "peak": peak}))
"""
HEADINGS = (
    *("model", "ONNX Runtime", "untuned", "tuned", "largest error"),
    *("OpenVINO", "against it", "its largest error", "compile"),
    *("load", "its load", "memory (peak)", "its memory (peak)"),
)


def command(*arguments):
    """Run Python, and give its output and its time."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - start


def measure(name, folder, options):
    path, inputs = model_zoo.fetch(name, folder)
    np.savez(folder / "inputs.npz", **inputs)
    shapes = [f"--shape={key}={'x'.join(map(str, value.shape))}" for key, value in inputs.items()]

    def tilescout(subcommand, logs, *more):
        return command(
            empty_log.__file__, subcommand, path, *shapes, "--threads", options.threads, "--logs", logs, *more
        )

    files = {"untuned": folder / "untuned.tsk"}
    _, compile_seconds = tilescout("export", folder / "empty", "-o", files["untuned"])
    if options.seconds or options.logs:
        files["tuned"], logs = folder / "tuned.tsk", options.logs or folder / "logs"
        if options.seconds:
            tilescout("tune", logs, "--seconds", options.seconds)
        tilescout("export", logs, "-o", files["tuned"])

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    calls = {"theirs": functools.partial(onnxruntime.InferenceSession(path, settings).run, None, inputs)}
    calls |= {kind: functools.partial(load(file), **inputs) for kind, file in files.items()}
    expected = calls["theirs"]()[0]
    if OPENVINO:
        calls["openvino"] = openvino_cpu.infer_request(path, inputs, options.threads).infer

    def error(*kinds):
        largest = max(np.abs(next(iter(calls[kind]().values())) - expected).max() for kind in kinds)
        return f"{largest / np.abs(expected).max():.0e}"

    # Each starts its threads on its first call. Once this thread is held to one CPU, they would inherit that.
    for call in calls.values():
        call()
    with timing.threads_apart():
        *_, samples = itertools.islice(timing.take_turns(calls, TURN_SECONDS, pause=True), ROUNDS)

    def speed(kind):
        if kind not in samples:
            return "-"
        own = f"{units.duration(statistics.median(samples[kind]))} ±{timing.spread(samples[kind]) / 2:.0%}"
        return f"{ratio('theirs', kind)}, {own}" if kind in files else own

    def ratio(peer, kind):
        return f"**{timing.paired_ratio(samples[peer], samples[kind]):.2f}x**"

    probes = [
        json.loads(command("-c", PROBE, file, folder / "inputs.npz", options.threads)[0])
        for file in (files.get("tuned", files["untuned"]), path)
    ]
    return [
        name,
        *map(speed, ("theirs", "untuned", "tuned")),
        error(*files),
        speed("openvino"),
        ", ".join(f"{ratio('openvino', kind)} {kind}" for kind in files) if OPENVINO else "-",
        error("openvino") if OPENVINO else "-",
        units.duration(compile_seconds),
        *(units.duration(probe["load"]) for probe in probes),
        *(f"{units.size(probe['resident'])} ({units.size(probe['peak'])})" for probe in probes),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=model_zoo.NAMES, help=", ".join(model_zoo.NAMES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=120, help="tuning time for each model; 0 for none")
    parser.add_argument("--logs", help="keep the records in this folder")
    options = parser.parse_args()
    if unknown := set(options.models) - set(model_zoo.NAMES):
        parser.error(f"unknown models: {', '.join(unknown)}")
    versions = f"ONNX Runtime {onnxruntime.__version__}"
    versions += f", OpenVINO {openvino_cpu.library().__version__}" if OPENVINO else ""
    print(f"{versions}, {options.threads} threads, {options.seconds:g} s of tuning\n")
    print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(name, Path(folder), options))} |", flush=True)


if __name__ == "__main__":
    main()
