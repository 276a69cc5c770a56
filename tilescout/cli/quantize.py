"""`tilescout quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from tilescout.cli import options
from tilescout.cli.output import note, say, say_json


def quantize(
    model: Annotated[Path, typer.Argument(metavar="FLOAT.onnx")],
    samples: Annotated[
        list[Path],
        typer.Argument(metavar="SAMPLES...", help="An .npz file for each, with an array for each input, or a folder."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="INT8.onnx", help="The file to write.")],
    min_sqnr: Annotated[float, typer.Option(metavar="DB", help="The least SQNR on the samples set aside.")] = 20,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw error against time.")] = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Write a float model as a QDQ one, keeping in float the layers that accuracy needs."""
    options.skip_torch()
    from tilescout.exploration.quantisation.quantize import quantize as quantize_model
    from tilescout.exploration.quantisation.samples import read_samples

    options.load_plugins(plugins)
    result = quantize_model(
        model,
        read_samples(samples),
        output,
        min_sqnr=min_sqnr,
        target=target,
        threads=threads,
        logs=logs,
        progress=note,
    )
    if as_json:
        say_json(result.to_json())
    else:
        say(str(result))
    if plot:
        result.plot().save(plot)
