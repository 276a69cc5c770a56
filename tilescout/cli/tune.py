"""`tilescout tune`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import note, say, say_json, say_table
from tilescout.report import units

if TYPE_CHECKING:
    from tilescout.report.bench import Benchmark
    from tilescout.search.result import Result


def tune(
    workloads: options.Workloads,
    target: options.Target = "cpu",
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Records to hold for each workload. Default: 64.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(metavar="S", help="Time to search for each workload.")] = None,
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Search for fast schedules, and log every trial. The same command resumes."""
    options.skip_torch()
    from tilescout.cli.progress import show_progress
    from tilescout.search.job_files import read_workloads

    works, machine = read_workloads(workloads), tilescout.target(target, threads)
    options.load_plugins(plugins)
    summaries = []
    for work in works:
        try:
            with show_progress(f"{work} for {machine}, threads={machine.threads}") as progress:
                result = tilescout.tune(
                    work, machine, trials=trials, seconds=seconds, logs=logs, seed=seed, progress=progress
                )
        except KeyboardInterrupt:
            note("Interrupted. Every finished trial is in the log, and the same command resumes.")
            raise typer.Exit(130) from None
        # The winner is timed afresh, because the fastest of many noisy trials flatters itself.
        fresh = tilescout.bench(work, machine, logs=logs, peers=["numpy"], rounds=5) if machine.kind == "cpu" else None
        summaries.append(
            result.to_json() | {"ratio_to_numpy": fresh and fresh.ratio, "fresh": fresh and fresh.to_json()}
        )
        if not as_json:
            _summarise(result, fresh)
    if as_json:
        say_json(summaries[0] if len(summaries) == 1 else summaries)


def _summarise(result: "Result", fresh: "Benchmark | None") -> None:
    best, flops = result.best, result.workload.flops
    seconds = fresh.timings["tilescout"].seconds if fresh else best.seconds
    speed = f"{units.duration(seconds)}, {units.rate(flops, seconds)}" + (" (modelled)" if best.modelled else "")
    failed = sum(not record.ok for record in result.records)
    say(str(result.workload))
    say(f"  best     {best.candidate}")
    say(f"  speed    {speed}" + (f", {fresh.ratio:.2f}x NumPy" if fresh and fresh.ratio else ""))
    say(f"  checked  {best.checked}")
    say(f"  log      {result.log} ({len(result.records)} trials, {failed} failed)")
    if len(result.families) > 1:
        say()
        rows = [
            (name, units.duration(each.seconds), units.size(each.details.get("scratch_bytes")))
            for name, each in result.families.items()
        ]
        say_table(("family", "best modelled time" if best.modelled else "best in the search", "scratch memory"), rows)
