"""What limits a kernel on a modelled NPU."""

import re
from typing import Any

from tilescout.backends.npu.explanation import chips
from tilescout.backends.npu.explanation.advice import knob_advice
from tilescout.backends.npu.model import timing
from tilescout.backends.npu.model.reader import read
from tilescout.backends.npu.model.statements import unit_source
from tilescout.backends.npu.model.tasks import CoreProgram
from tilescout.backends.npu.target import MEMORIES, Npu
from tilescout.family import Program
from tilescout.intrinsics.npu import unit_for
from tilescout.ops import Workload
from tilescout.report import units
from tilescout.schedules.npu.chips.family import ChipsProgram
from tilescout.schedules.npu.family import NpuProgram
from tilescout.schedules.parts import LinkedProgram
from tilescout.search.build import Choice

# For each bottleneck: the kind of limit, its name in a sentence, and what would help beyond the knobs.
_LIMITS = {
    "compute": ("compute", "the matmul unit", "Only a faster unit, a narrower type or more cores would help much."),
    "dram": ("bandwidth", "DRAM", "More DRAM bandwidth, a larger L1 or a narrower type would help."),
    "noc": ("bandwidth", "the NoC", "Wider links or a narrower type would help."),
    "l1": ("bandwidth", "L1's feed to the unit", "A faster L1 or a larger accumulator would help."),
    "accumulator": ("bandwidth", "partial sums going to L1", "A larger or faster accumulator would help."),
    "vector": ("compute", "the vector unit", "More vector lanes would help, and a faster matmul unit would not."),
    "layout": (
        "layout",
        "passes that only lay data out",
        "Another family, or operands already in its layout, may help.",
    ),
    "launch": ("dispatch", "the launch", "The workload is too small for this machine: batch it."),
}
_WAITS = ("writer", "dram", "noc", "fill")


def details(choice: Choice) -> dict[str, Any]:
    """For a user's function, the totals, and the rest from the part that takes longest."""
    work, target, scheduled = choice.space.work, choice.space.target, choice.program
    assert isinstance(target, Npu)
    if isinstance(scheduled, ChipsProgram):
        return chips.details(scheduled, work, target)
    if isinstance(scheduled, LinkedProgram):
        whole = timing.in_sequence([_details(part, target, own) for part, own in scheduled.parts], target)
    else:
        whole = _details(work, target, scheduled)
    verdict = _verdict(whole, target, knob_advice(choice, whole["cycles"]))
    for number in scheduled.on_host if isinstance(scheduled, LinkedProgram) else ():
        verdict["sentence"] += f" Part {number} runs on the host, and neither its time nor its transfers are counted."
    return whole | {"verdict": verdict}


def _details(work: Workload, target: Npu, scheduled: Program) -> dict[str, Any]:
    program = read(scheduled.module["main"], work, target)
    figures, unit = timing.figures(program, work, target), unit_for(work, target)
    peak = target.cores * 2 * unit.m * unit.n * unit.k / target.seconds(unit.call_cycles)
    steps = scheduled.schedule and scheduled.schedule.trace.as_python() if isinstance(scheduled, NpuProgram) else None
    return figures | {
        "modelled": True,
        "buffers": _buffers(program),
        "roof": {
            "flops_per_second": peak,
            "bytes_per_second": target.dram_gb_per_s * 1e9,
            "method": "from the description",
        },
        "tiling": [_holding(program, memory, sizes) for memory, sizes in reversed(figures["memory"].items())],
        "steps": steps
        and [re.sub(r", (preserve_unit_iters|disable_predication)=\w+", "", str(each)) for each in steps],
        "source": unit_source(scheduled.module["main"]),
        "language": "c",
        "timeline": timing.timeline(program, target),
    }


def _buffers(program: CoreProgram, memory: str | None = None) -> dict[str, int]:
    buffers = (each for phase in program.buffers() for each in phase if each.bytes and memory in (None, each.memory))
    shards = {} if memory not in (None, "l1") else {f"shard of {name}": size for name, size in program.shards.items()}
    return {each.name: each.bytes for each in buffers} | shards


def _holding(program: CoreProgram, memory: str, sizes: dict[str, int]) -> dict[str, Any]:
    holds = ", ".join(f"{name} {units.size(size)}" for name, size in _buffers(program, memory).items())
    implied = "a sub-block of partial sums" if memory == "accumulator" else "a sub-block's operand tiles, twice"
    return {
        "memory": MEMORIES[memory].removeprefix("the "),
        "holds": holds or (implied if sizes["needed"] else "nothing"),
        "bytes": sizes["needed"],
        "capacity": sizes["available"],
    }


def _verdict(figures: dict[str, Any], target: Npu, knobs_to_try: str) -> dict[str, Any]:
    bottleneck, cycles, stalls = figures["bottleneck"], figures["cycles"], figures["stalls"]
    limit, name, advice = _LIMITS[bottleneck]
    wait = max(_WAITS, key=stalls.__getitem__)
    if bottleneck == "compute" and 2 * figures["cores"] <= target.cores:
        limit, advice = "idle cores", "The blocks are too few for the grid."
    elif bottleneck == "compute" and figures["padding_waste"] > 0.25:
        advice = "Much of the unit's work is padding. A shape that fills its tiles would help."
    elif bottleneck == "compute" and stalls[wait] > cycles / 10:
        advice = f"The unit also waits {stalls[wait] / cycles:.0%} of the time ({wait})."
    sentence = (
        f"Limited by {name}, which takes {figures['busy'][bottleneck] / cycles:.0%} of {cycles:,} modelled cycles."
    )
    if figures["unit_calls"]:
        sentence += (
            f" {figures['cores']} of {target.cores} cores work, at {figures['utilisation']:.0%} of the grid's peak, "
            f"and {figures['padding_waste']:.0%} of the unit's work is padding."
        )
    elif limit in ("bandwidth", "layout"):
        advice = "Only the vector units work. Fewer passes over memory, or a narrower type, would help."
    return {"limit": limit, "sentence": sentence, "advice": f"{advice} {knobs_to_try}".strip()}
