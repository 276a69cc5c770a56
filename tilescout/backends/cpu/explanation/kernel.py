"""Measure a kernel and the CPU's limits, and gather the explanation's fields."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from tilescout.backends.cpu import limits
from tilescout.backends.cpu.explanation.counting import count_runs, lower
from tilescout.backends.cpu.explanation.demand import Demand, demand_of
from tilescout.backends.cpu.explanation.verdict import Limits, judge
from tilescout.backends.cpu.runner import CpuRunner
from tilescout.backends.cpu.target import Cpu
from tilescout.ir.loops import LoopNest
from tilescout.ir.outline import outline
from tilescout.logs.record import Record
from tilescout.measure import timing
from tilescout.ops.rows import RowWorkload
from tilescout.report import units
from tilescout.search.build import Choice

_ROUNDS, _TURN_SECONDS = 5, 0.01
# A slow kernel gets fewer rounds.
_MOST_SECONDS = 2.0


def details(choice: Choice, records: Sequence[Record]) -> dict[str, Any]:
    work, target = choice.space.work, choice.space.target
    assert isinstance(target, Cpu)
    lowered, assembly = lower(choice.program.module, target)
    code = {"source": _without_directives(assembly), "language": "assembly"}
    if not target.runnable:
        return code | {"loops": outline(LoopNest(lowered["main"]))}
    runner = CpuRunner(work, target)
    nest = count_runs(lowered, choice.artifact, target, runner.inputs)
    demand = demand_of(nest, target)
    if isinstance(work, RowWorkload) and work.bytes <= work.statement.rows * target.l2_bytes:
        # Each pass is counted as if it were alone, but the later ones find the row in L2.
        demand = dataclasses.replace(demand, l2_traffic=min(demand.l2_traffic, work.bytes))
    samples, measured = _measure(runner.prepare_call(choice.kernel()), choice, target)
    seconds = statistics.median(samples)
    return code | {
        "loops": outline(nest),
        "seconds": seconds,
        "spread": timing.spread(samples),
        "verdict": dataclasses.asdict(judge(choice.space, choice.candidate, demand, measured, seconds, records)),
        "roof": dataclasses.asdict(measured) | {"method": "measured"},
        "tiling": _tiling(demand, target),
        "working_sets": [dataclasses.asdict(each) for each in demand.working_sets],
        "bytes_moved": {
            "into L1": round(max(work.bytes, demand.l1_traffic)),
            "into L2": round(max(work.bytes, demand.l2_traffic)),
            "by copies": round(demand.copied_bytes),
        },
        "busy_threads": round(demand.busy_share * target.threads, 2),
        "parallel_launches": demand.launches,
    }


def _measure(call: timing.Call, choice: Choice, target: Cpu) -> tuple[list[float], Limits]:
    """The kernel's times, interleaved with the probes so that the machine's drift affects both."""
    work = choice.space.work
    unit = limits.unit_of(work, target)
    # A smaller probe would time the call and not the cache; a larger one would only be slower to make.
    in_l2 = target.threads * target.l2_bytes // 2
    probes = {
        "arithmetic": limits.arithmetic_probe(target, unit),
        "memory": limits.bandwidth_probe(target, min(max(work.bytes, in_l2), 8 * target.l3_bytes)),
        "l2": limits.bandwidth_probe(target, in_l2),
        "launch": limits.launch_probe(target),
        "dispatch": limits.dispatch_probe(target, sum(not each.constant for each in work.inputs)),
    }
    turns = timing.take_turns({"kernel": call} | {name: probe.call for name, probe in probes.items()}, _TURN_SECONDS)
    for samples in itertools.islice(turns, _ROUNDS):
        if sum(samples["kernel"]) > _MOST_SECONDS:
            break
    # A limit is the best that the machine did.
    each = {name: min(samples[name]) / probe.amount for name, probe in probes.items()}
    per_instruction = 2 * target.lanes * unit.depth
    return samples["kernel"], Limits(
        1 / each["arithmetic"], per_instruction, 1 / each["memory"], 1 / each["l2"], each["launch"], each["dispatch"]
    )


def _tiling(demand: Demand, target: Cpu) -> list[dict[str, Any]]:
    """For each memory, the outermost loop whose working set fits it."""
    vector = 4 * target.lanes
    count, lanes = demand.hot.accumulators, demand.hot.lanes
    holds, held = f"{count} accumulators of {lanes} lanes" if count else "no accumulators", count * 4 * lanes
    rows = [{"memory": "registers", "holds": holds, "bytes": held, "capacity": target.registers * vector}]
    for memory, capacity in (("L1", target.l1_bytes), ("L2", target.l2_bytes), ("L3", target.l3_bytes)):
        if fitting := [each for each in demand.working_sets if each.bytes <= capacity]:
            arrays = ", ".join(f"{units.size(size)} of {name}" for name, size in fitting[-1].arrays.items())
            holds, held = f"loop {fitting[-1].loop}: {arrays}", fitting[-1].bytes
        else:
            holds, held = "less than the innermost loop", capacity
        rows.append({"memory": memory, "holds": holds, "bytes": held, "capacity": capacity})
    return rows


def _without_directives(assembly: str) -> str:
    """Instructions and labels: no data, and nothing for a debugger."""
    lines = (line.partition("\t#")[0].rstrip() for line in assembly.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith(("\t.", ".Ltmp", ".Lfunc", ".LCPI", ".L.")))
