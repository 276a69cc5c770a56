"""What tilescout costs beside its kernels: starting a search, its memory, a call, and loading an exported file.

python benchmarks/overheads.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import tilescout as ts
from tilescout.measure import timing

LAYER = "matmul:m=128,n=1536,k=384,const_b=1,bias=1,act=gelu"
WITHOUT_SHIPPED_RECORDS = str(Path(__file__).with_name("empty_log.py"))
LOAD = """
import sys, time
import numpy, tvm_ffi
start = time.perf_counter()
from tilescout.deploy import load
load(sys.argv[1])(numpy.zeros((128, 384), "float32"))
print(time.perf_counter() - start)
"""


def watch_tuning(work: str, logs: Path) -> tuple[float, int]:
    """Seconds from the command's start to its first record, and the peak memory of all its processes."""
    started, peak = time.time(), 0
    command = [sys.executable, WITHOUT_SHIPPED_RECORDS, "tune", work, "--seconds", "12", "--logs", str(logs)]
    job = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while job.poll() is None:
        with suppress(psutil.Error):  # a compiler may have ended
            peak = max(peak, sum(each.memory_info().rss for each in [job, *job.children(recursive=True)]))
        time.sleep(0.1)
    first = json.loads(next(logs.glob("*.jsonl")).read_text().splitlines()[0])
    return first["time"] - started, peak


def call_seconds() -> float:
    """The whole call of a kernel that has next to nothing to do."""
    one, kernel = np.ones((1, 1), np.float32), ts.build("matmul:m=1,n=1,k=1")
    return timing.wall_clock(lambda: kernel(one, one), 0.5)


def load_seconds(folder: Path) -> float:
    constants = {name: array for name, array in ts.workload(LAYER).sample_inputs().items() if name != "a"}
    ts.build(LAYER).bind(**constants).export(folder / "layer.tsk")
    command = [sys.executable, "-c", LOAD, str(folder / "layer.tsk")]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main() -> None:
    print("| cost | measured |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, work in enumerate([LAYER, "matmul:m=8,n=50257,k=768,const_b=1,trans_b=1"]):
            first, peak = watch_tuning(work, folder / str(number))
            cost = f"`tune {work}`: the first trial, and all its processes' memory"
            print(f"| {cost} | {first:.1f} s, {peak / 1e9:.2f} GB |")
        print(f"| A whole call of a 1x1x1 matmul | {call_seconds() * 1e6:.1f} us |")
        print(
            f"| Loading a layer and calling it once, after NumPy and `tvm_ffi` | {load_seconds(folder) * 1e3:.0f} ms |"
        )


if __name__ == "__main__":
    main()
