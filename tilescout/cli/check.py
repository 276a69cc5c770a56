"""`tilescout check`."""

from pathlib import Path
from typing import Annotated

import typer

from tilescout.cli import options
from tilescout.cli.export import read_arrays
from tilescout.cli.output import say, say_json


def check(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx")],
    against: Annotated[
        Path | None, typer.Option(metavar="FLOAT.onnx", help="Compare with this model, instead of with the same one.")
    ] = None,
    shapes: options.Shapes = None,
    state: options.State = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="NAME=FILE.npy", help="Default: random values.")
    ] = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="A layer below this diverges. Default: by the model's types.")
    ] = None,
    winograd: options.Winograd = True,
    fallback: options.Fallback = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Compare a compiled model with ONNX Runtime, layer by layer. The exit status is 1 if a layer diverges."""
    options.skip_torch()
    from tilescout.exploration.models.check import check_model
    from tilescout.graph.onnx.reader import parse_shape_options

    options.load_plugins(plugins)
    result = check_model(
        model,
        against,
        target=target,
        shapes=parse_shape_options(shapes),
        inputs=read_arrays("--input", inputs),
        least_sqnr=min_sqnr,
        threads=threads,
        logs=logs,
        winograd=winograd,
        state=state,
        fallback=fallback,
    )
    if as_json:
        say_json(result.to_json())
    else:
        say(str(result))
    if result.first_divergent:
        raise typer.Exit(1)
