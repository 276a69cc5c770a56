"""A model's plan on several chips, as JSON. docs/npu-chips.md describes the keys that it adds to one chip's."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from tilescout.backends.npu.explanation.model import stage_facts, verdict
from tilescout.backends.npu.model.timing import chrome_trace
from tilescout.backends.npu.planning.energy import area_mm2
from tilescout.backends.npu.planning.parallel.pipeline import passages
from tilescout.backends.npu.planning.parallel.plan import ParallelPlan
from tilescout.backends.npu.planning.parallel.search import Outcome
from tilescout.backends.npu.planning.parallel.split import chip_at
from tilescout.backends.npu.planning.placement import Step
from tilescout.backends.npu.planning.plan import Plan

_TABLES = ("layers", "regions", "moves", "tensors")


def parallel_facts(outcome: Outcome, objective: str) -> dict[str, Any]:
    plan = outcome.best
    box, split, parts, seconds = plan.box, plan.split, plan.breakdown, plan.seconds
    each_stage = list(map(stage_facts, plan.stages))
    for facts, stage in zip(each_stage, plan.stages, strict=True):
        steps = (step for step in stage.steps if step.layer.link_seconds is None)
        for row, step in zip(facts["layers"], steps, strict=True):
            row["cut"] = plan.part.axes.get(step.layer)
    tables = {
        name: [{"stage": number} | row for number, facts in enumerate(each_stage) for row in facts[name]]
        for name in _TABLES
    }
    dram = [own | {"scratch": facts["memory"]["scratch"]} for facts, own in zip(each_stage, plan.memory, strict=True)]
    dram = [own | {"peak": sum(own.values())} for own in dram]
    memories = [facts["memory"] | own for facts, own in zip(each_stage, dram, strict=True)]
    chips = sorted(_chips(plan, dram), key=lambda each: each["chip"])
    alone = plan.latency(plan.alone, plan.sends)
    counts = {name: sum(facts["dispatch"][name] for facts in each_stage) for name in ("programs", "distinct_programs")}
    area = {name: box.chips * each for name, each in area_mm2(box).items()}
    return each_stage[0] | {
        "seconds": seconds,
        "layer_by_layer_seconds": alone,
        "gain": alone / seconds if seconds else 1.0,
        "cold_seconds": seconds + max(stage.cold_seconds - stage.seconds for stage in plan.stages),
        "interval_seconds": plan.interval_seconds,
        "breakdown": parts,
        "verdict": verdict(box, parts, each_stage[0]["dtype"]),
        "dispatch": each_stage[0]["dispatch"] | counts,
        **tables,
        "memory": max(memories, key=lambda each: each["peak"]),
        "energy": {"joules": sum(plan.joules.values()), "parts": plan.joules, "validated": False},
        "area": {"mm2": sum(area.values()), "parts": area, "validated": False},
        "objective": objective,
        "split": split._asdict(),
        "splits": list(_splits(outcome)),
        "stages": [_stage(plan, number) for number in range(split.pipeline)],
        "chips": chips,
        "communication": _communication(plan),
        "bubbles": {"seconds": parts["bubbles"], "share": parts["bubbles"] / seconds if seconds else 0.0},
        "timeline": _timeline(plan, chips),
    }


def _splits(outcome: Outcome) -> Iterator[dict[str, Any]]:
    for split, estimate in outcome.estimates.items():
        plan = outcome.planned.get(split)
        times = {"seconds": plan and plan.seconds, "interval_seconds": plan and plan.interval_seconds}
        yield split._asdict() | times | {"roofline_seconds": estimate, "chosen": plan is outcome.best}


def _stage(plan: ParallelPlan, number: int) -> dict[str, Any]:
    stage = plan.stages[number]
    names = [layer.name for layer in stage.network.layers if layer.link_seconds is None]
    return {
        "stage": number,
        "layers": len(names),
        "first": next(iter(names), None),
        "last": next(reversed(names), None),
        "seconds": stage.seconds,
        "collective_seconds": stage.breakdown.get("communication", 0.0),
        "send_seconds": plan.sends[number],
        "idle_seconds": max(0.0, plan.seconds - plan.split.microbatches * stage.seconds),
    }


def _chips(plan: ParallelPlan, memory: list[dict[str, int]]) -> Iterator[dict[str, Any]]:
    split, roles = plan.split, ("copy", "data", "stage", "tensor")
    busy = itertools.product(*map(range, (split.copies, split.data, split.pipeline, split.tensor)))
    for place, role in itertools.zip_longest(range(plan.box.chips), busy):
        own = memory[role[2]] if role else dict.fromkeys(memory[0], 0)
        about = {"chip": chip_at(plan.box, place), **dict(zip(roles, role or [None] * 4, strict=True))}
        yield about | own | {"available": plan.box.dram_bytes}


def _communication(plan: ParallelPlan) -> dict[str, float]:
    """Collectives are the mean over the stages, as in the breakdown."""
    sends, exposed = plan.split.microbatches * sum(plan.sends), plan.exposed_send_seconds
    collectives = plan.breakdown["communication"] - exposed
    saved = sum(stage.hidden.get(layer, 0.0) for stage in plan.stages for layer in stage.network.layers)
    overlapped = saved * plan.split.microbatches / plan.split.pipeline
    return {
        "collective_seconds": collectives + overlapped,
        "send_seconds": sends,
        "exposed_seconds": collectives + exposed,
        "hidden_seconds": overlapped + (0.0 if math.isclose(sends, exposed) else sends - exposed),
    }


def _runs(stage: Plan) -> Iterator[tuple[str, float, float]]:
    """The name, start and length of each run of commands of one kind. A name starts with the kind."""

    def kind(command: Any) -> str:
        if isinstance(done := stage.commands[command], Step) and done.layer.link_seconds is not None:
            return "collective"
        return {"program": "compute", "crossing": "host link", "host": "host"}[command.kind]

    for name, group in itertools.groupby(stage.commands, kind):
        run = list(group)
        start, ends = stage.spans[run[0]].start, dict.fromkeys((run[0].name, run[-1].name))
        yield f"{name}: {' to '.join(ends)}", start, stage.spans[run[-1]].end - start


def _timeline(plan: ParallelPlan, chips: list[dict[str, Any]]) -> dict[str, Any]:
    runs = [list(_runs(stage)) for stage in plan.stages]
    times = passages([stage.seconds for stage in plan.stages], plan.sends, plan.split.microbatches)
    tracks, slices = [], []
    for chip in chips:
        tracks.append(track := f"chip {chip['chip']}")
        if (stage := chip["stage"]) is None:
            continue
        tracks += [f"{track} sends"] if plan.sends[stage] else []
        for number, passage in enumerate(times[stage]):
            slices += [(track, name, passage.start + start, seconds) for name, start, seconds in runs[stage]]
            slices.append((f"{track} sends", f"send: microbatch {number}", passage.sent, plan.sends[stage]))
    return chrome_trace(f"{plan.box.chips} chips, {plan.split} (modelled)", tracks, slices, plan.box)
