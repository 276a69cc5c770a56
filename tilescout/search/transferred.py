"""Schedules for a workload that has no record, from the records of near shapes."""

import math
from typing import Any

from tilescout.backends import backend_of
from tilescout.family import Candidate
from tilescout.faults import require_sound_machine
from tilescout.logs.store import Store
from tilescout.ops.functions.function import Function
from tilescout.search.model import CostModel
from tilescout.search.space import Space
from tilescout.search.strategies import guesses
from tilescout.search.transfer import best_knobs, neighbours

# Beyond this many doublings, the machine's own defaults are the better guess.
_REACH = 4.0


def transferred(space: Space, store: Store) -> list[Candidate]:
    """Best first. There are none unless a record is within reach."""
    near = neighbours(space, store)
    if not best_knobs(space, near, _REACH, 1):
        return by_parts(space, store)
    guessed = guesses(space, near, CostModel(space, near), _REACH)
    # A modelled target can say which is fastest, and the defaults are among them.
    return sorted(guessed, key=lambda each: _modelled_seconds(space, each)) if space.target.modelled else guessed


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
