"""Fit a description's uncertain constants to measured times."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tilescout.backends.npu.keys import keyed
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation.rows import Measured

# The constants that data sheets leave out. A description's own `fitted` list takes their place.
UNCERTAIN = (
    "launch_cycles",
    "unit.efficiency",
    "l1.bytes_per_cycle",
    "l1.contention",
    "accumulator.bytes_per_cycle",
    "dram.read_efficiency",
    "dram.write_efficiency",
    "noc.request_cycles",
)
MOST_CONSTANTS = 8
# A constant moves by a factor of e only to gain this much error on one row, so those that no row shows stay put.
_PULL = 0.005
_FOLDS = 11


def fit(rows: Sequence[Measured], target: Npu, keys: Sequence[str]) -> dict[str, float]:
    """The constants with the least squared error in the logarithm of time."""
    fields = [keyed(Npu)[key] for key in keys]
    highest = np.log([field.metadata["highest"] for field in fields])
    start = np.minimum(np.log([_start(target, key) for key in keys]), highest - 0.01)

    def errors(logarithms: np.ndarray) -> np.ndarray:
        machine = calibrated(target, dict(zip(keys, np.exp(logarithms), strict=True)))
        ratios = [_ratio(row, machine) for row in rows]
        return np.concatenate([np.log(ratios), _PULL * (logarithms - start)])

    # The model is piecewise linear, so a wide difference step keeps a kink from stopping the descent.
    found = least_squares(errors, start, bounds=(start - 12, highest), diff_step=1e-3, ftol=1e-4, max_nfev=40)
    return {key: float(f"{value:.4g}") for key, value in zip(keys, np.exp(found.x), strict=True)}


def cross_validate(
    rows: Sequence[Measured], target: Npu, keys: Sequence[str], group: Callable[[Measured], Any] = lambda row: row.fold
) -> list[float]:
    """Each row's relative error, from a fit that saw no row of its group."""
    groups = sorted(set(map(group, rows)))
    if len(groups) < 2:
        return []
    folds = [groups.index(group(row)) % _FOLDS for row in rows]
    machines = {}
    for fold in set(folds):
        others = [row for row, own in zip(rows, folds, strict=True) if own != fold]
        machines[fold] = calibrated(target, fit(others, target, keys))
    return [_ratio(row, machines[fold]) - 1 for row, fold in zip(rows, folds, strict=True)]


def calibrated(target: Npu, constants: dict[str, float]) -> Npu:
    changes: dict[str, Any] = {keyed(Npu)[key].name: float(value) for key, value in constants.items()}
    return dataclasses.replace(target, **changes)


def rewritten(target: Npu, constants: dict[str, float], fitted: Sequence[str]) -> str:
    """The description's text with these constants and this `fitted` list. Its comments and order are kept."""
    import tomlkit

    document = tomlkit.parse(target.source)
    for key, value in constants.items():
        table, _, name = key.rpartition(".")
        (document.setdefault(table, {}) if table else document)[name] = value
    for mark, keys in (("assumed", [key for key in target.assumed if key not in constants]), ("fitted", [*fitted])):
        if keys != list(getattr(target, mark)):
            document[mark] = tomlkit.item(keys).multiline(True)
    return tomlkit.dumps(document)


def _ratio(row: Measured, target: Npu) -> float:
    return 1e9 * target.seconds(row.cycles(target)) / (row.value or math.nan)


def _start(target: Npu, key: str) -> float:
    """A cost of nothing or a rate without limit has no logarithm, so those start where they just begin to matter."""
    value, unit = getattr(target, keyed(Npu)[key].name), target.units[0]
    if value == math.inf:
        return 4 * unit.m * unit.k / unit.call_cycles
    return value or (0.1 if key == "l1.contention" else 10.0)
