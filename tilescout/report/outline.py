"""A nest of loops as a few lines of text."""

import dataclasses
import itertools

from tilescout.report.loops import Loop, Nest


def outline(nest: Nest) -> str:
    """The loops that do any work, one a line. Operations are written as count x lanes."""
    return "\n".join(_outline(nest.root, -1))


def _outline(loop: Loop, depth: int) -> list[str]:
    if loop.runs_by_thread and not loop.runs:
        return []
    inside: list[str] = []
    edges: set[Loop] = set()
    for child, following in itertools.pairwise([*loop.children, None]):
        assert child is not None
        if child in edges:
            continue
        if following and following.kind == "else" and _same_loops(child, following):
            # The rarer arm is the same code again, for a ragged edge.
            common, edge = (child, following) if child.runs >= following.runs else (following, child)
            edges = {edge, common}
            inside += _outline(dataclasses.replace(common, kind="function"), depth)
        elif child.kind == "for" and child.extent == 1:
            inside += _outline(dataclasses.replace(child, kind="function"), depth)
        else:
            inside += _outline(child, depth + 1)
    if summary := _summary(loop):
        inside.append("  " * (depth + 1) + summary)
    if loop.kind == "function" or not inside:
        return inside
    trips = loop.extent or (f"about {loop.trips:.3g}" if loop.runs else "a varying count")
    if loop.kind == "while":
        heading = "while there is work"
    elif loop.repeats:
        heading = f"for {loop.name} in {trips}" + ("" if loop.kind == "for" else f" ({loop.kind})")
    else:
        heading = loop.kind + (" ..." if loop.kind == "if" else "")
    return ["  " * depth + heading + ":", *inside]


def _same_loops(first: Loop, second: Loop) -> bool:
    names = [{each.name for each in arm.walk() if each.repeats} for arm in (first, second)]
    calls = [{name for each in arm.walk() for name in each.calls} for arm in (first, second)]
    return bool(names[0] & names[1]) and calls[0] == calls[1]


def _summary(loop: Loop) -> str:
    # The arrays with which threads share out tasks and CPUs are no part of the computation.
    accesses = [each for each in loop.accesses if each.name not in ("counters", "cpus")]
    parts = []
    if loop.multiplies:
        parts.append(f"multiply-add {len(loop.multiplies)}" + _width(loop.multiplies))
    for verb, store in (("load", False), ("store", True)):
        for name in dict.fromkeys(each.name for each in accesses if each.store == store):
            widths = [each.width for each in accesses if (each.name, each.store) == (name, store)]
            parts.append(f"{verb} {name} {len(widths)}" + _width(widths))
    calls = [name for name in loop.calls if not name.startswith(("sched_", "getpid", "tilescout_"))]
    return ", ".join(parts + [f"{name} x{calls.count(name)}" for name in dict.fromkeys(calls)])


def _width(lanes: list[int]) -> str:
    return f"x{max(lanes)}"
