"""Knobs that were found for a near shape, or for another machine."""

import math
from collections.abc import Iterable

from tilescout import ops
from tilescout.errors import WorkloadError
from tilescout.logs.record import Record
from tilescout.ops import Workload
from tilescout.space import Candidate, Space

# Fields that change only the epilogue, and so hardly change which schedule is best.
_MINOR_FIELDS = ("bias", "act", "residual", "scale", "zero_point", "out_zero_point", "algo")


def distance(first: Workload, second: Workload) -> float:
    """Doublings between two workloads' sizes, or infinity if they differ in kind."""
    if first.op != second.op:
        return math.inf
    total = 0.0
    for name in first.fields.keys() | second.fields.keys():
        one, other = getattr(first, name), getattr(second, name)
        if one == other:
            continue
        if name in _MINOR_FIELDS:
            total += 0.1
        elif all(type(value) is int or value is None for value in (one, other)):
            total += abs(math.log2((one or 1) / (other or 1)))
        else:
            return math.inf
    return total


def near_candidates(space: Space, records: Iterable[Record], reach: float) -> list[Candidate]:
    """The best knobs of each workload within `reach` doublings, fitted to this space, nearest first."""
    ours = space.target.identity
    best: dict[tuple[str, str, str], Record] = {}
    for record in records:
        if record.ok and record.family in space.families and record.target.get("features") == ours["features"]:
            group = (record.workload, str(record.target), record.tvm)
            if group not in best or (record.seconds or 0) < (best[group].seconds or 0):
                best[group] = record
    ranked = []
    for record in best.values():
        try:
            apart = distance(space.work, ops.parse(record.workload)) + 0.5 * (record.target != ours)
        except WorkloadError:
            continue
        if apart <= reach:
            ranked.append((apart, record))
    ranked.sort(key=lambda pair: pair[0])
    fitted = (space.nearest(record.family, record.knobs) for _, record in ranked[:8])
    return list(dict.fromkeys(filter(None, fitted)))
