"""A schedule's trace as JSON and as Python, and a family that replays one.

A trace can carry code: an annotation may import C or LLVM text, and an index map or a padding value may call any
function. Logs are passed around, so only the steps that rearrange the definition's own statements are replayed, and an
index map only if it is plain arithmetic.
"""

import json
import keyword
import re
from typing import Any

import tvm

from tilescout import intrinsics
from tilescout.backends import Target
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Ranges
from tilescout.ops import Workload

_ANNOTATION = re.compile(
    r"(meta_schedule|npu)\.\w+|pragma_(auto_unroll_max_step|unroll_explicit)|software_pipeline_\w+"
)
# Names of variables, blocks, scopes and intrinsics. Serialised expressions never match.
_WORD = re.compile(r'"?[\w.-]*"?', re.ASCII)
_TAKE_INDEX_MAPS = {"TransformLayout", "TransformBlockLayout", "ReindexCacheRead", "ReindexCacheWrite"}
# All that a serialised index map may be made of.
_INDEX_NODE = re.compile(
    r"None|int|ffi\.(String|Array)|ir\.(PrimType|Var|IntImm|FloatImm)|tirx\.IndexMap"
    r"|prim\.(Add|Sub|Mul|FloorDiv|FloorMod|Min|Max|Cast)"
)
_DEFAULT_ARGUMENTS = re.compile(
    r', (preserve_unit_iters=True|disable_predication=False|func_name="main"|index=-1|preserve_unit_loops=False'
    r"|pad_value=None|assume_injective_transform=False)|(?<=\()(block|loop|block_or_loop|name|target)="
)
# The names that TVM prints for a trace's blocks, loops and sampled values. Text in quotes is passed over.
_VARIABLE = re.compile(r'"[^"]*"|\b[blv]\d+\b')


def to_json(trace: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        value = getattr(value, "value", value)
        # TVM indents an index map's JSON to five times its size.
        indented = isinstance(value, str) and value.startswith("{")
        return json.dumps(json.loads(value), separators=(",", ":")) if indented else value

    return plain(trace.as_json())


def replay(trace: Any, work: Workload) -> Any:
    """The Schedule that the trace makes of the workload's definition."""
    try:
        for kind, inputs, attributes, _ in trace[0]:
            plain = _is_plain([inputs, attributes], kind in _TAKE_INDEX_MAPS)
            if not plain or (kind == "Annotate" and not _ANNOTATION.fullmatch(*attributes)):
                raise ValueError(f"its step {kind} could carry code")
        for name in _intrinsics(trace):
            intrinsics.register(name)
        schedule = tvm.s_tir.Schedule(work.definition())
        tvm.s_tir.Trace.apply_json_to_schedule(trace, schedule)
    except Exception as error:
        raise ScheduleError(f"The trace does not replay: {str(error).strip().splitlines()[-1][:200]}") from None
    return schedule


def to_python(trace: Any, work: Workload) -> str:
    """The source of a function over a Schedule that takes the same steps, with variables named after the loops."""
    steps = replay(trace, work).trace
    names = _names(steps, work)
    lines = [
        _VARIABLE.sub(lambda found: names.get(found[0], found[0]), _DEFAULT_ARGUMENTS.sub("", str(line)))
        for line in steps.as_python()
    ]
    needed = [f"intrinsics.register({json.dumps(name)})" for name in _intrinsics(trace)]
    imports = ["from tvm.script import tirx as T"] * any(re.search(r"\bT\.", line) for line in lines)
    imports += ["from tilescout import intrinsics"] * bool(needed)
    body = [*imports, *[""] * bool(imports), *needed, *lines] or ["pass"]
    return "\n".join(["def steps(sch):", *(f"    {line}".rstrip() for line in body)]) + "\n"


def _names(trace: Any, work: Workload) -> dict[str, str]:
    """For each of TVM's numbered variables, what its block or loop was called when the step made it."""
    steps, definition = list(trace.insts), work.definition()
    names: dict[str, str] = {}
    for count, (step, (*_, outputs)) in enumerate(zip(steps, trace.as_json()[0], strict=True), 1):
        if not outputs or step.kind.name.startswith("Sample"):
            continue
        # A later step may remove the loop, so the schedule is made again up to this one.
        schedule = tvm.s_tir.Schedule(definition, enable_check=False)
        tvm.s_tir.Trace(steps[:count], trace.decisions).apply_to_schedule(schedule, False)
        for output, made in zip(outputs, map(schedule.get, schedule.trace.insts[-1].outputs), strict=True):
            name = made.loop_var.name if isinstance(made, tvm.tirx.For) else made.name_hint
            names[str(output)] = _unused(name, set(names.values()))
    return names


def _unused(name: str, taken: set[str]) -> str:
    stem = re.sub(r"\W+", "_", "fused" if name.endswith("_fused") else name, flags=re.ASCII)
    reserved = keyword.iskeyword(stem) or stem in ("sch", "T", "intrinsics") or _VARIABLE.fullmatch(stem)
    stem = f"_{stem}" if reserved or not stem.isidentifier() else stem
    return next(
        each for each in (stem, *(f"{stem}_v{number}" for number in range(2, len(taken) + 3))) if each not in taken
    )


def _intrinsics(trace: Any) -> list[str]:
    return list(dict.fromkeys(attributes[0] for kind, _, attributes, _ in trace[0] if kind == "Tensorize"))


def _is_plain(value: Any, index_maps: bool) -> bool:
    if isinstance(value, list):
        return all(_is_plain(each, index_maps) for each in value)
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value)) or (index_maps and _is_arithmetic(value))
    return isinstance(value, int | float | None)


def _is_arithmetic(text: str) -> bool:
    """Whether this is TVM's JSON for an index map that calls and loads nothing."""
    try:
        graph = json.loads(text)
        nodes = graph["nodes"]
        # As written by `to_json`, so that no other parser can read it differently.
        canonical = text == json.dumps(graph, separators=(",", ":"))
        named = all(_WORD.fullmatch(node["data"]) for node in nodes if node["type"] == "ffi.String")
        known = all(_INDEX_NODE.fullmatch(node["type"]) for node in nodes)
        return canonical and named and known and nodes[graph["root_index"]]["type"] == "tirx.IndexMap"
    except (ValueError, LookupError, TypeError):
        return False


class Traced(Family[Workload, Target]):
    """Stands in for a family that this process does not have, at the one point whose trace a record kept."""

    def __init__(self, name: str, knobs: Knobs, trace: Any) -> None:
        vars(self)["name"] = name
        self._knobs, self._trace = knobs, trace

    def knobs(self, work: Workload, target: Target) -> Ranges:
        return {name: [value] for name, value in self._knobs.items()}

    def schedule(self, work: Workload, target: Target, knobs: Knobs) -> Any:
        return replay(self._trace, work)
