"""An ONNX file read for its shapes and types alone, so that its weights need not exist."""

import math
from typing import Any

import numpy as np

from tilescout.errors import ModelError
from tilescout.graph.onnx.reader import OnnxFile, onnx
from tilescout.ir.dtypes import BYTES, is_float

# A smaller constant may be a shape, an exponent or the scales of a Resize, whose values decide the graph.
_MOST_READ = 64


class WeightlessFile(OnnxFile):
    """Each weight is one number, broadcast. Vectors are read if they are there, since quantisation depends on them."""

    def array(self, tensor: Any) -> np.ndarray:
        try:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        except KeyError:
            return super().array(tensor)
        large = math.prod(tensor.dims) > _MOST_READ
        if large and len(tensor.dims) > 1 and (is_float(dtype.name) or dtype.name in BYTES):
            return _stand_in(tensor, dtype)
        try:
            return super().array(tensor)
        except ModelError:
            if dtype == np.int64 or not tensor.dims:
                raise
            return _stand_in(tensor, dtype)


def _stand_in(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """No pass takes a half for neutral, and no kernel takes 127 for a narrow weight."""
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"The weight {tensor.name} is damaged: it has a negative size.")
    value = 0.5 if is_float(dtype.name) else 127 if dtype.name in BYTES and len(tensor.dims) > 1 else 0
    return np.broadcast_to(np.asarray(value, dtype), tuple(tensor.dims))
