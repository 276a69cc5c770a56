"""Reading a CSV file of measurements, whose columns tell its kind."""

import warnings

from tilescout import tables
from tilescout.backends.npu.target import Npu
from tilescout.backends.npu.validation.attention import ATTENTION, DECODING
from tilescout.backends.npu.validation.collectives import COLLECTIVE
from tilescout.backends.npu.validation.conv import CONV
from tilescout.backends.npu.validation.matmul import MATMUL
from tilescout.backends.npu.validation.rows import Kind, Measured
from tilescout.errors import Error, suggest

KINDS = {
    "matmul": MATMUL,
    "convolution": CONV,
    "attention": ATTENTION,
    "decoding": DECODING,
    "a collective": COLLECTIVE,
}
# Each row takes about 20 ms to schedule.
MOST_ROWS = 5000


def read_measurements(path: tables.File, target: Npu) -> list[Measured]:
    """Every bad row is reported at once."""
    kind = kind_of(path)
    rows, columns = tables.read_table(path, kind.required), (*kind.required, *kind.optional)
    if not 1 <= len(rows) <= MOST_ROWS:
        raise Error(f"{path} has {len(rows):,} rows under its header. It needs from 1 to {MOST_ROWS:,}.")
    if unused := sorted({column for row in rows for column in row.cells} - {*columns}):
        warnings.warn(
            f"{path}: the columns {', '.join(unused)} are ignored. {suggest(unused[0], columns)}", stacklevel=2
        )
    found, problems = [], []
    for row in rows:
        try:
            if row.problem:
                raise ValueError(row.problem)
            found.append(kind.read(row, target))
        except (ValueError, Error) as problem:
            problems.append((row.line, problem))
    tables.raise_problems(path, problems)
    return found


def kind_of(path: tables.File) -> Kind:
    for kind in KINDS.values():
        if tables.has_header(path, kind.required):
            return kind
    choices = "; ".join(f"{', '.join(kind.required)} for {name}" for name, kind in KINDS.items())
    raise Error(f"{path} has no header that `validate` knows. A line must name the columns, among them {choices}.")
