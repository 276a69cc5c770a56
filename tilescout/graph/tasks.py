"""The workloads of a model, for the search."""

from collections import Counter

from tilescout import backends
from tilescout.backends import Target
from tilescout.graph.onnx.reader import OnnxFile, Source, parse_shape_options
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.graph.passes.partition import has_family
from tilescout.ops import OPERATORS, Workload


def model_workloads(
    path: Source, target: str | Target, shape_options: list[str] | None, winograd: bool = True
) -> dict[Workload, float]:
    """Each distinct workload that the target has a family for, and how many times one inference runs it."""
    machine = backends.resolve(target)
    graph = optimised_graph(OnnxFile.read(path), parse_shape_options(shape_options), machine, None, winograd)
    works = [tensor["work"] for tensor in graph.order() if tensor.op == "kernel" and tensor["work"].op in OPERATORS]
    return {work: float(count) for work, count in Counter(works).items() if has_family(work, machine)}
