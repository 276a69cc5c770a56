"""Which of a log's records still hold, given that a family may have been edited since they were made."""

import hashlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from tilescout.errors import Error
from tilescout.logs.record import Record
from tilescout.space import STOCK, Family, Program, Space

Accept = Callable[[Record], bool]


class History:
    def __init__(self, space: Space) -> None:
        self._space = space
        # For each family that has changed, the time of its latest record that is known to be out of date.
        self.changed: dict[str, float] = {}
        # The fastest record that turned out so. Its knobs are still a good hint.
        self.hint: Record | None = None

    def holds(self, record: Record) -> bool:
        if not record.measured_on(self._space.target) or (record.time or 0.0) <= self.changed.get(record.family, -1):
            return False
        family = self._space.families.get(record.family)
        if family is None:
            return not self._space.narrowed
        return record.revision is None or record.revision == revision(family)

    def best(self, fastest: Callable[[Accept], Record | None]) -> tuple[Record, Family[Any, Any], Program] | None:
        """The fastest record whose knobs still give the program that was measured."""
        from tilescout.measure.program import program_hash, write_program

        while record := fastest(lambda each: self.holds(each) and self._rebuildable(each)):
            try:
                family = self._family_of(record)
                program = write_program(family, self._space.work, self._space.target, record.knobs)
                if program_hash(program) == record.program:
                    return record, family, program
            except Exception:  # whatever an edited family makes of its old knobs
                pass
            self.hint = self.hint or record
            self.changed[record.family] = record.time or 0.0
        return None

    def _rebuildable(self, record: Record) -> bool:
        return record.family in (*self._space.families, STOCK) or record.trace is not None

    def _family_of(self, record: Record) -> Family[Any, Any]:
        from tilescout.schedules import stock, stock_trace

        if record.family in self._space.families:
            if not self._space.contains(record.candidate):
                raise Error("The knobs are outside the family's ranges.")
            return self._space.families[record.family]
        return (
            stock.Stock() if record.family == STOCK else stock_trace.Traced(record.family, record.knobs, record.trace)
        )


def revision(family: Family[Any, Any]) -> str:
    """A hash of the code in a family's classes, which moving it within its file does not change."""
    members = (each for owner in type(family).__mro__ for each in vars(owner).values())
    functions = [each for each in members if isinstance(each, types.FunctionType)]
    parts = [part for function in functions for part in _code_parts(function.__code__)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _code_parts(code: types.CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
