"""The versions that records and exported files carry."""

import functools

VERSION = "0.1.0"


@functools.cache
def tvm_version() -> str:
    """Read from the package's metadata, because importing TVM takes seconds."""
    from importlib.metadata import version

    return version("apache-tvm")
