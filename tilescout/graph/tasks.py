"""The workloads of a model, for the search."""

from collections import Counter
from collections.abc import Mapping

from tilescout import backends
from tilescout.backends import Target
from tilescout.graph.onnx.reader import OnnxFile, Shapes, Source, parse_shape_options
from tilescout.graph.onnx.state import StateNames
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.graph.passes.partition import has_family
from tilescout.ops import OPERATORS, Workload


def model_workloads(
    path: Source,
    target: str | Target,
    shapes: Shapes | list[str] | None,
    winograd: bool = True,
    state: StateNames = None,
) -> dict[Workload, float]:
    """Each distinct workload that the target has a family for, and how many times one inference runs it.

    `shapes` is a dict, as in `compile`, or the values of `--shape`.
    """
    machine, given = backends.resolve(target), shapes if isinstance(shapes, Mapping) else parse_shape_options(shapes)
    graph = optimised_graph(OnnxFile.read(path), given, machine, None, winograd, state)
    kernels = (tensor["work"] for tensor in graph.order() if tensor.op == "kernel")
    works = [work.with_own_symbols()[0] for work in kernels if work.op in OPERATORS]
    return {work: float(count) for work, count in Counter(works).items() if has_family(work, machine)}
