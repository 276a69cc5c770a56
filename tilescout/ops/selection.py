"""The layers that choose among values: the greatest of a row, and boxes that do not overlap."""

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent
from tilescout.ops.fields import workload_class
from tilescout.ops.flat import FlatWorkload, flat


def _greatest_first(values: np.ndarray) -> np.ndarray:
    """The stable order along the last axis. NaN is the greatest."""
    return values.shape[-1] - 1 - np.argsort(values[..., ::-1], kind="stable")[..., ::-1]


@workload_class
class TopK(FlatWorkload):
    """The indices of the `count` greatest or least values of each row, in order. The type has 32 or 64 bits.

    Of equal values the earlier comes first, and NaN is greater than any number.
    """

    op = "top_k"

    rows: Extent
    extent: Extent
    count: Extent
    descending: bool

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, x=self.rows * self.extent)

    @property
    def output(self) -> Operand:
        return Operand("out", (self.rows * self.count,), "int64")

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        x = arrays["x"].reshape(self.rows, self.extent)
        return (_greatest_first(x) if self.descending else np.argsort(x, kind="stable"))[:, : self.count].reshape(-1)

    def _implied(self) -> dict[str, str]:
        return {"out_dtype": "int64"}


@workload_class
class NonMaxSuppression(FlatWorkload):
    """For each image and class, the boxes in order of their scores, less those that overlap one that was kept.

    A box is two opposite corners. The output is the number kept, and then the image, the class and the index of each.
    `thresholds` are the intersection over union that suppresses and, if it is `pruned`, the score to exceed.
    """

    op = "non_max_suppression"

    images: Extent
    classes: Extent
    boxes: Extent
    # The most that one class of one image can keep. The operand `limit` may allow fewer.
    most: Extent
    pruned: bool

    @property
    def rows(self) -> Extent:
        return self.images * self.classes

    @property
    def inputs(self) -> tuple[Operand, ...]:
        floats = flat(self.dtype, boxes=self.images * self.boxes * 4, scores=self.rows * self.boxes, thresholds=2)
        return *floats, *flat("int64", limit=1)

    @property
    def output(self) -> Operand:
        return Operand("out", (1 + 3 * self.rows * self.most,), "int64")

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Of an output that was zeros."""
        corners = np.sort(arrays["boxes"].reshape(self.images, self.boxes, 2, 2), 2)
        areas, (overlap, least_score) = np.diff(corners, axis=2).prod((2, 3)), arrays["thresholds"]
        found: list[int] = []
        for row, scores in enumerate(arrays["scores"].reshape(self.rows, self.boxes)):
            image, kept = row // self.classes, list[int]()
            low, high, area = corners[image, :, 0], corners[image, :, 1], areas[image]
            for box in _greatest_first(scores):
                if len(kept) < min(self.most, arrays["limit"].item()) and (
                    scores[box] > least_score or not self.pruned
                ):
                    shared = (np.minimum(high[kept], high[box]) - np.maximum(low[kept], low[box])).clip(0).prod(1)
                    with np.errstate(all="ignore"):
                        kept += [] if (shared / (area[kept] + area[box] - shared) > overlap).any() else [box]
            found += [number for box in kept for number in (image, row % self.classes, box)]
        return np.pad([len(found) // 3, *found], (0, self.output.size - 1 - len(found)))

    def _implied(self) -> dict[str, str]:
        return {"out_dtype": "int64"}
