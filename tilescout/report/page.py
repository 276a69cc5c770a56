"""`tilescout report`: one HTML page from a log, which needs no other file and no network."""

import base64
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilescout import backends
from tilescout.drafts import replacing
from tilescout.errors import Error, LogError
from tilescout.exploration import baseline
from tilescout.exploration.bench import Benchmark, bench
from tilescout.logs.record import Record, fastest, without_replaced
from tilescout.logs.store import Store
from tilescout.ops.functions.function import Function
from tilescout.report import units
from tilescout.report.display import Paragraph, Picture, Table, as_html, escape
from tilescout.report.history import FAILURE_HEADINGS, History, failures
from tilescout.version import VERSION

# Each takes most of a second to draw, and 40 kB.
_MOST_WITH_PICTURES = 24
_ROUNDS = 5
_HEADINGS = ("workload", "target", "trials", "failed", "best family", "best time", "GFLOP/s", "speed against libraries")


@dataclass
class PageEntry:
    """One workload on one target."""

    history: History
    target: dict[str, Any]
    timed: Benchmark | None = None
    # Why there are no libraries' times.
    untimed: str = "not timed"

    @property
    def best(self) -> Record | None:
        return fastest(self.history.records)

    @property
    def ratios(self) -> dict[str, float]:
        """Each library's time over tilescout's, the fastest library first."""
        timings = self.timed.timings if self.timed else {}
        return dict(sorted(((n, t.ratio) for n, t in timings.items() if n != "tilescout"), key=lambda pair: pair[1]))

    def to_json(self) -> dict[str, Any]:
        records, best, flops = self.history.records, self.best, self.history.flops
        return {
            "workload": self.history.workload,
            "target": self.target,
            "trials": len(records),
            "failed": sum(not record.ok for record in records),
            "family": best and best.family,
            "seconds": best and best.seconds,
            "modelled": any(record.modelled for record in records),
            "gflops": flops / best.seconds / 1e9 if flops and best and best.seconds else None,
            "ratios": self.ratios,
        }


def read_entries(store: Store) -> list[PageEntry]:
    entries: dict[tuple[str, ...], PageEntry] = {}
    for record in without_replaced(store.records()):
        entries.setdefault(record.group, PageEntry(History(record.workload, []), record.target)).history.records.append(
            record
        )
    if not entries:
        raise LogError(f"{store.folder} holds no records. Run tilescout tune first, or name the log with --logs.")
    return list(entries.values())


def add_libraries(
    entries: list[PageEntry], store: Store, saved: list[Benchmark], seconds: float, announce: Callable[[str], None]
) -> None:
    """A log has no libraries' times. Take them from saved results, else measure this machine's while time lasts."""
    deadline = time.monotonic() + seconds
    for entry in entries:
        work, best = entry.history.workload, entry.best
        entry.timed = baseline.find(saved, work, entry.target)
        if entry.timed or not best:
            continue
        if best.modelled or work.startswith(f"{Function.op}:"):
            entry.untimed = "modelled" if best.modelled else "no library has it"
            continue
        try:
            machine = backends.resolve(str(entry.target.get("kind")), entry.target.get("threads"))
            if machine.identity != entry.target:
                entry.untimed = "another machine's"
            elif time.monotonic() < deadline:
                announce(f"Timing {work} against the libraries")
                entry.timed, entry.untimed = (
                    bench(work, machine, logs=store.folder, rounds=_ROUNDS),
                    "no library has it",
                )
        except Error:
            entry.untimed = "cannot run here"


def render(entries: list[PageEntry], title: str) -> str:
    records = [record for entry in entries for record in entry.history.records]
    failed = failures(records)
    summary = f"{len(entries):,} workloads, {len(records):,} trials, {sum(row[0] for row in failed):,} failed."
    longest = sorted(entries, key=lambda entry: -len(entry.history.records))[:_MOST_WITH_PICTURES]
    pictured = {id(entry) for entry in longest}
    widest = max((ratio for entry in entries for ratio in list(entry.ratios.values())[:1]), default=1)
    headings = "".join(f'<th scope="col"><button>{heading}</button></th>' for heading in _HEADINGS)
    rows = "\n".join(_row(number, entry, max(widest, 1.25)) for number, entry in enumerate(entries))
    sections = "\n".join(
        _section(number, entry, id(entry) in pictured, entry is longest[0]) for number, entry in enumerate(entries)
    )
    style, script = (Path(__file__).with_suffix(suffix).read_text() for suffix in (".css", ".js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>tilescout report: {escape(title)}</title><style>{style}</style></head><body>
<h1>Tuning report: {escape(title)}</h1>
<p>{summary} Written by tilescout {VERSION}.</p>
<h2>Workloads</h2>
<p>Click a heading to sort. Times are the search's own. A ratio is a library's time over tilescout's, with both timed
afresh in turns: past the bar's tick, tilescout is faster than every library.</p>
<div class="wide"><table id="workloads"><thead><tr>{headings}<th scope="col">best time by trial</th></tr></thead>
<tbody>{rows}</tbody></table></div>
<h2>Failures by cause</h2>
<div id="failures">{(Table(FAILURE_HEADINGS, failed) if failed else Paragraph("No trial failed.")).html()}</div>
<h2>Searches</h2>
{sections}
<script>{script}</script></body></html>
"""


def write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")


def _row(number: int, entry: PageEntry, widest: float) -> str:
    facts = entry.to_json()
    time_taken = units.duration(facts["seconds"]) + (" (modelled)" if facts["modelled"] else "")
    name = escape(entry.history.title).replace(",", ",<wbr>")
    cells = [
        f'<td class="name"><a href="#search-{number}">{name}</a></td>',
        f"<td>{escape(_target(entry.target))}</td>",
        _number(facts["trials"], f"{facts['trials']:,}"),
        _number(facts["failed"], f"{facts['failed']:,}"),
        f"<td>{escape(facts['family'] or '-')}</td>",
        _number(facts["seconds"], time_taken),
        _number(facts["gflops"], f"{facts['gflops']:,.1f}" if facts["gflops"] else "-"),
        _ratios(entry, widest),
        f"<td>{_sparkline(entry.history.best_so_far())}</td>",
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _target(target: dict[str, Any]) -> str:
    threads = f", threads={target.get('threads')}" if target.get("kind") == "cpu" else ""
    return f"{target.get('device', target.get('kind'))}{threads}"


def _number(value: float | None, text: str) -> str:
    return f'<td class="number" data-value="{"" if value is None else value}">{text}</td>'


def _ratios(entry: PageEntry, widest: float) -> str:
    if not entry.ratios:
        return f'<td class="absent" data-value="">{entry.untimed}</td>'
    lowest = min(entry.ratios.values())
    bar = f'<i class="{"ahead" if lowest >= 1 else "behind"}" style="width:{lowest / widest:.1%}"></i>'
    tick = f'<b style="left:{1 / widest:.1%}"></b>'
    names = ", ".join(f"{ratio:.2f}x&nbsp;{escape(name)}" for name, ratio in entry.ratios.items())
    return f'<td data-value="{lowest}"><span class="bar">{bar}{tick}</span>{names}</td>'


def _sparkline(best: Sequence[float]) -> str:
    """Drawn here, so that the page has its plots where matplotlib is not installed."""
    working = [(trial, seconds) for trial, seconds in enumerate(best) if seconds < math.inf]
    if not working:
        return ""
    first, last = working[0][1], working[-1][1]
    gains = [working[0], *(now for before, now in itertools.pairwise(working) if now[1] < before[1])]
    depth = max(math.log(first) - math.log(last), math.log(1.5))
    steps = "".join(
        f"H{100 * trial / len(best):.1f}V{2 + 24 * (math.log(first) - math.log(s)) / depth:.1f}" for trial, s in gains
    )
    label = f"{units.duration(first)} to {units.duration(last)}" if last < first else "no gain"
    line = f'<path d="M{100 * gains[0][0] / len(best):.1f} 2{steps}H100"/>'
    return f'<svg viewBox="0 0 100 28" role="img" aria-label="{label}">{line}</svg><small>{label}</small>'


def _section(number: int, entry: PageEntry, pictures: bool, opened: bool) -> str:
    _, *blocks = entry.history._blocks(analyse=pictures)
    drawn = [block for block in blocks if isinstance(block, Picture)]
    if drawn and not Picture.possible():
        blocks = [block for block in blocks if not isinstance(block, Picture)] + drawn[:1]
    name = escape(f"{entry.history.workload} on {_target(entry.target)}")
    return f'<details id="search-{number}"{" open" * opened}><summary>{name}</summary>{as_html(blocks)}</details>'
