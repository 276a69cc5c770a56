"""A schedule's trace as JSON, and a family that replays one.

A trace can carry code: an annotation may import C or LLVM text, and an index map or a padding value may call any
function. Logs are passed around, so only the steps that rearrange the definition's own statements are replayed.
"""

import re
from typing import Any

import tvm

from tilescout.backends import Target
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Ranges
from tilescout.ops import Workload

_ANNOTATION = re.compile(r"meta_schedule\.\w+|pragma_(auto_unroll_max_step|unroll_explicit)|software_pipeline_\w+")
# Names of variables, blocks, scopes and intrinsics. Serialised expressions never match.
_WORD = re.compile(r'"?[\w.-]*"?')


def to_json(trace: Any) -> Any:
    def plain(value: Any) -> Any:
        return list(map(plain, value)) if isinstance(value, list | tuple) else getattr(value, "value", value)

    return plain(trace.as_json())


def replay(trace: Any, work: Workload) -> Any:
    """The Schedule that the trace makes of the workload's definition."""
    try:
        for kind, inputs, attributes, _ in trace[0]:
            if not _only_words([inputs, attributes]) or (kind == "Annotate" and not _ANNOTATION.fullmatch(*attributes)):
                raise ValueError(f"its step {kind} could carry code")
        schedule = tvm.s_tir.Schedule(work.definition())
        tvm.s_tir.Trace.apply_json_to_schedule(trace, schedule)
    except Exception as error:
        raise ScheduleError(f"The trace does not replay: {str(error).strip().splitlines()[-1][:200]}") from None
    return schedule


def _only_words(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_only_words, value))
    return bool(_WORD.fullmatch(value)) if isinstance(value, str) else isinstance(value, int | float | None)


class Traced(Family[Workload, Target]):
    """Stands in for a family that this process does not have, at the one point whose trace a record kept."""

    def __init__(self, name: str, knobs: Knobs, trace: Any) -> None:
        vars(self)["name"] = name
        self._knobs, self._trace = knobs, trace

    def knobs(self, work: Workload, target: Target) -> Ranges:
        return {name: [value] for name, value in self._knobs.items()}

    def schedule(self, work: Workload, target: Target, knobs: Knobs) -> Any:
        return replay(self._trace, work)
