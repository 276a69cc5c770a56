"""The families of a user's function: those of the parts that were recognised in it, linked into one kernel.

A function of one part has that part's families and knobs under their usual names. With several parts, a family is one
choice for each, as in `packed+rows`, and a knob starts with its part's number, as in `2.threads`.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.backends import Target, backend_of
from tilescout.backends.backend import Backend
from tilescout.family import RECOGNISED, Candidate, Family, Knobs, Program, Ranges
from tilescout.ir.operand import Operand
from tilescout.ir.routine import Routine, Step, routines
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function


@dataclass(frozen=True, kw_only=True)
class LinkedProgram(Program):
    routines: Mapping[str, Routine]
    family: str
    # Each part that runs on the target in a call, with its own program.
    parts: tuple[tuple[Workload, Program], ...]
    # The numbers of those that run on its host instead.
    on_host: tuple[int, ...] = ()


@dataclass(frozen=True)
class Member:
    """One part under one family."""

    work: Workload
    # The function's operand, or the intermediate, that each of the workload's inputs and outputs is.
    memories: tuple[Operand, ...]
    family: Family[Any, Any]
    default: Candidate
    # If not, it keeps its default and has no knobs.
    tuned: bool
    # The CPU that runs it, if a modelled target cannot. Its time is then not counted.
    host: Target | None = None

    @property
    def name(self) -> str:
        return "host" if self.host else self.family.name


class Linked(Family[Function, Target]):
    op = Function.op

    def __init__(self, members: Sequence[Member], rank: float) -> None:
        prefixes = [f"{number}." * (len(members) > 1) for number in range(1, len(members) + 1)]
        self.members, self._rank = dict(zip(prefixes, members, strict=True)), rank
        growth = max(each.family.error_growth for each in members)
        vars(self).update(name="+".join(each.name for each in members), error_growth=growth)

    def knobs(self, work: Function, target: Target) -> Ranges:
        held = backend_of(target).placement_knobs if len(self.members) > 1 else ()
        return {
            prefix + name: values
            for prefix, member in self.members.items()
            if member.tuned
            for name, values in member.family.knobs(member.work, target).items()
            if name not in held
        }

    def default(self, work: Function, target: Target) -> Knobs:
        defaults = ((prefix, each.default.knobs) for prefix, each in self.members.items())
        return {prefix + name: value for prefix, knobs in defaults for name, value in knobs.items()}

    def check(self, work: Function, target: Target, knobs: Knobs) -> None:
        for _, member, own in self._shares(knobs):
            member.family.check(member.work, member.host or target, own)

    def features(self, work: Function, target: Target, knobs: Knobs) -> dict[str, float]:
        return {
            prefix + name: value
            for prefix, member, own in self._shares(knobs)
            if member.tuned
            for name, value in member.family.features(member.work, target, own).items()
        }

    def estimate(self, work: Function, target: Target, knobs: Knobs) -> float | None:
        (_, member, own), *others = self._shares(knobs)
        return None if others or target.modelled else member.family.estimate(member.work, target, own)

    def priority(self, work: Function, target: Target) -> float:
        return self._rank

    def schedule(self, work: Function, target: Target, knobs: Knobs) -> Program:
        backend, steps, written = backend_of(target), list[Step](), []
        made: dict[str, Operand] = {}
        for prefix, member, own in self._shares(knobs):
            result = member.family.schedule(member.work, member.host or target, own)
            program = result if isinstance(result, Program) else Program(result.mod)
            steps += _steps(member, program.module, backend, prefix, made)
            written += [] if member.host else [(steps[-1], member.work, program)]
        linked = routines(steps, work.inputs, work.outputs, backend.links_bundles)
        parts = tuple((part, program) for step, part, program in written if step in linked["main"].steps)
        scratch = sum(each.bytes for each in linked["main"].scratch)
        scratch += sum(program.details.get("scratch_bytes") or 0 for _, program in parts)
        details = (parts[0][1].details if len(parts) == 1 else {}) | {"scratch_bytes": scratch}
        if not any(isinstance(each.work, Function) for each in self.members.values()):
            details[RECOGNISED] = True
        on_host = tuple(number for number, each in enumerate(self.members.values(), 1) if each.host)
        module = backend.link(linked, target)
        return LinkedProgram(module, details, routines=linked, family=self.name, parts=parts, on_host=on_host)

    def _shares(self, knobs: Knobs) -> Iterator[tuple[str, Member, Knobs]]:
        """Each member with its prefix and its own knobs."""
        for prefix, member in self.members.items():
            own = {name.removeprefix(prefix): value for name, value in knobs.items() if name.startswith(prefix)}
            yield prefix, member, member.default.knobs | own


def _steps(member: Member, module: Any, backend: Backend[Any], prefix: str, made: dict[str, Operand]) -> Iterator[Step]:
    """The steps that lay the part's operands out, unless an earlier part has `made` the same, and then its main one."""
    work, forms = member.work, backend.laid_out(module, member.work)
    memories = dict(zip((each.name for each in (*work.inputs, *work.outputs)), member.memories, strict=True))
    reads: dict[str, Operand] = {}
    for name in (each.name for each in work.inputs):
        if form := forms.get(name):
            own = dataclasses.replace(form, name=f"{prefix}{name} laid out")
            kept = made.setdefault(repr((memories[name], form, backend.preparation(module))), own)
            laid_out = {f"{name}_prepared": kept}
            if kept is own:
                yield Step(module, f"prepare_{name}", {name: memories[name]}, laid_out)
        reads |= laid_out if form else {name: memories[name]}
    yield Step(module, "main", reads, {each.name: memories[each.name] for each in work.outputs})
