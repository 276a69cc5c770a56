"""Shapes and shape arithmetic, with sizes that may be read at call time."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilescout.graph.tensor import Shape, Tensor, constant, is_ranged
from tilescout.ir.dtypes import TYPES, is_integer
from tilescout.ir.sizes import Extent, Size, SizeError, highest, lowest, maximum, minimum


class Unequal(SizeError):
    """Two sizes must be equal, and are not so in every call. The importer may then define one by the other."""

    def __init__(self, first: Extent, second: Extent) -> None:
        super().__init__(f"it needs the sizes {first} and {second} to be equal, and their ranges let them differ")
        self.difference = first - second


def require_equal_ranges(first: Sequence[Extent], second: Sequence[Extent]) -> None:
    """Fixed sizes that differ are left to the caller, who has a better message."""
    for pair in zip(first, second, strict=False):
        if pair[0] != pair[1] and is_ranged(pair):
            raise Unequal(*pair)


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    """As NumPy's. A size that is 1 in some calls only does not broadcast."""
    if not any(map(is_ranged, shapes)):
        return np.broadcast_shapes(*shapes)
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = dict.fromkeys(size for size in sizes if size != 1) or [1]
        if others:
            require_equal_ranges([first], others)
            raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(first)
    return tuple(reversed(result))


def folded_sizes(tensor: Tensor) -> Tensor:
    """An elementwise operation on sizes and constants, as sizes or a constant if the ranges decide what it gives."""
    if tensor.op not in _ON_SIZES or not all(_is_whole(each.dtype) for each in (tensor, *tensor.inputs)):
        return tensor
    try:
        rule = np.frompyfunc(_ON_SIZES[tensor.op], len(tensor.inputs), 1)
        values = np.array(rule(*(each.data.astype(object) for each in tensor.inputs)), object)
    except SizeError:
        return tensor
    least, most = (0, 1) if tensor.dtype == "bool" else TYPES[tensor.dtype].limits
    # What could overflow is left to the layer, which wraps as the type does.
    fits = all(least <= lowest(each) and highest(each) <= most for each in values.flat)
    return (
        constant(values, tensor.dtype) if fits and not (tensor.dtype == "bool" and is_ranged(values.flat)) else tensor
    )


def as_limit(margin: Extent) -> str:
    """That a size is not negative, in words: "past+length to be at most total"."""
    terms = margin.terms if isinstance(margin, Size) else {(): margin}
    positive = {factors: multiple for factors, multiple in terms.items() if multiple > 0}
    limit = Size(positive) if any(positive) else positive.get((), 0)
    return f"{limit - margin} to be at most {limit}"


def known_bounds(x: Tensor) -> tuple[Extent, Extent] | None:
    """The least and the greatest of some integers, if they follow from the sizes of the call.

    They do for sums and products of positions, as in a mask's indices. These are least in the first element and
    greatest in the last, so both bounds are reached.
    """
    if x.op == "positions":
        return 0, x.size - 1
    if x.folded:
        return (x.data.item(),) * 2 if x.size == 1 and is_integer(x.dtype) and lowest(x.data.item()) >= 0 else None
    if x.op == "view":
        picks = zip(x["picks"], x.inputs[0].shape, strict=True)
        if any(
            size != 1 and (axis is None or (start, step, x.shape[axis]) != (0, 1, size))
            for (axis, start, step), size in picks
        ):
            return None
    elif x.op not in ("reshape", "add", "multiply") or x.dtype != "int64":
        return None
    bounds = list(filter(None, map(known_bounds, x.inputs)))
    if len(bounds) < len(x.inputs):
        return None
    least, most = map(_ON_SIZES[x.op], *bounds) if x.op in _ON_SIZES else bounds[0]
    return (least, most) if highest(most) < 2**63 else None


def _is_whole(dtype: str) -> bool:
    return dtype == "bool" or is_integer(dtype)


def _equal(first: Extent, second: Extent) -> bool:
    if first != second and lowest(first - second) <= 0 <= highest(first - second):
        raise SizeError
    return first == second


def _of_naturals(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python's division rounds as ONNX's does only if neither number is negative."""

    def checked(number: Extent, divisor: Extent) -> Extent:
        if lowest(number) < 0 or lowest(divisor) < 1:
            raise SizeError
        return function(number, divisor)

    return checked


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _of_naturals(operator.floordiv),
    "mod": _of_naturals(operator.mod),
    "fmod": _of_naturals(operator.mod),
    "minimum": minimum,
    "maximum": maximum,
    "relu": lambda size: maximum(size, 0),
    "abs": abs,
    "cast": lambda size: size,
    "equal": _equal,
    "less": lambda first, second: bool(first < second),
    "less_equal": lambda first, second: bool(first <= second),
    "where": lambda condition, first, second: first if condition else second,
}
