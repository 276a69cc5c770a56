"""The NPU model's accuracy and speed, as the tables of docs/npu.md and docs/npu-validation.md.

python benchmarks/npu.py accuracy FOLDER   the folder has wormhole_gemm.csv, blackhole_conv.csv and scalesim_cycles.csv
python benchmarks/npu.py collectives FOLDER   only its table for wormhole_collectives.csv
python benchmarks/npu.py speed
python benchmarks/npu.py search
"""

import argparse
import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import tilescout as ts
from tilescout.backends.compiler import write_program
from tilescout.backends.npu.model.timing import time_program
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation import calibration
from tilescout.backends.npu.validation.measurements import read_measurements
from tilescout.backends.npu.validation.rows import Measured
from tilescout.exploration.validate import validate
from tilescout.report import units
from tilescout.search.space import Space

# Where each fit starts, so that no fold inherits anything from the shipped constants: documented ceilings, or round.
DATA_SHEET = {
    "launch_cycles": 1000,
    "unit.efficiency": 1,
    "l1.bytes_per_cycle": 80,
    "l1.contention": 0.1,
    "accumulator.bytes_per_cycle": 64,
    "dram.read_efficiency": 1,
    "dram.write_efficiency": 1,
    "noc.request_cycles": 10,
}
VECTOR = {"vector.function_cycles": 8, "vector.pass_cycles": 100, "noc.congestion": 1}
GATHER = {"gather.request_share": 0.25, "gather.tilize_efficiency": 0.9, "gather.handshake_cycles": 300}
CHIPS = {
    "chips.ring_efficiency": 1,
    "chips.copy_share": 1,
    "chips.add_share": 1,
    "chips.handshake_cycles": 1000,
    "chips.skew_cycles": 100,
}
WORKLOADS = (
    "matmul:m=1024,n=1024,k=1024,dtype=float16",
    "matmul:m=16384,n=16384,k=16384,dtype=float16",
    "conv2d:n=8,ic=64,h=56,w=56,oc=64,kernel=3,pad=1,dtype=int8",
    "attention:batch=4,heads=16,q_len=1024,kv_len=1024,dim=64,dtype=float16",
)


def accuracy(folder: Path) -> None:
    target = ts.target("npu:wormhole")
    rows = read_measurements(folder / "wormhole_gemm.csv", target)
    start, keys = calibration.calibrated(target, DATA_SHEET), target.fitted

    def mode(row: Measured) -> tuple[str, float]:
        return row.setup["units"][0].dtype, row.setup["units"][0].cycles

    errors = {
        "The shipped constants, on the 44 rows that they were fitted to": [
            row["error"] for row in validate(folder / "wormhole_gemm.csv", target.name)["rows"]
        ],
        "Leaving out each of the 11 shapes": calibration.cross_validate(rows, start, keys),
        "Leaving out each of the 4 types and fidelities": calibration.cross_validate(rows, start, keys, mode),
    }
    error_table("Wormhole", errors)
    table(("Key", "Fitted"), list(calibration.fit(rows, start, keys).items()))
    convolutions(folder / "blackhole_conv.csv")
    attention(folder)
    collectives(folder)
    systolic = validate(folder / "scalesim_cycles.csv", "npu:gemmini")["rows"]
    print(f"SCALE-Sim: {sum(row['error'] == 0 for row in systolic)} of {len(systolic)} rows are exact.")


def convolutions(path: Path) -> None:
    target = ts.target("npu:blackhole_p100")
    rows, start = read_measurements(path, target), calibration.calibrated(target, GATHER)
    errors = {
        "The shipped constants, on the 31 rows that they were fitted to": [
            row["error"] for row in validate(path, target.name)["rows"]
        ],
        "Leaving out each of 11 sets of shapes": calibration.cross_validate(rows, start, list(GATHER)),
    }
    error_table("Blackhole p100a", errors)
    table(("Key", "Fitted"), list(calibration.fit(rows, start, list(GATHER)).items()))


def attention(folder: Path) -> None:
    """Both files are fitted together."""
    target, paths = (
        ts.target("npu:blackhole_p100"),
        [folder / f"blackhole_{each}.csv" for each in ("attention", "decode")],
    )
    rows, start = (
        [row for path in paths for row in read_measurements(path, target)],
        calibration.calibrated(target, VECTOR),
    )
    left_out, errors = iter(calibration.cross_validate(rows, start, list(VECTOR))), {}
    for name, path in zip(("Attention", "Decoding"), paths, strict=True):
        result = validate(path, target.name)
        errors[f"{name}: the shipped constants"] = [row["error"] for row in result["rows"]]
        errors[f"{name}: leaving out each of 11 sets of shapes"] = [next(left_out) for _ in result["rows"]]
        print(f"{name}: the rank correlation over chunk sizes is {result['rank_correlation']}.")
    error_table("Blackhole p100a", errors)
    table(("Key", "Fitted"), list(calibration.fit(rows, start, list(VECTOR)).items()))


def collectives(folder: Path) -> None:
    """The fit is in closed form, and each error is from the transfers over the links, as in `validate`."""
    target, keys = ts.target("npu:wormhole"), list(CHIPS)
    rows, start = read_measurements(folder / "wormhole_collectives.csv", target), calibration.calibrated(target, CHIPS)

    def errors(machine: Npu, own: Sequence[Measured]) -> list[float]:
        return [1e9 * machine.seconds(row.predict(machine)["cycles"]) / row.value - 1 for row in own]

    found = {}
    for fold in sorted({row.fold for row in rows}):
        fitted = calibration.calibrated(target, calibration.fit([row for row in rows if row.fold != fold], start, keys))
        found["Leaving out the {} of {}".format(*fold)] = errors(fitted, [row for row in rows if row.fold == fold])
    found["Leaving out each machine in turn"] = [error for each in found.values() for error in each]
    error_table("Wormhole's collectives", {f"The shipped constants, on {len(rows)} rows": errors(target, rows)} | found)
    table(("Key", "Fitted"), list(calibration.fit(rows, start, keys).items()))


def error_table(title: str, errors: dict[str, list[float]]) -> None:
    sizes = {name: np.abs(each) for name, each in errors.items()}
    table((title, "Mean error", "Worst"), [(n, f"{e.mean():.1%}", f"{e.max():.1%}") for n, e in sizes.items()])


def speed() -> None:
    target, generator, rows = ts.target("npu"), random.Random(0), []
    for work in map(ts.workload, WORKLOADS):
        space, writing, timing = Space(work, target), [], []
        name, family = next(iter(space.families.items()))
        for candidate in filter(None, (space.sample(name, generator) for _ in range(30))):
            start = time.perf_counter()
            program = write_program(family, work, target, candidate.knobs)
            written = time.perf_counter()
            time_program(program.module, work, target)
            timing.append(time.perf_counter() - written)
            writing.append(written - start)
        figures = statistics.median(writing), statistics.median(timing), max(timing)
        rows.append((f"`{work}`", *map(units.duration, figures)))
    table(("Random candidates of", "Scheduling, median", "Timing, median", "Timing, slowest"), rows)

    rows = []
    for dtype, name in (("int8", "npu"), ("float16", "npu"), ("bfloat16", "npu"), ("bfp8", "npu:wormhole")):
        work = ts.matmul(m=1024, n=1024, k=1024, dtype=dtype)
        kernel, inputs = ts.build(work, name), work.sample_inputs()
        rows.append((dtype, units.duration(median_seconds(kernel, inputs))))
    table(("1024^3 on the host", "One call"), rows)


def search() -> None:
    rows = []
    for text in WORKLOADS:
        with tempfile.TemporaryDirectory() as logs:
            start = time.process_time()
            Space(ts.workload(text), ts.target("npu")).defaults()
            choosing = time.process_time() - start
            default = ts.explain(text, "npu", logs=logs)
            start = time.perf_counter()
            best = ts.tune(text, "npu", trials=64, logs=logs).best
        times = map(units.duration, (choosing, default.seconds, best.seconds))
        rows.append((f"`{text}`", *times, best.details["bottleneck"], units.duration(time.perf_counter() - start)))
    table(
        ("Workload", "Choosing took", "Default, modelled", "64 trials, modelled", "Bottleneck", "The search took"), rows
    )


def median_seconds(kernel: Callable[..., object], inputs: dict[str, np.ndarray]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        kernel(**inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["accuracy", "collectives", "speed", "search"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    arguments = parser.parse_args()
    measured = {each.__name__: functools.partial(each, arguments.folder) for each in (accuracy, collectives)}
    (measured | {"speed": speed, "search": search})[arguments.table]()
