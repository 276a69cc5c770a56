"""Schedules for a workload that has no record, from the records of near shapes."""

import contextlib
import math
from typing import Any

from tilescout.backends import backend_of
from tilescout.errors import Error
from tilescout.family import Candidate
from tilescout.faults import require_sound_machine
from tilescout.logs.record import fastest
from tilescout.logs.store import Store
from tilescout.ops.functions.function import Function
from tilescout.search.model import CostModel
from tilescout.search.space import Space
from tilescout.search.strategies import guesses
from tilescout.search.transfer import Neighbour, best_knobs, neighbours

# Beyond this many doublings, the machine's own defaults are the better guess.
_REACH = 4.0


def transferred(space: Space, store: Store) -> list[Candidate]:
    """Best first. There are none unless a record is within reach."""
    near = neighbours(space, store)
    if not best_knobs(space, near, _REACH, 1):
        return by_parts(space, store)
    guessed = guesses(space, near, CostModel(space, near), _REACH)
    if space.target.modelled:
        # It can say which is fastest, and the defaults are among them.
        return sorted(guessed, key=lambda each: _modelled_seconds(space, each))
    trusted = _trusted(space, near, guessed)
    return sorted(guessed, key=lambda each: each not in trusted)


def _trusted(space: Space, near: list[Neighbour], guessed: list[Candidate]) -> list[Candidate]:
    """The default, and the guesses with more than the model's opinion for them: no trial will catch a bad one."""
    if not (trusted := space.defaults(every=False)[:1]):
        return guessed
    default, usual = trusted[0], trusted[0].family
    # A search that left the default's family out says nothing against it.
    raced = [each for each in near if any(record.family == usual for record in each.records)]
    trusted += best_knobs(space, [each for each in raced if each.is_twin], _REACH, 1)
    if space.estimate(default):
        return trusted + list(filter(space.estimate, guessed))
    if not backend_of(space.target).knobs_carry_over:
        return trusted
    families = usual, raced and _winner_over(usual, space, raced[0])
    return trusted + [each for each in guessed if each.family in families]


def _winner_over(usual: str, space: Space, nearest: Neighbour) -> str | None:
    """The neighbour's fastest family, if `usual` is the first choice there too."""
    best = fastest(nearest.records)
    if best is None or best.family == usual or nearest.distance > _REACH:
        return None
    with contextlib.suppress(Error):
        theirs = Space(nearest.work, space.target).families
        if next((each for each in theirs if each in space.families), None) == usual:
            return best.family
    return None


def _modelled_seconds(space: Space, candidate: Candidate) -> float:
    from tilescout.backends.compiler import write_program

    try:
        program = write_program(space.families[candidate.family], space.work, space.target, candidate.knobs)
        return backend_of(space.target).modelled_seconds(program, space.work, space.target) or math.inf
    except Exception as error:  # a family may raise anything
        require_sound_machine(error)
        return math.inf


def by_parts(space: Space, store: Store) -> list[Candidate]:
    """For a function of several parts: its usual family, with each part's knobs from that part's operator."""
    if not (isinstance(space.work, Function) and len(space.work.parts) > 1 and space.families):
        return []
    (name, family), knobs = next(iter(space.families.items())), dict[str, Any]()
    for prefix, member in getattr(family, "members", {}).items():
        if member.tuned and not isinstance(member.work, Function):
            for best in transferred(Space(member.work, space.target, member.family.name), store)[:1]:
                knobs |= {prefix + knob: value for knob, value in best.knobs.items()}
    return [each for each in [knobs and space.nearest(name, knobs)] if each]
