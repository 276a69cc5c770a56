"""`tilescout explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import note, say, say_json


def explain(
    workload: Annotated[str, typer.Argument(metavar="WORKLOAD|MODEL.onnx", help="As in matmul:m=128,n=1536,k=384.")],
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    family: Annotated[str | None, typer.Option(metavar="NAME", help="Explain this family's schedule.")] = None,
    knobs: options.Knobs = None,
    shapes: options.Shapes = None,
    state: options.State = None,
    fallback: options.Fallback = None,
    code: Annotated[bool, typer.Option("--code", help="Print all the TensorIR and the generated code.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="On a GPU, add Nsight Compute's counters.")] = False,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="On an NPU, write a timeline that Perfetto opens.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="On an NPU, the type of a model's floats, such as bfp8.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option(metavar="latency|throughput", help="What a model's split among chips is chosen for.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="tensor=4,...", help="Pin that split: data, tensor, pipeline, microbatches.")
    ] = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Show the schedule that build picks, its generated code, and what limits it."""
    options.skip_torch()
    from tilescout.exploration.explain import write_timeline

    options.load_plugins(plugins)
    given: dict[str, Any] = {
        "family": family,
        "knobs": options.parse_knobs(knobs),
        "shapes": shapes,
        "state": state,
        "fallback": fallback,
        "profile": profile,
        "dtype": dtype,
        "objective": objective,
        "split": split,
    }
    result = tilescout.explain(workload, target, threads=threads, logs=logs, **given)
    facts = result.to_json()
    is_model = "layers" in facts
    if timeline:
        write_timeline(result, timeline)
        note(f"Wrote {timeline}. Open it in Perfetto.")
    if as_json:
        say_json(facts)
        return
    say(str(result))
    if not is_model:
        # Assembly runs to thousands of lines, and its inner loop has been shown.
        if code or facts.get("language") != "assembly":
            say(f"\nGenerated code\n{facts['source']}" if facts.get("source") else "")
        say(f"\nTensorIR\n{facts['tensorir']}" if code else "\n--code prints all the TensorIR and the generated code.")
