"""The layers of a compiled model that no schedule family wrote, and what share of an inference they take."""

from typing import Any

from tilescout.deploy.execution_plan import RUN
from tilescout.deploy.model import Model
from tilescout.errors import OperandError
from tilescout.exploration.models.explain import layer_seconds
from tilescout.graph.check.samples import sample_inputs
from tilescout.graph.onnx.importer import import_graph
from tilescout.graph.onnx.reader import OnnxFile, Source
from tilescout.ops.layers import RangedMatmul

_MOST_SHARE = 0.1


def generic_layer_warnings(model: Model, source: Source, **options: Any) -> list[str]:
    """One for each that takes over a tenth of the time. `options` are those that the model was imported with."""
    generic = {number: layer for number, layer in enumerate(model.layers) if _is_generic(layer)}
    if not generic:
        return []
    names = ", ".join(dict.fromkeys(layer["name"] for layer in generic.values()))
    untimed = [f"Warning: these layers are generic, and could not be timed here: {names}."]
    if model._executor is None:
        return untimed
    try:
        times = layer_seconds(model.session(), sample_inputs(import_graph(OnnxFile.read(source), **options), mild=True))
    except OperandError:
        return untimed
    return [
        f"Warning: the generic layer {layer['name']} ({layer['op']}, {layer['schedule']}) takes {share:.0%} of the "
        "time, and tuning cannot speed it up. `tilescout explain` shows every layer."
        for number, layer in generic.items()
        if (share := times[number] / sum(times)) > _MOST_SHARE
    ]


def _is_generic(layer: dict[str, Any]) -> bool:
    return layer["schedule"] in ("plain loops", "from Relax") or layer["op"] in (RUN, RangedMatmul.op)
