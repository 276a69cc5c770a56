"""Results go to standard output, and everything else to standard error. Users' text stays text."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tilescout.report.display import printable

results = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str = "") -> None:
    results.print(printable(text), soft_wrap=True)


def note(text: str) -> None:
    notes.print(printable(text), soft_wrap=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(printable(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # A file or a pipe has no width to fold to.
    (results if results.is_terminal else Console(markup=False, highlight=False, emoji=False, width=400)).print(table)
