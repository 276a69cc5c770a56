"""Tune a list of workloads on this machine's GPU, and print Markdown tables of them against the libraries.

python benchmarks/gpu.py benchmarks/workloads/cuda.txt --seconds 60     from an empty log, without the shipped records
python benchmarks/gpu.py benchmarks/workloads/cuda.txt --seconds 0      the shipped schedules, with no tuning
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from empty_log import hide_shipped_records

import tilescout as ts
from tilescout.report import units
from tilescout.search.job_files import read_workloads

# Each operator's columns. A column is the fastest of its peers.
COLUMNS = {
    "matmul": {"cuBLAS": ("cublas", "cublas_fused"), "Triton": ("triton",)},
    "conv2d": {"cuDNN": ("cudnn", "cudnn_fused")},
    "attention": {"FlashAttention-2": ("flash_attention", "efficient_attention"), "cuDNN": ("cudnn",)},
    **{op: {"PyTorch": ("aten",)} for op in ("rms_norm", "layer_norm", "softmax")},
}


def tune(work: str, seconds: float, logs: str) -> None:
    hide_shipped_records()
    try:
        result = ts.tune(work, "cuda", seconds=seconds, logs=logs)
    except ts.TuningError as error:
        print(error, file=sys.stderr, flush=True)
        return
    ran = sum(record.ok for record in result.records)
    best = f"{units.duration(result.best.seconds)} {result.best.candidate}"
    print(f"{work}: {ran} of {len(result.records)} ran; {best}", file=sys.stderr, flush=True)


def print_table(op: str, results: list[dict[str, Any]]) -> None:
    columns = COLUMNS[op]
    print(f"\n| {op} | family | time | TFLOP/s | " + " | ".join(f"{name} | ratio" for name in columns) + " |")
    print("|---" * (4 + 2 * len(columns)) + "|")
    ratios: dict[str, list[float]] = {name: [] for name in columns}
    for result in results:
        timings, ours = result["timings"], result["timings"]["tilescout"]
        cells = [
            f"`{result['workload'].partition(':')[2]}`",
            result["family"],
            spell(ours),
            f"{ours['gflops'] / 1e3:.0f}",
        ]
        for name, peers in columns.items():
            theirs = min((timings[peer] for peer in peers if peer in timings), key=lambda t: t["ratio"], default=None)
            ratios[name] += [theirs["ratio"]] if theirs else []
            cells += [spell(theirs), f"{theirs['ratio']:.2f}x"] if theirs else ["-", "-"]
        print(f"| {' | '.join(cells)} |")
    means = (f"**{statistics.geometric_mean(each):.2f}x**" if each else "-" for each in ratios.values())
    print("| geometric mean | | | | " + " | ".join(f"| {mean}" for mean in means) + " |")


def spell(timing: dict[str, float]) -> str:
    return f"{units.duration(timing['seconds'])} ±{timing['spread'] / 2:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--seconds", type=float, default=60, help="tuning time for each workload")
    parser.add_argument("--jobs", type=int, default=1, help="workloads tuned at a time; they take turns on the GPU")
    parser.add_argument("--logs", help="keep the records in this folder")
    parser.add_argument("--save", type=Path, help="append each row to this file, as JSON")
    options = parser.parse_args()
    if options.seconds:
        hide_shipped_records()
    print(ts.target("cuda").describe(), flush=True)
    works, results = [str(work) for work in read_workloads(options.workloads)], []
    with tempfile.TemporaryDirectory() as empty:
        logs = options.logs or empty
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(tune, seconds=options.seconds, logs=logs), works if options.seconds else ()))
        for work in works:
            results.append(ts.bench(work, "cuda", logs=logs).to_json())
            if options.save:
                with options.save.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    for op in COLUMNS:
        if rows := [each for each in results if each["workload"].startswith(f"{op}:")]:
            print_table(op, rows)


if __name__ == "__main__":
    main()
