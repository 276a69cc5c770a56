"""Where the elements of a chain of views and reshapes lie in the tensor that it starts from."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilescout.graph.tensor import Shape, Tensor
from tilescout.ir.sizes import Extent
from tilescout.ops.matrix_layout import Axis, Side, length, merged


class Walk(NamedTuple):
    """Each axis of the tensor is one or more runs through the dense source, outermost first."""

    offset: Extent
    sides: tuple[Side, ...]

    @classmethod
    def dense(cls, shape: Shape) -> "Walk":
        return cls(0, tuple(merged([(size, math.prod(shape[axis + 1 :]))]) for axis, size in enumerate(shape)))

    @property
    def strides(self) -> Shape | None:
        """If one for each axis is enough."""
        return tuple(side[0].stride for side in self.sides) if all(len(side) == 1 for side in self.sides) else None


def walks(tensor: Tensor) -> Iterator[tuple[Tensor, Walk]]:
    """Each tensor that this one rearranges, nearest first, with the walk through it where there is one."""
    chain = []
    while tensor.op in ("view", "reshape"):
        chain.append(tensor)
        tensor = tensor.inputs[0]
        walk: Walk | None = Walk.dense(tensor.shape)
        for step in reversed(chain):
            walk = walk and (_viewed if step.op == "view" else _reshaped)(walk, step)
        if walk:
            yield tensor, walk


def _viewed(walk: Walk, view: Tensor) -> Walk | None:
    offset, sides = walk.offset, [merged([(size, 0)]) for size in view.shape]
    for side, (axis, start, step) in zip(walk.sides, view["picks"], strict=True):
        if len(side) == 1:
            offset += start * side[0].stride
            if axis is not None:
                sides[axis] = merged([(view.shape[axis], step * side[0].stride)])
        elif axis is not None and (start, step, view.shape[axis]) == (0, 1, length(side)):
            sides[axis] = side
        else:
            return None
    return Walk(offset, tuple(sides))


def _reshaped(walk: Walk, reshape: Tensor) -> Walk | None:
    runs, sides = list(merged(run for side in walk.sides for run in side)), []
    for size in reversed(reshape.shape):
        side: list[Axis] = []
        while size != 1:
            run = runs.pop()
            if size % run.extent != 0:
                if run.extent % size != 0:
                    return None
                runs.append(Axis(run.extent // size, run.stride * size))
                run = Axis(size, run.stride)
            side.insert(0, run)
            size //= run.extent
        sides.append(merged(side))
    return Walk(walk.offset, tuple(reversed(sides)))
