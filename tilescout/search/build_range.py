"""`build` for a range of sizes: a schedule for each band, joined in one kernel with one copy of the weights."""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilescout.backends import Target, backend_of
from tilescout.backends.compiler import compile_program, join_bands, schedule
from tilescout.deploy.artifact import Artifact
from tilescout.errors import BuildError, ScheduleError
from tilescout.family import Candidate, Family, Program
from tilescout.logs.record import ranked, without_replaced
from tilescout.logs.store import Store
from tilescout.search.build import ORIGINS, Choice, nothing_logged, untuned
from tilescout.search.ranges import Band, bands
from tilescout.search.space import Space
from tilescout.search.validity import RecordValidator

# So many of each family's fastest records are tried for one that lays the weights out as the higher bands do.
_MOST_RECORDS = 4


@dataclass(frozen=True)
class _Pick:
    band: Band
    family: Family[Any, Any]
    candidate: Candidate
    origin: str

    def program(self, target: Target) -> Program:
        return _written(self.family, self.band, target, self.candidate)


@functools.lru_cache(maxsize=32)
def _written(family: Family[Any, Any], band: Band, target: Target, candidate: Candidate) -> Program:
    return schedule(family, band.work, target, candidate.knobs)


def choose_for_range(
    space: Space, store: Store, require: str | None, family: str | None, exact: Candidate | None
) -> Choice:
    """See `choose`. An `exact` schedule serves the whole range."""
    work, target, parts = space.work, space.target, bands(space.work, space.target)
    chooser = _Chooser(target, store, require, family, exact)
    while picks := chooser.picks([parts[-1].down_to(parts[0])] if exact else parts):
        program = join_bands(work, target, [(each.band.condition, each.program(target)) for each in picks])
        artifact = compile_program(program, work, target)
        checked, wrong = _check(picks, artifact, target)
        if wrong is None:
            for problem in chooser.problems:
                warnings.warn(f"For {work}, another schedule stands in for {problem}", stacklevel=4)
            origin = picks[0].origin if exact else max((each.origin for each in picks), key=ORIGINS.index)
            return Choice(space, _joined(picks), origin, checked, program, artifact, None)
        chooser.reject(wrong, checked)
    if not (causes := "".join(f"\n  {each}" for each in chooser.problems or chooser.refusals)):
        raise nothing_logged(work, target, store, require)
    raise (BuildError if chooser.problems else ScheduleError)(f"No schedule for {work} on {target} works:{causes}")


class _Chooser:
    def __init__(
        self, target: Target, store: Store, require: str | None, family: str | None, exact: Candidate | None
    ) -> None:
        self._target, self._store, self._require, self._family, self._exact = target, store, require, family, exact
        self._wrong: set[Candidate] = set()
        self.problems: list[str] = []
        self.refusals: list[str] = []

    def reject(self, pick: _Pick, problem: str) -> None:
        self._wrong.add(pick.candidate)
        self.problems.append(f"{pick.candidate}: {problem}")

    def picks(self, parts: list[Band]) -> list[_Pick]:
        """From the lowest band up. The highest decides the weights' layout, and a band that has nothing to match it
        joins the one above. Empty if the highest has no schedule.
        """
        picks: list[_Pick] = []
        for band in reversed(parts):
            options = list(self._options(band)) if self._require not in (None, "default") else None
            if options == []:
                return []
            pick = next((each for each in options or self._options(band) if self._suits(each, picks)), None)
            if pick and not (picks and pick.candidate == picks[-1].candidate and pick.origin == picks[-1].origin):
                picks.append(pick)
            elif not picks:
                return []
            else:
                picks[-1] = replace(picks[-1], band=picks[-1].band.down_to(band))
        return picks[::-1]

    def _suits(self, pick: _Pick, higher: list[_Pick]) -> bool:
        if pick.candidate in self._wrong:
            return False
        if higher and pick.candidate == higher[-1].candidate:
            return True
        try:
            modules = [each.program(self._target).module for each in (pick, *higher[:1])]
        except ScheduleError as reason:
            self.refusals.append(f"{pick.candidate}: {reason}")
            return False
        ours, *theirs = map(backend_of(self._target).preparation, modules)
        return theirs in ([], [ours])

    def _options(self, band: Band) -> Iterator[_Pick]:
        """In order of trust. Each is made legal for the band's largest sizes."""
        try:
            space, sampled = (Space(each, self._target, self._family) for each in (band.work, band.sample))
        except ScheduleError:  # the caller's family declines a band of small sizes, which then joins the next
            return
        guesses = untuned(sampled, self._store, [], self._exact, self._require)
        for point, origin in itertools.chain(self._tuned(sampled), guesses):
            if legal := self._exact or space.nearest(point.family, point.knobs):
                yield _Pick(band, space.families[legal.family], legal, origin)

    def _tuned(self, space: Space) -> Iterator[tuple[Candidate, str]]:
        validator = RecordValidator(space)
        for store in self._store.and_shipped():
            tried = Counter[str]()
            for record in ranked(without_replaced(filter(validator.is_valid, store.records(space.work.key)))):
                wanted = record.family in space.families and tried[record.family] < _MOST_RECORDS
                if wanted and (point := validator.candidate(record)) and self._exact in (None, point):
                    tried[point.family] += 1
                    yield point, "tuned"


def _check(picks: list[_Pick], artifact: Artifact, target: Target) -> tuple[str, _Pick | None]:
    """How it was checked, or else what is wrong and in which band. Each family meets the edge cases once."""
    work = picks[0].band.whole
    ends = [{each.name: getattr(each, end) for each in work.symbols} for end in ("lowest", "highest")]
    trials = [*((each, each.band.ragged_sizes()) for each in picks), (picks[0], ends[0]), (picks[-1], ends[1])]
    # The last band of a family has its most general code.
    fully = {each.family.name: place for place, each in enumerate(picks)}.values()
    done, checked = dict[str, None](), ""
    for place, (pick, sizes) in enumerate(trials):
        if (where := " ".join(f"{name}={size}" for name, size in sizes.items())) in done:
            continue
        runner = backend_of(target).runner_class()(work.at(sizes), target)
        if place not in fully:
            runner.edge_cases = []
        verdict = runner.check(artifact.at(sizes), pick.family.error_growth)
        if verdict.problem:
            return f"at {where}, {verdict.problem}", pick
        if not target.runnable:
            return verdict.checked, None
        done[where], checked = None, f"at {where}: {verdict.checked}" if place in fully else checked
    return f"at {', '.join(done)}, against the reference and between guard bytes; {checked}", None


def _joined(picks: list[_Pick]) -> Candidate:
    """As in `stream+packed`, with each knob after its band: `1..8.rows`."""
    if len(picks) == 1:
        return picks[0].candidate
    knobs = {
        f"{each.band.part.lowest}..{each.band.part.highest}.{name}": value
        for each in picks
        for name, value in each.candidate.knobs.items()
    }
    return Candidate("+".join(each.candidate.family for each in picks), knobs)
