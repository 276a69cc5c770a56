"""The search space: every family's knobs for one workload on one target."""

import itertools
import math
import numbers
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilescout.backends import Target, backend_of
from tilescout.errors import Error, ScheduleError, suggest
from tilescout.family import STOCK, Candidate, Family, Knobs, Ranges, families, is_built_in
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function


class Space:
    """The schedules for one workload on one target: those of every family, or `only` of one.

    `pinned` holds some knobs at one value each, and leaves out the families that lack them. A knob that says where an
    operand lies is part of the problem and not of its solution, so it keeps its first value unless it is pinned.
    """

    def __init__(
        self, work: Workload, target: Target, only: str | None = None, pinned: Mapping[str, Any] | None = None
    ) -> None:
        work = work.on(target)
        block_float = getattr(work, "block_float", "none")
        if block_float != "none" and not backend_of(target).has_block_floats:
            raise ScheduleError(f"{block_float} is an NPU's type, and {target} lacks it. Use the target npu:wormhole.")
        if not backend_of(target).band_tops:
            work.require_fixed(str(target))
        self.work, self.target = work, target
        # Highest priority first.
        self.families: dict[str, Family[Any, Any]] = {}
        # What a search moves over, and what a user may set.
        self.ranges: dict[str, Ranges] = {}
        self.allowed: dict[str, Ranges] = {}
        # The reason that each other family gave.
        self.declined: dict[str, str] = {}
        # Whether the caller has left some of the workload's families out.
        self.narrowed = only is not None or getattr(work, "algo", "auto") != "auto"
        self._pinned: Knobs = {}
        self._wanted: dict[str, Knobs] = {}
        offered = families(work, target)
        # These join when they are named.
        self.on_request = {name: family for name, family in offered.items() if family.on_request}
        for family in offered.values():
            if not family.on_request:
                self.admit(family)
        if isinstance(work, Function):
            self._admit_parts(work)
        elif not offered:
            self._admit_stock()
        if only is not None:
            self.require_family(only)
            self.families, self.ranges = {only: self.families[only]}, {only: self.ranges[only]}
        if pinned is not None:
            self._pin(pinned)

    def admit(self, family: Family[Any, Any]) -> None:
        """Add a family, which need not be registered, unless it declines."""
        algo, name = getattr(self.work, "algo", "auto"), family.name
        try:
            if algo not in ("auto", family.algo) and (algo != "no_winograd" or family.algo == "winograd"):
                raise ScheduleError(f"algo={algo} leaves it out.")
            if self.work.symbols and not family.takes_ranges:
                raise ScheduleError("it is for fixed sizes.")
            if getattr(self.work, "has_block_scales", False) and is_built_in(family) and not family.takes_block_scales:
                raise ScheduleError("it has no scaling=block, which is for wgmma on cuda:sm_90.")
            self.allowed[name] = ranges = _plain_ranges(self._ask(family, "knobs"))
        except ScheduleError as reason:
            self.declined[name] = str(reason)
            return
        placement = backend_of(self.target).placement_knobs
        self.ranges[name] = ranges | {knob: ranges[knob][:1] for knob in placement if knob in ranges}
        self._wanted.pop(name, None)
        everyone = self.families | {name: family}
        self.families = dict(sorted(everyone.items(), key=lambda item: -self._ask(item[1], "priority")))

    def require_any(self) -> None:
        if not self.families:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.declined.items())
            raise ScheduleError(f"No schedule family takes {self.work} on {self.target}.{reasons}")

    def require_family(self, family: str) -> None:
        if family == STOCK and family not in self.families:
            self._admit_stock()
        if family in self.on_request and family not in self.families:
            self.admit(self.on_request[family])
        if family in self.declined:
            raise ScheduleError(f"The family {family} declines {self.work}: {self.declined[family]}")
        if family not in self.families:
            hint = suggest(family, self.families | self.on_request)
            raise ScheduleError(f"There is no family {family} for {self.work.op}. {hint}")

    def size(self, family: str) -> int:
        """The number of combinations, legal or not."""
        return math.prod(map(len, self.ranges[family].values()))

    def legal(self, candidate: Candidate) -> bool:
        try:
            self._ask(self.families[candidate.family], "check", candidate.knobs)
        except ScheduleError:
            return False
        return True

    def exact(self, family: str, knobs: Mapping[str, Any]) -> Candidate:
        """A user's choice, with defaults for the knobs left out, or an error that says what is wrong with it."""
        self.require_family(family)
        if not isinstance(knobs, Mapping):
            raise ScheduleError(f"knobs must be a dict of names and values, not {knobs!r}.")
        ranges, given = self.allowed[family], {}
        for name, value in knobs.items():
            if name not in ranges:
                raise ScheduleError(f"The family {family} has no knob {name}. {suggest(name, ranges)}")
            if value not in ranges[name]:
                raise ScheduleError(f"{name}={value!r} is outside the knob's range: {_list(ranges[name])}.")
            given[name] = ranges[name][ranges[name].index(value)]
        completed = self._ask(self.families[family], "complete", self._pinned | given)
        chosen = {name: completed[name] for name in ranges} if completed else self._snapped(family, {}).knobs | given
        self._ask(self.families[family], "check", chosen)
        return Candidate(family, chosen)

    def nearest(self, family: str, hint: Mapping[str, Any]) -> Candidate | None:
        """The legal point next to knobs from elsewhere; with no hint, the family's default."""
        if family not in self.families:
            return None
        candidate = self._snapped(family, hint)
        return candidate if self.legal(candidate) else next(self.neighbours(candidate), None)

    def defaults(self, every: bool = True) -> list[Candidate]:
        """Each family's default, highest priority first. Those that have an estimate change places by it.

        Without `every`, a family that is a last resort gives one only if no family before it does.
        """
        found: list[Candidate] = []
        for name, family in self.families.items():
            if (every or not (found and family.last_resort)) and (candidate := self.nearest(name, {})):
                found.append(candidate)
        estimates = {each: self._ask(self.families[each.family], "estimate", each.knobs) for each in found}
        fastest = iter(sorted(filter(estimates.get, found), key=estimates.__getitem__))
        return [next(fastest) if estimates[each] else each for each in found]

    def covers(self, candidate: Candidate) -> bool:
        """Whether a record of this point counts in a search of the space, be it legal today or not."""
        ours = candidate.family in self.families or not self.narrowed
        placed = backend_of(self.target).placement(candidate.knobs)
        return ours and placed.items() <= self._pinned.items() <= candidate.knobs.items()

    def contains(self, candidate: Candidate) -> bool:
        ranges = self.ranges.get(candidate.family)
        if ranges is None or ranges.keys() != candidate.knobs.keys():
            return False
        return all(candidate.knobs[name] in values for name, values in ranges.items()) and self.legal(candidate)

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """The legal points that differ in one knob, smallest step first."""
        ranges = self.ranges[candidate.family]
        steps = [
            (abs(place - here), name, values[place])
            for name, values in ranges.items()
            for here in [values.index(candidate.knobs[name])]
            for place in range(max(0, here - 32), min(len(values), here + 33))
        ]
        moved = (
            Candidate(candidate.family, candidate.knobs | {name: value})
            for distance, name, value in sorted(steps, key=lambda step: step[0])
            if distance
        )
        return filter(self.legal, moved)

    def points(self, family: str) -> Iterator[Candidate]:
        """Every legal point."""
        ranges = self.ranges[family]
        combinations = (dict(zip(ranges, values, strict=True)) for values in itertools.product(*ranges.values()))
        return filter(self.legal, (Candidate(family, knobs) for knobs in combinations))

    def sample(self, family: str, generator: random.Random) -> Candidate | None:
        """A random legal point: uniformly drawn, or where they are rare, the end of a walk from the default."""
        ranges = self.ranges[family]
        draws = (
            Candidate(family, {name: generator.choice(values) for name, values in ranges.items()}) for _ in range(32)
        )
        if (point := next(filter(self.legal, draws), None)) or not (point := self.nearest(family, {})):
            return point
        for name in 3 * generator.sample(list(ranges), len(ranges)):
            moved = Candidate(family, point.knobs | {name: generator.choice(ranges[name])})
            point = moved if self.legal(moved) else point
        return point

    def features(self, candidate: Candidate) -> dict[str, float]:
        return self._ask(self.families[candidate.family], "features", candidate.knobs)

    def estimate(self, candidate: Candidate) -> float | None:
        return self._ask(self.families[candidate.family], "estimate", candidate.knobs)

    def _admit_parts(self, work: Function) -> None:
        from tilescout.search.parts import linked_families

        linked, declined = linked_families(work, self.target, Space) if work.parts else ([], {})
        self.declined |= declined
        for family in linked:
            if family.name not in self.families:
                self.admit(family)
        if not self.families and (fallback := backend_of(self.target).fallback_family()):
            self.admit(fallback)

    def _pin(self, pinned: Mapping[str, Any]) -> None:
        if not isinstance(pinned, Mapping):
            raise ScheduleError(f"knobs must be a dict of names and values, not {pinned!r}.")
        self.require_any()
        for name, value in pinned.items():
            having = {each: self.allowed[each][name] for each, ranges in self.ranges.items() if name in ranges}
            if not having:
                names = dict.fromkeys(itertools.chain(*self.ranges.values()))
                raise ScheduleError(f"None of {', '.join(self.families)} has a knob {name}. {suggest(name, names)}")
            kept = {family: [values[values.index(value)]] for family, values in having.items() if value in values}
            if not kept:
                values = list(dict.fromkeys(itertools.chain(*having.values())))
                raise ScheduleError(f"{name}={value!r} is outside the knob's range: {_list(values)}.")
            self.ranges = {family: self.ranges[family] | {name: values} for family, values in kept.items()}
            self.allowed = {family: self.allowed[family] | {name: values} for family, values in kept.items()}
            self.families = {each: family for each, family in self.families.items() if each in kept}
            self._pinned[name], self.narrowed = value, True

    def _admit_stock(self) -> None:
        from tilescout.schedules.stock import Stock

        self.admit(Stock())

    def _ask(self, family: Family[Any, Any], method: str, *knobs: Knobs) -> Any:
        try:
            return getattr(family, method)(self.work.largest, self.target, *knobs)
        except Error:
            raise
        except Exception as error:
            raise Error(f"{method}() of the family {family.name} failed: {type(error).__name__}: {error}") from error

    def _snapped(self, family: str, hint: Mapping[str, Any]) -> Candidate:
        if family not in self._wanted:
            completed = self._ask(self.families[family], "complete", self._pinned)
            self._wanted[family] = completed or self._ask(self.families[family], "default")
        wanted = self._wanted[family] | dict(hint)
        return Candidate(
            family, {name: _closest(values, wanted.get(name)) for name, values in self.ranges[family].items()}
        )


def _plain_ranges(ranges: Ranges) -> Ranges:
    """As lists of values that come back from a log unchanged."""
    if not isinstance(ranges, Mapping):
        raise ScheduleError(f"its knobs() returned {type(ranges).__name__}, and should return a dict of lists.")
    plain: Ranges = {}
    for knob, values in ranges.items():
        listed = list(values) if hasattr(values, "__iter__") and not isinstance(values, str) else [values]
        if not listed:
            raise ScheduleError(f"the knob {knob} has no values.")
        if odd := [value for value in listed if not isinstance(value, str | numbers.Real)]:
            raise ScheduleError(f"the knob {knob} has the value {odd[0]!r}. Use numbers or text.")
        plain[knob] = list(dict.fromkeys(value.item() if hasattr(value, "item") else value for value in listed))
    return plain


def _closest(values: Sequence[Any], wanted: Any) -> Any:
    if wanted in values:
        return values[values.index(wanted)]
    if isinstance(wanted, int | float) and all(isinstance(value, int | float) for value in values):
        return min(values, key=lambda value: abs(math.asinh(value) - math.asinh(wanted)))
    return values[0]


def _list(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values[:24])) + (", ..." if len(values) > 24 else "")
