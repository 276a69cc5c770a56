"""Time one kernel for a range of sizes against kernels that are tuned for each size, and print a Markdown table.

python benchmarks/ranged.py "matmul:m=1..512,n=1536,k=384,const_b=1" --trials 16
python benchmarks/ranged.py benchmarks/workloads/cuda_ranged.txt --target cuda --trials 0
"""

import argparse
import math
import random
import statistics
import tempfile
from collections.abc import Iterator

from empty_log import hide_shipped_records

import tilescout as ts
from tilescout.backends import Target, backend_of
from tilescout.deploy import Kernel
from tilescout.exploration.bench import time_in_turns
from tilescout.measure import timing
from tilescout.ops import Workload
from tilescout.report import units
from tilescout.search.job_files import read_workloads


def drawn_sizes(work: Workload, count: int, seed: int) -> Iterator[dict[str, int]]:
    """Spread evenly over the logarithm of each range. Every other draw is moved up to a prime."""
    generator, columns = random.Random(seed), {}
    for symbol in work.symbols:
        sizes = []
        for number in range(count):
            size = round(symbol.lowest * (symbol.highest / symbol.lowest) ** ((number + generator.random()) / count))
            while number % 2 and size < symbol.highest and any(size % by == 0 for by in range(2, math.isqrt(size) + 1)):
                size += 1
            sizes.append(size)
        columns[symbol.name] = generator.sample(sizes, count) if len(work.symbols) > 1 else sizes
    return (dict(zip(columns, row, strict=True)) for row in dict.fromkeys(zip(*columns.values(), strict=True)))


def kernel_for(work: Workload, target: Target, trials: int) -> Kernel:
    """With a log of its own, so that neither side learns from the other."""
    with tempfile.TemporaryDirectory() as logs:
        if trials:
            ts.tune(work, target, trials=trials, logs=logs)
        return ts.build(work, target, logs=logs)


def compare(work: Workload, target: Target, options: argparse.Namespace) -> Iterator[float]:
    ranged = kernel_for(work, target, options.trials)
    for sizes in drawn_sizes(work, options.sizes, options.seed):
        one = work.at(sizes)
        fixed, runner = kernel_for(one, target, options.trials), backend_of(target).runner_class()(one, target)
        calls = {"ranged": runner.prepare_call(ranged), "fixed": runner.prepare_call(fixed)}
        samples = time_in_turns(runner, calls, options.rounds)
        ratio = timing.paired_ratio(samples["fixed"], samples["ranged"])
        times = (units.duration(statistics.median(samples[name])) for name in calls)
        where = " ".join(f"{name}={size}" for name, size in sizes.items())
        print(f"| `{work}` | {where} | {' | '.join(times)} | {fixed.family} | {ratio:.2f}x |", flush=True)
        yield ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--trials", type=int, default=32, help="for each size; 0 compares the default schedules")
    parser.add_argument("--sizes", type=int, default=8, help="how many to draw from each range")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    hide_shipped_records()
    target = ts.target(options.target, options.threads)
    print(f"{target.describe()}\n")
    print("| workload | sizes | ranged kernel | fixed kernel | its family | share of its speed |")
    print("|---|---|---|---|---|---|")
    ratios = [ratio for work in read_workloads(options.workloads) for ratio in compare(work, target, options)]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()
