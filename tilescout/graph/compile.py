"""`tilescout.compile`: an ONNX model as one callable, from the best kernels that the log knows."""

from tilescout import backends
from tilescout.backends import Target
from tilescout.deploy.model import Model
from tilescout.graph.check.stepper import step_tensors
from tilescout.graph.check.verify import verify
from tilescout.graph.lower.assemble import assemble
from tilescout.graph.lower.code import code_for
from tilescout.graph.onnx.reader import OnnxFile, Shapes, Source
from tilescout.graph.onnx.state import StateNames
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.graph.tensor import Graph
from tilescout.logs.store import Folder, Store

# The host simulates this much of an NPU's arithmetic in about five seconds.
_MOST_SIMULATED_FLOPS = 2e10


def compile(
    model: Source,
    target: str | Target = "cpu",
    *,
    shapes: Shapes | None = None,
    threads: int | None = None,
    logs: Folder = None,
    require: str | None = None,
    check: bool = True,
    winograd: bool = True,
    state: StateNames = None,
    fallback: str | None = None,
) -> Model:
    """Compile an .onnx file or an `onnx.ModelProto`, without searching.

    Parameters
    ----------
    model : path or ModelProto
        The path of an .onnx file, or an `onnx.ModelProto`.
    target : str or Target
        The machine to compile for, such as "cpu", "cuda" or "npu:wormhole".
    shapes : dict, optional
        The shapes of inputs, or the sizes of named dimensions, by name. A range, as in "1..512", is read at call time.
    threads : int, optional
        CPU threads to compile for. By default all that this process may use.
    logs : path, optional
        The folder of tuning logs from which kernels are taken.
    require : str, optional
        "tuned" raises an error for a kernel that the logs do not have, instead of choosing one.
    check : bool
        Run the model once on sample inputs, and compare it with the graph as it is written.
    winograd : bool
        Whether convolutions may use Winograd's algorithm, which rounds more than direct sums.
    state : dict or "auto", optional
        For outputs that are inputs in the next call, such as a cache of keys, the input's name by the output's. The
        model keeps them, so they are neither passed nor returned. "auto" pairs them by their usual names.
    fallback : str, optional
        With "onnxruntime", nodes that cannot be compiled run in ONNX Runtime, which the model then needs.
    """
    machine, store, file = backends.resolve(target, threads), Store(logs), OnnxFile.read(model)
    graph = optimised_graph(file, shapes, machine, store, winograd, state, fallback)
    compiled = compile_graph(graph, file.name, machine, store, require)
    if check:
        _check(compiled, file, graph, machine, store)
    return compiled


def compile_graph(
    graph: Graph, name: str, target: Target, store: Store, require: str | None = None, compiled: dict | None = None
) -> Model:
    codes = code_for(graph, target, store, require, compiled)
    return Model(assemble(graph, codes, target, name), runnable=target.runnable)


def _check(model: Model, file: OnnxFile, graph: Graph, target: Target, store: Store) -> None:
    """If the model cannot run here, check the same graph built for this CPU, which still finds a wrong rewrite."""
    obstacle = _obstacle(graph, target)
    runs = compile_graph(graph, file.name, backends.resolve("cpu", None), store) if obstacle else model
    findings = verify(file, graph, runs)
    how = f"against {findings.against}, on sample inputs" + f" of {findings.calls} sizes" * bool(graph.ranges)
    if obstacle:
        how = f"only as built for this CPU, since {obstacle}: {how}"
    doubts = [findings.doubts.get(tensor) for tensor in step_tensors(graph, model)]
    reasons = list(dict.fromkeys(filter(None, doubts)))
    count = f"{doubts.count(None)} of {len(doubts)} layers" if reasons else "every layer"
    summary = f"{count}, {how}" + (f". Not the others: {'; '.join(reasons[:3])}" if reasons else "")
    model._record_check(summary, [f"not checked: {doubt}" if doubt else f"in the model, {how}" for doubt in doubts])


def _obstacle(graph: Graph, target: Target) -> str | None:
    if not target.runnable:
        return f"this machine cannot run {target}"
    simulated = sum(each["work"].flops for each in graph.computed() if each.attributes.get("npu"))
    return "it is too large to simulate" if simulated > _MOST_SIMULATED_FLOPS else None
