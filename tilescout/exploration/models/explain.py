"""Where a model's time and memory go."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.backends.npu.explanation.model import region_blocks
from tilescout.deploy.model import Model
from tilescout.exploration.explain import Explanation
from tilescout.graph.check.samples import sample_inputs
from tilescout.graph.compile import compile_graph
from tilescout.graph.onnx.reader import OnnxFile, Source, parse_shape_options
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.logs.store import Folder, Store
from tilescout.measure import timing
from tilescout.report import units
from tilescout.report.display import Block, Paragraph, Table

_SECONDS = 0.5
_LEAST_PASSES, _MOST_PASSES = 3, 50


class ModelExplanation(Explanation):
    """Its keys are `seconds`, `layers`, `memory` and so on."""

    @property
    def facts(self) -> dict[str, Any]:
        return self._facts

    def _blocks(self) -> Iterator[Block]:
        facts, layers, memory = self.facts, self.facts["layers"], self.facts["memory"]
        split = "regions" in facts
        total = "not timed, since this machine cannot run it" if facts["seconds"] is None else "an inference takes "
        if facts["seconds"] is not None:
            total += units.duration(facts["seconds"]) + (", with the NPU's part modelled" if split else "")
        yield Paragraph(f"{facts['model']} for {facts['target']}, threads={facts['threads']}: {total}", strong=True)
        rows = [
            (
                each["name"],
                units.duration(each["seconds"]) + (" (modelled)" if each["device"] == "npu" else ""),
                _percent(each["share"]),
                *[each["device"]][:split],
                each["origin"],
                each["workload"] or each["op"],
                each["schedule"],
            )
            for each in layers
        ]
        yield Table(("layer", "time", "share", *["device"][:split], "origin", "computes", "schedule"), rows)
        shares: dict[str, float] = {}
        for each in layers:
            shares[each["op"]] = shares.get(each["op"], 0) + (each["share"] or 0)
        counts = Counter(each["op"] for each in layers)
        ranked = sorted(shares, key=lambda op: -shares[op])
        yield Table(("operator", "layers", "share"), [(op, counts[op], _percent(shares[op] or None)) for op in ranked])
        if split:
            yield from region_blocks(facts)
        parts = ", ".join(f"{units.size(memory[part])} of {part}" for part in ("weights", "activations", "scratch"))
        yield Paragraph(f"Peak memory is {units.size(memory['peak'])}: {parts}.")
        if untuned := sum(each["origin"] in ("default", "transferred") for each in layers):
            yield Paragraph(
                f"{untuned} layers are not tuned. Run `tilescout tune` with the same model, shapes and target."
            )


def explain_model(
    path: Source, target: str | Target = "cpu", shapes: Any = None, threads: int | None = None, logs: Folder = None
) -> ModelExplanation:
    """`shapes` is a dict, as in `compile`, or the values of `--shape`."""
    machine, store, file = backends.resolve(target, threads), Store(logs), OnnxFile.read(path)
    shapes = shapes if isinstance(shapes, Mapping) else parse_shape_options(shapes)
    graph = optimised_graph(file, shapes, machine, store)
    model = compile_graph(graph, file.name, machine, store)
    inputs = sample_inputs(graph, mild=True)
    times: Any = _layer_seconds(model, inputs) if machine.runnable else [None] * len(model.layers)
    device = model._plan.device
    layers: list[dict[str, Any]] = [
        about | {"device": device, "seconds": seconds} for about, seconds in zip(model.layers, times, strict=True)
    ]
    facts: dict[str, Any] = {"model": file.name, "target": str(machine), "threads": model.threads, "seconds": None}
    facts |= backends.backend_of(machine).explain_model(graph, layers, machine)
    if machine.runnable and facts["seconds"] is None:
        facts["seconds"] = timing.wall_clock(lambda: model(**inputs), _SECONDS)
    total = sum(each["seconds"] or 0 for each in layers)
    for each in layers:
        each["share"] = each["seconds"] / total if total else None
    return ModelExplanation(facts | {"layers": layers, "memory": _memory(model)})


def _layer_seconds(model: Model, inputs: dict[str, Any]) -> list[float]:
    """Whole passes, a layer at a time, so that each finds the caches as it would in an inference.

    An NPU's layers are left out: their times come from its model, and simulating them is slow.
    """
    plan, executor = model._plan, model._executor
    assert executor is not None
    calls = [executor.sequence([] if "modelled" in step.about else [step]) for step in plan.steps]
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _SECONDS
    for number in range(_MOST_PASSES):
        for slot in plan.inputs:
            executor.write(slot, inputs[slot.name])
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        if number + 1 >= _LEAST_PASSES and time.perf_counter() > deadline:
            break
    return list(map(statistics.median, samples))


def _memory(model: Model) -> dict[str, int]:
    plan = model._plan
    laid_out = sum(step.arguments[-1].bytes for step in plan.setup)
    parts = {
        "weights": sum(array.nbytes for array in model._archive.constants.values()) + laid_out,
        "activations": sum(plan.buffers.values()) - laid_out,
        "scratch": max((step.about["scratch_bytes"] for step in plan.steps), default=0),
    }
    return parts | {"peak": sum(parts.values())}


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
