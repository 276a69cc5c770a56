"""From a region's graph to a model, by way of a search if the options ask for one."""

from collections import Counter
from typing import Any

import torch

from tilescout import backends
from tilescout.deploy.model import Model
from tilescout.exploration.models.tune import tune_models
from tilescout.graph.compile import compile_graph
from tilescout.graph.passes.lineups import Lineup, latest_race
from tilescout.graph.passes.optimise import optimise
from tilescout.graph.passes.siblings import stack_products
from tilescout.graph.tasks import ModelTasks
from tilescout.graph.tensor import Graph
from tilescout.logs.store import Store
from tilescout.ops.einsum import Einsum
from tilescout.search.tune import SearchOptions
from tilescout.torch_backend.options import Options

_NAME = "region"


class GraphCompiler:
    def __init__(self, device: torch.device, options: Options) -> None:
        self._options = options
        self._target = backends.resolve(device.type, None if device.type == "cuda" else options.thread_count)
        # A build for other weights compiles and tunes nothing again.
        self._compiled: dict[Any, Any] = {}
        self._tuned: set[Any] = set()

    def __call__(self, graph: Graph) -> Model:
        options, store = self._options, Store(self._options.logs)
        optimise(graph, self._target, options.winograd, decoder=True)
        if self._target.kind == "cuda":
            # There, products that run one after another each leave multiprocessors idle at their ends.
            stack_products(graph, self._target)
        if options.seconds is not None or options.trials is not None:
            self._tune(graph)
        Lineup.of(latest_race(graph, self._target, store)).apply(graph)
        return compile_graph(graph, _NAME, self._target, store, options.require, self._compiled)

    def _tune(self, graph: Graph) -> None:
        """A workload that the time does not reach keeps its default schedule."""
        options, tasks = self._options, ModelTasks.of(_NAME, graph, self._target)
        search = SearchOptions(target=self._target, logs=options.logs, trials=options.trials, seconds=options.seconds)
        works = (each.attributes.get("work") for each in graph.computed())
        merged = Counter[Any](work for work in works if isinstance(work, Einsum))
        if new := {work: count for work, count in {**tasks.workloads, **merged}.items() if work not in self._tuned}:
            tune_models([tasks], new, search, lambda progress: None)
            self._tuned.update(new)
