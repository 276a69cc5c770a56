"""Where a model's time and memory go."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tilescout import backends
from tilescout.backends import Target
from tilescout.backends.backend import PlanOptions
from tilescout.backends.npu.explanation.model_report import chip_blocks, plan_summary, region_blocks
from tilescout.deploy.execution_plan import RECEIVE, RUN, SEND
from tilescout.deploy.model import Model
from tilescout.errors import Error, suggest
from tilescout.exploration.explain import Explanation
from tilescout.exploration.models.clocks import from_empty_state, layer_timer
from tilescout.graph.check.samples import sample_inputs, sample_sizes
from tilescout.graph.compile import compile_graph
from tilescout.graph.onnx.reader import OnnxFile, Source, parse_shape_options
from tilescout.graph.onnx.state import StateNames
from tilescout.graph.passes.optimise import optimised_graph
from tilescout.logs.store import Folder, Store
from tilescout.measure import timing
from tilescout.report import model_plots, units
from tilescout.report.display import Block, Paragraph, Picture, Table, optional
from tilescout.report.plots import Chart

_SECONDS = 0.5
_TABLES = ("layers", "tensors", "moves", "regions", "chips", "stages", "splits")
_LEAST_PASSES, _MOST_PASSES = 3, 50


class ModelExplanation(Explanation):
    """Its keys are `seconds`, `layers`, `memory` and so on."""

    @property
    def facts(self) -> dict[str, Any]:
        return self._facts

    def plot(self, which: str | None = None) -> Chart:
        """One picture: "layers", or for an NPU "timeline", which is its default, and "memory"."""
        available = model_plots.available(self._facts)
        if (which := which or next(iter(available), "layers")) not in available:
            raise Error(f"This explanation has no {which} picture. It has: {', '.join(available) or 'none'}.")
        return available[which](self._facts)

    def to_pandas(self, which: str = "layers") -> Any:
        """A row for each of the "layers", or for an NPU of the "tensors", "moves" or "regions".

        Several chips add "chips", "stages" and "splits".
        """
        tables = [name for name in _TABLES if name in self._facts]
        if which not in tables:
            raise Error(f"This explanation has no table {str(which)[:40]}. {suggest(which, tables)}")
        # A layer's placement gives columns of its own.
        rows = [{**row.get("modelled", {}), **row} for row in self._facts[which]]
        return optional("pandas", "A DataFrame").DataFrame(rows).drop(columns="modelled", errors="ignore")

    def _blocks(self) -> Iterator[Block]:
        facts, layers, memory = self.facts, self.facts["layers"], self.facts["memory"]
        split = "regions" in facts
        total = "not timed, since this machine cannot run it" if facts["seconds"] is None else "an inference takes "
        if facts["seconds"] is not None:
            total += units.duration(facts["seconds"]) + (" (modelled)" if split else "")
        sizes = "".join(f", {name}={size}" for name, size in facts.get("sizes", {}).items())
        title = f"{facts['model']} for {facts['target']}, threads={facts['threads']}{sizes}: {total}"
        yield Paragraph(title, strong=True)
        if split:
            yield from plan_summary(facts)
        if "chips" in facts:
            yield from chip_blocks(facts)
        if split and layers:
            yield Picture("Timeline", self.plot)
        cut = any(each.get("cut") for each in layers)
        rows = [
            (
                each["name"],
                units.duration(each["seconds"]),
                _percent(each["share"]),
                *[each["device"]][:split],
                each["origin"],
                each["workload"] or each["op"],
                *[each.get("cut") or "-"][:cut],
                each["schedule"],
            )
            for each in layers
        ]
        before = ("layer", "modelled " * split + "time", "share", *["device"][:split], "origin", "computes")
        yield Table((*before, *["cut by"][:cut], "schedule"), rows)
        shares: dict[str, float] = {}
        for each in layers:
            shares[each["op"]] = shares.get(each["op"], 0) + (each["share"] or 0)
        counts = Counter(each["op"] for each in layers)
        ranked = sorted(shares, key=lambda op: -shares[op])
        yield Table(("operator", "layers", "share"), [(op, counts[op], _percent(shares[op] or None)) for op in ranked])
        if split:
            yield from region_blocks(facts)
        if regions := counts[RUN]:
            moves = [each for each in layers if each["op"] in (SEND, RECEIVE)]
            cost = units.duration(sum(each["seconds"] or 0 for each in moves) or None)
            yield Paragraph(
                f"It needs ONNX Runtime, for {regions} region{'s' * (regions > 1)}. {len(moves)} tensors cross their "
                f"boundaries: {units.size(sum(each['bytes'] for each in moves))}, in {cost}."
            )
        kinds = ("weights", *["state"] * bool(memory.get("state")), "activations", "scratch")
        parts = ", ".join(f"{units.size(memory[part])} of {part}" for part in kinds)
        yield Paragraph(f"Peak memory{' on a chip' * ('chips' in facts)} is {units.size(memory['peak'])}: {parts}.")
        if not split and (untuned := sum(each["origin"] in ("default", "transferred") for each in layers)):
            yield Paragraph(
                f"{untuned} layers are not tuned. Run `tilescout tune` with the same model, shapes and target."
            )


def explain_model(
    path: Source,
    target: str | Target = "cpu",
    shapes: Any = None,
    threads: int | None = None,
    logs: Folder = None,
    dtype: str | None = None,
    state: StateNames = None,
    objective: str | None = None,
    split: Any = None,
    fallback: str | None = None,
) -> ModelExplanation:
    """`shapes` is a dict, as in `compile`, or the values of `--shape`."""
    machine, store = backends.resolve(target, threads), Store(logs)
    shapes = shapes if isinstance(shapes, Mapping) else parse_shape_options(shapes)
    if fallback and backends.backend_of(machine).host:
        raise Error(f"A model is explained for {machine} without a fallback, since nothing models ONNX Runtime's time.")
    facts = backends.backend_of(machine).plan_model(
        path, shapes, machine, store, PlanOptions(dtype, state, objective, split)
    )
    if facts is None and dtype is not None:
        raise Error(f"dtype is for a model on an NPU. On {machine} a model runs in its own types.")
    if facts is None and (objective, split) != (None, None):
        raise Error(f"An objective and a split are for a model on NPUs, and {machine} is none.")
    facts = facts or _timed(OnnxFile.read(path), shapes, machine, store, state, fallback)
    total = sum(each["seconds"] or 0 for each in facts["layers"])
    for each in facts["layers"]:
        each["share"] = each["seconds"] / total if total else None
    return ModelExplanation({"model": facts["model"], "target": str(machine), "threads": machine.threads} | facts)


def _timed(
    file: OnnxFile, shapes: Any, machine: Target, store: Store, state: StateNames, fallback: str | None
) -> dict[str, Any]:
    graph = optimised_graph(file, shapes, machine, store, state=state, fallback=fallback)
    model = compile_graph(graph, file.name, machine, store)
    sizes = sample_sizes(graph)[-1]
    inputs = sample_inputs(graph, mild=True, sizes=sizes)
    times: Any = layer_seconds(model, inputs) if machine.runnable else [None] * len(model.layers)
    device = model._plan.device
    layers = [about | {"device": device, "seconds": each} for about, each in zip(model.layers, times, strict=True)]
    seconds = timing.wall_clock(lambda: from_empty_state(model, inputs), _SECONDS) if machine.runnable else None
    facts = {"model": file.name, "seconds": seconds, "layers": layers, "memory": _memory(model)}
    return facts | {"sizes": sizes} if sizes else facts


def layer_seconds(model: Model, inputs: dict[str, Any]) -> list[float]:
    timed_pass, passes = layer_timer(model, inputs), list[list[float]]()
    deadline = time.perf_counter() + _SECONDS
    while len(passes) < _LEAST_PASSES or (len(passes) < _MOST_PASSES and time.perf_counter() < deadline):
        passes.append(timed_pass())
    return list(map(statistics.median, zip(*passes, strict=True)))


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
