"""A CUDA kernel's source, what it takes of a multiprocessor, and what limits it."""

from typing import Any

from tilescout.backends.cuda import toolchain, tools
from tilescout.backends.cuda.runner import CudaRunner
from tilescout.backends.cuda.target import MOST_REGISTERS, Cuda
from tilescout.errors import TargetError
from tilescout.ops import Workload
from tilescout.report import units
from tilescout.search.build import Choice

_TIMING_SECONDS = 0.1
# What a launch takes between two events, however little it does.
_LAUNCH_SECONDS = 4e-6


def details(choice: Choice, profile: bool = False) -> dict[str, Any]:
    work, target = choice.space.work, choice.space.target
    assert isinstance(target, Cuda)
    if profile and not target.runnable:
        raise TargetError(f"A profile runs the kernel, and this machine cannot run {target}. Leave --profile out.")
    source, plan = toolchain.generate(choice.program.module, work, target)
    launches = plan.stages["main"]
    instruction = next((each for each in ("wgmma", "mma") if f"{each}." in source), "fma")
    roof = {
        "flops_per_second": target.peak_flops(work.principal.dtype if instruction != "fma" else "float32"),
        "bytes_per_second": target.bytes_per_second,
        "method": "from the description",
    }
    facts = choice.artifact.details | {
        "source": source,
        "language": "cuda",
        "instruction": instruction,
        "card": (choice.record.details.get("card") if choice.record else None) or target.device,
        "grids": {each.kernel: f"{each.grid[0] * each.grid[1] * each.grid[2]} blocks" for each in launches},
        "seconds": _seconds(choice),
        "roof": roof,
    }
    facts["tiling"] = _tiling(facts, target)
    if facts["seconds"] and "registers" in facts:
        facts["verdict"] = _verdict(work, target, facts)
    if profile:
        facts["profile"] = tools.profile((work, choice.artifact), [each.kernel for each in launches])
    return facts


def _seconds(choice: Choice) -> float | None:
    space = choice.space
    if choice.record or not space.target.runnable:
        return choice.record.seconds if choice.record else None
    runner = CudaRunner(space.work, space.target)
    call = runner.prepare_call(choice.kernel())
    call()
    return runner.clock(call, _TIMING_SECONDS)


def _tiling(facts: dict[str, Any], target: Cuda) -> list[dict[str, Any]]:
    if "registers" not in facts:
        return []
    threads, resident = facts["block_threads"], facts["resident_blocks"]
    spills = f", and {facts['spill_bytes']} bytes that spill" if facts["spill_bytes"] else ""
    levels = [
        (
            "registers",
            f"one of {threads} threads' accumulators and fragments{spills}",
            4 * facts["registers"],
            4 * MOST_REGISTERS,
        ),
        ("shared memory", f"one block's tiles; {resident} fit at once", facts["shared_bytes"], target.shared_bytes),
    ]
    return [dict(zip(("memory", "holds", "bytes", "capacity"), level, strict=True)) for level in levels]


def _verdict(work: Workload, target: Cuda, facts: dict[str, Any]) -> dict[str, Any]:
    """The limit that would take longest by itself."""
    seconds, blocks, count = facts["seconds"], facts["blocks"], target.multiprocessors
    compute = work.flops / facts["roof"]["flops_per_second"]
    costs = {
        "compute": compute,
        "bandwidth": work.bytes / target.bytes_per_second,
        "dispatch": _LAUNCH_SECONDS * facts["launches"],
    }
    if blocks < 0.75 * count:
        costs["idle cores"] = max(compute, costs["bandwidth"]) * count / blocks
    limit = max(costs, key=costs.__getitem__)
    share = f"{costs[limit] / seconds:.0%}"
    sentences = {
        "compute": f"{units.rate(work.flops, seconds)}, which is {share} of the peak at the highest clock",
        "bandwidth": f"{work.bytes / seconds / 1e9:,.0f} GB/s, which is {share} of the memory's peak",
        "dispatch": f"starting {facts['launches']} launch(es) takes about {share} of the time",
        "idle cores": f"{blocks} blocks for {count} multiprocessors",
    }
    smaller = "more threads for a row" if work.principal.form == "rows" else "a smaller tile"
    advice = {
        "compute": "Tensor cores need float16, bfloat16 or int8."
        if facts["instruction"] == "fma" and not work.principal.light
        else "",
        "bandwidth": "A narrower type, or more work on the same operands, would help.",
        "dispatch": "Batch the calls, or capture them in a CUDA graph.",
        "idle cores": f"Try {smaller}, or a larger split.",
    }[limit]
    if facts["spill_bytes"]:
        advice = f"Registers spill {facts['spill_bytes']} bytes: try {smaller}. {advice}".strip()
    return {"limit": limit, "sentence": f"Limited by {limit}: {sentences[limit]}.", "advice": advice, "seconds": costs}
