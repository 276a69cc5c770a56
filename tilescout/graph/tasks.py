"""The workloads of a model, for the search."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tilescout import backends
from tilescout.backends import Target
from tilescout.graph.onnx.reader import OnnxFile, Shapes, Source, parse_shape_options
from tilescout.graph.onnx.state import StateNames
from tilescout.graph.passes.lineups import tunable, workloads_of
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.graph.passes.partition import has_family
from tilescout.graph.tensor import Graph
from tilescout.ops import Workload


@dataclass(frozen=True)
class ModelTasks:
    name: str
    graph: Graph
    # Each distinct workload that the target has a family for, and how many times one inference runs it.
    workloads: dict[Workload, float]

    @classmethod
    def of(cls, name: str, graph: Graph, target: Target) -> Self:
        counts = {work: float(count) for work, count in workloads_of(graph).items() if has_family(work, target)}
        return cls(name, graph, counts)

    @property
    def weight_bytes(self) -> int:
        """What an inference reads of the weights. A gather reads little of its table."""
        read = {each.storage for tensor in self.graph.computed() if tunable(tensor) for each in tensor.inputs}
        return sum(each.bytes for each in read if each.known)


def model_tasks(
    path: Source,
    target: str | Target,
    shapes: Shapes | list[str] | None,
    winograd: bool = True,
    state: StateNames = None,
    fallback: str | None = None,
) -> ModelTasks:
    """`shapes` is a dict, as in `compile`, or the values of `--shape`."""
    machine, given = backends.resolve(target), shapes if isinstance(shapes, Mapping) else parse_shape_options(shapes)
    file = OnnxFile.read(path)
    graph = optimised_graph(file, given, machine, None, winograd, state, fallback)
    return ModelTasks.of(file.name, graph, machine)
