"""Text and CSV files as people, spreadsheets and Windows save them, with the line numbers that messages need."""

import collections
import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilescout.errors import Error

File = str | os.PathLike[str]
MOST_FILE_BYTES = 4 << 20
# The deepest nesting allowed in TOML or JSON, since Python prints and compares nested values recursively.
MOST_DEPTH = 32
_MOST_PROBLEMS_SHOWN = 1000
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
# What pandas, R, databases and spreadsheets write for an empty cell.
_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
# Not a spreadsheet's #DIV/0!, #NAME? or #N/A, nor a row's number as in #1.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|\d+$)")
_NUMBER = {
    ".": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d+)?(e[+-]?\d+)?", re.IGNORECASE),
    ",": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?(e[+-]?\d+)?", re.IGNORECASE),
}


@dataclass(frozen=True)
class Row:
    line: int
    # By lower-case column name, without the empty ones. Numbers are spelt as `float` reads them.
    cells: dict[str, str]
    # Why the cells cannot be trusted, if they cannot.
    problem: str | None = None


def read_text(path: File, error: type[Error] = Error) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with lines that end in a newline."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as problem:
        raise error(f"Cannot read {path}: {problem.strerror}.") from None
    if len(data) > MOST_FILE_BYTES:
        raise error(f"{path} is too large: the limit is {MOST_FILE_BYTES >> 20} MiB. Split it.")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if "\0" in text:
        raise error(f"{path} is not a text file. Save it as CSV or as plain text.")
    return text


def read_lines(path: File, error: type[Error] = Error) -> list[tuple[int, str]]:
    """Each line with its number, leaving out blank lines and whatever follows a #."""
    lines = enumerate(read_text(path, error).split("\n"), 1)
    return [(number, text) for number, line in lines if (text := _tidy(line.partition("#")[0]))]


def read_table(path: File, required: Collection[str], error: type[Error] = Error) -> list[Row]:
    """The rows under the first line that names every `required` column, which also settles the delimiter."""
    text = read_text(path, error)
    header_line, delimiter, names = _find_header(text, required, path, error)
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise error(f"{path}, line {header_line}: the column {twice[0]} appears twice. Remove one.")
    rows = [
        (line, cells)
        for line, cells in _split(text, delimiter, path, error)
        if line > header_line and any(cells) and not _COMMENT.match(cells[0]) and list(map(_name, cells)) != names
    ]
    marks = _decimal_marks([cell for _, cells in rows for cell in cells], delimiter)
    return [_row(line, cells, names, marks) for line, cells in rows]


def has_header(path: File, required: Collection[str]) -> bool:
    """Whether a line names every `required` column."""
    text = read_text(path, Error)
    try:
        return bool(_find_header(text, required, path, Error))
    except Error:
        return False


def raise_problems(path: File, problems: Sequence[tuple[int, object]], error: type[Error] = Error) -> None:
    """Report every bad line at once, if there are any."""
    lines = [f"{path}, line {line}: {problem}" for line, problem in problems[:_MOST_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"{path}: {len(problems) - len(lines):,} more lines have problems.")
    if lines:
        raise error("\n".join(lines))


def levels(document: Any) -> Iterator[list[Any]]:
    """The values at each depth of a parsed document, from the top."""
    values = [document]
    while values:
        yield values
        nested = (each.values() if isinstance(each, dict) else each for each in values if isinstance(each, dict | list))
        values = [value for each in nested for value in each]


def _find_header(text: str, required: Collection[str], path: File, error: type[Error]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = [_name(cell) for _, cells in _split(line, delimiter, path, error) for cell in cells]
            if set(required) <= set(names):
                return number, delimiter, names
    raise error(f"{path} has no header. Start it with a line that names the columns, among them {', '.join(required)}.")


def _split(text: str, delimiter: str, path: File, error: type[Error]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, list(map(_tidy, cells))
            line = reader.line_num + 1
    except csv.Error as problem:
        raise error(f"{path}, line {line}: {problem}. Is a quotation mark left open?") from None


def _tidy(text: str) -> str:
    """Strip whitespace, and the no-break and zero-width spaces of pasted text."""
    if not text.isascii():
        text = "".join(each for each in unicodedata.normalize("NFKC", text) if unicodedata.category(each) != "Cf")
    return text.strip()


def _name(heading: str) -> str:
    """A column's name in snake case. It is empty for an index that pandas saved as "Unnamed: 0"."""
    name = re.sub(r"[\s-]+", "_", heading.lower().lstrip("# "))
    return "" if name.startswith("unnamed:") else name


def _decimal_marks(cells: Sequence[str], delimiter: str) -> str:
    """The decimal marks that the file may be using: one, if any of its numbers shows which."""
    readings = {"".join(mark for mark, form in _NUMBER.items() if form.fullmatch(cell)) for cell in set(cells)}
    shown = readings & {".", ","}
    return shown.pop() if len(shown) == 1 else "." if delimiter == "," and not shown else ".,"


def _row(line: int, cells: Sequence[str], names: Sequence[str], marks: str) -> Row:
    if any(cells[len(names) :]):
        return Row(line, {}, f"it has {len(cells)} cells, and the header has {len(names)}.")
    values = {}
    for name, cell in zip(names, cells, strict=False):
        if name and cell.lower() not in _EMPTY:
            numbers = {_plain(cell, mark) for mark in marks if _NUMBER[mark].fullmatch(cell)}
            if len(numbers) > 1:
                readings = " or ".join(sorted(numbers))
                return Row(line, {}, f"{name}={cell} could be {readings}. Save numbers without thousands separators.")
            values[name] = numbers.pop() if numbers else cell
    return Row(line, values)


def _plain(number: str, mark: str) -> str:
    return re.sub("[, ']" if mark == "." else "[. ']", "", number).replace(",", ".")
