"""The layers that reduce windows of an image, or a whole tensor to its range."""

import math
from typing import Any

import numpy as np

from tilescout.ir.operand import Operand
from tilescout.ir.reducers import REDUCERS
from tilescout.ops.fields import workload_class
from tilescout.ops.flat import FlatWorkload, Windowed, flat


@workload_class
class Extremes(FlatWorkload):
    """The least and the greatest of some values and zero, passing over NaN: the range of dynamic quantisation."""

    op = "extremes"
    kinds = ("min_number", "max_number")

    size: int

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, x=self.size)

    @property
    def output(self) -> Operand:
        return self._out(2)

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return np.array([REDUCERS[kind].numpy.reduce(self._wide(arrays["x"]), initial=0) for kind in self.kinds])

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te, tirx

        from tilescout.ops import stages

        def extreme(kind: str) -> Any:
            axis = te.reduce_axis((0, self.size), "element")
            found = te.compute((1,), lambda _: stages.reduced(kind, stages.element(tensors["x"], axis), axis), kind)
            return REDUCERS[kind].combine(stages.EMITTER, 0.0, found(0))

        return stages.output(self.output, (2,), lambda side: tirx.Select(side < 1, *map(extreme, self.kinds)))


@workload_class
class Pool(Windowed):
    """The max or the sum over windows of channels-last images. Pixels outside the image take no part."""

    op = "pool"

    kind: str
    images: int
    channels: int

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return flat(self.dtype, x=self.images * math.prod(self.size) * self.channels)

    @property
    def output(self) -> Operand:
        return self._out(self.images * math.prod(self.out_size) * self.channels)

    @property
    def flops(self) -> int:
        return self.output.size * math.prod(self.kernel)

    @property
    def label(self) -> str:
        return f"{self.kind}_pool"

    def reference(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        reducer, image = REDUCERS[self.kind], self._wide(arrays["x"]).reshape(self.images, *self.size, self.channels)
        for axis, size in enumerate(self.size):
            sources = self.source(axis, np.arange(self.out_size[axis])[:, None], np.arange(self.kernel[axis]))
            inside = ((sources >= 0) & (sources < size)).reshape(*sources.shape, *[1] * (2 - axis))
            windows = image.take(sources, axis + 1, mode="clip")
            image = reducer.numpy.reduce(windows, axis + 2, initial=reducer.start, where=inside)
        return image.reshape(-1)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        from tvm import te, tirx

        from tilescout.ops import stages

        (height, width), shape = self.size, (self.images, *self.out_size, self.channels)
        taps = [te.reduce_axis((0, size), name) for size, name in zip(self.kernel, ("down", "across"), strict=True)]

        def window(image: Any, row: Any, column: Any, channel: Any) -> Any:
            y, z = self.source(0, row, taps[0]), self.source(1, column, taps[1])
            pixel = stages.element(tensors["x"], ((image * height + y) * width + z) * self.channels + channel)
            return stages.reduced(self.kind, pixel, taps, tirx.all(y >= 0, y < height, z >= 0, z < width))

        pooled = te.compute(shape, window, "pooled")
        return stages.output(self.output, shape, lambda *position: pooled(*position))
