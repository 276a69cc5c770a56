"""What a model's layers take on the target: timed on a CPU or a GPU, and modelled on an NPU."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilescout import backends
from tilescout.backends import Target
from tilescout.backends.backend import PlanOptions
from tilescout.errors import ModelError, TargetError
from tilescout.exploration.models.clocks import layer_timer
from tilescout.exploration.quantisation.calibration import IntegerTypes
from tilescout.exploration.quantisation.network import Layer
from tilescout.exploration.quantisation.writer import Writer
from tilescout.graph.check.reference import Arrays
from tilescout.graph.compile import compile
from tilescout.graph.onnx.fallback import REMEDY
from tilescout.graph.passes.partition import has_family
from tilescout.logs.store import Folder, Store
from tilescout.measure import timing
from tilescout.ops import Matmul

_PASSES, _SECONDS = 9, 0.2


class Times(NamedTuple):
    total: float
    # Each with the passes that quantise its input.
    layers: dict[Layer, float]
    modelled: bool


def integer_types(target: Target) -> IntegerTypes:
    """Unsigned activations if it has them, since they need no zero point after a ReLU."""
    if not target.runnable:
        raise TargetError(f"This machine cannot run {target}, so it cannot time the layers. Quantise on one that can.")
    for dtype in ("uint8", "int8"):
        if has_family(Matmul.create({"m": 64, "n": 64, "k": 64, "dtype": dtype, "const_b": True}), target):
            return IntegerTypes(dtype, backends.backend_of(target).largest_weight(target))
    raise TargetError(f"{target} has no 8-bit integer type, so a quantised model would gain nothing on it.")


@contextmanager
def without_fallback() -> Iterator[None]:
    """The advice that `compile` gives for an unsupported node names an option that `quantize` lacks."""
    try:
        yield
    except ModelError as error:
        advice = "Quantising times the whole model in tilescout, so replace such nodes."
        error.args = (str(error).replace(REMEDY, advice),)
        raise


def times_of(writer: Writer, sample: Arrays, target: Target, logs: Folder) -> Times:
    """On a CPU or a GPU, this also checks each compiled layer against ONNX Runtime."""
    proto, shapes = writer.model(), {name: x.shape for name, x in sample.items()}
    if plan := backends.backend_of(target).plan_model(proto, shapes, target, Store(logs), PlanOptions()):
        total, steps = plan["seconds"], [(each["name"], each["seconds"]) for each in plan["layers"]]
    else:
        model = compile(proto, target, shapes=shapes, logs=logs)
        # The least, since a layer that was disturbed must not be left in float for it.
        timed_pass = layer_timer(model, sample)
        seconds = map(min, zip(*(timed_pass() for _ in range(_PASSES)), strict=True))
        steps = list(zip((each["name"] for each in model.layers), seconds, strict=True))
        total = timing.wall_clock(lambda: model(**sample), _SECONDS)
    layers: dict[Layer, float] = defaultdict(float)
    for name, spent in steps:
        owners = [step for step in writer.owners.get(name, ()) if isinstance(step, Layer)]
        for layer in owners:
            layers[layer] += spent / len(owners)
    return Times(total, layers, plan is not None)
