"""Classify records without rebuilding them, so that pruning keeps the ones that `build` can use."""

import contextlib
import functools

from tilescout import backends, ops
from tilescout.backends import Target
from tilescout.errors import Error
from tilescout.family import STOCK, built_in_names
from tilescout.logs.record import Record
from tilescout.logs.upkeep import Standing
from tilescout.search.space import Space
from tilescout.search.validity import RecordValidator


class RecordClassifier:
    def __init__(self) -> None:
        self._spaces: dict[object, Space | None] = {}
        self._built_in = functools.cache(built_in_names)

    def __call__(self, record: Record) -> Standing:
        if record.family not in (STOCK, *self._built_in(record.target["kind"])):
            return "editable"
        if record.group not in self._spaces:
            self._spaces[record.group] = _space_of(record)
        space = self._spaces[record.group]
        return "illegal" if space and not RecordValidator(space).candidate(record) else "legal"


def _space_of(record: Record) -> Space | None:
    """None for another machine, or for a user's function, whose knobs' ranges cannot be known here."""
    if target := target_of(record):
        with contextlib.suppress(Error):
            return Space(ops.parse(record.workload), target)
    return None


def target_of(record: Record) -> Target | None:
    """The target that the record's time holds for, if this machine knows it by a name."""
    threads = record.target.get("threads")
    return next(
        filter(record.measured_on, _targets(record.target["kind"], threads if type(threads) is int else 1)), None
    )


@functools.cache
def _targets(kind: str, threads: int) -> list[Target]:
    found = []
    for name in (each for each in backends.names() if each.partition(":")[0] == kind):
        # Such as `cuda`, on a machine that has no GPU.
        with contextlib.suppress(Error):
            found.append(backends.resolve(name, threads))
    return found
