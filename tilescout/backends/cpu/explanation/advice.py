"""The knob to try next, for each fault that a verdict can find."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilescout.family import Candidate, Knobs, families
from tilescout.logs.record import Record, fastest
from tilescout.report import units
from tilescout.search.space import Space

# A logged schedule must be this many times faster to be more than a lucky timing.
_CLEARLY_FASTER = 1.1


@dataclass(frozen=True)
class _Remedy:
    # Parts of knobs' names, most promising first, and the way to move each.
    directions: dict[str, int]
    purpose: str
    # For a schedule that has no knobs.
    primitive: str


_TILE = {"vectors": 1, "rows": 1, "columns": 1, "pixels": 1}
_BLOCK = "split and reorder, so that a block of each operand is used again from the cache"
_REMEDIES = {
    "scalar": _Remedy({"vectors": 1}, "to fill the vector lanes", "vectorize on an inner loop that runs along memory"),
    "tile": _Remedy(
        _TILE,
        "for more accumulators",
        "a register tile: split the rows and columns, and unroll both inside the reduction",
    ),
    "row arithmetic": _Remedy(
        {"threads": 1, "prefetch": 1, "accumulators": 1}, "to overlap more of the work", "vectorize along the row"
    ),
    "padding": _Remedy({"vectors": -1, "rows": -1}, "to pad less", "split by factors that divide the sizes"),
    "overhead": _Remedy({"k_block": 1, "unroll": 1, "prefetch": 1, "block": 1}, "for longer inner loops", _BLOCK),
    "l1": _Remedy({"rows": 1, "pixels": 1, "k_block": -1, "block": -1}, "to use each load more often", _BLOCK),
    "large blocks": _Remedy({"n_block": -1, "k_block": -1, "block": -1}, "so that a block stays in L2", _BLOCK),
    "small blocks": _Remedy({"m_block": 1, "block": 1}, "to use each block more often", _BLOCK),
    "streaming": _Remedy({"prefetch": 1, "block": 1}, "to keep memory busy", "a narrower dtype, to move fewer bytes"),
    "copies": _Remedy(
        {"pack_a": -1, "pack_b": -1, "m_block": 1, "block": 1}, "to pack less", "compute_inline on the copy"
    ),
    "strided": _Remedy(
        {"pack_b": 1, "pack_a": 1}, "to read in order", "reorder, so that the inner loop runs along memory"
    ),
    "launches": _Remedy(
        {"threads": -1, "block": 1}, "for fewer launches", "parallel on the outermost loop instead, or one thread"
    ),
    "idle": _Remedy(
        {"threads": 1, "tasks": 1, "split": 1, "block": -1}, "for more tasks", "fuse and parallel on the outer loops"
    ),
}
_NO_KNOB = {
    "none": "No knob has much to gain.",
    "dispatch": "No knob helps: give each call more work, as a batch or as a whole model.",
}


def advise(space: Space, candidate: Candidate, fault: str, records: Sequence[Record]) -> tuple[str, Knobs]:
    """A sentence, and the knobs that it says to change. What the log has measured comes before any rule."""
    if fault in _NO_KNOB:
        return _NO_KNOB[fault], {}
    family = [each for each in records if each.family == candidate.family and space.contains(each.candidate)]
    own, best = fastest(each for each in family if each.candidate == candidate), fastest(family)
    if own and best and own.score > _CLEARLY_FASTER * best.score:
        knobs = _changes(candidate, best.candidate)
        return f"Try {spell(knobs)}, which the log has at {units.duration(best.seconds)}.", knobs
    remedy, tried = _REMEDIES[fault], {each.candidate for each in family}
    if moved := next((each for each in _moves(space, candidate, remedy) if each not in tried), None):
        knobs = _changes(candidate, moved)
        return f"Try {spell(knobs)}, {remedy.purpose}.", knobs
    others = [name for name in space.families if name != candidate.family]
    if others and candidate.family in families(space.work, space.target):
        return f"This family has no knob left {remedy.purpose}. Try the family {others[0]}.", {}
    if candidate.family == space.work.form and fault != "streaming":
        return f"This family has no knob left {remedy.purpose}.", {}
    return f"Try {remedy.primitive}.", {}


def spell(knobs: Knobs) -> str:
    return ", ".join(f"{name}={value}" for name, value in knobs.items())


def _changes(before: Candidate, after: Candidate) -> Knobs:
    return {name: value for name, value in after.knobs.items() if before.knobs[name] != value}


def _moves(space: Space, candidate: Candidate, remedy: _Remedy) -> Iterator[Candidate]:
    """Each knob moved about twofold, so that the change shows above the noise."""
    for part, direction in remedy.directions.items():
        for name, values in space.ranges.get(candidate.family, {}).items():
            now = candidate.knobs[name]
            onwards = (
                [each for each in values if not isinstance(each, str) and (each - now) * direction > 0]
                if part in name and not isinstance(now, str)
                else []
            )
            if not onwards:
                continue
            value = min(onwards, key=lambda each: abs(each - now * 2.0**direction))
            moved = Candidate(candidate.family, candidate.knobs | {name: value})
            # A taller tile may have to be narrower.
            repairs = (each for each in space.neighbours(moved) if each.knobs[name] == value)
            if legal := moved if space.legal(moved) else next(repairs, None):
                yield legal
