"""Fit the constants of the wgmma GEMM's estimate to a Hopper GPU's tuning logs, and print them.

python benchmarks/gpu.py --draw 100 --seconds 10 --logs drawn
python benchmarks/gpu_estimate.py drawn
"""

import argparse
import collections
import dataclasses

import numpy as np
from scipy.optimize import least_squares

import tilescout as ts
from tilescout.backends.cuda.target import TYPICAL
from tilescout.family import families
from tilescout.logs.store import Store
from tilescout.schedules.cuda.sm90.gemm.config import GemmConfig
from tilescout.schedules.cuda.sm90.gemm.estimate import COSTS, Costs, Estimate
from tilescout.schedules.cuda.sm90.gemm.family import TmaGemmFamily

HOPPER = TYPICAL["sm_90"]
# A workload's schedules, each with its seconds.
Timed = list[tuple[GemmConfig, float]]
# The weights of a workload's common error, which changes no choice, and of a constant's change.
_LEVEL, _STIFFNESS = 0.4, 0.15


def read(logs: str) -> list[Timed]:
    found = collections.defaultdict(list)
    for record in Store(logs).records():
        if record.ok and record.measured_on(HOPPER) and record.workload.startswith("matmul:"):
            work = ts.workload(record.workload)
            if isinstance(family := families(work, HOPPER).get(record.family), TmaGemmFamily):
                found[work].append((GemmConfig(family.gemm(work, HOPPER), **record.knobs), record.seconds))
    return list(found.values())


def logarithms(timed: Timed, costs: Costs) -> np.ndarray:
    """Of the estimated times, and of the measured ones."""
    return np.log([(Estimate(config, costs).clocks / HOPPER.hertz, seconds) for config, seconds in timed]).T


def fit(workloads: list[Timed]) -> Costs:
    """What counts most is the order of each workload's fastest schedules."""

    def scaled(changes: np.ndarray) -> Costs:
        return Costs(*(dataclasses.astuple(COSTS) * np.exp(changes)).tolist())

    def residuals(changes: np.ndarray) -> np.ndarray:
        costs, parts = scaled(changes), [_STIFFNESS * changes]
        for estimated, measured in (logarithms(each, costs) for each in workloads):
            weights = np.exp(3 * (measured.min() - measured))
            level = np.average(estimated - measured, weights=weights)
            parts += [(estimated - measured - level) * weights, [_LEVEL * level]]
        return np.concatenate(parts)

    unchanged = np.zeros(len(dataclasses.fields(Costs)))
    return scaled(least_squares(residuals, unchanged, loss="soft_l1", f_scale=0.03, max_nfev=8).x)


def judge(workloads: list[Timed], costs: Costs) -> str:
    times = [logarithms(each, costs) for each in workloads]
    error = np.median(np.abs(np.concatenate([estimated - measured for estimated, measured in times])))
    losses = np.expm1([measured[estimated.argmin()] - measured.min() for estimated, measured in times])
    return f"median error {error:.1%}; its pick loses {losses.mean():.1%} on average, and at most {losses.max():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", help="a folder of tuning logs")
    if not (workloads := read(parser.parse_args().logs)):
        parser.error("the logs have no wgmma matmul that was timed on an H100 SXM or an H200.")
    costs = fit(workloads)
    print(f"Before: {judge(workloads, COSTS)}\nAfter: {judge(workloads, costs)}")
    for name, value in dataclasses.asdict(costs).items():
        print(f"{name} = {float(f'{value:.3g}'):g}")


if __name__ == "__main__":
    main()
