"""How soon tilescout matches the best of 256 trials of stock MetaSchedule. The same command resumes.

python benchmarks/search_stock.py results --plot search_stock.svg

Each tuner starts in a new process with an empty log, and its clock starts with that process. Afterwards stock's best
and each kernel that led tilescout's search are timed afresh, taking turns.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

WORKLOADS = [
    "matmul:m=256,n=256,k=256",
    "matmul:m=128,n=384,k=384,const_b=1,bias=1",
    "conv2d:n=1,ic=64,h=28,w=28,oc=128,kernel=3,stride=2,pad=1,bias=1,act=relu",
    "conv2d:n=1,ic=128,h=28,w=28,oc=64,kernel=1,layout=nhwc",
    "attention:batch=1,heads=4,q_len=128,kv_len=128,dim=32",
    "attention:batch=1,heads=2,q_len=192,kv_len=192,dim=64,causal=1",
]


def run_stock(work, target, options) -> dict:
    import search_stock_tuner
    import tvm

    module, points = search_stock_tuner.tune(work, target, options.trials)
    return {"end": time.time(), "points": points, "module": tvm.ir.save_json(module)}


def run_ours(work, target, options) -> dict:
    from empty_log import hide_shipped_records

    import tilescout as ts

    with tempfile.TemporaryDirectory() as empty:
        hide_shipped_records()
        records = ts.tune(work, target, seconds=options.seconds, logs=empty).records
    trials = [[each.time, each.score, each.family, each.knobs] for each in records if each.ok]
    return {"end": records[-1].time, "points": trials, "count": len(records), "first": records[0].time}


def run_race(work, target, options) -> dict:
    import search_stock_tuner
    import tvm

    import tilescout as ts
    from tilescout.backends.cpu.runner import CpuRunner
    from tilescout.measure import timing

    stock, ours = (read(options, options.number, part) for part in ("stock", "ours"))
    bench = CpuRunner(work, target)
    calls = {"stock": search_stock_tuner.as_call(tvm.ir.load_json(stock["module"]), target.tvm_target())}
    for moment, _, family, knobs in leaders(ours["points"]):
        calls[str(moment)] = bench.prepare_call(ts.build(work, target, family=family, knobs=knobs))
    *_, samples = itertools.islice(timing.take_turns(calls, 0.005), 31)
    seconds = statistics.median(samples["stock"])
    ratios = {name: timing.paired_ratio(each, samples["stock"]) for name, each in samples.items() if name != "stock"}
    return {
        "stock": seconds,
        "ours": [[float(moment) - ours["start"], seconds * ratio] for moment, ratio in ratios.items()],
    }


PARTS = {"stock": run_stock, "ours": run_ours, "race": run_race}


def leaders(points: list) -> list:
    return [each for index, each in enumerate(points) if all(each[1] < earlier[1] for earlier in points[:index])]


def path_of(options, number: int, part: str) -> Path:
    return Path(options.folder, f"{number}-{part}.json")


def read(options, number: int, part: str) -> dict:
    return json.loads(path_of(options, number, part).read_text())


def run_part(options) -> None:
    import tilescout as ts

    result = PARTS[options.part](ts.workload(WORKLOADS[options.number]), ts.target("cpu", options.threads), options)
    path_of(options, options.number, options.part).write_text(json.dumps(result | {"start": options.start}))


def run_missing_parts(options, number: int) -> None:
    with tempfile.TemporaryDirectory() as shadow:
        # Neither tuner's processes pay for PyTorch, which TVM imports where it is installed.
        Path(shadow, "torch.py").write_text("raise ImportError")
        threads = {"TVM_NUM_THREADS": str(options.threads), "TVM_BIND_THREADS": "0", "PYTHONPATH": shadow}
        for part in PARTS:
            if not path_of(options, number, part).exists():
                command = [
                    sys.executable,
                    *sys.argv,
                    "--part",
                    part,
                    "--number",
                    str(number),
                    "--start",
                    str(time.time()),
                ]
                with path_of(options, number, part).with_suffix(".txt").open("w") as output:
                    subprocess.run(command, env=os.environ | threads, stdout=output, stderr=output, check=True)


def row(options, number: int) -> str:
    from tilescout.report.units import duration

    stock, ours, race = (read(options, number, part) for part in PARTS)
    wall, best = stock["end"] - stock["start"], race["ours"][-1][1]
    matched = next((moment for moment, seconds in race["ours"] if seconds <= race["stock"]), None)
    cells = [
        f"`{WORKLOADS[number]}`",
        duration(race["stock"]),
        f"{wall:.0f} s",
        f"{matched:.1f} s" if matched else "never",
        f"1/{wall / matched:.0f}" if matched else "-",
        f"{duration(best)} ({race['stock'] / best:.2f}x)",
        f"{ours['first'] - ours['start']:.1f} s",
        f"{(ours['count'] - 1) / max(ours['end'] - ours['first'], 1e-3):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(options, numbers: list[int]) -> None:
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
    for axes, number in zip(grid.T.flat, numbers, strict=False):
        stock, ours, race = (read(options, number, part) for part in PARTS)
        steps = leaders(stock["points"])
        # Stock's own times, scaled so that its best is the fresh one.
        theirs = [[moment - stock["start"], seconds * race["stock"] / steps[-1][1]] for moment, seconds in steps]
        for name, points, run in (("stock MetaSchedule", theirs, stock), ("tilescout", race["ours"], ours)):
            moments, times = zip(*points, [run["end"] - run["start"], points[-1][1]], strict=True)
            axes.step(moments, [1e6 * each for each in times], where="post", label=name)
        axes.set(xscale="log", xlabel="wall time (s)", ylabel="best time (us)", xlim=(1, 1000))
        axes.set_ylim(0, 3e6 * race["stock"])
        axes.set_title(textwrap.fill(WORKLOADS[number].replace(",", ", "), 44), fontsize=9)
    grid.flat[0].legend(loc="upper left", fontsize=8)
    figure.savefig(options.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="where each part's results are kept")
    parser.add_argument(
        "--only", type=int, nargs="+", default=range(len(WORKLOADS)), help="workloads, by number from 0"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--trials", type=int, default=256, help="for stock")
    parser.add_argument("--seconds", type=float, default=15, help="for tilescout")
    parser.add_argument("--plot", help="a file for the picture")
    for hidden, kind in (("--part", str), ("--number", int), ("--start", float)):
        parser.add_argument(hidden, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return run_part(options)
    Path(options.folder).mkdir(parents=True, exist_ok=True)
    headings = "stock's best | its wall time | matched after | share | our best | first trial | trials a second"
    print(f"| workload | {headings} |\n|{'---|' * 8}")
    for number in options.only:
        run_missing_parts(options, number)
        print(row(options, number), flush=True)
    if options.plot:
        plot(options, options.only)


if __name__ == "__main__":
    main()
