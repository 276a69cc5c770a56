"""Tune a list of workloads from nothing, and print a Markdown table of them against the installed libraries.

python benchmarks/kernels.py benchmarks/workloads/cpu_matmul.txt --threads 2 --seconds 20
python benchmarks/kernels.py benchmarks/workloads/cpu_matmul.txt --with dtype=bfloat16 --seconds 0
python benchmarks/kernels.py benchmarks/workloads/cpu_matmul.txt --avx2
"""

import argparse
import os
import statistics
import sys
import tempfile

from empty_log import hide_shipped_records

import tilescout as ts
from tilescout.report import units
from tilescout.search.job_files import read_workloads

# The libraries read these as they load. ONNX Runtime has no such setting, and so is left out.
HELD_TO_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=20, help="tuning time for each workload; 0 for none")
    parser.add_argument("--logs", help="keep the records in this folder")
    parser.add_argument("--with", dest="fields", action="append", default=[], help="FIELD=VALUE for every workload")
    parser.add_argument("--peers", nargs="+", help="by default, all that are installed")
    parser.add_argument("--avx2", action="store_true", help="hold the kernels and the libraries to AVX2")
    options = parser.parse_args()
    if options.avx2 and not HELD_TO_AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | HELD_TO_AVX2)
    peers = options.peers or (["numpy", "torch", "openvino"] if options.avx2 else None)
    hide_shipped_records()
    target = ts.target("cpu:avx2" if options.avx2 else "cpu", options.threads)
    print(f"{target.describe()}\n")
    print("| workload | family | time | GFLOP/s | share of limit | fastest library | its time | tuned | untuned |")
    print("|---|---|---|---|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {"tuned": [], "untuned": []}
    for listed in read_workloads(options.workloads):
        work = listed.replace(**dict(each.split("=") for each in options.fields))
        with tempfile.TemporaryDirectory() as empty:
            tuned = untuned = ts.bench(work, target, logs=empty, peers=peers, rounds=5, limits=not options.seconds)
            if options.seconds:
                ts.tune(work, target, seconds=options.seconds, logs=options.logs or empty)
                tuned = ts.bench(work, target, logs=options.logs or empty, peers=peers, rounds=11, limits=True)
        if tuned.fastest_peer is None:
            print(f"| `{work}` | no library runs it |", flush=True)
            continue
        ours, theirs = tuned.timings["tilescout"], tuned.timings[tuned.fastest_peer]
        ratios["tuned"].append(tuned.ratio)
        ratios["untuned"].append(untuned.ratio)
        cells = [
            f"`{work}`",
            tuned.family,
            f"{units.duration(ours.seconds)} ±{ours.spread / 2:.0%}",
            f"{ours.gflops:.0f}",
            f"{tuned.limit_share:.0%} of {tuned.limit}" if tuned.limit else "-",
            tuned.fastest_peer,
            f"{units.duration(theirs.seconds)} ±{theirs.spread / 2:.0%}",
            f"{tuned.ratio:.2f}x",
            f"{untuned.ratio:.2f}x",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    means = " | ".join(f"**{statistics.geometric_mean(values):.2f}x**" for values in ratios.values() if values)
    print(f"| geometric mean | | | | | | | {means} |")


if __name__ == "__main__":
    main()
