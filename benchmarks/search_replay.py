"""Compare strategies on the spaces that search_record.py measured. It runs no kernel, so a busy machine will do.

python benchmarks/search_replay.py spaces --plot search_replay.svg
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from empty_log import hide_shipped_records
from scipy.stats import spearmanr

import tilescout as ts
from tilescout.logs.store import Store
from tilescout.measure.imports import skip_torch
from tilescout.search.model import CostModel
from tilescout.search.replay import replay
from tilescout.search.space import Space
from tilescout.search.transfer import neighbours

GOAL, BUDGET = 1.05, 16
# Each contender's strategy, and whether it has the other shapes' records.
CONTENDERS = {"random": ("random", False), "empty log": ("xgboost", False), "other shapes": ("xgboost", True)}


def fill(folder: str, records: list) -> Store:
    Path(folder, "others.jsonl").write_bytes(b"".join(record.to_line() for record in records))
    return Store(folder)


def curve(work, target, timings, others, strategy: str, seed: int) -> np.ndarray:
    """The best time after each trial, as a multiple of the optimum."""
    # A budget shapes a guided search, which gets the default. A random one may need the whole space.
    trials = len(timings) if strategy == "random" else 64
    with tempfile.TemporaryDirectory() as folder:
        records = replay({work: timings}, target, fill(folder, others), trials, strategy, seed)
    best = np.minimum.accumulate([record.seconds or np.inf for record in records])
    return np.pad(best, (0, max(0, 64 - len(best))), "edge") / min(filter(None, timings.values()))


def trials_to_goal(ratios: np.ndarray, points: int) -> int:
    """A search that never gets there counts as having tried the whole space."""
    return int(np.argmax(ratios <= GOAL)) + 1 if ratios[-1] <= GOAL else points


def correlation(work, target, timings, others) -> float:
    """Spearman's correlation between measured speeds and a cost model trained only on the other shapes."""
    with tempfile.TemporaryDirectory() as folder:
        space = Space(work, target)
        predicted = CostModel(space, neighbours(space, fill(folder, others))).predict(list(timings))
    return spearmanr(predicted, [1 / seconds if seconds else 0 for seconds in timings.values()]).statistic


def plot(curves: dict[str, list[np.ndarray]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for name, runs in curves.items():
        axes.plot(range(1, 65), np.exp(np.mean(np.log([run[:64] for run in runs]), axis=0)), label=name)
    axes.axhline(GOAL, color="grey", linestyle=":")
    axes.set(xlabel="trials", ylabel="best time / optimum (geometric mean)", ylim=(1, 1.4))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="the log that search_record.py wrote")
    parser.add_argument(
        "--seeds", type=int, default=5, help="runs of each guided search; random gets four times as many"
    )
    parser.add_argument("--plot", help="a file for the picture")
    options = parser.parse_args()
    skip_torch()
    # The shipped records may hold the shape that is being left out.
    hide_shipped_records()
    # A point that was measured again, because its family had changed, counts once.
    recorded = list({(each.workload, each.candidate): each for each in Store(options.folder).records()}.values())
    target = ts.target("cpu", recorded[0].target["threads"])
    if not recorded[0].measured_on(target):
        sys.exit("These spaces were recorded on another kind of machine. Record them here.")
    print(f"Mean trials to come within 5% of the optimum, and the time after {BUDGET} trials over the optimum.\n")
    names = " | ".join(CONTENDERS)
    print(f"| workload | points | within 5% | default | {names} | after {BUDGET} | rank correlation |\n|{'---|' * 9}")
    curves, rows = {name: [] for name in CONTENDERS}, []
    for key in dict.fromkeys(record.workload for record in recorded):
        work, others = ts.workload(key), [record for record in recorded if record.workload != key]
        timings = {record.candidate: record.seconds for record in recorded if record.workload == key}
        needed = []
        for name, (strategy, learns) in CONTENDERS.items():
            seeds = range(options.seeds * (4 if strategy == "random" else 1))
            runs = [curve(work, target, timings, others if learns else [], strategy, seed) for seed in seeds]
            curves[name] += runs
            needed.append(statistics.mean(trials_to_goal(run, len(timings)) for run in runs))
        optimum = min(filter(None, timings.values()))
        good = sum(seconds <= GOAL * optimum for seconds in filter(None, timings.values()))
        default = (timings.get(Space(work, target).defaults()[0]) or np.inf) / optimum
        after = statistics.mean(run[BUDGET - 1] for run in runs)
        rows.append([len(timings), good, default, *needed, after, correlation(work, target, timings, others)])
        print(row(f"`{key}`", rows[-1]), flush=True)
    print(row("mean", np.mean(rows, axis=0)))
    if options.plot:
        plot(curves, options.plot)


def row(title: str, values) -> str:
    forms = ("{:.0f}", "{:.0f}", "{:.2f}x", "{:.1f}", "{:.1f}", "{:.1f}", "{:.3f}x", "{:.2f}")
    return f"| {title} | {' | '.join(form.format(value) for form, value in zip(forms, values, strict=True))} |"


if __name__ == "__main__":
    main()
