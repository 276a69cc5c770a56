"""Which families a user's function gets, from the spaces of its parts."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from tilescout.backends import Target, backend_of, resolve
from tilescout.family import STOCK, is_built_in
from tilescout.ops import Workload
from tilescout.ops.functions.function import Function, cost_of, remainder
from tilescout.ops.recognise import Factors, Part
from tilescout.ops.recognise.coded import CodedProduct
from tilescout.schedules.parts import Linked, Member

# A part that should take less than this share of the time keeps its default, so that the trials go to the others.
_WORTH_TUNING = 0.02
SpaceOf = Callable[[Workload, Target], Any]


def parts_on(work: Function, target: Target, space_of: SpaceOf) -> tuple[Part, ...]:
    """Its parts, with the factors of their products in a form that the target's families take."""

    def served(products: Iterable[Workload | None]) -> bool:
        return all(space_of(each, target).families.keys() - {STOCK} for each in products if each and not each.light)

    parts = work.parts
    if not served(each.workload for each in parts if isinstance(each.workload, CodedProduct)):
        parts = work.parts_given(Factors.DECODED)
    # A machine that is only modelled has no general schedule to fall back on.
    if target.modelled and not served(each.workload for each in parts):
        pieces = work.parts_given(Factors.PIECES)
        return pieces if served(each.workload for each in pieces) else parts
    return parts


def linked_families(work: Function, target: Target, space_of: SpaceOf) -> tuple[list[Linked], dict[str, str]]:
    """The families to search, and the reasons of those that declined."""
    parts = parts_on(work, target, space_of)
    least, declined = _WORTH_TUNING * sum(map(cost_of, parts)), dict[str, str]()
    options = [_members(work, part, target, space_of, cost_of(part) >= least, declined) for part in parts]
    # `stock` alone is applied to the function itself, which keeps its traces.
    if not all(options) or all(members[0].family.name == STOCK for members in options):
        return [], declined
    if len(options) == 1:
        return [Linked([each], each.family.priority(each.work, target)) for each in options[0]], declined
    # Beside the usual choice, each other family stands in for one part, and for all the parts that it takes.
    usual = {number: members[0] for number, members in enumerate(options)}
    others = [(number, each) for number, members in enumerate(options) for each in members[1:] if each.tuned]
    swaps = [{}, *({number: each} for number, each in others)]
    swaps += [{number: each for number, each in others if each.family is one.family} for _, one in others]
    found = (Linked(list((usual | swap).values()), 1 / (1 + len(swap))) for swap in swaps)
    return list({each.name: each for each in found}.values()), {}


def _members(
    work: Function, part: Part, target: Target, space_of: SpaceOf, tuned: bool, declined: dict[str, str]
) -> list[Member]:
    """The part under each built-in family that takes it, best first, or else under the backend's fallback."""

    def accepted(space: Any) -> list[Member]:
        memories = tuple(map(work.memory_of, part.buffers))
        offered = ((space.families[each.family], each) for each in space.defaults())
        linkable = (each for each in offered if is_built_in(each[0]) and not each[0].several_chips)
        return [Member(space.work, memories, *each, tuned) for each in linkable]

    if part.workload:
        space = space_of(part.workload, target)
        declined |= {name: reason for name, reason in space.declined.items() if name != STOCK}
        if members := accepted(space):
            return members
    function = part.workload.definition() if part.workload else part.function
    members = accepted(space_of(remainder(function, len(part.writes)), target))
    if not members and target.modelled:
        what = f"stage {', '.join(part.stages)}" if part.stages else "a copy of an operand"
        declined[what] = f"{target} cannot model it: {part.reason or 'no family takes it'}."
        if part.workload is None and (name := backend_of(target).host):
            host = resolve(name, 1)
            stock = accepted(space_of(remainder(function, len(part.writes)), host))
            return [dataclasses.replace(each, tuned=False, host=host) for each in stock[:1]]
    return members
