"""Find a CPU kernel's bottleneck: the measured limit of the machine at which its demands take longest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilescout.backends.cpu.explanation.advice import advise
from tilescout.backends.cpu.explanation.demand import Demand
from tilescout.backends.cpu.target import Cpu
from tilescout.family import Candidate
from tilescout.logs.record import Record
from tilescout.report import units
from tilescout.schedules.cpu.gemm.register_tile import MIN_ACCUMULATORS
from tilescout.search.space import Space

# Above this share of a limit, no schedule has much to gain.
_NEAR_LIMIT = 0.85
# Arithmetic is counted, but traffic beyond the operands' own size is an estimate, which may be this much too high.
_TRAFFIC_DOUBT = 1.5


@dataclass(frozen=True)
class Limits:
    """What all the threads together can do."""

    flops_per_second: float
    # Operations in one multiply-add instruction.
    flops_per_instruction: int
    # Reading as much memory as the workload has, and reading from L2.
    bytes_per_second: float
    l2_bytes_per_second: float
    # Starting a parallel loop and waiting for it, and calling a kernel that does nothing.
    launch_seconds: float
    dispatch_seconds: float


@dataclass(frozen=True)
class CpuVerdict:
    # "compute", "bandwidth", "dispatch", "layout", "synchronisation" or "idle cores".
    limit: str
    sentence: str
    advice: str
    # The change that the advice names, if the family has a knob for it.
    knobs: dict[str, object] = field(default_factory=dict)
    # The time that each limit alone would take.
    seconds: dict[str, float] = field(default_factory=dict)


def judge(
    space: Space, candidate: Candidate, demand: Demand, limits: Limits, seconds: float, records: Sequence[Record] = ()
) -> CpuVerdict:
    """The measured time is quoted, and does not decide the limit."""
    costs = _costs(space, demand, limits)
    # With one thread of two, idle time equals working time. The tie goes to the one that a schedule can mend.
    limit = max(costs, key=lambda name: costs[name] * (1.1 if name == "idle cores" else 1))
    least = space.work.bytes / limits.bytes_per_second
    if (
        limit == "bandwidth"
        and not space.work.light
        and costs["compute"] > max(least, costs["bandwidth"] / _TRAFFIC_DOUBT)
    ):
        limit = "compute"
    figures, fault = _figures(limit, space, demand, limits, seconds)
    advice, knobs = advise(space, candidate, fault, records)
    return CpuVerdict(limit, f"Limited by {limit}: {figures}.", advice, knobs, costs)


def _costs(space: Space, demand: Demand, limits: Limits) -> dict[str, float]:
    slot = limits.flops_per_instruction / limits.flops_per_second
    compute = demand.arithmetic_slots * slot
    copies = max(demand.copy_slots * slot, 2 * demand.copied_bytes / limits.l2_bytes_per_second)
    layout = copies + demand.strided_bytes / limits.bytes_per_second
    # Lines that are fetched for a few of their bytes are the layout's fault, and are not charged twice.
    from_memory = max(space.work.bytes, demand.l2_traffic - demand.strided_bytes) / limits.bytes_per_second
    bandwidth = max(from_memory, (demand.l1_traffic - demand.strided_bytes) / limits.l2_bytes_per_second)
    working = max(compute, bandwidth) + layout
    idle = working / demand.busy_share - working
    return {
        "compute": compute,
        "bandwidth": bandwidth,
        "layout": layout,
        # Threads that were never woken would have cost a launch.
        "idle cores": max(0.0, idle - (0 if demand.launches else limits.launch_seconds)),
        "synchronisation": demand.launches * limits.launch_seconds,
        "dispatch": limits.dispatch_seconds,
    }


def _figures(limit: str, space: Space, demand: Demand, limits: Limits, seconds: float) -> tuple[str, str]:
    """The rest of the sentence, and the fault to remedy."""
    work, target, hot, total = space.work, space.target, demand.hot, units.duration(seconds)
    assert isinstance(target, Cpu)
    if limit == "dispatch":
        return (
            f"calling a kernel that does nothing takes {units.duration(limits.dispatch_seconds)}, and this {total}",
            "dispatch",
        )
    if limit == "synchronisation":
        each = units.duration(limits.launch_seconds)
        return f"threads are woken and awaited {demand.launches:,} times, at {each} each, in {total}", "launches"
    if limit == "idle cores":
        return f"on average {demand.busy_share * target.threads:.1f} of {target.threads} threads have work", "idle"
    if limit == "layout" and (pattern := demand.strided) and demand.strided_bytes > demand.copied_bytes:
        used = f"uses {pattern.used_bytes / pattern.line_bytes:.0%} of each cache line"
        return (
            f"the inner loop crosses {pattern.array} in steps of {units.size(pattern.stride_bytes)}, and {used}",
            "strided",
        )
    if limit == "layout":
        copied = f"{demand.copied_bytes / max(work.bytes, 1):.1f} times the operands"
        return f"it copies {units.size(demand.copied_bytes)}, {copied}, to rearrange them", "copies"
    if limit == "bandwidth":
        level, moved, rate = max(
            ("beyond L2", max(work.bytes, demand.l2_traffic), limits.bytes_per_second),
            ("L2", demand.l1_traffic, limits.l2_bytes_per_second),
            key=lambda each: each[1] / each[2],
        )
        share = moved / rate / seconds
        if moved > 1.5 * work.bytes:
            fetched = f"it fetches about {units.size(moved)} from {level}, {moved / work.bytes:.0f} times its operands"
            overflowing = [each for each in demand.working_sets if each.bytes > target.l2_bytes]
            fault = "l1" if level == "L2" else "large blocks" if len(overflowing) > 1 else "small blocks"
            return f"{fetched}, which takes {units.duration(moved / rate)} of {total}", fault
        reached = f"its {units.size(work.bytes)} of operands move at {share:.0%} of the measured {rate / 1e9:.3g} GB/s"
        return reached, "none" if share >= _NEAR_LIMIT else "streaming"
    if work.light:
        # Its steps are not all multiply-adds, so the share of that peak would mislead.
        costs = _costs(space, demand, limits)
        arithmetic, moving = (units.duration(costs[name]) for name in ("compute", "bandwidth"))
        fault = "none" if costs["compute"] >= _NEAR_LIMIT * seconds else "row arithmetic"
        return f"its vector arithmetic needs {arithmetic} and moving its operands {moving}, of {total}", fault
    done = demand.multiplied_lanes * limits.flops_per_instruction / target.lanes
    share = work.flops / limits.flops_per_second / seconds
    peak = units.rate(int(limits.flops_per_second), 1)
    reached = f"{units.rate(work.flops, seconds)} is {share:.0%} of the measured peak of {peak}"
    if done < _NEAR_LIMIT * work.flops:
        # As in Winograd's algorithm.
        share *= done / work.flops
        fewer = f"it needs only {done / work.flops:.0%} of the usual multiplications"
        reached = f"{fewer}, and does them at {share:.0%} of the measured peak of {peak}"
    if share >= _NEAR_LIMIT:
        return reached, "none"
    if done * _NEAR_LIMIT**2 > work.flops:
        return f"{reached}, since {1 - work.flops / done:.0%} of its arithmetic is on padding", "padding"
    if hot.lanes < target.lanes:
        return f"{reached}, since the inner loop uses {hot.lanes} of {target.lanes} lanes", "scalar"
    if 0 < hot.accumulators < MIN_ACCUMULATORS:
        needed = f"the units need {MIN_ACCUMULATORS} independent accumulators and get {hot.accumulators}"
        return f"{reached}, since {needed}", "tile"
    if hot.loads + hot.stores > hot.multiplies > 0:
        accesses = (hot.loads + hot.stores) / hot.multiplies
        return f"{reached}, since each multiply-add comes with {accesses:.2g} loads and stores", "tile"
    return reached, "overhead"
