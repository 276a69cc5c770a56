"""A converter for each ONNX operator. Importing a file registers its converters."""

from tilescout.graph.onnx.converters import (  # noqa: F401
    arithmetic,
    attention,
    coded,
    deformable,
    einsum,
    indexing,
    microsoft,
    microsoft_attention,
    pools,
    products,
    quantised,
    recurrent,
    reductions,
    resize,
    rotary,
    scatter,
    selection,
    shapes,
)
