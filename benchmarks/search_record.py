"""Measure every point of some reduced spaces, for search_replay.py. The same command resumes.

python benchmarks/search_record.py spaces

Kernels run on one thread and are timed by its CPU time, so the machine need not be quiet.
"""

import argparse
import copy
import itertools
import random
import statistics
import time

import tilescout as ts
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.family import Candidate
from tilescout.logs.store import Store
from tilescout.measure.local import LocalMeasurer
from tilescout.report import units
from tilescout.search.space import Space
from tilescout.search.trials import run_trials

WORKLOADS = [
    "matmul:m=128,n=384,k=384,const_b=1,bias=1",
    "matmul:m=200,n=200,k=200",
    "matmul:m=48,n=1000,k=256,const_b=1",
    "matmul:batch=12,m=128,n=128,k=32,trans_b=1",
    "conv2d:n=1,ic=64,h=28,w=28,oc=128,kernel=3,stride=2,pad=1,bias=1,act=relu",
    "conv2d:n=1,ic=128,h=28,w=28,oc=64,kernel=1,bias=1",
    "conv2d:n=1,ic=16,h=33,w=33,oc=48,kernel=5,pad=2",
    "conv2d:n=1,ic=3,h=96,w=96,oc=32,kernel=7,stride=2,pad=3",
    "attention:batch=1,heads=4,q_len=128,kv_len=128,dim=32,mask=1",
    "attention:batch=1,heads=2,q_len=197,kv_len=197,dim=64",
    "attention:batch=1,heads=2,q_len=256,kv_len=256,dim=64,causal=1",
    "attention:batch=1,heads=4,kv_heads=2,q_len=48,kv_len=320,dim=128",
]


class CpuTimeRunner(CpuRunner):
    @staticmethod
    def clock(call, seconds: float) -> float:
        call()
        marks = [time.thread_time()]
        while marks[-1] - marks[0] < seconds:
            call()
            marks.append(time.thread_time())
        return statistics.median(after - before for before, after in itertools.pairwise(marks))


def reduced(space: Space, family: str, most: int) -> list[Candidate]:
    """A grid of up to `most` legal points. From the default, each knob in turn gains one random value."""
    generator, full = random.Random(f"{space.work} {family}"), space.ranges[family]
    grid = copy.copy(space)
    grid.ranges = {family: {name: [value] for name, value in space.nearest(family, {}).knobs.items()}}
    # A knob's turns are in proportion to its values, as they are in the full space.
    additions = [(name, value) for name, values in full.items() for value in values]
    for name, value in generator.sample(additions, len(additions)):
        values = grid.ranges[family][name]
        if value not in values:
            values.append(value)
            if next(itertools.islice(grid.points(family), most, None), None):
                values.pop()
    return list(grid.points(family))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="the log to write")
    parser.add_argument("--points", type=int, default=128, help="in each workload's space, at most")
    parser.add_argument("--only", default="", help="record the workloads whose text contains this")
    options = parser.parse_args()
    target, store = ts.target("cpu", 1), Store(options.folder)
    print("| workload | points | failed | best | median |\n|---|---|---|---|---|")
    for work in (ts.workload(text) for text in WORKLOADS if options.only in text):
        space = Space(work, target)
        defaults = space.defaults()
        grids = (reduced(space, each.family, max(1, options.points // len(defaults))) for each in defaults)
        points = list(dict.fromkeys(itertools.chain(defaults, *grids)))
        records = run_trials(work, target, store, points, measurer=LocalMeasurer(target, CpuTimeRunner))
        times = sorted(record.seconds for record in records if record.ok)
        best, median = units.duration(times[0]), units.duration(times[len(times) // 2])
        print(f"| `{work}` | {len(records)} | {len(records) - len(times)} | {best} | {median} |", flush=True)


if __name__ == "__main__":
    main()
