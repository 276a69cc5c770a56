"""Searches that share a GPU take turns on it, so that neither spoils the other's times."""

import fcntl
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tilescout.deploy.cuda import driver

# Not TMPDIR, which differs from one user or batch job to the next.
_COMMON_FOLDER = Path("/tmp")


@contextmanager
def exclusive() -> Iterator[None]:
    """Hold the GPU's lock, which all users share. Where that is refused, one user's searches still take turns."""
    name = f"tilescout-gpu-{driver.device(0).uuid}"
    with ExitStack() as stack:
        for path in (_COMMON_FOLDER / f"{name}.lock", Path(tempfile.gettempdir(), f"{name}-{os.getuid()}.lock")):
            try:
                stack.enter_context(_locked(path))
                break
            except OSError as error:
                refusal = f"Cannot lock {path}: {error.strerror}."
        else:
            warnings.warn(f"{refusal} Another search on this GPU would disturb the times.", stacklevel=1)
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # Linux refuses O_CREAT on another user's file in /tmp, so creating it is a step of its own.
    with suppress(FileExistsError):
        created = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        # SMB has no permissions to change.
        with suppress(OSError):
            os.fchmod(created, 0o666)
        os.close(created)
    # NFS and SMB lock only a file that is open for writing.
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
