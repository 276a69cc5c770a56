"""`tilescout.tune` as a notebook wants it: with a line of progress, and a result that draws itself."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilescout.report import units
from tilescout.report.display import Block, View, in_notebook, printable
from tilescout.report.history import History
from tilescout.search import result
from tilescout.search import tune as search

# A modelled trial takes milliseconds, and a browser cannot redraw that often.
_REDRAW_SECONDS = 0.2


class Result(View, result.Result):
    def history(self) -> History:
        return History(str(self.workload), self.records)

    def _blocks(self) -> Iterator[Block]:
        return self.history()._blocks()


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """In a notebook, one line that is rewritten in place and cleared at the end. Elsewhere, nothing."""
    if not in_notebook():
        yield lambda text: None
        return
    from IPython.display import display

    handle = display({"text/plain": "starting the workers"}, raw=True, display_id=True)
    drawn = 0.0

    def show(text: str) -> None:
        nonlocal drawn
        if time.monotonic() - drawn > _REDRAW_SECONDS:
            handle.update({"text/plain": printable(text)}, raw=True)
            drawn = time.monotonic()

    farewell = ""
    try:
        yield show
    except KeyboardInterrupt:
        farewell = "Interrupted. Every finished trial is in the log, and running the cell again resumes."
        raise
    finally:
        handle.update({"text/plain": farewell}, raw=True)


@functools.wraps(search.tune)
def tune(*arguments: Any, **options: Any) -> Any:
    if options.get("progress"):
        return Result(**vars(search.tune(*arguments, **options)))
    with status_line() as show:
        options["progress"] = lambda progress: show(_line(progress))
        return Result(**vars(search.tune(*arguments, **options)))


def _line(progress: result.Progress) -> str:
    trials, limit, best = progress.trials, progress.trial_limit, progress.best
    bar = "\u2588" * (filled := 20 * trials // limit) + "\u2591" * (20 - filled) + " " if limit else ""
    found = (
        f"best {units.duration(best.seconds)}{' modelled' * best.modelled} ({best.family})"
        if best
        else "none works yet"
    )
    return f"{bar}trial {trials}{f'/{limit}' if limit else ''}: {found}, about {progress.seconds_left:.0f} s left"
