"""One schedule that a user has tried."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target
from tilescout.deploy.kernel import Kernel
from tilescout.errors import BuildError
from tilescout.family import Family, Program
from tilescout.logs.record import Record
from tilescout.logs.store import Store
from tilescout.ops import Workload
from tilescout.report import units
from tilescout.report.display import Block, Displayable, Listing, Paragraph, Table
from tilescout.report.history import brief_cause
from tilescout.search.build import Choice
from tilescout.search.space import Space
from tilescout.search.trials import FunctionFamily
from tilescout.search.validity import RecordValidator

NOT_KEPT = (
    "`build` cannot return this schedule, because a log keeps only steps that start from the definition and carry no "
    "code. Use the attempt's kernel(), or register the function as a family."
)


@dataclass(frozen=True, repr=False)
class Attempt(Displayable):
    """A schedule that has been checked, timed and logged. A failure is an attempt too, with its cause."""

    record: Record
    workload: Workload
    target: Target
    _store: Store
    _function: Callable[..., Any] | None = None

    @property
    def ok(self) -> bool:
        return self.record.ok

    @property
    def seconds(self) -> float | None:
        return self.record.seconds if self.ok else None

    @property
    def python(self) -> str | None:
        """The steps as the source of a function that `attempt` takes. None if the log could not keep them."""
        from tilescout.schedules import stock_trace

        return None if self.record.trace is None else stock_trace.to_python(self.record.trace, self.workload)

    def kernel(self) -> Kernel:
        return self._choice().kernel()

    def _choice(self) -> Choice:
        record, work, target = self.record, self.workload, self.target
        if not self.ok:
            raise BuildError(f"{record.candidate} did not work ({record.outcome}): {brief_cause(record)}")
        from tilescout.backends.compiler import compile_program

        space = Space(work, target, pinned=record.placement or None)
        if record.family in space.on_request:
            space.require_family(record.family)
        found = RecordValidator(space).best(lambda accept: record if accept(record) else None) or self._from_function()
        if found is None:
            raise BuildError(f"{record.candidate} no longer gives the program that was timed. Attempt it again.")
        _, family, program = found
        if record.family not in space.families:
            space.families[record.family] = family
        artifact = compile_program(program, work, target)
        return Choice(space, record.candidate, "tuned", str(record.checked), program, artifact, record)

    def _from_function(self) -> tuple[Record, Family[Any, Any], Program] | None:
        """For a schedule whose trace does not replay."""
        from tilescout.backends.compiler import program_hash, write_program

        if self._function is None:
            return None
        family = FunctionFamily(self.record.family, self._function)
        program = write_program(family, self.workload, self.target, self.record.knobs)
        return (self.record, family, program) if program_hash(program) == self.record.program else None

    def _blocks(self) -> Iterator[Block]:
        record = self.record
        rows = [("schedule", str(record.candidate)), (record.outcome.replace("_", " "), brief_cause(record))]
        if self.ok:
            speed = units.speed(self.workload.flops, self.seconds, record.modelled)
            rows[1:] = [("speed", speed), ("checked", str(record.checked))]
        yield Table((), rows)
        if self.ok and self._function and record.trace is None:
            yield Paragraph(NOT_KEPT)
        # A function's author has its steps already.
        if self.ok and not self._function and (python := self.python):
            yield Listing("Steps", python)
