"""Check and explain whole models."""

import os
from typing import Any


def is_model(given: Any) -> bool:
    """Whether it is a path, an .onnx file's name or an `onnx.ModelProto`."""
    named = isinstance(given, str) and given.lower().endswith(".onnx")
    return named or isinstance(given, os.PathLike) or type(given).__name__ == "ModelProto"
