"""Inputs to run a model on, for checking and timing it."""

from collections.abc import Mapping

import numpy as np

from tilescout.deploy.artifact import numpy_type
from tilescout.graph.tensor import Graph


def sample_inputs(graph: Graph, given: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """Random floats, bytes and indices. Other integers and booleans are usually masks or lengths, and are ones."""
    generator = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {}
    values: np.ndarray
    for name, tensor in graph.inputs.items():
        dtype = numpy_type(tensor.dtype)
        if extents := [guard.extent for guard in graph.guards if guard.indices.storage is tensor]:
            values = generator.integers(0, min(extents), tensor.shape)
        elif "float" in tensor.dtype:
            values = generator.standard_normal(tensor.shape)
        elif tensor.dtype in ("int8", "uint8"):
            values = generator.integers(0, 256, tensor.shape)
        else:
            values = np.ones(tensor.shape)
        arrays[name] = np.asarray(values).astype(dtype)
    return arrays | dict(given or {})
