"""Tune a list of workloads on this machine's GPU, and print Markdown tables of them against the libraries.

python benchmarks/gpu.py benchmarks/workloads/cuda.txt --seconds 60     from an empty log, without the shipped records
python benchmarks/gpu.py benchmarks/workloads/cuda.txt --seconds 0      the shipped schedules, with no tuning
python benchmarks/gpu.py --draw 30 --seed 7 --seconds 0 --sustain 0.4   matmuls of random shapes, also under load
"""

import argparse
import json
import math
import multiprocessing
import random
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


def draw(count: int, seed: int) -> list[str]:
    """Matmuls of halves whose sizes are log-uniform. Most n and k are aligned, as a model's are, and some are not."""
    generator, works = random.Random(seed), []

    def size(least: int, most: int, multiple: int = 1) -> int:
        return round(math.exp(generator.uniform(math.log(least), math.log(most))) / multiple) * multiple

    for _ in range(count):
        multiple, weights = generator.choice((1, 8, 8, 64, 64, 64, 128, 128, 256, 256)), generator.random() < 0.5
        m, n, k = size(1, 8192), size(256, 16384, multiple), size(256, 16384, multiple)
        dtype = generator.choice(("float16", "bfloat16"))
        works.append(str(ts.matmul(m=m, n=n, k=k, dtype=dtype, trans_b=weights, const_b=weights)))
    return works


def measure(work: str, logs: str, options: argparse.Namespace) -> dict[str, Any]:
    if options.seconds:
        hide_shipped_records()
    result, parsed = (
        ts.bench(work, "cuda", logs=logs, peers=options.peers, rounds=options.rounds).to_json(),
        ts.workload(work),
    )
    # It needs PyTorch.
    import gpu_load

    result["limit"], result["limit_share"] = gpu_load.limit_share(parsed, result["timings"]["tilescout"]["seconds"])
    if options.sustain:
        kernel = ts.build(work, "cuda", logs=logs)
        peers = [name for name in next(iter(COLUMNS[parsed.op].values())) if name in result["timings"]]
        result["sustained"] = gpu_load.sustained(parsed, kernel, peers, options.sustain)
    return result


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
    """A cell is text, or a ratio, or None where a library has no kernel."""
    columns = {name: peers for name, peers in COLUMNS[op].items() if any({*peers} & {*x["timings"]} for x in results)}
    headings = [
        op,
        "family",
        "time",
        "TFLOP/s",
        "of the limit",
        *(each for name in columns for each in (name, "ratio")),
    ]
    headings += ["sustained", "ratio"] * ("sustained" in results[0])
    rows = [cells(result, list(columns.values())) for result in results]
    ratios = [[each for each in column if isinstance(each, float)] for column in zip(*rows, strict=True)]
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        rows.append([name, *(f"**{summary(each):.2f}x**" if each else "" for each in ratios[1:])])
    print(f"\n| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    for row in rows:
        print("|", " | ".join(f"{x:.2f}x" if isinstance(x, float) else "-" if x is None else x for x in row), "|")


def cells(result: dict[str, Any], columns: list[tuple[str, ...]]) -> list[Any]:
    timings, ours = result["timings"], result["timings"]["tilescout"]
    row = [f"`{result['workload'].partition(':')[2]}`", result["family"], spell(ours), f"{ours['gflops'] / 1e3:.0f}"]
    row.append(f"{result['limit_share']:.0%} {result['limit']}")
    for peers in columns:
        theirs = min((timings[peer] for peer in peers if peer in timings), key=lambda t: t["ratio"], default=None)
        row += [spell(theirs), theirs["ratio"]] if theirs else [None, None]
    if times := dict(result.get("sustained", {})):
        own = times.pop("tilescout")
        row += [units.duration(own), min(times.values()) / own if times else None]
    return row


def spell(timing: dict[str, float]) -> str:
    return f"{units.duration(timing['seconds'])} ±{timing['spread'] / 2:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--draw", type=int, default=0, help="add this many matmuls of random shapes")
    parser.add_argument("--seed", type=int, default=0, help="for --draw")
    parser.add_argument("--sustain", type=float, default=0, help="also run each contender for this many seconds on end")
    parser.add_argument("--peers", nargs="+", help="the libraries to time; by default, all")
    parser.add_argument("--rounds", type=int, default=9, help="times that each contender is timed from a cold cache")
    parser.add_argument("--seconds", type=float, default=60, help="tuning time for each workload")
    parser.add_argument("--jobs", type=int, default=1, help="workloads at a time; they take turns on the GPU")
    parser.add_argument("--logs", help="keep the records in this folder")
    parser.add_argument("--save", type=Path, help="append each row to this file, as JSON")
    options = parser.parse_args()
    if not (options.workloads or options.draw):
        parser.error("give workloads, or --draw.")
    if options.seconds:
        hide_shipped_records()
    print(ts.target("cuda").describe(), flush=True)
    works, results = list(map(str, read_workloads(options.workloads) if options.workloads else ())), []
    works += draw(options.draw, options.seed)
    with tempfile.TemporaryDirectory() as empty:
        logs = options.logs or empty
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(tune, seconds=options.seconds, logs=logs), works if options.seconds else ()))
            for result in pool.map(partial(measure, logs=logs, options=options), works):
                results.append(result)
                if options.save:
                    with options.save.open("a") as file:
                        print(json.dumps(result), file=file)
    for op in COLUMNS:
        if rows := [each for each in results if each["workload"].startswith(f"{op}:")]:
            print_table(op, rows)


if __name__ == "__main__":
    main()
