"""Schedule families, the programs that they give, and the registry that they join."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from tilescout.backends import BACKENDS, Target
from tilescout.errors import ScheduleError
from tilescout.ops import Workload

# A knob's value is an int or a str.
Knobs = dict[str, Any]
Ranges = dict[str, Sequence[Any]]
WorkloadT = TypeVar("WorkloadT", bound=Workload)
TargetT = TypeVar("TargetT", bound=Target)
FamilyT = TypeVar("FamilyT", bound="type[Family[Any, Any]]")
# The family that serves every operator. It joins a space when it is asked for, or when the operator has no other.
STOCK = "stock"
# In the details of a program for a user's function: every part of it was recognised.
RECOGNISED = "recognised"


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
    """Named knobs and one function that applies them. Subclass it, and decorate the class with `register`.

    Attributes
    ----------
    name : str
        What logs and `family=` call it.
    op : str
        The operator that it schedules, such as "matmul", or a form that several share: "rows".
    other_ops : tuple of str
        Further operators that it takes: "einsum" and "conv" are what is recognised in a user's definition.
    target : str
        The kind of target: "cpu", "cuda" or "npu".
    algo : str, optional
        For a convolution, the value of `algo` that selects this family.
    error_growth : float
        A multiple of the workload's tolerance, for an algorithm that rounds more than a plain sum does.
    on_request : bool
        Whether it joins a search or a build only when `family=` names it. Its records count wherever they replay.
    takes_ranges : bool
        Whether `schedule` takes sizes that are given at call time. The other methods get the largest of them.
    decodes_weights : bool
        Whether it is for a matmul with `weights=int4` or `int8`. It is then offered those alone, and otherwise none.
    takes_block_scales : bool
        Whether it can multiply by the scales of a matmul with `scaling=block`.

    Parameters
    ----------
    work : Workload
        Given to every method. Its fields are attributes.
    target : Target
        Given to every method: the machine, with its registers, caches and threads.
    knobs : dict
        Given to `schedule`, `check` and `features`: one value of each knob.
    """

    name: ClassVar[str]
    op: ClassVar[str]
    other_ops: ClassVar[tuple[str, ...]] = ()
    target: ClassVar[str]
    algo: ClassVar[str | None] = None
    error_growth: ClassVar[float] = 1.0
    on_request: ClassVar[bool] = False
    # Whether a sweep leaves it out where a family of higher priority fits.
    last_resort: ClassVar[bool] = False
    # Whether it spreads a workload over a machine's chips. It is not offered for one chip, or for part of a function.
    several_chips: ClassVar[bool] = False
    takes_ranges: ClassVar[bool] = False
    decodes_weights: ClassVar[bool] = False
    takes_block_scales: ClassVar[bool] = False

    @abstractmethod
    def knobs(self, work: WorkloadT, target: TargetT) -> Ranges:
        """Each knob's values, in order. Raise ScheduleError with the reason to decline the workload."""

    @abstractmethod
    def schedule(self, work: WorkloadT, target: TargetT, knobs: Knobs) -> Any:
        """Return a `tvm.s_tir.Schedule` of `work.definition()`, a PrimFunc, or a Program."""

    def default(self, work: WorkloadT, target: TargetT) -> Knobs:
        """Good knobs without measuring. Each is moved to the nearest value in its range; the rest take their first."""
        return {}

    def complete(self, work: WorkloadT, target: TargetT, given: Knobs) -> Knobs | None:
        """Every knob, with good ones beside those `given`, or None if the defaults will do."""
        return None

    def estimate(self, work: WorkloadT, target: TargetT, knobs: Knobs) -> float | None:
        """A modelled time in seconds, if there is a quick one. It ranks the defaults of the families that give one."""
        return None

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
    """Add a family to every later search and build. Use it as a class decorator.

    Parameters
    ----------
    family : type
        A subclass of `Family`. It replaces one of the same name, operator and target, as rerunning a cell should.
    """
    for attribute in ("name", "op", "target"):
        if not isinstance(getattr(family, attribute, None), str):
            raise ScheduleError(f"The family {family.__name__} needs the class attribute {attribute}, as text.")
    if missing := sorted(getattr(family, "__abstractmethods__", ())):
        raise ScheduleError(f"The family {family.__name__} needs the method {missing[0]}.")
    _registry[family.target, family.op, family.name] = family()
    return family


def families(work: Workload, target: Target) -> dict[str, Family[Any, Any]]:
    """Every family for this operator and kind of target, whether or not it takes the workload."""
    _load_built_in(target.kind)
    return {
        name: family
        for (kind, op, name), family in _registry.items()
        if kind == target.kind and (op in (work.op, work.form) or work.op in family.other_ops)
        if family.decodes_weights == work.has_coded_weights and (target.chips > 1 or not family.several_chips)
    }


def is_built_in(family: Family[Any, Any]) -> bool:
    return type(family).__module__.startswith("tilescout.schedules.")


def built_in_names(kind: str) -> set[str]:
    _load_built_in(kind)
    return {name for (each, _, name), family in _registry.items() if each == kind and is_built_in(family)}


def _load_built_in(kind: str) -> None:
    users = dict(_registry)
    # Importing a package of schedules registers them, and must not displace a user's family of the same name.
    BACKENDS[kind].load_families()
    _registry.update(users)


@dataclass(frozen=True)
class Candidate:
    """One point of a space."""

    family: str
    knobs: Knobs

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])
