"""What a CPU kernel asks of the machine, from the counts of its loops. No clock is involved."""

import math
from dataclasses import dataclass

from tilescout.backends.cpu.explanation.footprint import AccessPattern, Footprints, WorkingSet, traffic
from tilescout.backends.cpu.target import Cpu
from tilescout.ir.instruction_mix import InstructionMix
from tilescout.ir.loops import Loop, LoopNest, identity
from tilescout.schedules.cpu.gemm.register_tile import MIN_ACCUMULATORS

# Indices are analysed only in loops with at least this share of the instructions.
_WORTH_ANALYSING = 0.01


@dataclass(frozen=True)
class IterationCost:
    """One iteration of a loop's own statements, in instructions."""

    multiplies: float
    arithmetic: float
    loads: float
    stores: float
    shuffles: float
    # The independent accumulators that are carried from one iteration to the next.
    accumulators: int
    lanes: int
    patterns: tuple[AccessPattern, ...]

    @property
    def copies(self) -> bool:
        return bool(self.loads and self.stores and not self.arithmetic)

    @property
    def slots(self) -> float:
        """Issue slots, in multiply-adds. In a cycle a core issues as many loads as those, and half as many stores."""
        latency = MIN_ACCUMULATORS * self.multiplies / self.accumulators if self.accumulators else 0
        return max(self.arithmetic + self.shuffles, self.loads, 2 * self.stores, latency)


@dataclass(frozen=True)
class Demand:
    # The hot loop, and what it and the loops around it touch.
    hot: IterationCost
    working_sets: list[WorkingSet]
    multiplied_lanes: int
    arithmetic_slots: float
    copy_slots: float
    copied_bytes: float
    # Cache lines that are fetched for a small part of their bytes, and the worst such pattern.
    strided_bytes: float
    strided: AccessPattern | None
    # What the arithmetic's loops bring into each cache.
    l1_traffic: float
    l2_traffic: float
    launches: int
    # The share of the threads' time in which they have work.
    busy_share: float


def demand_of(nest: LoopNest, target: Cpu) -> Demand:
    loops = [loop for loop in nest.root.walk() if loop.runs]
    mixes = {loop: InstructionMix(loop) for loop in loops}
    multiplies = {loop: loop.runs * len(mixes[loop].multiplies) for loop in loops}
    rough = {loop: loop.runs * len(loop.accesses) + multiplies[loop] for loop in loops}
    threshold = _WORTH_ANALYSING * sum(rough.values())
    footprints = {loop: Footprints(nest, loop) for loop in loops if rough[loop] >= threshold}
    bodies = {loop: _body(loop, mixes[loop], footprints.get(loop), target) for loop in loops}
    hot = max(footprints or loops, key=lambda loop: (multiplies[loop], rough[loop]))
    sets = Footprints(nest, hot).working_sets()
    # The loops for ragged edges, and any other GEMMs, are taken to behave like the hot one.
    runs = sum(multiplies.values()) / len(mixes[hot].multiplies) if multiplies[hot] else hot.runs

    copying = [loop for loop in loops if bodies[loop].copies]
    strided = [
        (pattern.line_bytes * loop.runs / max(loop.trips, 1), pattern)
        for loop in footprints
        for pattern in bodies[loop].patterns
        if 4 * pattern.used_bytes <= pattern.line_bytes
        and pattern.stride_bytes
        and not pattern.stays_in(target.l1_bytes)
    ]
    work = {loop: body.slots for loop, body in bodies.items()}
    launches = [loop for loop in loops if loop.kind == "parallel"]
    return Demand(
        bodies[hot],
        sets,
        sum(loop.runs * sum(mixes[loop].multiplies) for loop in loops),
        sum(loop.runs * work[loop] for loop in loops if loop not in copying),
        sum(loop.runs * work[loop] for loop in copying),
        sum(loop.runs * each.bytes for loop in copying for each in loop.accesses if each.store),
        sum(amount for amount, _ in strided),
        max(strided, key=lambda pair: pair[0], default=(0, None))[1],
        traffic(sets, runs, target.l1_bytes),
        traffic(sets, runs, target.l2_bytes),
        sum(loop.parent.runs for loop in launches if loop.parent),
        _busy_share(work, launches, target.threads),
    )


def _body(loop: Loop, mix: InstructionMix, footprints: Footprints | None, target: Cpu) -> IterationCost:
    innermost = footprints is not None and loop.repeats and not any(each.repeats for each in list(loop.walk())[1:])
    patterns = footprints.patterns() if footprints and innermost else []
    in_memory = footprints.carried_accumulators() if footprints and innermost else 0
    accumulators = in_memory + _registers_written(loop) if innermost else 0
    lanes = max([*mix.multiplies] or [each.lanes for each in loop.accesses] or [1])
    # LLVM vectorises a scalar loop by itself, if it has unit strides and no reduction to keep in order.
    sizes = {each.name: each.element_bytes for each in loop.accesses}
    contiguous = bool(patterns) and all(pattern.stride_bytes in (0, sizes[pattern.array]) for pattern in patterns)
    widened = target.lanes if lanes == 1 and contiguous and not accumulators and loop.trips >= target.lanes else 1

    def instructions(widths: list[int]) -> float:
        return sum(math.ceil(width / target.lanes) for width in widths) / widened

    def memory(store: bool) -> float:
        return instructions([math.ceil(each.bytes / 4) for each in loop.accesses if each.store == store])

    multiplies = instructions(mix.multiplies)
    arithmetic = multiplies + instructions(mix.other_arithmetic)
    # An accumulator that stays at one address stays in a register.
    kept = in_memory * math.ceil(lanes / target.lanes)
    accumulators *= math.ceil(lanes / target.lanes)
    loads, stores = max(0, memory(False) - kept), max(0, memory(True) - kept)
    return IterationCost(
        multiplies,
        arithmetic,
        loads,
        stores,
        mix.shuffles,
        accumulators,
        min(lanes * widened, target.lanes),
        (*patterns,),
    )


def _registers_written(loop: Loop) -> int:
    """Without the 64-bit ones, which hold indices."""
    written = (each.buffer for line in loop.statements for each in line.accesses if each.store and each.in_register)
    return len({identity(each) for each in written if not str(each.ty.dtype.dtype).startswith("int64")})


def _busy_share(work: dict[Loop, float], launches: list[Loop], threads: int) -> float:
    total = sum(loop.runs * slots for loop, slots in work.items())
    longest = sum(loop.runs_by_thread[0] * slots for loop, slots in work.items())
    for launch in launches:
        inside = [loop for loop in launch.walk() if loop in work]
        by_thread = [sum(loop.runs_by_thread[1 + each] * work[loop] for loop in inside) for each in range(threads)]
        queued = sum(loop.runs for loop in inside if loop.kind == "while" and loop.children)
        if queued and launch.parent:
            # Work stealing depends on timing, so the tasks are taken to be shared evenly.
            tasks = queued / launch.parent.runs
            longest += sum(by_thread) * math.ceil(tasks / min(threads, launch.trips)) / tasks
        else:
            longest += max(by_thread)
    return min(1.0, total / (threads * longest)) if longest else 1.0
