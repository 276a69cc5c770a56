"""`tilescout.build`: the best kernel that the log knows, without searching."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilescout import ops, targets
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.kernel import Kernel
from tilescout.errors import BuildError, Error, ScheduleError, TuningError, suggest
from tilescout.logs.record import Record, fastest
from tilescout.logs.store import Folder, Store
from tilescout.measure import backend
from tilescout.measure.memory import require_memory
from tilescout.measure.worker import describe
from tilescout.ops import Workload
from tilescout.search.transfer import near_candidates
from tilescout.space import Candidate, Program, Space
from tilescout.targets import Target

# From the most trusted down. `require` names the least that will do.
_ORIGINS = ("tuned", "transferred", "default")
# Beyond this many doublings, the machine's own defaults are the better guess.
_REACH = 1.1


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
    workload: str | Workload,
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
    work, machine = ops.parse(workload), targets.resolve(target, threads)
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
    from tilescout.measure.program import compile_program, program_hash, write_program

    space = Space(work, target)
    space.require_any()
    allowed = (*_ORIGINS, "given") if require in (None, "default") else _ORIGINS[: _ORIGINS.index(require) + 1]
    rig = backend(target).Rig(work, target)
    problems = []
    for candidate, origin, record in _options(space, store, family, knobs):
        if origin not in allowed and record is None:
            continue
        try:
            scheduler = space.families[candidate.family]
            program = write_program(scheduler, work, target, candidate.knobs)
            if record is not None and record.program == program_hash(program):
                artifact = compile_program(program, work, target)
                return Choice(space, candidate, "tuned", f"when tuned, {record.checked}", program, artifact, record)
            if origin not in allowed:
                continue
            artifact = compile_program(program, work, target)
            verdict = rig.check(artifact, scheduler.error_growth)
            if verdict.problem is None:
                return Choice(space, candidate, origin, verdict.checked, program, artifact, None)
            problems.append(f"{candidate}: {verdict.problem}")
        except Exception as error:
            if isinstance(error, Error) and (origin == "given" or not isinstance(error, BuildError | ScheduleError)):
                raise
            problems.append(f"{candidate}: {describe(error)}")
    if problems:
        raise BuildError(f"No schedule for {work} on {target} works:" + "".join(f"\n  {each}" for each in problems))
    raise TuningError(
        f"{store.folder} has no {require or 'usable'} schedule for {work} on {target} with threads={target.threads}. "
        f'Run: tilescout tune "{work}" --target {target} --threads {target.threads}'
    )


def _options(
    space: Space, store: Store, family: str | None, knobs: Mapping[str, Any] | None
) -> Iterator[tuple[Candidate, str, Record | None]]:
    """Each candidate, with its origin unless its record's program turns out to be the same."""
    exact = space.exact(family, knobs) if family is not None and knobs is not None else None
    if family is not None:
        space.require_family(family)
    records = [each for each in store.with_shipped(space.work.key) if each.measured_on(space.target)]
    if exact:
        yield exact, "given", fastest(record for record in records if record.candidate == exact)
        return

    def wanted(name: str) -> bool:
        return name in space.families and family in (None, name)

    best = fastest(record for record in records if wanted(record.family))
    if best and (candidate := space.nearest(best.family, best.knobs)):
        yield candidate, "transferred", best
    # One that crashed a worker would crash the caller.
    failed = {record.candidate for record in records if not record.ok}
    for candidate in near_candidates(space, store.with_shipped(op=space.work.op), _REACH)[:1]:
        if wanted(candidate.family) and candidate not in failed:
            yield candidate, "transferred", None
    for candidate in space.defaults():
        if wanted(candidate.family) and candidate not in failed:
            yield candidate, "default", None
