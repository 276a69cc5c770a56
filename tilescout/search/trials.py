"""Check, time and log schedules that the user has chosen, without a search."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilescout.backends import Target
from tilescout.errors import ScheduleError
from tilescout.family import Candidate, Family, Knobs, Ranges
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.measure.local import LocalMeasurer
from tilescout.measure.memory import require_memory
from tilescout.measure.trial import Measurer, Trial, require_runnable
from tilescout.ops import Workload
from tilescout.search.session import Session
from tilescout.search.space import Space


def run_trials(
    work: Workload,
    target: Target,
    store: Store,
    candidates: Iterable[Candidate],
    *,
    families: Mapping[str, Family[Any, Any]] | None = None,
    again: bool = False,
    on_record: Callable[[Record], None] | None = None,
    measurer: Measurer | None = None,
) -> list[Record]:
    """A record for each candidate, in order, failures too. The log's own is reused unless `again`.

    `families` adds unregistered ones, by name.
    """
    require_runnable(target)
    require_memory(work, target)
    wanted, extras = list(candidates), families or {}
    space = Space(work, target)
    for name in {candidate.family for candidate in wanted} - extras.keys():
        space.require_family(name)
    session = Session(space, store, math.inf)
    # After the session, which then rebuilds these families' earlier records from their traces.
    space.families |= extras
    found = {} if again else session.reusable(wanted)
    waiting = (each for each in dict.fromkeys(wanted) if each not in found)
    session.writer.require_writable()
    with measurer or LocalMeasurer(target) as measurer:
        in_flight: list[Trial] = []
        while True:
            if trials := session.trials_of(list(itertools.islice(waiting, measurer.room()))):
                measurer.submit(trials)
                in_flight += trials
            if not in_flight:
                return [found[candidate] for candidate in wanted]
            in_flight.remove(trial := measurer.next_finished())
            if trial.error:
                raise trial.error
            record = found[trial.candidate] = session.log(trial, again=True)
            if on_record:
                on_record(record)


def try_function(
    work: Workload,
    target: Target,
    store: Store,
    function: Callable[..., Any],
    name: str = "custom",
    knobs: Knobs | None = None,
) -> Record:
    """One trial of `function(schedule, **knobs)`, which edits a Schedule of the definition or returns another."""
    space = Space(work, target)
    if name in space.families | space.on_request:
        raise ScheduleError(f"There is already a family {name}. Give your schedule another name.")
    family = FunctionFamily(name, function)
    [record] = run_trials(work, target, store, [Candidate(name, knobs or {})], families={name: family}, again=True)
    return record


class FunctionFamily(Family[Workload, Target]):
    """A user's function over a Schedule, with whatever knobs it is given."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        vars(self)["name"] = name
        self._function = function

    def knobs(self, work: Workload, target: Target) -> Ranges:
        return {}

    def schedule(self, work: Workload, target: Target, knobs: Knobs) -> Any:
        import tvm

        schedule = tvm.s_tir.Schedule(work.definition())
        returned = self._function(schedule, **knobs)
        return schedule if returned is None else returned
