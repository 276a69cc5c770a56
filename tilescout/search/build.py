"""`tilescout.build`: the best kernel that the log knows, without searching."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilescout import backends
from tilescout.backends import Target, backend_of
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.kernel import Kernel
from tilescout.errors import BuildError, Error, ScheduleError, TuningError, suggest
from tilescout.family import Candidate, Program
from tilescout.faults import require_sound_machine
from tilescout.logs.record import Record
from tilescout.logs.store import Folder, Store
from tilescout.measure.memory import require_memory
from tilescout.measure.runner import FULLY_CHECKED, Runner
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.ops.function import as_workload
from tilescout.search.history import Accept, History, Rebuilt, is_current
from tilescout.search.model import CostModel
from tilescout.search.space import Space
from tilescout.search.strategies import guesses
from tilescout.search.transfer import best_knobs, neighbours

# From the most trusted down. `require` names the least that will do.
_ORIGINS = ("tuned", "transferred", "default")
# Beyond this many doublings, the machine's own defaults are the better guess.
_REACH = 4.0


@dataclass(frozen=True)
class Choice:
    """A compiled and checked schedule, and where it came from."""

    space: Space
    candidate: Candidate
    origin: str
    checked: str
    program: Program
    artifact: Artifact
    # The record that makes it tuned, if it is.
    record: Record | None

    def kernel(self) -> Kernel:
        about = {
            "workload": str(self.space.work),
            "target": self.space.target.identity,
            "origin": self.origin,
            "family": self.candidate.family,
            "knobs": self.candidate.knobs,
            "checked": self.checked,
        }
        return Kernel.create(self.artifact, about)


def build(
    workload: Any,
    target: str | Target = "cpu",
    *,
    threads: int | None = None,
    logs: Folder = None,
    require: str | None = None,
    family: str | None = None,
    knobs: Mapping[str, Any] | None = None,
) -> Kernel:
    """Compile a checked kernel. Its `origin` says whether it is tuned, transferred, a default or given.

    `require="tuned"` raises instead of guessing. `family` alone narrows the choice; with `knobs` it is exact.
    """
    work, machine = as_workload(workload), backends.resolve(target, threads)
    return choose(work, machine, Store(logs), require, family, knobs).kernel()


def choose(
    work: Workload,
    target: Target,
    store: Store,
    require: str | None = None,
    family: str | None = None,
    knobs: Mapping[str, Any] | None = None,
) -> Choice:
    """The first schedule, in order of trust, that compiles and is right."""
    if require not in (None, *_ORIGINS):
        raise TuningError(f"require={require!r} is unknown. {suggest(require, _ORIGINS)}")
    if knobs is not None and family is None:
        raise ScheduleError("knobs belong to a family. Give family= as well.")
    require_memory(work, target)
    from tilescout.backends.compiler import compile_program, write_program

    space = Space(work, target, family)
    space.require_any()
    exact = space.exact(family, knobs) if family is not None and knobs is not None else None
    runner = backend_of(target).runner_class()(work, target)
    histories = []
    # The user's own records first: times from another session cannot be compared with them.
    for each in store.and_shipped():
        histories.append(history := History(space, functools.partial(each.records, work.key)))
        while found := history.best(functools.partial(_fastest, each, work, exact)):
            try:
                return _tuned(space, runner, found)
            except Exception as error:  # TVM's errors share no narrower base
                require_sound_machine(error)
                history.reject(found[0], describe(error))

    allowed = (*_ORIGINS, "given") if require in (None, "default") else _ORIGINS[: _ORIGINS.index(require) + 1]
    hints = [history.hint for history in histories if history.hint]
    options = [(exact, "given")] if exact else () if require == "tuned" else _guesses(space, store, hints)
    problems: list[str] = []
    for candidate, origin in options:
        if origin not in allowed:
            continue
        try:
            scheduler = space.families[candidate.family]
            program = write_program(scheduler, work, target, candidate.knobs)
            artifact = compile_program(program, work, target)
            verdict = runner.check(artifact, scheduler.error_growth)
        except Exception as error:  # a family may raise anything
            require_sound_machine(error)
            if isinstance(error, Error) and (origin == "given" or not isinstance(error, BuildError | ScheduleError)):
                raise
            problems.append(f"{candidate}: {describe(error)}")
            continue
        if verdict.problem is None:
            for problem in problems:
                warnings.warn(f"For {work}, {candidate.family} stands in for {problem}", stacklevel=2)
            return Choice(space, candidate, origin, verdict.checked, program, artifact, None)
        problems.append(f"{candidate}: {verdict.problem}")
    if problems:
        if target.runnable:
            # A user's function may itself be at fault, which its reference then says.
            runner.warm_up()
        raise BuildError(f"No schedule for {work} on {target} works:" + "".join(f"\n  {each}" for each in problems))
    raise TuningError(
        f"{store.folder} has no {require or 'usable'} schedule for {work} on {target} with threads={target.threads}. "
        f'Run: tilescout tune "{work}" --target {target} --threads {target.threads}'
    )


def _tuned(space: Space, runner: Runner, found: Rebuilt) -> Choice:
    from tilescout.backends.compiler import compile_program

    record, scheduler, program = found
    artifact, checked = compile_program(program, space.work, space.target), f"when tuned, {record.checked}"
    # A search fully checks only the candidates that take the lead, and this may be any of them.
    same = is_current(record, program) and not space.target.modelled
    if not same or FULLY_CHECKED not in checked:
        verdict = runner.check(artifact, scheduler.error_growth, checked if same else None)
        if verdict.problem:
            raise BuildError(verdict.problem)
        checked = verdict.checked
    if record.family not in space.families:
        space.admit(scheduler)
    return Choice(space, record.candidate, "tuned", checked, program, artifact, record)


def _fastest(store: Store, work: Workload, exact: Candidate | None, accept: Accept) -> Record | None:
    return store.fastest(work.key, lambda record: exact in (None, record.candidate) and accept(record))


def _guesses(space: Space, store: Store, hints: list[Record]) -> Iterator[tuple[Candidate, str]]:
    """The knobs of a family that has changed, the model's pick from near shapes, and the defaults."""
    history = History(space)
    # One that crashed a worker would crash the caller.
    seen = {
        each.candidate for one in store.and_shipped() for each in one.failures(space.work.key) if history.holds(each)
    }
    for record in hints:
        if (candidate := space.nearest(record.family, record.knobs)) and candidate not in seen:
            seen.add(candidate)
            yield candidate, "transferred"
    near = neighbours(space, store)
    if best_knobs(space, near, _REACH, 1):
        for candidate in [each for each in guesses(space, near, CostModel(space, near), _REACH) if each not in seen][
            :1
        ]:
            seen.add(candidate)
            yield candidate, "transferred"
    yield from ((candidate, "default") for candidate in space.defaults() if candidate not in seen)
