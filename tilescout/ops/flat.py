"""A model's layer that fits no form. It has no text form, so no search or log knows it, and its operands are flat."""

from typing import Any

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.ir.dtypes import is_float
from tilescout.ir.operand import Operand
from tilescout.ops.fields import TypeName, field, workload_class
from tilescout.ops.workload import Workload, rounding_tolerance


def flat(dtype: str, **sizes: int) -> tuple[Operand, ...]:
    return tuple(Operand(name, (size,), dtype) for name, size in sizes.items())


@workload_class
class FlatWorkload(Workload):
    """What fits no form, and has a small family of its own on each backend."""

    light = True

    out_dtype: TypeName = field(str, "By default `dtype`.", default=None)

    @property
    def flops(self) -> int:
        return self.output.size

    def tolerance(self, expected: np.ndarray) -> np.ndarray | float:
        return rounding_tolerance(expected, self.out_dtype)

    def _compute(self, tensors: dict[str, Any]) -> Any:
        raise WorkloadError(f"{self.op}: no tensor expression can say what it does.")

    def _out(self, size: int) -> Operand:
        return Operand("out", (size,), self.dtype)

    def _wide(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64 if is_float(self.dtype) else array.dtype).reshape(-1)


@workload_class
class Windowed(FlatWorkload):
    """A layer that slides a window over images."""

    # Each of these is (height, width).
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_before: tuple[int, ...]

    def source(self, axis: int, position: Any, tap: Any) -> Any:
        """The row or column of the image under one tap of a window."""
        return position * self.stride[axis] + tap * self.dilation[axis] - self.pad_before[axis]
