"""`tilescout logs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import say, say_json, say_table
from tilescout.errors import LogError
from tilescout.report import units

if TYPE_CHECKING:
    from tilescout.logs.store import Store

logs = typer.Typer(rich_markup_mode=None)


@logs.callback(invoke_without_command=True)
def _without_command(context: typer.Context, logs: options.Logs = None, as_json: options.Json = False) -> None:
    """List, merge and prune tuning logs, or export them for MetaSchedule. Alone, it lists."""
    # These flags mean the same before the subcommand as after it.
    context.default_map = {name: {"logs": logs, "as_json": as_json} for name in ("list", "merge", "prune", "export")}
    if context.invoked_subcommand is None:
        list_records(logs, as_json)


@logs.command("list")
def list_records(logs: options.Logs = None, as_json: options.Json = False) -> None:
    """Each workload and target in the log, with its trials and its best schedule."""
    from tilescout.logs.store import Store
    from tilescout.logs.upkeep import summarise

    summaries = summarise(store := Store(logs))
    if as_json:
        return say_json([summary.to_json() for summary in summaries])
    if not summaries:
        return say(f"{store.folder} has no records.")
    rows = []
    for summary in summaries:
        first, best = summary.first, summary.best
        device = f"{first.target['kind']}: {first.target.get('device')}"
        time_taken = units.duration(best.seconds if best else None) + (" modelled" if best and best.modelled else "")
        counts = first.target.get("threads"), first.tvm, summary.trials, summary.failures
        title = " ".join([(best or first).title, *(f"{name}={value}" for name, value in first.placement.items())])
        rows.append((title, device, *counts, time_taken, best.family if best else "-"))
    say_table(("workload", "target", "threads", "TVM", "trials", "failed", "best", "family"), rows)


@logs.command()
def merge(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="DIR|FILE...", help="Logs, or MetaSchedule databases, to read. They are not changed."),
    ],
    target: Annotated[
        str | None, typer.Option(metavar="T", help="Where to time a database's schedules. Default: its own target.")
    ] = None,
    threads: options.Threads = None,
    logs: options.Logs = None,
    as_json: options.Json = False,
) -> None:
    """Add other logs' records to this one, leaving out those that it has. A database's are checked and timed first."""
    from tilescout.logs import upkeep
    from tilescout.logs.store import Store

    store, databases = Store(logs), {each: folder for each in sources if (folder := upkeep.database_folder(each))}
    others = [each for each in sources if each not in databases or (each.is_dir() and Store(each).paths())]
    report: dict[str, Any] = dict(upkeep.merge(others, store)) if others else {"added": 0, "duplicates": 0}
    for folder in dict.fromkeys(databases.values()):
        options.skip_torch()
        from tilescout.search.database import merge_database

        for name, value in merge_database(folder, store, target, threads).items():
            report[name] = report[name] + value if name in report else value
    if as_json:
        return say_json(report)
    say(f"Added {report['added']:,} records to {store.folder}; it already had {report['duplicates']:,}.")
    _say_left_out(report)


@logs.command()
def prune(
    keep: Annotated[int, typer.Option(metavar="N", help="Records to keep for each family, workload and target.")] = 8,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    logs: options.Logs = None,
    as_json: options.Json = False,
) -> None:
    """Remove failures, damaged lines and all but the fastest records."""
    from tilescout.logs import upkeep
    from tilescout.search.standing import RecordClassifier

    options.skip_torch()
    counts = upkeep.prune(store := _existing(logs), keep, dry_run, RecordClassifier())
    if as_json:
        return say_json(counts)
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {counts['removed']:,} lines from {store.folder}, leaving {counts['kept']:,} records.")


@logs.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the database.")],
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    as_json: options.Json = False,
) -> None:
    """Write one target's records as a database for stock MetaSchedule."""
    options.skip_torch()
    store, machine = _existing(logs), tilescout.target(target, threads)
    from tilescout.search.database import export_database

    report = export_database(store, folder, machine)
    if as_json:
        return say_json(report)
    say(f"Exported {report['exported']:,} records for {machine}, threads={machine.threads}, to {folder}.")
    _say_left_out(report)


def _say_left_out(report: dict[str, Any]) -> None:
    if report.get("left_out"):
        say("Left out:")
        say_table(("workload", "family", "records", "reason"), (list(each.values()) for each in report["left_out"]))


def _existing(folder: Path | None) -> "Store":
    from tilescout.logs.store import Store

    if not (store := Store(folder)).paths():
        raise LogError(f"{store.folder} has no .jsonl files. Name the log's folder with --logs.")
    return store
