"""The versions that records and exported files carry, and which of the two installs this is."""

import functools
from pathlib import Path

VERSION = "0.1.0"
# deploy/setup.py leaves out all but what loads a file.
DEPLOY_ONLY = not Path(__file__).with_name("cli").joinpath("__init__.py").exists()


def full_install_message(what: str) -> str:
    return (
        f"{what} needs the full install, and this is the deploy install, which has only tilescout.deploy. "
        "Run `pip install .` in tilescout's checkout to replace it."
    )


@functools.cache
def tvm_version() -> str:
    """Read from the package's metadata, because importing TVM takes seconds."""
    from importlib.metadata import version

    return version("apache-tvm")
