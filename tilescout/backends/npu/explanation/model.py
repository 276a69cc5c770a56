"""A model's plan on an NPU, as JSON. docs/npu-models.md describes each key. Every time in it is modelled."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tilescout.backends.npu.model.timing import chrome_trace
from tilescout.backends.npu.planning.dispatch import Span
from tilescout.backends.npu.planning.energy import area_mm2
from tilescout.backends.npu.planning.placement import Reshard, Step
from tilescout.backends.npu.planning.plan import Crossing, Plan
from tilescout.backends.npu.planning.pricing import Sharding
from tilescout.backends.npu.target import Npu
from tilescout.ir.dtypes import FLOATS, TYPES
from tilescout.ops import OPERATORS

# Each part of an inference's time, with its name in a sentence and what to try.
_LIMITS = {
    "kernels": ("its kernels", "Explain the slowest layer's workload."),
    "dispatch": ("dispatch and launches", "Try a larger batch, which gives each program more to do."),
    "resharding": ("resharding", "A faster NoC would help."),
    "link": ("the host's link", "Try a faster link, or fewer and smaller inputs and outputs."),
    "host": ("the layers on the host", "The regions say why they are there."),
    "communication": (
        "communication between chips",
        "Try faster links, or fewer chips for each layer.",
    ),
    "bubbles": (
        "the pipeline's bubbles",
        "Try a larger batch, or a stream of inferences.",
    ),
}


def plan_facts(plan: Plan, alone: Plan) -> dict[str, Any]:
    """`alone` is the plan that takes each layer by itself."""
    gain = {"layer_by_layer_seconds": alone.seconds, "gain": alone.seconds / plan.seconds if plan.seconds else 1.0}
    return stage_facts(plan) | gain | {"timeline": _timeline(plan)}


def stage_facts(plan: Plan) -> dict[str, Any]:
    chip, parts = plan.chip, plan.breakdown
    done = [(each, plan.spans[command]) for command, each in plan.commands.items()]
    layers = [_layer(plan, x, span) for x, span in done if isinstance(x, Step) and x.layer.link_seconds is None]
    programs = [command.program for command in plan.commands if command.kind == "program"]
    scratch = max((each["scratch_bytes"] for each in layers), default=0)
    l1 = {"l1_peak": max((step.l1_bytes for step in plan.steps), default=0), "l1_available": chip.l1_bytes}
    return {
        "model": plan.network.name,
        "seconds": plan.seconds,
        "modelled": True,
        "dtype": plan.floats.name,
        **({"sizes": dict(plan.network.sizes)} if plan.network.sizes else {}),
        "cold_seconds": plan.cold_seconds,
        "interval_seconds": plan.interval_seconds,
        "breakdown": parts,
        "verdict": verdict(chip, parts, plan.floats.name),
        "dispatch": {
            "mode": chip.dispatch_mode,
            "queues": chip.command_queues,
            "programs": len(programs),
            "distinct_programs": len(set(programs)),
        },
        "layers": layers,
        "regions": list(_regions(layers)),
        "moves": [move for each, span in done for move in _moves(plan, each, span)],
        "tensors": list(_tensors(plan)),
        "memory": plan.memory | {"scratch": scratch, "peak": sum(plan.memory.values()) + scratch} | l1,
        "energy": {"joules": sum(plan.joules.values()), "parts": plan.joules, "validated": False},
        "area": {"mm2": sum(area_mm2(chip).values()), "parts": area_mm2(chip), "validated": False},
    }


def verdict(chip: Npu, parts: dict[str, float], dtype: str | None) -> dict[str, Any]:
    limit = max(parts, key=parts.__getitem__)
    name, advice = _LIMITS[limit]
    if limit == "dispatch" and chip.dispatch_mode != "traced":
        advice = "Try dispatch.mode=traced, which takes the host out of it."
    narrower = [each for each in chip.types if dtype and TYPES[each].bytes < TYPES[dtype].bytes]
    if limit == "kernels" and narrower:
        advice += f" Or try a narrower dtype: {', '.join(narrower)}."
    share = parts[limit] / sum(parts.values()) if parts[limit] else 0.0
    return {"limit": limit, "sentence": f"Limited by {name}: {share:.0%} of the modelled time.", "advice": advice}


def _layer(plan: Plan, step: Step, span: Span) -> dict[str, Any]:
    layer, schedule, price = step.layer, step.schedule, step.price
    work = schedule.work if schedule else layer.work
    about = {
        "name": layer.name,
        "op": layer.label,
        "workload": str(work) if work and work.op in OPERATORS else None,
        "schedule": "the host's roofline",
        "origin": "fixed",
        "checked": None,
        "scratch_bytes": 0,
        "device": "cpu",
        "seconds": span.total,
        "start": span.start,
        "gap_seconds": span.gap,
        "launch_seconds": span.launch,
        "kernel_seconds": span.seconds,
        "l1_bytes": step.l1_bytes,
    }
    if not (schedule and price):
        return about | {"reason": plan.reasons[layer]}
    weight = max((each for each in layer.inputs if each.constant), key=plan.size, default=None)
    operands = {"input_in": next(iter(layer.inputs), None), "weight_in": weight, "out_in": layer.output}
    homes = {name: "l1" if value in step.resident else "dram" for name, value in operands.items()}
    knobs = schedule.candidate.knobs if schedule.candidate else {}
    stalls = price.figures["stalls"]
    modelled = {
        "seconds": span.total,
        "layout": schedule.layout,
        "layout_seconds": plan.chip.seconds(stalls["layout"]),
        "sharding": knobs.get("sharding", "height"),
        **homes,
    }
    chosen = " ".join(f"{name}={homes.get(name, value)}" for name, value in knobs.items())
    return about | {
        "schedule": f"{schedule.candidate.family} {chosen}" if schedule.candidate else "one pass",
        "origin": schedule.origin,
        "device": "npu",
        "bottleneck": price.figures["bottleneck"],
        "utilisation": price.figures["utilisation"],
        "dram_bytes": price.figures["bytes_moved"]["dram"],
        "modelled": modelled,
    }


def _moves(plan: Plan, done: Step | Reshard | Crossing, span: Span) -> Iterator[dict[str, Any]]:
    def move(kind: str, value: Any, reader: str, detail: str, seconds: float) -> dict[str, Any]:
        names = {"kind": kind, "from": value.name, "to": reader, "detail": detail, "bytes": round(plan.size(value))}
        return names | {"seconds": seconds, "within_layers": kind == "layout change"}

    if isinstance(done, Crossing):
        reader = done.reader.name if done.reader else "the output"
        yield move("crossing", done.value, reader, "CPU to NPU" if done.to_chip else "NPU to CPU", span.total)
    elif isinstance(done, Reshard):
        detail = f"{_spell(done.before)} to {_spell(done.after)}"
        yield move("resharding", done.value, done.reader.name, detail, span.total)
    elif done.layer.link_seconds is not None:
        whole = max(*done.layer.inputs, done.layer.output, key=plan.size)
        readers = plan.network.readers[done.layer.output]
        yield move("collective", whole, readers[0].name if readers else "the output", done.layer.op, span.total)
    elif done.price and done.schedule and done.layer.inputs and (cycles := done.price.figures["stalls"]["layout"]):
        detail = "a transpose, slice or copy" if done.schedule.work.light else f"to {done.schedule.layout}"
        yield move("layout change", done.layer.inputs[0], done.layer.name, detail, plan.chip.seconds(cycles))


def _spell(sharding: Sharding) -> str:
    return f"{sharding.kind} on {sharding.cores} cores"


def _tensors(plan: Plan) -> Iterator[dict[str, Any]]:
    """Each tensor that the chip holds, as it is first written. The link carries rows, and kernels write tiles."""
    position = {step.layer: number for number, step in enumerate(plan.steps)}
    seen = set()
    for step in filter(lambda each: each.schedule, plan.steps):
        for value in (*step.layer.inputs, step.layer.output):
            if value in seen:
                continue
            seen.add(value)
            sharding, readers = step.resident.get(value), plan.network.readers[value]
            ends = value.constant or value in plan.network.outputs
            yield {
                "name": value.name or f"a weight of {step.layer.name}",
                "shape": list(value.shape),
                "dtype": plan.floats.name if value.dtype in FLOATS else value.dtype,
                "bytes": round(plan.size(value)),
                "weight": value.constant,
                "memory": "l1" if sharding else "dram",
                "layout": "tiles" if value.constant or value is step.layer.output else "rows",
                "sharding": sharding.kind if sharding else "interleaved",
                "cores": sharding.cores if sharding else 0,
                "first": 0 if value.constant else position[step.layer],
                "last": len(plan.steps) - 1 if ends else position[(readers or [step.layer])[-1]],
            }


def _regions(layers: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for device, group in itertools.groupby(layers, lambda layer: layer["device"]):
        members = list(group)
        yield {
            "device": device,
            "layers": len(members),
            "first": members[0]["name"],
            "last": members[-1]["name"],
            "seconds": sum(each["seconds"] for each in members),
            "reason": " ".join(Counter(each["reason"] for each in members if "reason" in each)),
        }


def _timeline(plan: Plan) -> dict[str, Any]:
    slices = []
    for command, span in plan.spans.items():
        begins = span.start + span.gap
        track = {"program": "compute", "crossing": "link", "host": "host"}[command.kind]
        slices += [
            ("host", f"issue {command.name}", *span.issued),
            ("waiting for dispatch", command.name, span.start, span.gap),
            ("launch", command.name, begins, span.launch),
            (track, command.name, begins + span.launch, span.seconds),
        ]
    tracks = ("host", "link", "waiting for dispatch", "launch", "compute")
    return chrome_trace(f"{plan.chip.device}, one inference (modelled)", tracks, slices, plan.chip)
