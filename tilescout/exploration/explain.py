"""`tilescout.explain`: a schedule, its code, and what limits it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilescout import backends
from tilescout.backends import Target, backend_of
from tilescout.errors import Error, TargetError
from tilescout.exploration.attempt import Attempt
from tilescout.exploration.models import is_model
from tilescout.family import Candidate
from tilescout.logs.record import without_replaced
from tilescout.logs.store import Folder, Store
from tilescout.ops.functions.function import Function, as_workload
from tilescout.report import explain_plots, units
from tilescout.report.display import Block, Displayable, Listing, Paragraph, Picture, Table
from tilescout.report.plots import Chart
from tilescout.search.build import Choice, choose
from tilescout.search.parts import parts_on
from tilescout.search.result import SearchResult
from tilescout.search.space import Space

if TYPE_CHECKING:
    from tilescout.ops.recognise import Part

# These have a place of their own in the display. Whatever else a kind of target reports is listed as figures.
_PLACED = {
    *("workload", "target", "origin", "family", "knobs", "checked", "seconds", "spread", "modelled", "gflops"),
    *("verdict", "roof", "tiling", "working_sets", "timeline", "steps", "loops", "tensorir", "source", "language"),
    *("flops", "bytes", "python", "signature", "parts", "recognised"),
}
_MOST_LINES = 32
_FAIRLY_EXPLAINED = 0.5
_UNEXPLAINED = "The rest is what they leave out, such as register spills, cache conflicts or other programs."
_MULTIPLY = re.compile(r"\t(v?fmadd|v?mul[ps]|vpdp|v?pmadd|fmla|[su]dot)")


@dataclass(frozen=True, repr=False)
class Explanation(Displayable):
    """Every key of `to_json()` is also an attribute: `seconds`, `verdict`, `loops`, `tensorir`, `source` and so on."""

    _facts: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._facts:
            raise AttributeError(f"This explanation has no {name}.")
        return self._facts[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._facts]

    def to_json(self) -> dict[str, Any]:
        return dict(self._facts)

    def plot(self, which: str = "roofline") -> Chart:
        """One picture: "roofline", "tiling", or for an NPU "timeline"."""
        available = explain_plots.available(self._facts)
        if which not in available:
            raise Error(f"This explanation has no {which} picture. It has: {', '.join(available) or 'none'}.")
        return available[which](self._facts)

    def _blocks(self) -> Iterator[Block]:
        facts = self._facts
        yield Paragraph(f"{facts.get('signature', facts['workload'])} on {facts['target']['device']}")
        if verdict := facts["verdict"]:
            yield Paragraph(verdict["sentence"], strong=True)
            yield Paragraph(verdict.get("advice") or "")
        else:
            yield Paragraph("There is no verdict, since this machine cannot run the kernel.")
        yield Table((), [*self._summary(), *_figures(facts)])
        if parts := facts.get("parts"):
            listed = [
                (number, ", ".join(each["stages"]), each["workload"] or f"not recognised: {each['reason']}")
                for number, each in enumerate(parts, 1)
            ]
            yield Table(("part", "stages", "recognised as"), listed)
        if verdict and verdict.get("seconds"):
            costs = sorted(verdict["seconds"].items(), key=lambda pair: -pair[1])
            yield Table(("limit", "time if it were the only one"), [(name, units.duration(s)) for name, s in costs])
            if (share := sum(seconds for _, seconds in costs) / facts["seconds"]) < _FAIRLY_EXPLAINED:
                yield Paragraph(f"Together these are only {share:.0%} of the time. {_UNEXPLAINED}")
        if tiling := facts.get("tiling"):
            rows = [
                (each["memory"], units.size(each["bytes"]), units.size(each["capacity"]), each["holds"])
                for each in tiling
            ]
            yield Table(("memory", "used", "size", "holds"), rows)
        for name, draw in explain_plots.available(facts).items():
            yield Picture(name.capitalize(), lambda draw=draw: draw(facts))  # type: ignore[misc]
        if facts["steps"]:
            yield Listing("Steps", facts["python"] or "\n".join(facts["steps"]))
        if facts["loops"]:
            yield Listing("Loops (operations as count x lanes)", facts["loops"])
        if facts.get("language") == "assembly" and (inner := _inner_loop(facts["source"])):
            yield Listing("Assembly of the inner loop", inner)
        elif facts.get("source"):
            yield Listing("Generated code", facts["source"], folded=True)
        yield Listing("TensorIR", facts["tensorir"], folded=True)

    def _summary(self) -> Iterator[tuple[str, str]]:
        facts = self._facts
        yield "schedule", str(Candidate(facts["family"], facts["knobs"]))
        yield "origin", facts["origin"]
        yield "checked", facts["checked"]
        if seconds := facts["seconds"]:
            yield "speed", units.speed(facts["flops"], seconds, facts["modelled"])
        if roof := facts.get("roof"):
            peaks = f"{units.rate(roof['flops_per_second'], 1)}, {roof['bytes_per_second'] / 1e9:,.1f} GB/s"
            yield "roof", f"{peaks} ({roof['method']})"


def explain(
    workload: Any,
    target: str | Target = "cpu",
    *,
    threads: int | None = None,
    logs: Folder = None,
    family: str | None = None,
    knobs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    profile: bool = False,
    dtype: str | None = None,
    state: Any = None,
    objective: str | None = None,
    split: Mapping[str, int] | str | None = None,
    fallback: str | None = None,
) -> Explanation:
    """Show the schedule that `build` picks, its generated code, and what limits its speed.

    Parameters
    ----------
    workload : str, Workload, function, Result, Attempt or path
        Whatever `build` takes, a result of `tune`, an attempt, or an ONNX model or its file.
    target : str or Target
        The machine, such as "cpu", "cuda" or "npu:wormhole". `list_targets` names them.
    threads : int, optional
        How many CPU threads the kernel uses. By default, every CPU that the process may use.
    logs : path, optional
        The folder of tuning logs. By default $TILESCOUT_LOGS, or else ./tilescout_logs.
    family : str, optional
        Choose only among this family's schedules.
    knobs : dict, optional
        With `family`, exactly this schedule. Knobs that are left out keep their defaults.
    shapes : dict, optional
        The sizes of a model's inputs, as in `compile`.
    profile : bool
        On a GPU, add Nsight Compute's counters.
    dtype : str, optional
        For a model on an NPU, the unit's type that holds and multiplies its floats, such as "bfloat16" or "bfp8".
    state : dict or "auto", optional
        The outputs that a model keeps, as in `compile`.
    objective : str, optional
        What a model's split among several chips is chosen for: "latency", the default, or "throughput".
    split : dict, optional
        That split instead of the best, as in {"data": 2, "tensor": 4, "pipeline": 2}. It may give "microbatches" too.
    fallback : str, optional
        With "onnxruntime", nodes that cannot be compiled run in ONNX Runtime, which the model then needs.
    """
    if dtype is not None and not is_model(workload):
        raise Error("dtype is for an ONNX model. A workload has its type in its fields.")
    if (objective, split) != (None, None) and not is_model(workload):
        raise Error("An objective and a split are for an ONNX model. A workload's split is among its knobs.")
    if isinstance(workload, SearchResult):
        workload = Attempt(workload.best, workload.workload, workload.target, Store(workload.log.parent))
    if isinstance(workload, Attempt):
        return explain_choice(workload._choice(), workload._store, profile)
    if is_model(workload):
        if family or knobs or profile:
            raise Error("A family, knobs and a profile are for one workload. Explain that layer's workload instead.")
        from tilescout.exploration.models.explain import explain_model

        return explain_model(workload, target, shapes, threads, logs, dtype, state, objective, split, fallback)
    if fallback:
        raise Error("A fallback is for the nodes of an ONNX model.")
    if shapes or state:
        raise Error("Shapes and state are for an ONNX model. A workload has its sizes in its fields.")
    work, machine, store = as_workload(workload), backends.resolve(target, threads), Store(logs)
    work.require_fixed("explain")
    return explain_choice(choose(work, machine, store, None, family, knobs), store, profile)


def explain_choice(choice: Choice, store: Store, profile: bool = False) -> Explanation:
    from tilescout.schedules import stock_trace

    work, target = choice.space.work, choice.space.target
    backend = backend_of(target)
    if profile and not backend.has_profiler:
        raise TargetError(f"A profile comes from Nsight Compute, so it is for CUDA and not for {target}.")
    facts: dict[str, Any] = {
        "workload": str(work),
        "target": target.identity,
        "origin": choice.origin,
        "family": choice.candidate.family,
        "knobs": choice.candidate.knobs,
        "checked": choice.checked,
        "flops": work.flops,
        "bytes": work.bytes,
        "seconds": choice.record and choice.record.seconds,
        "modelled": target.modelled,
        "verdict": None,
        "steps": _steps(choice),
        "python": choice.program.trace and stock_trace.to_python(choice.program.trace, work),
        "scratch_bytes": choice.artifact.details.get("scratch_bytes"),
    }
    if isinstance(work, Function):
        facts |= {"signature": work.signature, "parts": list(map(_about, parts_on(work, target, Space)))}
    records = without_replaced(each for each in store.with_shipped(work.key) if each.measured_on(target))
    found = backend.explain(choice, records, profile)
    facts |= {name: value for name, value in found.items() if value is not None or name not in facts}
    facts["gflops"] = work.flops / facts["seconds"] / 1e9 if facts["seconds"] else None
    facts["loops"] = facts.get("loops") or loops_of(choice)
    facts["tensorir"] = choice.program.module.script()
    return Explanation(facts)


def _about(part: "Part") -> dict[str, Any]:
    work = part.workload
    found = {"form": work.form or work.op, "workload": str(work)} if work else {"form": None, "workload": None}
    return {"stages": list(part.stages), **found, "reason": part.reason or None}


def loops_of(choice: Choice) -> str:
    from tilescout.ir.loops import LoopNest
    from tilescout.ir.outline import outline

    functions = {name.name_hint: function for name, function in choice.program.module.functions.items()}
    kept = {name: each for name, each in sorted(functions.items()) if not name.startswith("prepare_")}
    return "\n".join(filter(None, (outline(LoopNest(function)) for function in kept.values())))


def write_timeline(explanation: Explanation, path: Path) -> None:
    if "timeline" not in explanation.to_json():
        raise TargetError("Only an NPU has a timeline. Give --target npu, or leave --timeline out.")
    try:
        path.write_text(json.dumps(explanation.timeline))
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None


def _steps(choice: Choice) -> list[str]:
    """The primitives that made the program. One that was written from its knobs has only its loops to show."""
    from tilescout.schedules.cpu.writer import FLAT

    space, candidate = choice.space, choice.candidate
    if any(FLAT in function.attrs for function in choice.program.module.functions.values()):
        return []
    schedule = space.families[candidate.family].schedule(space.work, space.target, dict(candidate.knobs))
    trace: Any = getattr(schedule, "trace", None)
    if hasattr(trace, "as_python"):
        return [re.sub(r", (preserve_unit_iters|disable_predication)=\w+", "", str(line)) for line in trace.as_python()]
    instructions = trace[0] if isinstance(trace, list) and trace and isinstance(trace[0], list) else []
    return [f"{each[0]}({', '.join(map(str, [*each[1], *each[2]]))})" for each in instructions if len(each) == 4]


def _figures(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def spell(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key.replace('_', ' ')} {spell(f'{name} {key}', each)}" for key, each in value.items())
        if isinstance(value, bool) or not isinstance(value, int | float):
            return str(value)
        if "bytes" in name and "per" not in name:
            return units.size(value)
        return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.3g}"

    for name, value in facts.items():
        if name not in _PLACED and value is not None and len(text := spell(name, value)) < 400 and "\n" not in text:
            yield name.replace("_", " "), text


def _inner_loop(assembly: str) -> str:
    """The loop without inner labels that has the most multiplies."""
    runs = re.split(r"\n(?=[.\w]+:)", assembly)
    loops = [found[0] for run in runs if (found := re.match(r"([.\w]+):.*?\t\1$", run, re.DOTALL | re.MULTILINE))]
    best = max(loops or runs, key=lambda run: len(_MULTIPLY.findall(run)))
    lines = best.expandtabs(4).splitlines() if _MULTIPLY.search(best) else []
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 4 : -3] = [f"    ... {len(lines) - _MOST_LINES + 1} more"]
    return "\n".join(lines)
