"""What the log knows about near shapes, and about this shape on similar machines."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass

from tilescout import ops
from tilescout.errors import WorkloadError
from tilescout.family import Candidate
from tilescout.logs.record import Record, fastest, without_replaced
from tilescout.logs.store import Store
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function
from tilescout.search.space import Space

# Fields that change only the epilogue, and so hardly change which schedule is best.
_MINOR_FIELDS = (
    "bias",
    "act",
    "residual",
    "scale",
    "zero_point",
    "out_zero_point",
    "sum_zero_point",
    "rescaled",
    "algo",
)
# A difference in kind, such as the type or the layout, counts as this many doublings.
_OTHER_KIND = 4.0
# The nearest workloads are read until they hold this many records, which bounds the time that a large log costs.
_MOST_RECORDS = 3000
_WIDENINGS = (0, 48, 256)


@dataclass(frozen=True)
class Neighbour:
    """A workload's records on one target."""

    work: Workload
    distance: float
    records: list[Record]
    # Whether it differs only in its epilogue or its machine.
    is_twin: bool


def distance(first: Workload, second: Workload) -> float:
    """Doublings between two workloads' sizes."""
    if _operator(first) != _operator(second):
        return math.inf
    total = 0.0
    for name in _differences(first, second):
        one, other = getattr(first, name), getattr(second, name)
        sizes = [size_of(one), size_of(other)]
        if name in _MINOR_FIELDS:
            total += 0.1
        elif isinstance(one, bool):
            total += 1.0
        elif sizes[0] is None or sizes[1] is None:
            total += _OTHER_KIND
        else:
            total += max(0.1, abs(math.log2(sizes[0] / sizes[1])))
    return total


def _differences(first: Workload, second: Workload) -> list[str]:
    shared = filter(lambda each: hasattr(first, each) and hasattr(second, each), first.fields | second.fields)
    return [name for name in shared if getattr(first, name) != getattr(second, name)]


def _same_sizes(first: Workload, second: Workload) -> bool:
    """Recognition may spell a size in another way, such as batch=1 for none."""
    names = (name for name in _differences(first, second) if name not in _MINOR_FIELDS)
    pairs = ((size_of(getattr(first, name)), size_of(getattr(second, name))) for name in names)
    return all(one == other for one, other in pairs) and first.output.size == second.output.size


def size_of(value: object) -> float | None:
    """A field's value as one positive number, if it is a size or several."""
    if isinstance(value, tuple) and value and all(isinstance(each, int) for each in value):
        return max(1.0, sum(value) / len(value))
    return max(1, value or 1) if isinstance(value, int | None) else None


def neighbours(space: Space, store: Store, *more: Store) -> list[Neighbour]:
    """The operator's records on machines with this one's instructions, nearest first, without the search's own."""
    work, ours = space.work, space.target.identity
    # A function of one part has the families of that operator, and so learns from its records.
    like = work.principal if isinstance(work, Function) and len(work.parts) == 1 else work
    operators = {work.op, _operator(like)}
    lines = {one: sum(map(one.workloads, operators), Counter[str]()) for one in (*store.and_shipped(), *more)}
    known = {key: each for counts in lines.values() for key in counts if (each := _parse(key))} | {work.key: work}
    apart = {key: 0.0 if each is work else distance(like, each) for key, each in known.items()}
    nearest = sorted(apart, key=lambda key: (apart[key], key))
    found: list[Neighbour] = []
    # The nearest may all have been tuned for other machines, so the net widens until it is full.
    for start, stop in itertools.pairwise(_WIDENINGS):
        if start >= len(nearest) or sum(len(each.records) for each in found) >= _MOST_RECORDS:
            break
        groups: dict[object, list[Record]] = {}
        for one, counts in lines.items():
            skips = {key: counts[key] - _MOST_RECORDS for key in nearest[start:stop] if key in counts}
            for record in one.records_of(skips) if skips else ():
                own = one is store and record.workload == work.key and record.measured_on(space.target)
                if not own and all(record.target.get(name) == ours[name] for name in ("kind", "features")):
                    groups.setdefault((one, record.group), []).append(record)
        for records in filter(fastest, map(without_replaced, groups.values())):
            key, elsewhere = records[0].workload, records[0].target != ours
            is_twin = known[key] is work or (apart[key] < 1 and _same_sizes(like, known[key]))
            found.append(Neighbour(known[key], apart[key] + 0.5 * elsewhere, records, is_twin))
    found.sort(key=lambda each: each.distance)
    before = itertools.accumulate((len(each.records) for each in found), initial=0)
    return [each for each, count in zip(found, before, strict=False) if count < _MOST_RECORDS]


def best_knobs(space: Space, near: list[Neighbour], reach: float, count: int) -> list[Candidate]:
    """The best knobs of the nearest workloads within `reach` doublings, fitted to this space."""
    bests = (
        fastest(record for record in each.records if record.family in space.families)
        for each in near[: 4 * count]
        if each.distance <= reach
    )
    fitted = (space.nearest(record.family, record.knobs) for record in bests if record)
    return list(dict.fromkeys(filter(None, fitted)))[:count]


def _operator(work: Workload) -> str:
    """What was recognised in a definition counts as the built-in operator that it extends."""
    return next((op for base in type(work).__mro__ for op, each in ops.OPERATORS.items() if each is base), work.op)


@functools.lru_cache(maxsize=4096)
def _parse(key: str) -> Workload | None:
    try:
        return ops.parse(key)
    except WorkloadError:
        return None
