"""A nest of loops as a few lines of text."""

import itertools

from tilescout.ir.instruction_mix import InstructionMix
from tilescout.ir.loops import Loop, LoopNest


def outline(nest: LoopNest) -> str:
    """The loops that do any work, one a line. Operations are written as count x lanes."""
    return "\n".join(_body(nest.root, {loop: InstructionMix(loop) for loop in nest.root.walk()}))


def _body(loop: Loop, mixes: dict[Loop, InstructionMix]) -> list[str]:
    if loop.runs_by_thread and not loop.runs:
        return []
    lines: list[str] = []
    merged = None
    for child, following in itertools.zip_longest(loop.children, loop.children[1:]):
        if child is merged:
            continue
        if following and following.kind == "else" and _same_loops(child, following, mixes):
            # The rarer arm is the same code again, for a ragged edge.
            merged = following
            lines += _body(child if child.runs >= following.runs else following, mixes)
        elif child.kind == "for" and child.extent == 1:
            lines += _body(child, mixes)
        elif inside := _body(child, mixes):
            lines += [f"{_heading(child)}:", *(f"  {line}" for line in inside)]
    return [*lines, summary] if (summary := _summary(loop, mixes[loop])) else lines


def _heading(loop: Loop) -> str:
    if loop.kind == "while":
        return "while there is work"
    if not loop.repeats:
        return "if ..." if loop.kind == "if" else "else"
    trips = loop.extent or (f"about {loop.trips:.3g}" if loop.runs else "a varying count")
    return f"for {loop.name} in {trips}" + ("" if loop.kind == "for" else f" ({loop.kind})")


def _same_loops(first: Loop, second: Loop, mixes: dict[Loop, InstructionMix]) -> bool:
    names = [{each.name for each in arm.walk() if each.repeats} for arm in (first, second)]
    calls = [{name for each in arm.walk() for name in mixes[each].calls} for arm in (first, second)]
    return bool(names[0] & names[1]) and calls[0] == calls[1]


def _summary(loop: Loop, mix: InstructionMix) -> str:
    # The arrays with which threads share out tasks and CPUs are no part of the computation.
    accesses = [each for each in loop.accesses if each.name not in ("counters", "cpus")]
    parts = [f"multiply-add {len(mix.multiplies)}x{max(mix.multiplies)}"] if mix.multiplies else []
    for verb, store in (("load", False), ("store", True)):
        for name in dict.fromkeys(each.name for each in accesses if each.store == store):
            lanes = [each.lanes for each in accesses if (each.name, each.store) == (name, store)]
            parts.append(f"{verb} {name} {len(lanes)}x{max(lanes)}")
    calls = [name for name in mix.calls if not name.startswith(("sched_", "getpid", "tilescout_"))]
    return ", ".join(parts + [f"{name} x{calls.count(name)}" for name in dict.fromkeys(calls)])
