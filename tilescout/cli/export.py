"""`tilescout export`."""

import enum
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import tilescout
from tilescout.cli import options
from tilescout.cli.output import note, say, say_json
from tilescout.errors import ArchiveError, OperandError


class Format(enum.StrEnum):
    tsk = "tsk"
    c = "c"


def export(
    workload: Annotated[str, typer.Argument(metavar="WORKLOAD|MODEL.onnx")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="Default: kernel.tsk or MODEL.tsk. For C, a folder."),
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", help="With `c`, a CPU's shared library, its header and its weights.")
    ] = Format.tsk,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="For C's files and functions. Default: kernel, or MODEL."),
    ] = None,
    shapes: options.Shapes = None,
    state: options.State = None,
    bind: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE.npy", help="Store an operand in the file.")
    ] = None,
    require: Annotated[
        str | None, typer.Option(metavar="ORIGIN", help="With `tuned`, fail instead of guessing.")
    ] = None,
    check: Annotated[bool, typer.Option(help="Run a model once against its graph as it is written.")] = True,
    winograd: options.Winograd = True,
    fallback: options.Fallback = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    logs: options.Logs = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Write a kernel or a whole model as one .tsk file or for C, from the best schedules that the log knows."""
    options.skip_torch()
    options.load_plugins(plugins)
    settings: dict[str, Any] = {"target": target, "threads": threads, "logs": logs, "require": require}
    is_model = workload.lower().endswith(".onnx")
    stem = Path(workload).stem if is_model else "kernel"
    if form is Format.c:
        output = output or Path(f"{stem}_c")
        files, write = _for_c(output, name or stem, target)
    elif name:
        raise OperandError("--name is for --format c. Name a .tsk file with --output.")
    else:
        output = output or Path(f"{stem}.tsk")
        files, write = {"path": output}, lambda compiled: compiled.export(output)
    if is_model:
        if bind:
            raise OperandError("--bind is for a workload. A model's weights are all stored.")
        if output.resolve() == Path(workload).resolve():
            raise ArchiveError(f"Writing {output} would replace the model. Choose another name.")
        settings |= {"check": check, "winograd": winograd, "fallback": fallback}
        about, summary = _export_model(workload, shapes, state, write, settings)
    else:
        if shapes:
            raise OperandError("--shape is for a model, whose name ends in .onnx. A workload's text has its sizes.")
        if state:
            raise OperandError("--state is for a model, whose name ends in .onnx.")
        if fallback:
            raise OperandError("--fallback is for a model, whose name ends in .onnx.")
        if not check:
            raise OperandError("--no-check is for a model. A kernel is always checked.")
        if not winograd:
            raise OperandError("--no-winograd is for a model. Add algo=no_winograd to a convolution's text.")
        about, summary = _export_kernel(workload, read_arrays("--bind", bind), write, settings)
    if as_json:
        paths = {part: str(path) for part, path in ({"path": output} | files).items()}
        say_json({**paths, "bytes": sum(path.stat().st_size for path in files.values()), **about})
    else:
        say(f"Wrote {', '.join(map(str, files.values()))}: {summary}.")


def _for_c(output: Path, name: str, target: str) -> tuple[dict[str, Path], Callable[[Any], None]]:
    """The files, and a function that writes them."""
    from tilescout.c_export import folder

    folder.require_exportable(tilescout.target(target), output, name)
    return folder.files_in(output, name), lambda compiled: folder.write_folder(compiled, output, name)


def _export_kernel(
    workload: str, constants: dict[str, Any], write: Callable[[Any], None], settings: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    kernel = tilescout.build(workload, **settings).bind(**constants)
    write(kernel)
    about = {name: getattr(kernel, name) for name in ("workload", "origin", "family", "knobs", "checked", "operands")}
    return about, f"the {kernel.origin} {kernel.family} kernel, which takes ({', '.join(kernel.operands)})"


def _export_model(
    path: str, shapes: list[str] | None, state: list[str] | None, write: Callable[[Any], None], settings: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    from tilescout.exploration.models.generic import generic_layer_warnings
    from tilescout.graph.onnx.reader import parse_shape_options

    given: dict[str, Any] = {"shapes": parse_shape_options(shapes), "state": state}
    model = tilescout.compile(path, **given, **settings)
    write(model)
    for warning in generic_layer_warnings(model, path, **given, fallback=settings["fallback"]):
        note(warning)
    origins = Counter(layer["origin"] for layer in model.layers)
    about = {"inputs": model.inputs, "outputs": model.outputs, "origins": origins, "layers": model.layers}
    counts = ", ".join(f"{count} {origin}" for origin, count in origins.items())
    signature = f"from ({', '.join(model.inputs)}) to ({', '.join(model.outputs)})"
    checked = f"Checked: {model.checked}" if model.checked else "The model was not checked whole"
    if needs := list(model._plan.needs):
        checked += ".\nThe file needs ONNX Runtime wherever it is loaded"
    about |= {"checked": model.checked, "needs": needs}
    return about, f"{origins.total()} layers ({counts}), {signature}.\n{checked}"


def read_arrays(flag: str, bindings: list[str] | None) -> dict[str, Any]:
    import numpy as np

    arrays = {}
    for binding in bindings or ():
        name, equals, path = binding.partition("=")
        if not equals:
            raise OperandError(f"{flag} takes NAME=FILE.npy, not {binding}.")
        try:
            with Path(path).open("rb") as stream:
                arrays[name] = np.lib.format.read_array(stream)
        except (OSError, ValueError, EOFError, MemoryError) as error:
            raise OperandError(f"Cannot read operand {name} from {path}, which must be a .npy file: {error}") from None
    return arrays
