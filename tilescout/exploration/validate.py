"""`tilescout validate`: an NPU's model against measurements."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from tilescout import backends
from tilescout.backends.npu.keys import keyed
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation import calibration
from tilescout.backends.npu.validation.measurements import kind_of, read_measurements
from tilescout.backends.npu.validation.rows import Measured
from tilescout.errors import Error, TargetError


def validate(path: Path, target: str, fit: bool = False) -> dict[str, Any]:
    """The comparison, as JSON. Errors are shares of the measured value, and None where nothing was measured."""
    machine = backends.resolve(target)
    if not isinstance(machine, Npu):
        raise TargetError(f"validate checks an NPU's model, and {machine} is not one. Give --target npu:NAME.")
    rows = read_measurements(path, machine)
    result: dict[str, Any] = {"target": machine.name, "modelled": True}
    if fit:
        timed = [row for row in rows if row.value and not row.counts_cycles]
        own = kind_of(path).constants
        keys = own or _keys_to_fit(machine)
        if len(timed) < 2:
            raise Error(f"--fit needs at least 2 rows with a time_ns, and {path} has {len(timed)}.")
        constants = calibration.fit(timed, machine, keys)
        result["fit"] = {
            "constants": constants,
            "before": _summary([_compare(row, machine)["error"] for row in timed]),
            "cross_validated": _summary(calibration.cross_validate(timed, machine, keys)),
            "description": calibration.rewritten(machine, constants, machine.fitted if own else keys),
        }
        machine = calibration.calibrated(machine, constants)
    compared = [_compare(row, machine) for row in rows]
    result["rank_correlation"] = _rank_correlation(rows, [each["predicted_ns"] for each in compared])
    return result | {"rows": compared} | _summary([each["error"] for each in compared])


def _rank_correlation(rows: Sequence[Measured], predicted: Sequence[float]) -> float | None:
    """Spearman's, within each set of three or more rows that differ only in chunk sizes, and then their mean."""
    groups: dict[Any, list[tuple[float, float]]] = defaultdict(list)
    for row, time in zip(rows, predicted, strict=True):
        if row.problem and row.value:
            groups[row.problem].append((row.value, time))
    sides = [list(zip(*pairs, strict=True)) for pairs in groups.values() if len(pairs) >= 3]
    found = [float(spearmanr(*each).statistic) for each in sides if all(len(set(side)) > 1 for side in each)]
    return statistics.fmean(found) if found else None


def _keys_to_fit(target: Npu) -> Sequence[str]:
    keys, fields = target.fitted or calibration.UNCERTAIN, keyed(Npu)
    if fixed := [key for key in keys if key not in fields or fields[key].type is not float]:
        raise TargetError(f"--fit moves rates and delays, and cannot move {fixed[0]}. Take it out of `fitted`.")
    if len(keys) > calibration.MOST_CONSTANTS:
        raise TargetError(f"`fitted` lists {len(keys)} keys, and --fit moves up to {calibration.MOST_CONSTANTS}.")
    return keys


def _compare(row: Measured, target: Npu) -> dict[str, Any]:
    figures = row.predict(target)
    cycles = figures["unit_cycles" if row.counts_cycles else "cycles"]
    nanoseconds = cycles * 1000 / target.clock_mhz
    overflows = [
        f"{memory} needs {sizes['needed']} bytes, and has {sizes['available']}"
        for memory, sizes in figures["memory"].items()
        if sizes["needed"] > sizes["available"]
    ]
    return {
        "line": row.line,
        "workload": str(row.work),
        "predicted_ns": nanoseconds,
        "predicted_cycles": cycles,
        "compute_cycles" if row.counts_cycles else "time_ns": row.value,
        "error": row.value and (cycles if row.counts_cycles else nanoseconds) / row.value - 1,
        "bottleneck": "compute" if row.counts_cycles else figures["bottleneck"],
        # A row that was measured did fit, so it is predicted all the same.
        "overflow": "; ".join(overflows) or None,
    }


def _summary(errors: Sequence[float | None]) -> dict[str, float | None]:
    sizes = [abs(error) for error in errors if error is not None]
    return {"mean_error": statistics.fmean(sizes) if sizes else None, "worst_error": max(sizes, default=None)}
