"""The `tilescout` command: a file for each subcommand."""

import importlib
import json
import sys
import warnings
from typing import Any

import typer

from tilescout.cli.output import note
from tilescout.errors import Error
from tilescout.faults import machine_fault
from tilescout.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name in ("tune", "bench", "explain", "report", "quantize", "export", "check", "logs", "validate", "targets"):
    command = getattr(importlib.import_module(f"tilescout.cli.{name}"), name)
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=name)
    else:
        app.command(name)(command)


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Find, check and deploy fast matmul, convolution and attention schedules."""
    if version:
        print(VERSION)
        raise typer.Exit


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app()
    except Error as error:
        _fail(str(error))
    except (OSError, MemoryError) as error:
        if fault := machine_fault(error):
            _fail(fault)
        raise


def _fail(message: str) -> None:
    note(f"error: {message}")
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    sys.exit(2)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    note(f"warning: {message}")
