"""`tilescout tune`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import note, say, say_json, say_table
from tilescout.errors import Error, WorkloadError
from tilescout.measure.imports import hide_from_tvm
from tilescout.report import units

if TYPE_CHECKING:
    from tilescout.ops import Workload
    from tilescout.report.bench import Benchmark
    from tilescout.search.job_files import Plan
    from tilescout.search.result import Result


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def tune(
    workloads: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD|FILE|MODEL.onnx...",
            help="As in matmul:m=128,n=1536,k=384; a text, CSV or TOML file of workloads; or a model.",
        ),
    ],
    target: Annotated[str | None, _option("T", "One of those that `tilescout targets` lists. Default: cpu.")] = None,
    trials: Annotated[int | None, _option("N", "Records to hold for each workload. Default: 64.")] = None,
    seconds: Annotated[float | None, _option("S", "Time to search, shared among all the workloads.")] = None,
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: Annotated[int | None, _option("N", "Default: 0.")] = None,
    family: Annotated[str | None, _option("NAME", "Search only this family.")] = None,
    strategy: Annotated[str | None, _option("NAME", "xgboost, the default, or random.")] = None,
    ray: Annotated[str | None, _option("ADDRESS", "Spread the trials over a Ray cluster.")] = None,
    rpc: Annotated[str | None, _option("HOST:PORT", "Measure on a board that runs TVM's RPC server.")] = None,
    shapes: options.Shapes = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Search for fast schedules, and log every trial. The same command resumes.

    The exit status is 1 if some of a job's workloads failed.
    """
    options.skip_torch()
    from tilescout.cli.progress import show_progress
    from tilescout.search.job_files import is_file, read_plan
    from tilescout.search.tune import tune_many

    models = [each for each in workloads if each.lower().endswith(".onnx")]
    if not models:
        # It takes up to a second, and only a model's constants become TVM's arrays in this process.
        hide_from_tvm("ml_dtypes")
    plan = read_plan(each for each in workloads if each not in models)
    flags = {"target": target, "trials": trials, "seconds": seconds, "threads": threads, "logs": logs, "seed": seed}
    flags |= {"family": family, "strategy": strategy, "ray": ray, "rpc": rpc}
    settings: dict[str, Any] = plan.settings | {name: value for name, value in flags.items() if value is not None}
    options.load_plugins(plugins)
    _add_models(plan, models, shapes or [], settings)
    alone = len(workloads) == 1 and not is_file(workloads[0])
    title = str(*plan.weights) if len(plan.weights) == 1 else f"{len(plan.weights)} workloads"
    try:
        with show_progress(f"{title} for {settings.get('target', 'cpu')}", len(plan.weights) > 1) as progress:
            outcomes = tune_many(plan.weights, **settings, progress=progress)
    except KeyboardInterrupt:
        note("Interrupted. Every finished trial is in the log, and the same command resumes.")
        raise typer.Exit(130) from None
    if alone:
        _report_one(next(iter(outcomes.values())), measured_here=ray is None and rpc is None, as_json=as_json)
    else:
        _report_job(outcomes, as_json)


def _add_models(plan: "Plan", models: list[str], shapes: list[str], settings: dict[str, Any]) -> None:
    if shapes and not models:
        raise WorkloadError("--shape sets the inputs of a model, and no .onnx file is named.")
    for model in models:
        from tilescout.graph.tasks import model_workloads

        machine = tilescout.target(settings.get("target", "cpu"), settings.get("threads"))
        for work, runs in model_workloads(model, machine, shapes).items():
            plan.add(work, runs)
    if not plan.weights:
        note(f"{', '.join(models)} has no matmul, convolution or attention to tune.")


def _report_one(result: "Result | Error", measured_here: bool, as_json: bool) -> None:
    if isinstance(result, Error):
        raise result
    fresh = None
    if measured_here and result.target.kind == "cpu":
        # The winner is timed afresh, because the fastest of many noisy trials flatters itself.
        fresh = tilescout.bench(result.workload, result.target, logs=result.log.parent, peers=["numpy"], rounds=5)
        # After a search of one family, the log's best may be another's.
        fresh = fresh if (fresh.family, fresh.knobs) == (result.best.family, result.best.knobs) else None
    if as_json:
        say_json(result.to_json() | {"ratio_to_numpy": fresh and fresh.ratio, "fresh": fresh and fresh.to_json()})
    else:
        _summarise(result, fresh)


def _report_job(outcomes: "dict[Workload, Result | Error]", as_json: bool) -> None:
    results = {work: each for work, each in outcomes.items() if not isinstance(each, Error)}
    failures = {work: str(each) for work, each in outcomes.items() if work not in results}
    for work, failure in failures.items():
        note(f"failed: {work}: {failure}")
    if as_json:
        say_json(
            [
                results[work].to_json() if work in results else {"workload": str(work), "error": failures[work]}
                for work in outcomes
            ]
        )
    elif outcomes:
        rows = [
            (work, *_cells(results[work])) if work in results else (work, "FAILED", "", "", "") for work in outcomes
        ]
        say_table(("workload", "family", "best in the search", "speed", "trials"), rows)
        where = "".join(
            {
                f" The log for {each.target}, threads={each.target.threads}, is in {each.log.parent}."
                for each in results.values()
            }
        )
        say(f"{len(results)} tuned, {len(failures)} failed.{where}")
    if failures:
        raise typer.Exit(1)


def _cells(result: "Result") -> tuple[object, ...]:
    best = result.best
    time_taken = units.duration(best.seconds) + (" modelled" if best.modelled else "")
    return best.family, time_taken, units.rate(result.workload.flops, best.seconds), len(result.records)


def _summarise(result: "Result", fresh: "Benchmark | None") -> None:
    best, flops = result.best, result.workload.flops
    seconds = fresh.timings["tilescout"].seconds if fresh else best.seconds
    speed = f"{units.duration(seconds)}, {units.rate(flops, seconds)}" + (" (modelled)" if best.modelled else "")
    failed = sum(not record.ok for record in result.records)
    say(str(result.workload))
    say(f"  target   {result.target}, threads={result.target.threads}")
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
