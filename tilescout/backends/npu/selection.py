"""The fastest schedule that the model finds for a workload, without compiling or running anything."""

from dataclasses import dataclass
from typing import Any

from tilescout.backends.compiler import write_program
from tilescout.backends.npu.compiler import program_figures
from tilescout.backends.npu.target import Npu
from tilescout.family import Candidate, Knobs, Program
from tilescout.ops import Workload
from tilescout.search.space import Space


@dataclass(frozen=True)
class Selection:
    candidate: Candidate
    program: Program
    # As in `explain`: seconds, memory, bytes_moved and the rest.
    figures: dict[str, Any]


def fastest(work: Workload, target: Npu, pinned: Knobs | None = None) -> Selection | None:
    """The default schedule with the `pinned` knobs held, and its program's figures. None if nothing fits."""
    space = Space(work := work.on(target), target, pinned=pinned or None)
    for candidate in space.defaults(every=False):
        program = write_program(space.families[candidate.family], work, target, candidate.knobs)
        return Selection(candidate, program, program_figures(program, work, target))
    return None


def estimated(work: Workload, target: Npu, pinned: Knobs | None = None) -> tuple[Candidate, float] | None:
    """The same schedule and its seconds, without writing its program if the family has an estimate."""
    space = Space(work := work.on(target), target, pinned=pinned or None)
    for candidate in space.defaults(every=False):
        family = space.families[candidate.family]
        if seconds := family.estimate(work, target, candidate.knobs):
            return candidate, seconds
        program = write_program(family, work, target, candidate.knobs)
        return candidate, program_figures(program, work, target)["seconds"]
    return None
