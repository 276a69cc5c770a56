"""`tilescout.compile`: an ONNX model as one callable, from the best kernels that the log knows."""

from tilescout import targets
from tilescout.deploy.model import Model
from tilescout.graph.assemble import assemble
from tilescout.graph.code import code_for
from tilescout.graph.optimise import optimised_graph
from tilescout.graph.reader import OnnxFile, Shapes, Source
from tilescout.graph.tensor import Graph
from tilescout.logs.store import Folder, Store
from tilescout.targets import Target


def compile(
    model: Source,
    target: str | Target = "cpu",
    *,
    shapes: Shapes | None = None,
    threads: int | None = None,
    logs: Folder = None,
    require: str | None = None,
) -> Model:
    """Compile an .onnx file or an `onnx.ModelProto`, without searching.

    `shapes` gives inputs their shapes, or named dimensions their sizes. `require="tuned"` raises instead of guessing.
    """
    machine, store, file = targets.resolve(target, threads), Store(logs), OnnxFile.read(model)
    return compile_graph(optimised_graph(file, shapes, machine, store), file.name, machine, store, require)


def compile_graph(graph: Graph, name: str, target: Target, store: Store, require: str | None = None) -> Model:
    codes = code_for(graph.computed(), target, store, require)
    return Model(assemble(graph, codes, target, name), runnable=target.runnable)
