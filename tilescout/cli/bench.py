"""`tilescout bench`."""

import functools
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import note, say, say_json, say_table
from tilescout.report import units

if TYPE_CHECKING:
    from tilescout.exploration.bench import Benchmark


def bench(
    workloads: options.Workloads,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    peers: Annotated[
        list[str] | None, typer.Option("--peer", metavar="NAME", help="Default: all that are installed.")
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", help="Turns that each contender takes.")] = 9,
    limits: Annotated[
        bool, typer.Option("--limits", help="Also measure the CPU's arithmetic and bandwidth limits.")
    ] = False,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="From an earlier --json. Exit with 1 on a slowing beyond the noise."),
    ] = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Time the kernels that the log gives against the libraries that are installed."""
    from tilescout.exploration.baseline import Baseline
    from tilescout.search.job_files import read_workloads

    works, machine = read_workloads(workloads), tilescout.target(target, threads)
    options.load_plugins(plugins)
    earlier = Baseline(baseline, works, machine) if baseline else None
    results, changes = [], []
    for work in works:
        note(f"Timing {work}")
        measure = functools.partial(
            tilescout.bench, work, machine, logs=logs, peers=peers or None, rounds=rounds, limits=limits
        )
        result, change = earlier.compare(work, measure) if earlier else (measure(), None)
        results.append(result)
        changes += [change] if change else []
    ratios = [result.ratio for result in results if result.ratio]
    mean = statistics.geometric_mean(ratios) if ratios else None
    if as_json:
        against = {"baseline": [change.to_json() for change in changes]} if earlier else {}
        say_json({"results": [result.to_json() for result in results], "geometric_mean": mean} | against)
    else:
        _summarise(results, ratios, limits)
    for line in [*map(str, changes), *(earlier.missing if earlier else ())]:
        note(line) if as_json else say(line)
    if any(change.regressed for change in changes):
        raise typer.Exit(1)


def _summarise(results: "list[Benchmark]", ratios: list[float], limits: bool) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.timings))
    say_table(["workload", "origin", *names, "ratio", *["limit"][:limits]], (_row(result, names) for result in results))
    if ratios:
        mean = statistics.geometric_mean(ratios)
        say(f"\nThe fastest library's time over tilescout's: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x.")
    for line in dict.fromkeys(
        f"{name} is left out: {why}" for result in results for name, why in result.absent.items()
    ):
        note(line)


def _row(result: "Benchmark", names: list[str]) -> list[str]:
    timings = (result.timings.get(name) for name in names)
    times = [f"{units.duration(each.seconds)} +-{each.spread / 2:.0%}" if each else "-" for each in timings]
    limit = [f"{result.limit_share:.0%} of {result.limit}"] if result.limit else []
    return [result.workload, result.origin, *times, f"{result.ratio:.2f}x" if result.ratio else "-", *limit]
