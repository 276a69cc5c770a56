"""The arguments that several subcommands share."""

import runpy
from pathlib import Path
from typing import Annotated, Any

import typer

from tilescout.errors import Error, ScheduleError
from tilescout.measure.imports import skip_torch as skip_torch

Workloads = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD|FILE...", help="As in matmul:m=128,n=1536,k=384, or a file with one on each line."
    ),
]
Target = Annotated[str, typer.Option(metavar="T", help="One of those that `tilescout targets` lists.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Default: every CPU that the process may use.")]
Logs = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: $TILESCOUT_LOGS, else ./tilescout_logs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on standard output.")]
Winograd = Annotated[bool, typer.Option(help="Let a model's 3x3 convolutions use Winograd's method.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="The size of a model's input or dimension, or a range: 1..512."),
]
State = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="OUTPUT=INPUT", help="An output that a model keeps as its next input, or `auto`."),
]
Fallback = Annotated[
    str | None, typer.Option(metavar="onnxruntime", help="Run the nodes that cannot be compiled in ONNX Runtime.")
]
Knobs = Annotated[
    list[str] | None, typer.Option("--knobs", "--knob", metavar="NAME=VALUE,...", help="Knobs to hold at these values.")
]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", metavar="FILE.py", help="Run a file that registers your own families.")
]


def parse_knobs(texts: list[str] | None) -> dict[str, Any] | None:
    if not texts:
        return None
    knobs: dict[str, Any] = {}
    for pair in " ".join(texts).replace(",", " ").split():
        name, _, value = pair.partition("=")
        if not name or not value:
            raise ScheduleError(f"Write each knob as NAME=VALUE, as in rows=6, and not as {pair[:40]!r}.")
        if name in knobs:
            raise ScheduleError(f"The knob {name[:40]} is given twice.")
        knobs[name] = int(value) if value.removeprefix("-").isdecimal() and len(value) < 20 else value
    return knobs


def load_plugins(paths: list[Path] | None) -> None:
    for path in paths or ():
        try:
            runpy.run_path(str(path))
        except Error:
            raise
        except Exception as error:
            raise Error(f"The plugin {path} failed: {type(error).__name__}: {error}") from None
