"""The parts of a search that a user may replace with MetaSchedule's own. TVM is loaded only if one is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target
from tilescout.errors import TuningError
from tilescout.ops import Workload
from tilescout.search import strategies
from tilescout.search.space import Space

_KINDS = {"strategy": "SearchStrategy", "cost_model": "CostModel", "space": "SpaceGenerator"}


@dataclass(frozen=True)
class Components:
    strategy: Any = "xgboost"
    cost_model: Any = None
    space: Any = None

    def __post_init__(self) -> None:
        if named := isinstance(self.strategy, str):
            strategies.require_name(self.strategy)
        for name, kind in _KINDS.items():
            part = getattr(self, name)
            if named if name == "strategy" else part is None:
                continue
            from tvm.s_tir import meta_schedule

            if not isinstance(part, getattr(meta_schedule, kind)):
                raise TuningError(f"{name} must be an instance of MetaSchedule's {kind}, not {part!r:.80}.")

    def space_for(self, work: Workload, target: Target, family: str | None, knobs: Mapping[str, Any] | None) -> Space:
        if self.space is None:
            return Space(work, target, family, knobs)
        from tilescout.search.metaschedule import space, task

        if isinstance(self.space, space.Space):
            return Space(work, target, family or self.space.family, knobs or self.space.knobs)
        if family is not None or knobs:
            raise TuningError("family and knobs choose among tilescout's families, and a space of TVM's has none.")
        return task.SampledSpace(work, target)
