"""Read the workloads that a command line names: directly, or in text, CSV and TOML files."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilescout import ops, tables, toml
from tilescout.errors import WorkloadError, suggest
from tilescout.ops import Workload
from tilescout.ops.fields import real

MOST_WORKLOADS = 10_000
# A TOML job's own settings, which are fields of `SearchOptions`, and their types.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("target", "logs", "family", "strategy"), str),
    **dict.fromkeys(("trials", "threads", "seed"), int),
    "seconds": (int, float),
}
_LISTS = ("workloads", "workload")
# Columns that are for people to read.
_REMARKS = (
    "name",
    "layer",
    "model",
    "label",
    "id",
    "index",
    "comment",
    "comments",
    "note",
    "notes",
    "remarks",
    "description",
)

# A line's number, and its workload as text or as fields, or what is wrong with it.
Line = tuple[int, str | dict[str, Any] | WorkloadError]


@dataclass
class JobSpec:
    # Each distinct workload, in order, and how often it runs.
    weights: dict[Workload, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def add(self, work: Workload, weight: float = 1.0) -> None:
        self.weights[work] = self.weights.get(work, 0.0) + weight


def is_file(argument: str) -> bool:
    looks_like_path = argument.lower().endswith((".csv", ".tsv", ".toml", ".txt")) or (
        ":" not in argument and ("." in argument or "/" in argument)
    )
    return looks_like_path or os.path.isfile(argument)  # noqa: PTH113  (Path.is_file raises for a long name)


def read_workloads(arguments: Iterable[str]) -> list[Workload]:
    return list(read_job(arguments).weights)


def read_job(arguments: Iterable[str]) -> JobSpec:
    """Every bad line of every file is reported at once."""
    job, problems = JobSpec(), []
    for argument in arguments:
        try:
            if is_file(argument):
                _read_file(Path(argument), job)
            else:
                job.add(ops.parse(argument))
        except WorkloadError as problem:
            problems.append(str(problem))
    if problems:
        raise WorkloadError("\n".join(problems))
    return job


def _read_file(path: Path, job: JobSpec) -> None:
    every_line = _toml_lines(path, job) if path.suffix.lower() == ".toml" else _table_or_text_lines(path)
    lines = list(itertools.islice(every_line, MOST_WORKLOADS + 1))
    if not lines:
        raise WorkloadError(f"{path} has no workloads.")
    if len(lines) > MOST_WORKLOADS:
        raise WorkloadError(f"{path} has too many workloads: the limit is {MOST_WORKLOADS:,}. Split it.")
    problems = []
    for number, content in lines:
        try:
            job.add(*_weighted(content))
        except WorkloadError as problem:
            problems.append((number, problem))
    tables.raise_problems(path, problems, WorkloadError)


def _weighted(content: str | dict[str, Any] | WorkloadError) -> tuple[Workload, float]:
    if isinstance(content, WorkloadError):
        raise content
    if not isinstance(content, dict):
        return ops.parse(content), 1.0
    # Python prints an absent value as None, which is also every field's default where it is a choice.
    given = {name.lower(): value for name, value in content.items() if str(value).lower() not in ("none", "-")}
    fields = {name: value for name, value in given.items() if name not in _REMARKS}
    try:
        weight = real(fields.pop("weight", 1))
    except ValueError:
        weight = 0
    if weight <= 0:
        raise WorkloadError(f"weight={given['weight']} must be a positive number: how often the workload runs.")
    if fields.keys() == {"workload"}:
        return ops.parse(fields["workload"]), weight
    if "op" not in fields:
        raise WorkloadError(f"it has no op. Choose from: {', '.join(ops.OPERATORS)}.")
    return ops.create(str(fields.pop("op")), fields), weight


def _table_or_text_lines(path: Path) -> Iterator[Line]:
    """The content decides, since spreadsheets save tables as .txt and people save lists as .csv."""
    lines = tables.read_lines(path, WorkloadError)
    headed = any(re.search(r'(^|[,;\t|]) *+"?op"? *+($|[,;\t|])', text, re.IGNORECASE) for _, text in lines[:100])
    listed = any(re.match(r'"?\w+\s*:\s*\w+\s*=', text) for _, text in lines[:100])
    if headed or (path.suffix.lower() in (".csv", ".tsv") and lines and not listed):
        for row in tables.read_table(path, ["op"], WorkloadError):
            yield row.line, WorkloadError(row.problem) if row.problem else row.cells
    else:
        yield from ((number, text.strip('"')) for number, text in lines)


def _toml_lines(path: Path, job: JobSpec) -> Iterator[Line]:
    text = tables.read_text(path, WorkloadError)
    document, lines = toml.parse(text, path, WorkloadError), toml.Lines(text)
    for key, value in document.items():
        line = lines.of_key(key)
        if key in _LISTS:
            yield from zip(lines.of_items(key), value if isinstance(value, list) else [value], strict=False)
        elif key not in _SETTINGS:
            yield line, WorkloadError(f"there is no setting {key[:40]}. {suggest(key, (*_SETTINGS, _LISTS[0]))}")
        elif not isinstance(value, _SETTINGS[key]) or isinstance(value, bool):
            kind = {str: "text in quotes", int: "a whole number"}.get(_SETTINGS[key], "a number")
            yield line, WorkloadError(f"{key} must be {kind}, not {repr(value)[:40]}.")
        elif job.settings.setdefault(key, value) != value:
            yield line, WorkloadError(f"{key} contradicts an earlier file's. Run the jobs separately.")
