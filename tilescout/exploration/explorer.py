"""`tilescout.explore`: a workload's space, and schedules tried by hand."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.errors import ScheduleError, suggest
from tilescout.exploration.attempt import Attempt
from tilescout.exploration.sweep import Sweep
from tilescout.exploration.tune import status_line
from tilescout.family import Candidate, Knobs
from tilescout.logs.record import Record, without_replaced
from tilescout.logs.store import Folder, Store
from tilescout.ops import Workload
from tilescout.ops.functions.function import as_workload
from tilescout.report.display import Block, Displayable, Paragraph, Table
from tilescout.report.history import History
from tilescout.search.space import Space
from tilescout.search.trials import run_trials, try_function

MOST_SWEEP_POINTS = 1024
_MOST_VALUES_SHOWN = 16


# A family's name; a function over a `tvm.s_tir.Schedule`; or an earlier schedule, whose knobs are the starting point.
Schedule = str | Callable[..., Any] | Attempt | Record


class Explorer(Displayable):
    """The schedules for one workload on one target. Get one from `tilescout.explore`."""

    def __init__(self, work: Workload, target: Target, store: Store) -> None:
        self.workload, self.target, self._store = work, target, store

    @property
    def families(self) -> dict[str, dict[str, list[Any]]]:
        """The values of each knob of each family that takes the workload."""
        space = self._space()
        return {name: {knob: list(values) for knob, values in space.allowed[name].items()} for name in space.families}

    @property
    def declined(self) -> dict[str, str]:
        """The reason that each other family gave."""
        return self._space().declined

    def attempt(self, schedule: Schedule, /, **knobs: Any) -> Attempt:
        """Check, time and log one schedule. Knobs that are left out keep their defaults."""
        schedule, knobs = _as_function(schedule, knobs)
        if callable(schedule):
            return Attempt(self._try_function(schedule, knobs), self.workload, self.target, self._store, schedule)
        family, start = self._starting_point(schedule)
        candidate = self._space().exact(family, start | knobs)
        [record] = run_trials(self.workload, self.target, self._store, [candidate], again=True)
        return Attempt(record, self.workload, self.target, self._store)

    def sweep(self, schedule: Schedule, /, **knobs: Any) -> Sweep:
        """Try every combination of one or two knobs, given as lists or as `...` for the whole range.

        Other knobs are held at the values given. A family's points that are already in the log are not timed again.
        """
        schedule, knobs = _as_function(schedule, knobs)
        if callable(schedule):
            axes, points = _grid(knobs, {})
            records: list[Record | None] = []
            with status_line() as show:
                for point in points:
                    show(f"point {len(records) + 1} of {len(points)}")
                    records.append(self._try_function(schedule, point))
            return Sweep(str(self.workload), _name(schedule), axes, records)
        space = self._space()
        family, start = self._starting_point(schedule)
        space.require_family(family)
        axes, points = _grid(knobs, space.allowed[family])
        candidates = _candidates(space, family, [start | point for point in points])
        legal, done = [each for each in candidates if each], itertools.count(1)
        with status_line() as show:
            found = run_trials(
                self.workload,
                self.target,
                self._store,
                legal,
                on_record=lambda _: show(f"point {next(done)} of {len(legal)}"),
            )
        by_candidate = dict(zip(legal, found, strict=True))
        return Sweep(str(self.workload), family, axes, [by_candidate[each] if each else None for each in candidates])

    def history(self) -> History:
        """Every trial of this workload and target in the log, from searches and attempts alike.

        One that has an NPU's operands in L1 solves another problem, and is left out.
        """
        logged = self._store.records(self.workload.key)
        records = [each for each in logged if each.measured_on(self.target) and not each.placement]
        return History(str(self.workload), without_replaced(records))

    def _space(self) -> Space:
        """Made afresh, since a later cell may register a family. Those that a search leaves out are shown too."""
        space = Space(self.workload, self.target)
        for family in space.on_request.values():
            space.admit(family)
        return space

    def _try_function(self, function: Callable[..., Any], knobs: Knobs) -> Record:
        return try_function(self.workload, self.target, self._store, function, _name(function), knobs)

    @staticmethod
    def _starting_point(schedule: object) -> tuple[str, Knobs]:
        if isinstance(schedule, str):
            return schedule, {}
        record = getattr(schedule, "record", getattr(schedule, "best", schedule))
        if not isinstance(record, Record):
            kinds = "a family's name, a function over a Schedule, or an earlier attempt or record"
            raise ScheduleError(f"A schedule is {kinds}, not {type(schedule).__name__}.")
        return record.family, record.knobs

    def _blocks(self) -> Iterator[Block]:
        space = self._space()
        yield Paragraph(f"The schedules of {self.workload} on {self.target}")
        for family in space.families:
            default = space.nearest(family, {})
            named = ", searched only when named" * (family in space.on_request)
            yield Paragraph(f"{family}: {space.size(family):,} combinations{named}", strong=True)
            ranges = space.allowed[family].items()
            if rows := [(name, default.knobs[name] if default else "-", _spell(values)) for name, values in ranges]:
                yield Table(("knob", "default", "values"), rows)
        if space.declined:
            yield Table(("declined", "because"), list(space.declined.items()))


def explore(
    workload: Any, target: str | Target = "cpu", *, threads: int | None = None, logs: Folder = None
) -> Explorer:
    """A workload's families and knobs, with `attempt`, `sweep` and `history` to try schedules by hand.

    Parameters
    ----------
    workload : str, Workload, PrimFunc or list of TE tensors
        What to compute, such as "matmul:m=128,n=1536,k=384", or a function of your own.
    target : str or Target
        The machine, such as "cpu", "cuda" or "npu:wormhole". `list_targets` names them.
    threads : int, optional
        How many CPU threads the kernel uses. By default, every CPU that the process may use.
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    """
    (work := as_workload(workload)).require_fixed("Exploring and comparing schedules")
    machine = backends.resolve(target, threads)
    return Explorer(work.on(machine), machine, Store(logs))


def _as_function(schedule: Schedule, knobs: Knobs) -> tuple[Schedule, Knobs]:
    """An attempt that a function made starts from that function."""
    if isinstance(schedule, Attempt) and schedule._function:
        return schedule._function, schedule.record.knobs | knobs
    return schedule, knobs


def _name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "custom"


def _grid(knobs: dict[str, Any], ranges: dict[str, Sequence[Any]]) -> tuple[dict[str, list[Any]], list[Knobs]]:
    """The swept knobs' values, and every point with the last of them changing fastest."""
    axes = {}
    for name, given in knobs.items():
        if given is ...:
            if name not in ranges:
                hint = suggest(name, ranges) if ranges else "List its values."
                raise ScheduleError(f"The knob {name} has no range to sweep. {hint}")
            given = ranges[name]
        if isinstance(given, Iterable) and not isinstance(given, str):
            values = (getattr(each, "item", lambda each=each: each)() for each in given)  # NumPy's numbers as Python's
            axes[name] = list(itertools.islice(values, MOST_SWEEP_POINTS + 1))
    if len(axes) not in (1, 2) or not all(axes.values()):
        raise ScheduleError("A sweep takes one or two knobs with a list of values, as in rows=[2, 4, 6] or rows=... .")
    if math.prod(map(len, axes.values())) > MOST_SWEEP_POINTS:
        raise ScheduleError(f"A sweep has at most {MOST_SWEEP_POINTS:,} points. List fewer values, or use tune.")
    return axes, [knobs | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _candidates(space: Space, family: str, points: list[Knobs]) -> list[Candidate | None]:
    """None for a combination that the family refuses. A misspelt knob or value is an error."""
    found: list[Candidate | None] = []
    ranges, refusals = space.allowed[family], []
    for point in points:
        try:
            found.append(space.exact(family, point))
        except ScheduleError as refusal:
            if not all(value in ranges.get(name, ()) for name, value in point.items()):
                raise
            found.append(None)
            refusals.append(refusal)
    if len(refusals) == len(points):
        raise ScheduleError(f"The family {family} refuses every point of the sweep. The first: {refusals[0]}")
    return found


def _spell(values: Sequence[Any]) -> str:
    shown = values if len(values) <= _MOST_VALUES_SHOWN else [*values[: _MOST_VALUES_SHOWN - 2], "...", values[-1]]
    return ", ".join(map(str, shown))
