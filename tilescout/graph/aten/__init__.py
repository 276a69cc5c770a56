"""A converter for each ATen operator, from tensors and plain values. Importing a file registers its converters."""

from tilescout.graph.aten import arithmetic, layers, shapes  # noqa: F401
