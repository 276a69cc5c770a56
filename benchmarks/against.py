"""Time this version's kernels and models in turns with another version's, to show that none has become slower.

pip install --no-deps --target other PATH_TO_THE_OTHER_CHECKOUT
python benchmarks/against.py other benchmarks/workloads/cpu_matmul.txt --models minilm resnet50

Each version exports what its `build` gives with an empty log. A ratio above 1 means that this version is faster.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import model_zoo

import tilescout as ts
from tilescout.backends import backend_of
from tilescout.deploy import load
from tilescout.exploration.bench import time_in_turns
from tilescout.measure import timing
from tilescout.report import units
from tilescout.search.job_files import read_workloads

ROUNDS = 15
MODEL_TURN_SECONDS = 0.25


def export(subject: list[str], package: Path | None, folder: Path, target) -> Path:
    """By the version that is in the folder `package`, or else by this one."""
    file = Path(tempfile.mkdtemp(dir=folder), "exported.tsk")
    command = [sys.executable, "-m", "tilescout", "export", *subject, "-o", file, "--logs", "empty"]
    paths = filter(None, (package and str(package.resolve()), os.environ.get("PYTHONPATH")))
    subprocess.run(
        [*command, "--target", target.name, "--threads", str(target.threads)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        cwd=folder,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return file


def time_kernels(work, target, files: dict[str, Path]) -> dict[str, list[float]]:
    runner = backend_of(target).runner_class()(work, target)
    return time_in_turns(runner, {name: runner.prepare_call(load(file)) for name, file in files.items()}, ROUNDS)


def time_models(inputs, files: dict[str, Path]) -> dict[str, list[float]]:
    calls = {name: functools.partial(load(file), **inputs) for name, file in files.items()}
    for call in calls.values():
        call()
    with timing.threads_apart():
        *_, samples = itertools.islice(timing.take_turns(calls, MODEL_TURN_SECONDS, pause=True), ROUNDS)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="the folder that the other version is installed in")
    parser.add_argument("lists", nargs="*", help="files of workloads; each gets a geometric mean")
    parser.add_argument("--models", nargs="*", default=[], choices=model_zoo.NAMES)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    target = ts.target(options.target, options.threads)
    with tempfile.TemporaryDirectory() as folder:
        # Each case is its list, what `export` is given, and what times the two files.
        cases = [
            (Path(name).stem, [str(work)], functools.partial(time_kernels, work, target))
            for name in options.lists
            for work in read_workloads([name])
        ]
        for path, inputs in (model_zoo.fetch(name, folder) for name in options.models):
            shapes = [f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in inputs.items()]
            cases.append(("models", [str(path), *shapes], functools.partial(time_models, inputs)))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            exports = [
                {
                    version: pool.submit(export, subject, package, Path(folder), target)
                    for version, package in (("other", options.other), ("this", None))
                }
                for _, subject, _ in cases
            ]

        print("| workload | other | this | ratio |\n|---|---|---|---|")
        ratios: dict[str, list[float]] = {}
        for (group, subject, measure), files in zip(cases, exports, strict=True):
            samples = measure({version: file.result() for version, file in files.items()})
            ratios.setdefault(group, []).append(ratio := timing.paired_ratio(samples["other"], samples["this"]))
            times = " | ".join(units.duration(statistics.median(samples[version])) for version in files)
            print(f"| `{Path(subject[0]).name}` | {times} | {ratio:.3f}x |", flush=True)
    for group, values in ratios.items():
        print(f"| geometric mean of {group} | | | **{statistics.geometric_mean(values):.3f}x** |")


if __name__ == "__main__":
    main()
