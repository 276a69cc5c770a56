"""`tilescout report`."""

from pathlib import Path
from typing import Annotated

import typer

from tilescout.cli import options
from tilescout.cli.output import note, say, say_json
from tilescout.errors import Error


def report(
    logs: options.Logs = None,
    output: Annotated[Path, typer.Option("--output", "--out", "-o", metavar="FILE.html")] = Path("report.html"),
    results: Annotated[
        Path | None, typer.Option("--bench", metavar="FILE.json", help="Libraries' times, from bench --json.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="Time to spend on timing libraries for the other workloads.")
    ] = 20,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page from a log: workloads, ratios to the libraries, plots, and failures by cause."""
    if not seconds >= 0:
        raise Error(f"seconds must be 0 or more, not {seconds:g}.")
    if output.suffix.lower() not in (".html", ".htm"):
        # Which also keeps a slip of the hand from replacing a log.
        raise Error(f"The report is a web page, so its name must end in .html, and {output} does not.")
    from tilescout.exploration import baseline
    from tilescout.logs.store import Store
    from tilescout.report import page

    store = Store(logs)
    entries, saved = page.read_entries(store), baseline.read_results(results) if results else []
    options.load_plugins(plugins)
    page.add_libraries(entries, store, saved, seconds, note)
    page.write(output, page.render(entries, store.folder.resolve().name))
    if as_json:
        say_json({"path": str(output), "workloads": [entry.to_json() for entry in entries]})
    else:
        say(f"Wrote {output}: {len(entries)} workloads.")
