"""The parts of a search that a user may replace with MetaSchedule's own. TVM is loaded only if one is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target
from tilescout.errors import TuningError
from tilescout.logs.store import Folder, Store
from tilescout.ops import Workload
from tilescout.search import strategies
from tilescout.search.space import Space

_KINDS = {
    "strategy": "SearchStrategy",
    "cost_model": "CostModel",
    "space": "SpaceGenerator",
    "builder": "Builder",
    "runner": "Runner",
    "database": "Database",
}


@dataclass(frozen=True, kw_only=True)
class Components:
    strategy: Any = "xgboost"
    cost_model: Any = None
    space: Any = None
    builder: Any = None
    runner: Any = None
    database: Any = None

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

    def foreign(self, name: str) -> Any:
        """The builder, the runner or the database, unless it is tilescout's own, which every search has anyway."""
        if (part := getattr(self, name)) is None:
            return None
        from tilescout.search.metaschedule import database, measure

        return None if isinstance(part, measure.Builder | measure.Runner | database.Database) else part

    def store(self, logs: Folder) -> Store:
        """tilescout's own `Database` is another way to name the folder of logs."""
        if self.database is None or self.foreign("database") is not None:
            return Store(logs)
        if logs is not None and Store(logs).folder != self.database.store.folder:
            raise TuningError("logs and database name different folders. Give one of them.")
        return self.database.store

    def space_for(self, work: Workload, target: Target, family: str | None, knobs: Mapping[str, Any] | None) -> Space:
        if self.space is None:
            return Space(work, target, family, knobs)
        from tilescout.search.metaschedule import space, task

        if isinstance(self.space, space.Space):
            return Space(work, target, family or self.space.family, knobs or self.space.knobs)
        if family is not None or knobs:
            raise TuningError("family and knobs choose among tilescout's families, and a space of TVM's has none.")
        return task.SampledSpace(work, target)
