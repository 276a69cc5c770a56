"""Named knobs, their limits, and the registry that schedule families join."""

import importlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from tilescout.errors import ScheduleError, suggest
from tilescout.ops import Workload
from tilescout.targets import Target

# A knob's value is an int or a str.
Knobs = dict[str, Any]
Ranges = dict[str, Sequence[Any]]
WorkloadT = TypeVar("WorkloadT", bound=Workload)
TargetT = TypeVar("TargetT", bound=Target)
FamilyT = TypeVar("FamilyT", bound="type[Family[Any, Any]]")


@dataclass(frozen=True)
class Program:
    """A scheduled workload.

    `module` is an IRModule with `main(*inputs, output)`. A function `prepare_NAME(operand, laid_out)` beside it lays a
    constant operand out ahead of time, and `main` then takes that form.
    """

    module: Any
    # Figures for the record, as JSON: `scratch_bytes`, for one.
    details: dict[str, Any] = field(default_factory=dict)
    # The schedule's steps as JSON, if replaying them on the workload's definition gives `module`.
    trace: Any = None


class Family(ABC, Generic[WorkloadT, TargetT]):
    """Named knobs and one function that applies them. Subclass it, and decorate the class with `register`."""

    name: ClassVar[str]
    op: ClassVar[str]
    # The kind of target: "cpu", "cuda" or "npu".
    target: ClassVar[str]
    # For a convolution, the value of `algo` that selects this family.
    algo: ClassVar[str | None] = None
    # A multiple of the workload's tolerance, for an algorithm that rounds more than a plain sum does.
    error_growth: ClassVar[float] = 1.0

    @abstractmethod
    def knobs(self, work: WorkloadT, target: TargetT) -> Ranges:
        """Each knob's values, in order. Raise ScheduleError with the reason to decline the workload."""

    @abstractmethod
    def schedule(self, work: WorkloadT, target: TargetT, knobs: Knobs) -> Any:
        """Return a `tvm.s_tir.Schedule` of `work.definition()`, a PrimFunc, or a Program."""

    def default(self, work: WorkloadT, target: TargetT) -> Knobs:
        """Good knobs without measuring. Each is moved to the nearest value in its range; the rest take their first."""
        return {}

    def check(self, work: WorkloadT, target: TargetT, knobs: Knobs) -> None:
        """Raise ScheduleError for a combination that cannot work. It must be quick: the search asks often."""

    def features(self, work: WorkloadT, target: TargetT, knobs: Knobs) -> dict[str, float]:
        """What the cost model sees beside the knobs. Figures relative to the machine carry over between shapes."""
        return {}

    def priority(self, work: WorkloadT, target: TargetT) -> float:
        """Without records, `build` takes the highest. The built-in families are above 0."""
        return 0.0


_registry: dict[tuple[str, str, str], Family[Any, Any]] = {}


def register(family: FamilyT) -> FamilyT:
    """Add a family to every later search and build. It replaces one of the same name, as rerunning a cell should."""
    for attribute in ("name", "op", "target"):
        if not isinstance(getattr(family, attribute, None), str):
            raise ScheduleError(f"The family {family.__name__} needs the class attribute {attribute}, as text.")
    if missing := sorted(getattr(family, "__abstractmethods__", ())):
        raise ScheduleError(f"The family {family.__name__} needs the method {missing[0]}.")
    _registry[family.target, family.op, family.name] = family()
    return family


def families(work: Workload, target: Target) -> dict[str, Family[Any, Any]]:
    """Every family for this operator and kind of target, whether or not it takes the workload."""
    users = dict(_registry)
    # Importing a package of schedules registers them, and must not displace a user's family of the same name.
    importlib.import_module(f"tilescout.schedules.{target.kind}")
    _registry.update(users)
    return {name: family for (kind, op, name), family in _registry.items() if (kind, op) == (target.kind, work.op)}


@dataclass(frozen=True)
class Candidate:
    """One point of a space."""

    family: str
    knobs: Knobs

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])


class Space:
    """The schedules for one workload on one target."""

    def __init__(self, work: Workload, target: Target) -> None:
        if (block_float := getattr(work, "block_float", "none")) != "none" and target.kind != "npu":
            raise ScheduleError(f"{block_float} is an NPU's type, and {target} lacks it. Use the target npu:wormhole.")
        self.work, self.target = work, target
        self.ranges: dict[str, Ranges] = {}
        # The reason that each other family gave.
        self.declined: dict[str, str] = {}
        offered = families(work, target)
        algo = getattr(work, "algo", "auto")
        for name, family in offered.items():
            try:
                if algo != "auto" and family.algo != algo:
                    raise ScheduleError(f"algo={algo} leaves it out.")
                ranges = {knob: list(values) for knob, values in family.knobs(work, target).items()}
                if empty := [knob for knob, values in ranges.items() if not values]:
                    raise ScheduleError(f"the knob {empty[0]} has no values.")
                self.ranges[name] = dict(ranges)
            except ScheduleError as reason:
                self.declined[name] = str(reason)
        # Highest priority first.
        order = sorted(self.ranges, key=lambda name: -offered[name].priority(work, target))
        self.families = {name: offered[name] for name in order}

    def require_any(self) -> None:
        if not self.families:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.declined.items())
            raise ScheduleError(f"No schedule family takes {self.work} on {self.target}.{reasons}")

    def require_family(self, family: str) -> None:
        if family in self.declined:
            raise ScheduleError(f"The family {family} declines {self.work}: {self.declined[family]}")
        if family not in self.families:
            raise ScheduleError(f"There is no family {family} for {self.work.op}. {suggest(family, self.families)}")

    def size(self, family: str) -> int:
        """The number of combinations, legal or not."""
        return math.prod(map(len, self.ranges[family].values()))

    def legal(self, candidate: Candidate) -> bool:
        try:
            self.families[candidate.family].check(self.work, self.target, candidate.knobs)
        except ScheduleError:
            return False
        return True

    def exact(self, family: str, knobs: Mapping[str, Any]) -> Candidate:
        """A user's choice, with defaults for the knobs left out, or an error that says what is wrong with it."""
        self.require_family(family)
        if not isinstance(knobs, Mapping):
            raise ScheduleError(f"knobs must be a dict of names and values, not {knobs!r}.")
        ranges = self.ranges[family]
        chosen = dict(self._snapped(family, {}).knobs)
        for name, value in knobs.items():
            if name not in ranges:
                raise ScheduleError(f"The family {family} has no knob {name}. {suggest(name, ranges)}")
            if value not in ranges[name]:
                raise ScheduleError(f"{name}={value!r} is outside the knob's range: {_list(ranges[name])}.")
            chosen[name] = ranges[name][ranges[name].index(value)]
        self.families[family].check(self.work, self.target, chosen)
        return Candidate(family, chosen)

    def nearest(self, family: str, hint: Mapping[str, Any]) -> Candidate | None:
        """The legal point next to knobs from elsewhere; with no hint, the family's default."""
        if family not in self.families:
            return None
        candidate = self._snapped(family, hint)
        return candidate if self.legal(candidate) else next(self.neighbours(candidate), None)

    def defaults(self) -> list[Candidate]:
        """Each family's default, highest priority first."""
        return [candidate for family in self.families if (candidate := self.nearest(family, {}))]

    def contains(self, candidate: Candidate) -> bool:
        ranges = self.ranges.get(candidate.family)
        if ranges is None or ranges.keys() != candidate.knobs.keys():
            return False
        return all(candidate.knobs[name] in values for name, values in ranges.items()) and self.legal(candidate)

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """The legal points that differ in one knob, smallest step first."""
        ranges = self.ranges[candidate.family]
        steps = [
            (abs(place - values.index(candidate.knobs[name])), name, value)
            for name, values in ranges.items()
            for place, value in enumerate(values[:64])
        ]
        moved = (
            Candidate(candidate.family, candidate.knobs | {name: value})
            for distance, name, value in sorted(steps, key=lambda step: step[0])
            if distance
        )
        return filter(self.legal, moved)

    def sample(self, family: str, generator: random.Random) -> Candidate | None:
        """A uniformly random legal point, unless they are very rare."""
        ranges = self.ranges[family]
        draws = (
            Candidate(family, {name: generator.choice(values) for name, values in ranges.items()}) for _ in range(64)
        )
        return next(filter(self.legal, draws), None)

    def features(self, candidate: Candidate) -> dict[str, float]:
        return self.families[candidate.family].features(self.work, self.target, candidate.knobs)

    def _snapped(self, family: str, hint: Mapping[str, Any]) -> Candidate:
        wanted = self.families[family].default(self.work, self.target) | dict(hint)
        return Candidate(
            family, {name: _closest(values, wanted.get(name)) for name, values in self.ranges[family].items()}
        )


def _closest(values: Sequence[Any], wanted: Any) -> Any:
    if wanted in values:
        return values[values.index(wanted)]
    if isinstance(wanted, int | float) and all(isinstance(value, int | float) for value in values):
        return min(values, key=lambda value: abs(math.asinh(value) - math.asinh(wanted)))
    return values[0]


def _list(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values[:24])) + (", ..." if len(values) > 24 else "")
