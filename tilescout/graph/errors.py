"""What can be wrong with a model."""

from tilescout.errors import Error


class ModelError(Error, ValueError):
    """A model cannot be read, lacks a shape, or uses something unsupported."""
