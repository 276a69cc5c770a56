"""`tilescout.build`: the best kernel that the log knows, without searching."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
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
from tilescout.ops.functions.function import Function, as_workload
from tilescout.search.space import Space
from tilescout.search.transferred import transferred
from tilescout.search.validity import Accept, Rebuilt, RecordValidator, is_current

# From the most trusted down. `require` names the least that will do.
ORIGINS = ("tuned", "transferred", "default")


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
    """Compile and check the best kernel that the log knows. Its `origin` is tuned, transferred, default or given.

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
    require : str, optional
        The least trusted origin that will do: "tuned", "transferred" or "default". Anything less raises TuningError.
    family : str, optional
        Choose only among this family's schedules.
    knobs : dict, optional
        With `family`, exactly this schedule. Knobs that are left out keep their defaults. Without one, only where
        an NPU's operands lie, such as {"weight_in": "l1"}.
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
    check_requirement(require)
    given = knobs if isinstance(knobs, Mapping) else {}
    placement = {name: value for name, value in given.items() if name in backend_of(target).placement_knobs}
    if knobs is not None and family is None and (not placement or placement != knobs):
        raise ScheduleError("knobs belong to a family. Give family= as well.")
    require_memory(work := work.on(target), target)
    space = Space(work, target, family, placement or None)
    space.require_any()
    exact = space.exact(family, knobs) if family is not None and knobs is not None else None
    if work.symbols:
        from tilescout.search.build_range import choose_for_range

        return choose_for_range(space, store, require, family, exact)
    runner = backend_of(target).runner_class()(work, target)
    hints = []
    # The user's own records first: times from another session cannot be compared with them.
    for each in store.and_shipped():
        validator = RecordValidator(space, functools.partial(each.records, work.key))
        if choice := _best_logged(space, runner, each, validator, exact):
            return choice
        hints += [validator.hint] if validator.hint else []
    if choice := _first_working(space, runner, untuned(space, store, hints, exact, require)):
        return choice
    if require in (None, "default"):
        raise TuningError(f"No default schedule for {work} fits {target}:" + "".join(_refusals(space)))
    raise nothing_logged(work, target, store, require)


def _refusals(space: Space) -> Iterable[str]:
    for name in space.families:
        try:
            space.exact(name, {})
        except ScheduleError as error:
            yield f"\n  {name}: {error}"
        else:
            yield f"\n  {name}: the log has a failure of its default. Tune the workload to try other knobs."


def check_requirement(require: str | None) -> None:
    if require not in (None, *ORIGINS):
        raise TuningError(f"require={require!r} is unknown. {suggest(require, ORIGINS)}")


def nothing_logged(work: Workload, target: Target, store: Store, require: str | None) -> TuningError:
    return TuningError(
        f"{store.folder} has no {require or 'usable'} schedule for {work} on {target} with threads={target.threads}. "
        f'Run: tilescout tune "{work}" --target {target} --threads {target.threads}'
    )


def _best_logged(
    space: Space, runner: Runner, store: Store, validator: RecordValidator, exact: Candidate | None
) -> Choice | None:
    """The store's fastest record that still compiles and is right."""

    def fastest(accept: Accept) -> Record | None:
        return store.fastest(space.work.key, lambda record: wanted(record) and accept(record))

    def wanted(record: Record) -> bool:
        if exact is None or exact == record.candidate:
            return True
        # A record may lack a knob that its family has gained since.
        older = record.family == exact.family and record.knobs.items() < exact.knobs.items()
        return older and validator.candidate(record) == exact

    while found := validator.best(fastest):
        try:
            return _tuned(space, runner, found)
        except Exception as error:  # TVM's errors share no narrower base
            require_sound_machine(error)
            validator.reject(found[0], describe(error))
    return None


def untuned(
    space: Space, store: Store, hints: list[Record], exact: Candidate | None, require: str | None
) -> Iterable[tuple[Candidate, str]]:
    """The candidates without a record that `require` allows, each with its origin."""
    if require in (None, "default"):
        return [(exact, "given")] if exact else _guesses(space, store, hints)
    if require == "tuned" or exact:
        return []
    return (each for each in _guesses(space, store, hints) if each[1] == "transferred")


def _first_working(space: Space, runner: Runner, options: Iterable[tuple[Candidate, str]]) -> Choice | None:
    """None if there are no options, and an error if they all fail."""
    problems: list[str] = []
    for candidate, origin in options:
        outcome = _try_candidate(space, runner, candidate, origin)
        if isinstance(outcome, Choice):
            for problem in problems:
                warnings.warn(f"For {space.work}, {candidate.family} stands in for {problem}", stacklevel=3)
            return outcome
        problems.append(f"{candidate}: {outcome}")
    if not problems:
        return None
    if space.target.runnable:
        # A user's function may itself be at fault, which its reference then says.
        runner.warm_up()
    causes = "".join(f"\n  {each}" for each in problems)
    raise BuildError(f"No schedule for {space.work} on {space.target} works:{causes}")


def _try_candidate(space: Space, runner: Runner, candidate: Candidate, origin: str) -> Choice | str:
    """The candidate compiled and checked, or why it does not work."""
    from tilescout.backends.compiler import compile_program, write_program

    family = space.families[candidate.family]
    try:
        program = write_program(family, space.work, space.target, candidate.knobs)
        artifact = compile_program(program, space.work, space.target)
        verdict = runner.check(artifact, family.error_growth)
    except Exception as error:  # a family may raise anything
        require_sound_machine(error)
        if isinstance(error, Error) and (origin == "given" or not isinstance(error, BuildError | ScheduleError)):
            raise
        return describe(error)
    return verdict.problem or Choice(space, candidate, origin, verdict.checked, program, artifact, None)


def _tuned(space: Space, runner: Runner, found: Rebuilt) -> Choice:
    from tilescout.backends.compiler import compile_program

    record, family, program = found
    artifact, checked = compile_program(program, space.work, space.target), f"when tuned, {record.checked}"
    # A search fully checks only the candidates that take the lead, and this may be any of them.
    same = is_current(record, program) and not space.target.modelled
    if not same or FULLY_CHECKED not in checked:
        verdict = runner.check(artifact, family.error_growth, checked if same else None)
        if verdict.problem:
            raise BuildError(verdict.problem)
        checked = verdict.checked
    if record.family not in space.families:
        space.admit(family)
    return Choice(space, record.candidate, "tuned", checked, program, artifact, record)


def _guesses(space: Space, store: Store, hints: list[Record]) -> Iterator[tuple[Candidate, str]]:
    """The knobs of a family that has changed, the model's pick from near shapes, and the defaults."""
    validator = RecordValidator(space)
    # One that crashed a worker would crash the caller.
    failed = {
        each.candidate: each
        for one in store.and_shipped()
        for each in one.failures(space.work.key)
        if validator.is_valid(each)
    }
    if failed and (defaults := space.defaults()) and (failure := failed.get(defaults[0])):
        cause = f"Its record says {failure.outcome}: {failure.cause}"
        warnings.warn(f"For {space.work}, the default {failure.candidate} is passed over. {cause}", stacklevel=3)
    seen = set(failed)
    for record in hints:
        if (candidate := space.nearest(record.family, record.knobs)) and candidate not in seen:
            seen.add(candidate)
            yield candidate, "transferred"
    if candidate := next((each for each in transferred(space, store) if each not in seen), None):
        seen.add(candidate)
        yield candidate, "transferred"
    yield from ((candidate, "default") for candidate in space.defaults() if candidate not in seen)
    # If no recognised kernel passes the check, a function can still be scheduled as it is written.
    fallback = backend_of(space.target).fallback_family() if isinstance(space.work, Function) else None
    if fallback and not space.narrowed and fallback.name not in space.families:
        space.admit(fallback)
        yield from ((candidate, "default") for candidate in [space.nearest(fallback.name, {})] if candidate)
