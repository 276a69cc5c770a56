"""Inputs to run a model on, for checking and timing it."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tilescout.errors import ModelError
from tilescout.graph.tensor import Graph, Tensor
from tilescout.ir.dtypes import BYTES, is_float, numpy_type
from tilescout.ir.sizes import evaluate, highest, symbols_of

Sizes = dict[str, int]
# Odd sizes that differ, so that a layer which mixes two dimensions up, or drops a remainder, shows it.
_SMALL = (3, 7, 19, 5, 11, 13)
# The reference gets through this many elements of layers' results in a few seconds.
_MOST_ELEMENTS = 2**24


def sample_sizes(graph: Graph) -> list[Sizes]:
    """For a few calls in a row: low sizes, small ones, and the highest that are quick to check.

    A call whose state has not grown starts anew. The last call always does.
    """
    ranges = graph.ranges
    if not ranges:
        return [{}, {}] if graph.state else [{}]
    free, empty = [name for name in ranges if name not in graph.growth], dict.fromkeys(graph.growth, 0)
    least = {name: min(max(ranges[name][0], 1), ranges[name][1]) for name in free}
    small = {name: min(least[name] + step - 1, ranges[name][1]) for name, step in zip(free, itertools.cycle(_SMALL))}
    large = {name: ranges[name][1] for name in free}
    kept = {each.name for each in symbols_of([state.before.shape for state in graph.state.values()])}
    results = sum(
        each.size for each in graph.computed() if each.op == "kernel" and each["work"].op not in ("append", "splice")
    )
    calls = [_allowed(graph, least | empty, least)]
    if first := _allowed(graph, small | empty, least):
        held = {name: evaluate(graph.growth.get(name, first[name]), first) for name in kept}
        calls += [first, _allowed(graph, least | held, least | held) if graph.state else None]
    allowed = filter(None, (_allowed(graph, each | empty, least) for each in _shrinking(large, least, min)))
    calls.append(next((each for each in allowed if highest(evaluate(results, each)) <= _MOST_ELEMENTS), first))
    if not any(calls):
        raise ModelError(f"No sizes were found that meet the model's needs: {'; '.join(graph.conditions.values())}.")
    found = [each for each in calls if each]
    return [each for number, each in enumerate(found) if graph.state or each not in found[number + 1 :]]


def largest_sizes(graph: Graph) -> Sizes:
    """Those of the largest call that the model allows, in which its caches are full."""
    least, most = ({name: limits[side] for name, limits in graph.ranges.items()} for side in (0, 1))
    return _allowed(graph, most, least) or most


def _shrinking(sizes: Sizes, floor: Sizes, choose: Callable[..., str]) -> Iterator[Sizes]:
    """The sizes, and then again and again with the least or the greatest of them cut by a third, down to a floor."""
    yield sizes
    while above := [name for name in floor if sizes[name] > floor[name]]:
        name = choose(above, key=sizes.__getitem__)
        yield (sizes := sizes | {name: max(floor[name], sizes[name] * 2 // 3)})


def _allowed(graph: Graph, wanted: Sizes, floor: Sizes) -> Sizes | None:
    """Sizes near these that meet the graph's conditions. A mask that must cover every key is lengthened, say."""
    margins = [x for x in graph.conditions if not any(each.name in graph.measured for each in symbols_of(x))]
    for sizes in _shrinking(wanted, floor, max):
        for margin in margins:
            for name in (each.name for each in symbols_of(margin) if each.name not in graph.growth):
                raised = sizes | {name: sizes[name] + max(0, -evaluate(margin, sizes))}
                sizes = raised if evaluate(margin, raised) >= 0 else sizes
        inside = all(lowest <= sizes[name] <= highest for name, (lowest, highest) in graph.ranges.items())
        if inside and all(evaluate(margin, sizes) >= 0 for margin in margins):
            return sizes
    return None


def sample_inputs(
    graph: Graph, given: Mapping[str, np.ndarray] | None = None, mild: bool = False, sizes: Sizes | None = None
) -> dict[str, np.ndarray]:
    """Random floats, bytes, valid indices, short lengths, and masks that hide something.

    `mild` ones suit nearly any model: floats are positive, masks hide nothing and lengths are 1.
    """
    generator = np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {}
    values: np.ndarray
    sizes = sample_sizes(graph)[-1] if sizes is None else sizes
    for name, declared in graph.inputs.items():
        tensor = Tensor("input", (), evaluate(declared.shape, sizes), declared.dtype)
        if declared in graph.usual_values:
            values = np.full(tensor.shape, evaluate(graph.usual_values[declared], sizes))
        elif extents := [
            highest(evaluate(guard.extent, sizes)) for guard in graph.guards if guard.indices.storage is declared
        ]:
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


def empty_state(graph: Graph, sizes: Sizes) -> dict[str, np.ndarray]:
    """Zeros in the shapes that the state has before a call of these sizes."""
    tensors = {name: each.before for name, each in graph.state.items()}
    return {name: np.zeros(evaluate(x.shape, sizes), numpy_type(x.dtype)) for name, x in tensors.items()}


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
