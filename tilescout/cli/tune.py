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
    from tilescout.exploration.gain import Gain
    from tilescout.graph.tasks import ModelTasks
    from tilescout.ops import Workload
    from tilescout.search.job_files import JobSpec
    from tilescout.search.result import SearchResult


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
    knobs: options.Knobs = None,
    strategy: Annotated[str | None, _option("NAME", "xgboost, the default, or random.")] = None,
    ray: Annotated[str | None, _option("ADDRESS", "Spread the trials over a Ray cluster.")] = None,
    rpc: Annotated[str | None, _option("HOST:PORT", "Measure on a board that runs TVM's RPC server.")] = None,
    shapes: options.Shapes = None,
    state: options.State = None,
    winograd: options.Winograd = True,
    fallback: options.Fallback = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Search for fast schedules, and log every trial. The same command resumes.

    The exit status is 1 if some of a job's workloads failed.
    """
    options.skip_torch()
    from tilescout.cli.progress import show_progress
    from tilescout.exploration.tune import race_summary
    from tilescout.search.job_files import is_file, read_job
    from tilescout.search.tune import SearchOptions, tune_many

    models = [each for each in workloads if each.lower().endswith(".onnx")]
    if not models:
        # It takes up to a second, and only a model's constants become TVM's arrays in this process.
        hide_from_tvm("ml_dtypes")
    job = read_job(each for each in workloads if each not in models)
    flags: dict[str, Any] = {
        "target": target,
        "trials": trials,
        "seconds": seconds,
        "threads": threads,
        "logs": logs,
        "seed": seed,
    }
    flags |= {"family": family, "strategy": strategy, "ray": ray, "rpc": rpc, "knobs": options.parse_knobs(knobs)}
    settings: dict[str, Any] = job.settings | {name: value for name, value in flags.items() if value is not None}
    options.load_plugins(plugins)
    tasks = _add_models(job, models, shapes or [], state, winograd, fallback, settings)
    ranged = any(each.symbols for each in job.weights)
    alone = len(workloads) == 1 and not is_file(workloads[0]) and not ranged
    title = str(*job.weights) if len(job.weights) == 1 else f"{len(job.weights)} workloads"
    try:
        with show_progress(f"{title} for {settings.get('target', 'cpu')}", ranged or len(job.weights) > 1) as progress:
            if tasks:
                from tilescout.exploration.models.tune import tune_models

                outcomes, races = tune_models(tasks, job.weights, SearchOptions(**settings), progress)
            else:
                outcomes, races = tune_many(job.weights, SearchOptions(**settings), progress), []
    except KeyboardInterrupt:
        note("Interrupted. Every finished trial is in the log, and the same command resumes.")
        raise typer.Exit(130) from None
    for race in races:
        note(race_summary(race))
    if alone:
        _report_one(next(iter(outcomes.values())), measured_here=ray is None and rpc is None, as_json=as_json)
    else:
        _report_job(outcomes, as_json)


def _add_models(
    job: "JobSpec",
    models: list[str],
    shapes: list[str],
    state: Any,
    winograd: bool,
    fallback: str | None,
    settings: dict[str, Any],
) -> "list[ModelTasks]":
    if state and not models:
        raise WorkloadError("--state is for a model, and no .onnx file is named.")
    if fallback and not models:
        raise WorkloadError("--fallback is for a model, and no .onnx file is named.")
    if shapes and not models:
        raise WorkloadError("--shape sets the inputs of a model, and no .onnx file is named.")
    if not winograd and not models:
        raise WorkloadError("--no-winograd is for a model. Add algo=no_winograd to a convolution's text.")
    tasks = []
    for model in models:
        from tilescout.graph.tasks import model_tasks

        machine = tilescout.target(settings.get("target", "cpu"), settings.get("threads"))
        tasks.append(model_tasks(model, machine, shapes, winograd, state, fallback))
        for work, runs in tasks[-1].workloads.items():
            job.add(work, runs)
    if not job.weights:
        note(f"{', '.join(models)} has no matmul, convolution, attention, norm or softmax to tune.")
    return tasks


def _report_one(result: "SearchResult | Error", measured_here: bool, as_json: bool) -> None:
    if isinstance(result, Error):
        raise result
    from tilescout.backends import backend_of
    from tilescout.exploration.gain import fresh_gain, logged_gain

    gain = fresh_gain(result) if measured_here and backend_of(result.target).uses_host_cpu else logged_gain(result)
    if as_json:
        fresh = gain.fresh
        against = {"ratio_to_numpy": fresh and fresh.ratio, "numpy_leaves_out": gain.numpy_leaves_out}
        say_json(_as_json(result, gain) | against | {"fresh": fresh and fresh.to_json()})
    else:
        _summarise(result, gain)


def _as_json(result: "SearchResult", gain: "Gain") -> dict[str, Any]:
    return result.to_json() | {"gain_over_default": gain.ratio}


def _report_job(outcomes: "dict[Workload, SearchResult | Error]", as_json: bool) -> None:
    from tilescout.exploration.gain import logged_gain

    results = {work: each for work, each in outcomes.items() if not isinstance(each, Error)}
    failures = {work: str(each) for work, each in outcomes.items() if work not in results}
    gains = {work: logged_gain(each) for work, each in results.items()}
    for work, failure in failures.items():
        note(f"failed: {work}: {failure}")
    if as_json:
        say_json(
            [
                _as_json(results[work], gains[work])
                if work in results
                else {"workload": str(work), "error": failures[work]}
                for work in outcomes
            ]
        )
    elif outcomes:
        rows = [
            (work, *_cells(results[work], gains[work])) if work in results else (work, "FAILED") for work in outcomes
        ]
        say_table(("workload", "family", "best in the search", "speed", "over the default", "trials"), rows)
        where = "".join(
            {
                f" The log for {each.target}, threads={each.target.threads}, is in {each.log.parent}."
                for each in results.values()
            }
        )
        say(f"{len(results)} tuned, {len(failures)} failed.{where}")
    if failures:
        raise typer.Exit(1)


def _cells(result: "SearchResult", gain: "Gain") -> tuple[object, ...]:
    best = result.best
    time_taken = units.duration(best.seconds) + (" modelled" if best.modelled else "")
    speed = units.rate(result.workload.flops, best.seconds)
    return best.family, time_taken, speed, f"{gain.ratio:.2f}x" if gain.ratio else "-", len(result.records)


def _summarise(result: "SearchResult", gain: "Gain") -> None:
    best, flops, fresh = result.best, result.workload.flops, gain.fresh
    seconds = fresh.timings["tilescout"].seconds if fresh else best.seconds
    speed = units.speed(flops, seconds, best.modelled)
    failed = sum(not record.ok for record in result.records)
    say(str(result.workload))
    say(f"  target   {result.target}, threads={result.target.threads}")
    say(f"  best     {best.candidate}")
    say(f"  speed    {speed}{_against_numpy(gain)}")
    if fresh and fresh.limit_share:
        say(f"  limit    {fresh.limit_share:.0%} of this CPU's measured {fresh.limit} limit")
    if gain.default == best.candidate:
        say("  gain     none: no trial beat the default schedule")
    elif gain.ratio:
        say(f"  gain     {gain.ratio:.2f}x the default schedule's speed")
    say(f"  checked  {best.checked}")
    say(f"  log      {result.log} ({len(result.records)} trials, {failed} failed)")
    if len(result.families) > 1:
        say()
        rows = [
            (name, units.duration(each.seconds), units.size(each.details.get("scratch_bytes")))
            for name, each in result.families.items()
        ]
        say_table(("family", "best modelled time" if best.modelled else "best in the search", "scratch memory"), rows)


def _against_numpy(gain: "Gain") -> str:
    if not (gain.fresh and gain.fresh.ratio):
        return ""
    return f", {gain.fresh.ratio:.2f}x NumPy" + (f" without the {act}" if (act := gain.numpy_leaves_out) else "")
