"""`tilescout validate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tilescout.cli import options
from tilescout.cli.output import note, say, say_json, say_table
from tilescout.drafts import replacing
from tilescout.errors import Error


def validate(
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help="Matmuls, their schedules and their times.")],
    target: Annotated[str, typer.Option(metavar="npu:NAME", help="The NPU that they ran on.")] = "npu:wormhole",
    fit: Annotated[bool, typer.Option("--fit", help="Calibrate the description to these times first.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.toml", help="Where --fit writes the description.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare an NPU's modelled times with measured ones."""
    if output and not fit:
        raise Error("--output writes a calibrated description. Add --fit.")
    if output and output.suffix.lower() != ".toml":
        raise Error(f"--output must end in .toml, so that npu:{output} is a target.")
    options.skip_torch()
    from tilescout.exploration.validate import validate as compare

    result = compare(file, target, fit)
    if output:
        with replacing(output) as draft:
            draft.write_text(result["fit"]["description"], encoding="utf-8")
    for row in result["rows"]:
        if row["overflow"]:
            note(f"warning: {file}, line {row['line']} does not fit the description: {row['overflow']}.")
    if as_json:
        say_json(result)
    else:
        _show(result, output)


def _show(result: dict[str, Any], output: Path | None) -> None:
    def cells(row: dict[str, Any]) -> tuple[Any, ...]:
        column, unit = ("time_ns", "ns") if "time_ns" in row else ("compute_cycles", "cycles")
        measured = (f"{row[column]:,.0f} {unit}", f"{row['error']:+.1%}") if row[column] else ("-", "-")
        return row["line"], row["workload"], f"{row[f'predicted_{unit}']:,.0f} {unit}", *measured, row["bottleneck"]

    say_table(("line", "workload", "modelled", "measured", "error", "bottleneck"), map(cells, result["rows"]))
    say(f"\nError: {_errors(result)}")
    if (correlation := result["rank_correlation"]) is not None:
        say(f"Rank correlation over the rows that differ only in chunk sizes: {correlation:.2f}")
    if fit := result.get("fit"):
        say(f"Before fitting: {_errors(fit['before'])}")
        say(f"Cross-validated, leaving out a shape at a time: {_errors(fit['cross_validated'])}\n")
        say_table(("key", "fitted"), fit["constants"].items())
        say(f"\nUse it with --target npu:{output}" if output else "\nAdd --output FILE.toml to keep the description.")


def _errors(summary: dict[str, Any]) -> str:
    if summary["mean_error"] is None:
        return "too few measurements to say"
    return f"mean {summary['mean_error']:.1%}, worst {summary['worst_error']:.1%}"
