"""Replace a file in one step, so that a failure leaves the old one whole."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from tilescout.errors import Error


@contextlib.contextmanager
def replacing(path: Path, error: type[Error] = Error) -> Iterator[Path]:
    """Gives a new file beside `path` to write, which replaces it if the block succeeds."""
    draft = path.parent / f".tilescout-{secrets.token_hex(4)}.partial"
    try:
        yield draft
        draft.replace(path)
    except OSError as problem:
        raise error(f"Cannot write {path}: {problem.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
