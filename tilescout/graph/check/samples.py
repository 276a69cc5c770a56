"""Inputs to run a model on, for checking and timing it."""

from collections.abc import Mapping

import numpy as np

from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir.dtypes import BYTES, is_float, numpy_type


def sample_inputs(
    graph: Graph, given: Mapping[str, np.ndarray] | None = None, mild: bool = False
) -> dict[str, np.ndarray]:
    """Random floats, bytes, valid indices, short lengths, and masks that hide something.

    `mild` ones suit nearly any model: floats are positive, masks hide nothing and lengths are 1.
    """
    generator = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {}
    values: np.ndarray
    for name, tensor in graph.inputs.items():
        if extents := [guard.extent for guard in graph.guards if guard.indices.storage is tensor]:
            values = generator.choice(max(1, min(extents)), tensor.shape, replace=tensor.size > min(extents))
        elif _may_be_mask(name, tensor):
            values = np.ones(tensor.shape) if mild else _mask(tensor, generator)
        elif is_float(tensor.dtype):
            values = generator.uniform(0.25, 1, tensor.shape) if mild else generator.standard_normal(tensor.shape)
        elif tensor.dtype in BYTES:
            values = generator.integers(1 if mild else 0, 256, tensor.shape)
        else:
            values = np.ones(tensor.shape) if mild else generator.integers(2, 6, tensor.shape)
        arrays[name] = np.asarray(values).astype(numpy_type(tensor.dtype))
    return arrays | dict(given or {})


def _may_be_mask(name: str, tensor: Tensor) -> bool:
    """Wide integers with one axis or none are more often lengths."""
    wide = tensor.dtype in ("int32", "int64")
    return "mask" in name.lower() or tensor.dtype == "bool" or (wide and tensor.rank > 1)


def _mask(tensor: Tensor, generator: np.random.Generator) -> np.ndarray:
    """Random holes. The last row is padded on the right and, if it is long enough, on the left too."""
    visible = np.atleast_1d(generator.random(tensor.shape) < 0.7)
    visible.flat[-1:] = False
    visible[..., :1] = True
    if visible.size and visible.shape[-1] > 2:
        visible.reshape(-1, visible.shape[-1])[-1, :2] = False, True
    return visible.reshape(tensor.shape)
