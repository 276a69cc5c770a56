"""Run each CUDA family's best kernel under compute-sanitizer, and exit with status 1 if it objects.

python benchmarks/cuda_sanitize.py benchmarks/workloads/cuda.txt [--logs DIR]

racecheck follows every access to shared memory, so it gets the same knobs on a smaller, ragged workload.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import tilescout as ts
from tilescout.backends.compiler import compile_program, write_program
from tilescout.backends.cuda import tools
from tilescout.family import Candidate
from tilescout.logs.store import Store
from tilescout.search.job_files import read_workloads
from tilescout.search.space import Space

SMALLER = {"m": 520, "n": 520, "k": 1096, "batch": 1, "q_len": 520, "kv_len": 1100}
# For the families that no listed workload has a record of. They run with their default knobs.
OTHERS = (
    "conv2d:n=2,ic=64,h=14,w=14,oc=64,groups=64,kernel=3,pad=1,layout=nhwc,dtype=float16",
    "conv2d_transpose:n=2,ic=32,h=7,w=7,oc=24,kernel=3,stride=2,dtype=float16",
    "attention:batch=2,heads=4,kv_heads=2,q_len=2,kv_len=700,dim=64,page=16,dtype=float16",
)


def best_of_each(works: list, target: object, store: Store) -> list[tuple[object, Candidate]]:
    """By operator and family, the record with the most arithmetic a second."""
    ranked = [
        (work.flops / record.seconds, work, record.candidate)
        for work in works
        for record in store.with_shipped(work.key)
        if record.ok and record.measured_on(target)
    ]
    ranked += [(0, work, each) for work in map(ts.workload, OTHERS) for each in Space(work, target).defaults()]
    ranked.sort(key=lambda entry: entry[0])
    return list({(work.op, candidate.family): (work, candidate) for _, work, candidate in ranked}.values())


def shrunk(work: object) -> object:
    if work.op.startswith("conv"):
        return work.replace(n=min(work.n, 3))
    fields = {name: min(size, work.fields[name]) for name, size in SMALLER.items() if name in work.fields}
    return work.replace(**fields, **({"heads": work.group, "kv_heads": 1} if work.op == "attention" else {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--logs", help="records to read beside the shipped ones")
    options, target = parser.parse_args(), ts.target("cuda")
    best = best_of_each(read_workloads(options.workloads), target, Store(options.logs))

    def check(tool: str) -> str | None:
        programs = []
        for work, candidate in best:
            space = Space(shrunk(work) if tool == "racecheck" else work, target)
            fitted = space.nearest(candidate.family, candidate.knobs) or space.nearest(candidate.family, {})
            print(f"{tool}: {space.work} {fitted}", flush=True)
            programs.append(
                (space.work, write_program(space.families[fitted.family], space.work, target, fitted.knobs))
            )
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(lambda pair: (pair[0], compile_program(pair[1], pair[0], target)), programs))
        complaint = tools.sanitize(runs, tool)
        print(complaint or f"{tool}: all {len(runs)} kernels pass", flush=True)
        return complaint

    sys.exit(any([check("memcheck"), check("racecheck")]))


if __name__ == "__main__":
    main()
