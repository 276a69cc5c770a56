"""`tilescout export`."""

import pickle
import zipfile
from pathlib import Path
from typing import Annotated, Any

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import say, say_json
from tilescout.errors import OperandError


def export(
    workload: Annotated[str, typer.Argument(metavar="WORKLOAD")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.tsk")] = Path("kernel.tsk"),
    bind: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE.npy", help="Store an operand in the file.")
    ] = None,
    require: Annotated[
        str | None, typer.Option(metavar="ORIGIN", help="With `tuned`, fail instead of guessing.")
    ] = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Write the best kernel that the log knows as one .tsk file."""
    options.skip_torch()
    options.load_plugins(plugins)
    constants = dict(map(_read_constant, bind or ()))
    kernel = tilescout.build(workload, target, threads=threads, logs=logs, require=require).bind(**constants)
    kernel.export(output)
    if as_json:
        about = {
            name: getattr(kernel, name) for name in ("workload", "origin", "family", "knobs", "checked", "operands")
        }
        say_json({"path": str(output), "bytes": output.stat().st_size, **about})
    else:
        say(f"Wrote {output}: the {kernel.origin} {kernel.family} kernel, which takes ({', '.join(kernel.operands)}).")


def _read_constant(binding: str) -> tuple[str, Any]:
    import numpy as np

    name, equals, path = binding.partition("=")
    if not equals:
        raise OperandError(f"--bind takes NAME=FILE.npy, not {binding}.")
    try:
        return name, np.load(path)
    except (OSError, ValueError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise OperandError(f"Cannot read operand {name} from {path}, which must be a .npy file: {error}") from None
