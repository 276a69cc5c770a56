"""Candidates as traces on a workload's definition.

A family has one sketch, which samples each knob and annotates the root block with the decision. The program is written
from those when the candidate is built. A trace from one of TVM's own spaces is the schedule itself, and its record
keeps its steps.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import Schedule, Trace

from tilescout import ops
from tilescout.errors import ScheduleError
from tilescout.family import Candidate, Knobs
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function, as_logged, as_workload
from tilescout.schedules import stock_trace

# The family of the records whose traces come from TVM's spaces.
SAMPLED = "metaschedule"
_PREFIX = "tilescout."
_WORKLOAD, _FAMILY, _KNOB, _VALUES = (_PREFIX + name for name in ("workload", "family", "knob.", "values."))
_SKETCH_STEPS = ("GetSBlock", "SampleCategorical", "Annotate", "EnterPostproc")


def definition_module(work: Workload) -> Any:
    function = work.definition()
    if not isinstance(function.body, s_tir.SBlockRealize):
        root = s_tir.SBlock([], [], [], "root", function.body)
        function = function.with_body(s_tir.SBlockRealize([], True, root))
    return tvm.IRModule({"main": function})


def sketch(module: Any, work: Workload, family: str, ranges: Mapping[str, Sequence[Any]]) -> Any:
    """The trace of a family, with a sampling step for each knob in the order of `ranges`."""
    schedule = Schedule(module, seed=1)
    root = schedule.get_sblock(module["main"].body.block.name_hint)
    schedule.annotate(root, _WORKLOAD, work.key)
    schedule.annotate(root, _FAMILY, family)
    for name, values in ranges.items():
        choices = list(values)
        if not all(type(value) is int and abs(value) < 2**31 for value in values):
            # MetaSchedule samples only integers, so this decision is a place in a list.
            schedule.annotate(root, _VALUES + name, choices)
            choices = list(range(len(values)))
        schedule.annotate(root, _KNOB + name, schedule.sample_categorical(choices, [1 / len(values)] * len(values)))
    return schedule.trace


def sampling_steps(trace: Any) -> list[Any]:
    return [step for step in trace.insts if step.kind.name == "SampleCategorical"]


def applied(trace: Any, module: Any, seed: int = 1) -> Any:
    """The trace's Schedule. `seed` draws any decisions that it lacks."""
    schedule = Schedule(module, seed=seed)
    trace.apply_to_schedule(schedule, False)
    return schedule


def has_knobs(module: Any) -> bool:
    return _FAMILY in _annotations(module)


def candidate_of(schedule: Any) -> Candidate:
    notes = _annotations(schedule.mod)
    if _FAMILY not in notes:
        return Candidate(SAMPLED, _decisions(schedule.trace))
    decisions = {key.removeprefix(_KNOB): value for key, value in notes.items() if key.startswith(_KNOB)}
    knobs = {name: notes[_VALUES + name][each] if _VALUES + name in notes else each for name, each in decisions.items()}
    return Candidate(notes[_FAMILY], knobs)


def workload_of(module: Any) -> Workload:
    """The workload that a family's trace was applied to. Any other module is its own definition."""
    notes = _annotations(module)
    if _WORKLOAD not in notes:
        return as_workload(module)
    if not notes[_WORKLOAD].startswith(f"{Function.op}:"):
        return ops.parse(notes[_WORKLOAD])
    schedule = Schedule(module)
    root = schedule.get_sblock(module["main"].body.block.name_hint)
    for key in notes:
        if key.startswith(_PREFIX):
            schedule.unannotate(root, key)
    return as_logged(notes[_WORKLOAD], schedule.mod)


def replay_json(trace: Any, work: Workload) -> Any:
    """The Schedule of a trace of either kind from a file. Neither may carry code."""
    steps = trace[0]
    if not any(kind == "Annotate" and attributes == [_FAMILY] for kind, _, attributes, _ in steps):
        return stock_trace.replay(trace, work)
    # Text in braces is a serialised object.
    if any(step[0] not in _SKETCH_STEPS or '"{' in json.dumps(step) for step in steps):
        raise ScheduleError("The trace has other steps beside a family's knobs.")
    schedule = Schedule(definition_module(work))
    Trace.apply_json_to_schedule(trace, schedule)
    return schedule


def _annotations(module: Any) -> dict[str, Any]:
    body = next(iter(module.functions.values())).body
    return dict(body.block.annotations.items()) if isinstance(body, s_tir.SBlockRealize) else {}


def _decisions(trace: Any) -> Knobs:
    """A hash of the steps, and each number that was sampled."""
    steps, decisions = stock_trace.to_json(trace.simplified(True))
    knobs: Knobs = {"sketch": hashlib.blake2b(json.dumps(steps).encode(), digest_size=4).hexdigest()}
    for number, (_, decision) in enumerate(decisions):
        if isinstance(decision, list):
            knobs |= {f"sample{number}_{level}": factor for level, factor in enumerate(decision)}
        else:
            knobs[f"sample{number}"] = decision
    return knobs
