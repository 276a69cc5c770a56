"""A search's progress on standard error: one live line on a terminal, else plain lines."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.text import Text

from tilescout.cli.output import note, notes
from tilescout.report import units
from tilescout.report.display import printable
from tilescout.search.result import Progress

_QUIET_SECONDS = 10


@contextmanager
def show_progress(title: str, name_workloads: bool = False) -> Iterator[Callable[[Progress], None]]:
    # Ray prints the news of a lost node on standard output, which is for the results.
    with redirect_stdout(sys.stderr), _reporter(title, name_workloads) as report:
        yield report


@contextmanager
def _reporter(title: str, name_workloads: bool) -> Iterator[Callable[[Progress], None]]:
    def line(progress: Progress) -> str:
        return (f"{progress.workload}  " if name_workloads else "") + _describe(progress)

    note(f"Tuning {title}")
    if notes.is_terminal:
        with notes.status(Text("starting the workers")) as status:
            yield lambda progress: status.update(Text(printable(line(progress))))
        return
    last_printed = -float("inf")

    def print_line(progress: Progress) -> None:
        nonlocal last_printed
        news = progress.latest is progress.best or progress.trials == progress.trial_limit
        if news or time.monotonic() - last_printed > _QUIET_SECONDS:
            note(line(progress))
            last_printed = time.monotonic()

    yield print_line


def _describe(progress: Progress) -> str:
    trial = f"trial {progress.trials}" + (f"/{progress.trial_limit}" if progress.trial_limit else "")
    best = f"nothing works yet ({progress.latest.outcome})"
    if record := progress.best:
        time_taken = units.duration(record.seconds) + (" modelled" if record.modelled else "")
        best = f"best {time_taken}, {units.rate(progress.workload.flops, record.seconds)} ({record.family})"
    return f"{trial}: {best}, about {progress.seconds_left:.0f} s left"
