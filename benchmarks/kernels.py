"""Tune a list of workloads from nothing, and print a Markdown table of them against the installed libraries.

python benchmarks/kernels.py benchmarks/workloads/cpu_matmul.txt --threads 2 --seconds 20
"""

import argparse
import statistics
import tempfile

from empty_log import hide_shipped_records

import tilescout as ts
from tilescout.report import units
from tilescout.search.job_files import read_workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=20, help="tuning time for each workload")
    parser.add_argument("--logs", help="keep the records in this folder")
    options = parser.parse_args()
    hide_shipped_records()
    target = ts.target("cpu", options.threads)
    print(f"{target.describe()}\n")
    print("| workload | family | time | GFLOP/s | share of limit | fastest library | its time | tuned | untuned |")
    print("|---|---|---|---|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {"tuned": [], "untuned": []}
    for work in read_workloads(options.workloads):
        with tempfile.TemporaryDirectory() as empty:
            untuned = ts.bench(work, target, logs=empty, rounds=5)
            ts.tune(work, target, seconds=options.seconds, logs=options.logs or empty)
            tuned = ts.bench(work, target, logs=options.logs or empty, rounds=11, limits=True)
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
    means = " | ".join(f"**{statistics.geometric_mean(values):.2f}x**" for values in ratios.values())
    print(f"| geometric mean | | | | | | | {means} |")


if __name__ == "__main__":
    main()
