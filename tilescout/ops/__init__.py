"""What to compute: a file for each operator. No target appears here."""

from typing import Any

from tilescout.errors import WorkloadError, suggest
from tilescout.ops.attention.workload import Attention
from tilescout.ops.collectives import COLLECTIVES
from tilescout.ops.conv2d import Conv2d
from tilescout.ops.conv2d_transpose import Conv2dTranspose
from tilescout.ops.matmul import Matmul
from tilescout.ops.normalisations import NORMALISATIONS
from tilescout.ops.workload import Workload

# The operators that have a text form, and so can be tuned and logged.
OPERATORS: dict[str, type[Workload]] = {
    each.op: each for each in (Matmul, Conv2d, Conv2dTranspose, Attention, *NORMALISATIONS, *COLLECTIVES)
}
_LONGEST_TEXT = 1000


def create(op: str, fields: dict[str, Any]) -> Workload:
    name = op.strip().lower()
    if name not in OPERATORS:
        raise WorkloadError(f"There is no operator {op.strip()[:40]!r}. {suggest(name, OPERATORS)}")
    return OPERATORS[name].create(fields)


def parse(text: str | Workload) -> Workload:
    """Read a workload from its text.

    Parameters
    ----------
    text : str or Workload
        `op:field=value,...`, as in "matmul:m=64,n=64,k=64". A workload is returned as it is.
    """
    if isinstance(text, Workload):
        return text
    if not isinstance(text, str) or len(text) > _LONGEST_TEXT:
        raise WorkloadError(f"A workload is text of at most {_LONGEST_TEXT} characters, as in matmul:m=64,n=64,k=64.")
    op, colon, rest = text.partition(":")
    if not colon and op.strip().lower() not in OPERATORS:
        raise WorkloadError(f"{text[:80]!r} is not a workload. Write op:field=value,... as in matmul:m=64,n=64,k=64.")
    fields: dict[str, Any] = {}
    for item in filter(None, map(str.strip, rest.split(","))):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise WorkloadError(f"{op}: {item!r} is not of the form field=value.")
        if name.lower() in fields:
            raise WorkloadError(f"{op}: {name} is given twice.")
        fields[name.lower()] = value
    return create(op, fields)
