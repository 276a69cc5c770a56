"""tilescout's parts for TVM's MetaSchedule, as in `tune_tir(..., space=Space(), builder=Builder())`."""

from tilescout.search.metaschedule.cost_model import CostModel
from tilescout.search.metaschedule.database import Database
from tilescout.search.metaschedule.measure import Builder, Runner
from tilescout.search.metaschedule.space import Space, expand
from tilescout.search.metaschedule.strategy import Strategy

__all__ = ["Builder", "CostModel", "Database", "Runner", "Space", "Strategy", "expand"]
