"""Which tensors are held in bytes, given the layers that are quantised.

Between integer kernels a tensor stays in bytes, through ReLU, pooling and residual adds. Anything else, such as a
transformer's norms, attention and residual stream, stays in float: the kernel before it writes floats at no cost.
"""

from collections.abc import Collection

from tilescout.exploration.quantisation.network import Layer, Network, Step

# A step, and a tensor that it reads from bytes.
Edge = tuple[Step, str]


def byte_edges(network: Network, quantised: Collection[Layer]) -> set[Edge]:
    edges: set[Edge] = {(layer, layer.inputs[0]) for layer in quantised}
    for step in reversed(network.steps):
        result = after_activation(network, step.output)
        readers = network.readers[result]
        wanted = any((each, result) in edges or each.op == "GlobalAveragePool" for each in readers)
        if not wanted or result in network.outputs or any(_needs_floats(each, result, quantised) for each in readers):
            continue
        if step in quantised or joined_layer(network, step, quantised):
            edges |= {(step, name) for name in step.inputs} | {(each, result) for each in readers}
    return edges


def joined_layer(network: Network, step: Step, quantised: Collection[Layer]) -> Layer | None:
    """A quantised layer whose bytes the step can pool, concatenate or add as they are."""
    feeding = [layer for name in step.inputs if (layer := _feeding_layer(network, name)) in quantised]
    moves_bytes = step.op in ("MaxPool", "Concat") and len(feeding) == len(step.node.input)
    return feeding[0] if feeding and (moves_bytes or is_residual_add(network, step)) else None


def _feeding_layer(network: Network, tensor: str) -> Layer | None:
    """The layer whose result this is, perhaps after its activation."""
    step = network.writers.get(tensor)
    if step and ceiling(network, step) and network.only_reader(step.inputs[0]):
        step = network.writers.get(step.inputs[0])
    return step if isinstance(step, Layer) else None


def after_activation(network: Network, tensor: str) -> str:
    reader = network.only_reader(tensor)
    return reader.output if reader and ceiling(network, reader) else tensor


def ceiling(network: Network, step: Step) -> float | None:
    """The highest result of a ReLU, or of a Clip from zero. None for any other step."""
    if step.op != "Clip":
        return float("inf") if step.op == "Relu" else None
    limits = [network.constants[name].item() for name in step.node.input[1:] if name in network.constants]
    return limits[1] if len(limits) == 2 and limits[0] == 0 < limits[1] else None


def is_residual_add(network: Network, step: Step) -> bool:
    return step.op == "Add" and [network.shapes[name] for name in step.inputs] == [network.shapes[step.output]] * 2


def _needs_floats(step: Step, tensor: str, quantised: Collection[Layer]) -> bool:
    """A layer that stays in float does, and so do the branches of an If."""
    return step not in quantised if isinstance(step, Layer) else tensor not in step.node.input
