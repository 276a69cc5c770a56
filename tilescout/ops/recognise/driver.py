"""Cover a definition's stages with parts."""

import contextlib
import graphlib
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from tilescout.errors import WorkloadError
from tilescout.ir.expression import Apply, Expression
from tilescout.ops.recognise import attention, contraction, rows
from tilescout.ops.recognise.pairwise import pairwise
from tilescout.ops.recognise.parts import Factors, Form, Match, Part
from tilescout.ops.recognise.reader import as_opaque, read
from tilescout.ops.recognise.stages import Access, Buffer, Declined, Definition, Opaque, Stage
from tilescout.ops.recognise.writer import as_function

# An inlined expression of more operations than this, shared ones counted each time, is kept in memory instead.
_LARGEST_TREE = 300
# What each inlined stage adds to that, which keeps a long chain of copies within Python's stack.
_STAGE_SIZE = 4


def recognise(function: Any, constants: Collection[str] = (), given: Factors = Factors.AS_WRITTEN) -> tuple[Part, ...]:
    """The parts of a PrimFunc, in an order in which they can run. `constants` names parameters."""
    cover = _Cover(read(function, constants), _forms(given))
    # A match changes what is left to offer.
    while any(cover.offer(*each) for each in cover.offers()):
        pass
    while needed := cover.needed():
        cover.take_rows(needed[0], needed[1:])
    return tuple(dict.fromkeys(cover.parts[each] for each in reversed(cover.live()) if each in cover.parts))


def unrecognised(function: Any, constants: Collection[str], reason: str) -> tuple[Part, ...]:
    """A PrimFunc as one part that fits no form."""
    return (_part_of(as_opaque(function, constants, reason)),)


def _forms(given: Factors) -> dict[str, Form]:
    """In the order in which they are tried. The form "rows" then takes what it can of the rest."""
    whole = {} if given is Factors.PIECES else {"attention": attention.match}
    return whole | {"a contraction": partial(contraction.match, given=given)}


def _part_of(step: Opaque) -> Part:
    return Part(None, step.reads, step.writes, (step.name,), step.reason, step.function)


class _Cover:
    def __init__(self, steps: list[Stage | Opaque], forms: dict[str, Form]) -> None:
        self.forms = forms
        self.outputs = [buffer for each in steps for buffer in each.writes if buffer.parameter is not None]
        self.stages = {each.output: each for step in steps if isinstance(step, Stage) for each in pairwise(step)}
        self.parts: dict[Buffer, Part] = {}
        self.stored = {*self.outputs, *_too_large(self.stages.values())}
        # Why each form did not take each stage that it was offered.
        self.reasons: dict[tuple[str, Buffer], str] = {}
        for each in steps:
            if isinstance(each, Opaque):
                self._add(_part_of(each))
        self.definition = Definition(dict(self.stages), frozenset(self.stored))

    def live(self, changes: Iterable[Stage | Match] = (), roots: Iterable[Buffer] | None = None) -> list[Buffer]:
        """The buffers that the outputs depend on, each before those that it is made from."""
        makers = {**self.stages, **self.parts, **{buffer: each for each in changes for buffer in each.writes}}
        graph: dict[Buffer, tuple[Buffer, ...]] = {}
        waiting = list(self.outputs if roots is None else roots)
        while waiting:
            if (buffer := waiting.pop()) not in graph:
                graph[buffer] = makers[buffer].reads if buffer in makers else ()
                waiting += graph[buffer]
        return list(graphlib.TopologicalSorter(graph).static_order())[::-1]

    def needed(self) -> list[Buffer]:
        return [each for each in self.live() if each in self.stages and each in self.stored]

    def offers(self) -> list[tuple[str, Buffer]]:
        left = [each for each in self.live() if each in self.stages]
        return [(form, each) for form in self.forms for each in left if (form, each) not in self.reasons]

    def offer(self, form: str, buffer: Buffer) -> bool:
        self.reasons[form, buffer] = ""
        try:
            match = self.forms[form](self.definition.inlined(buffer), self.definition)
        except (Declined, WorkloadError) as reason:
            self.reasons[form, buffer] = str(reason)
            return False
        inside = [each.output for each in self._inside(match, [buffer]) if each.reducer]
        if inside and {*inside}.isdisjoint({*self.live([*match.stages, match])} - {buffer}):
            self._accept(match, [buffer])
            return True
        return False

    def take_rows(self, buffer: Buffer, others: list[Buffer]) -> None:
        """With each other buffer that the same pass over memory can fill."""
        try:
            match, roots = rows.match([buffer], self.definition), [buffer]
        except (Declined, WorkloadError) as reason:
            return self._fall_back(buffer, str(reason))
        for other in others:
            with contextlib.suppress(Declined, WorkloadError, graphlib.CycleError):
                if joint := self._joined(match, roots, other):
                    match, roots = joint, [*roots, other]
        self._accept(match, roots)

    def _joined(self, match: Match, roots: list[Buffer], other: Buffer) -> Match | None:
        """One statement for both, if that saves reading something large and needs nothing more in memory."""
        shared = {each for each in self.live(roots=[other]) if each in match.reads and each.size >= other.size}
        reads = {*rows.match([other], self.definition).reads} if shared else set()
        if shared.isdisjoint({other, *reads}):
            return None
        joint = rows.match([*roots, other], self.definition)
        # Something between the two may read one and be read by the other.
        ordered = {*joint.writes}.isdisjoint(self.live(joint.stages, joint.reads))
        return joint if ordered and {*joint.reads} <= {*match.reads, *reads} else None

    def _fall_back(self, buffer: Buffer, reason: str) -> None:
        stage = self.definition.inlined(buffer)
        reasons = [
            f"as {form}, {text}" for form in self.forms if stage.reducer and (text := self.reasons.get((form, buffer)))
        ]
        names = _names(self._stages_between([buffer], stage.reads))
        reason = "; ".join([*reasons, f"as rows, {reason}"])
        self._add(Part(None, stage.reads, stage.writes, names, reason, as_function(stage)))

    def _accept(self, match: Match, roots: list[Buffer]) -> None:
        names = _names(self._inside(match, roots))
        for stage in match.stages:
            if stage.output not in self.parts:
                self.stages[stage.output] = stage
        self._add(Part(match.workload, match.reads, match.writes, names))

    def _add(self, part: Part) -> None:
        for buffer in part.writes:
            self.stages.pop(buffer, None)
            self.parts[buffer] = part
        self.stored |= {*part.reads}
        self.definition = Definition(dict(self.stages), frozenset(self.stored))

    def _inside(self, match: Match, roots: list[Buffer]) -> list[Stage]:
        return self._stages_between(roots, {*match.reads, *(each for new in match.stages for each in new.reads)})

    def _stages_between(self, roots: list[Buffer], reads: Collection[Buffer]) -> list[Stage]:
        found = {*roots}
        for buffer in self.live(roots=roots):
            if buffer in found and buffer in self.stages:
                found |= {each for each in self.stages[buffer].reads if each not in reads}
        return [each for buffer, each in self.stages.items() if buffer in found]


def _names(stages: Iterable[Stage]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.name for each in stages if each.name))


def _too_large(stages: Iterable[Stage]) -> list[Buffer]:
    sizes: dict[Buffer, int] = {}
    large = []
    for stage in stages:
        size: dict[Expression, int] = {}
        for node in stage.value.nodes:
            below = sum(size[each] for each in node.operands) if isinstance(node, Apply) else 0
            size[node] = sizes.get(node.buffer, 1) if isinstance(node, Access) else 1 + below
        if size[stage.value] > _LARGEST_TREE:
            large.append(stage.output)
        elif not stage.reducer:
            sizes[stage.output] = size[stage.value] + _STAGE_SIZE
    return large
