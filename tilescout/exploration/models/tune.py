"""Tune models: search their workloads with weights as cold as they will be, and then race the winners in place."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence

from tilescout import backends
from tilescout.errors import Error
from tilescout.exploration.models.race import Race
from tilescout.graph.tasks import ModelTasks
from tilescout.logs.record import Record
from tilescout.ops import Workload
from tilescout.search.result import Progress, SearchResult
from tilescout.search.tune import SearchOptions, tune_many

# Of a limit on the time.
_SEARCH_SHARE = 0.7


def tune_models(
    models: Sequence[ModelTasks],
    weights: Mapping[Workload, float],
    options: SearchOptions,
    progress: Callable[[Progress], None],
) -> tuple[dict[Workload, SearchResult | Error], list[Record]]:
    """As `tune_many`, for a job that has these models' workloads. It also gives the record of each model's race."""
    if options.ray or options.rpc or (machine := backends.resolve(options.target, options.threads)).modelled:
        return tune_many(weights, options, progress), []
    deadline = time.monotonic() + (options.seconds or math.inf)
    search = dataclasses.replace(options, seconds=options.seconds and _SEARCH_SHARE * options.seconds)
    footprints = {work: model.weight_bytes for model in models for work in model.workloads}
    outcomes = tune_many(weights, search, progress, footprints)
    races = (Race(each.graph, each.name, machine, options.store(options.logs)) for each in models if each.workloads)
    return outcomes, [race.run(deadline) for race in races]
