"""What to try next on an NPU. A knob is named only with a value that it does not have, and that the model favours."""

import contextlib
from typing import Any

from tilescout.backends import backend_of
from tilescout.backends.compiler import write_program
from tilescout.backends.npu.compiler import program_figures
from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Knobs, is_built_in
from tilescout.search.build import Choice

# A smaller gain is within the search's own tolerance.
_LEAST_GAIN = 0.02


def knob_advice(choice: Choice, cycles: int) -> str:
    """The default's knobs, if they are faster, and the operands that it would pay to keep in L1."""
    space, family, knobs = choice.space, choice.candidate.family, choice.candidate.knobs
    # A schedule that is replayed from its trace has no knobs to move.
    if family not in space.ranges or not is_built_in(space.families[family]):
        return ""
    sentences, default = [], space.nearest(family, {})
    changes = {name: value for name, value in default.knobs.items() if knobs[name] != value} if default else {}
    if changes and (gain := _gain(choice, knobs | changes, cycles)):
        sentences.append(f"Try {', '.join(f'{name}={value}' for name, value in changes.items())}: {gain}.")
    in_dram = [name for name in backend_of(space.target).placement_knobs if knobs.get(name) == "dram"]
    if gains := [f"{name}=l1, {gain}" for name in in_dram if (gain := _gain(choice, knobs | {name: "l1"}, cycles))]:
        sentences.append(f"If the neighbouring layers can keep an operand in L1: {'; '.join(gains)}.")
    return " ".join(sentences)


def _gain(choice: Choice, knobs: Knobs, cycles: int) -> str | None:
    work, target, family = choice.space.work, choice.space.target, choice.space.families[choice.candidate.family]
    assert isinstance(target, Npu)
    figures: dict[str, Any] = {"cycles": cycles}
    with contextlib.suppress(ScheduleError):
        family.check(work, target, knobs)
        figures = program_figures(write_program(family, work, target, knobs), work, target)
    gain = 1 - figures["cycles"] / cycles
    return f"{gain:.0%} less time" if gain > _LEAST_GAIN else None
