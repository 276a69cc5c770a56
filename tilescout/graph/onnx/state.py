"""Which of a model's outputs are its inputs in the next call."""

import re
from collections.abc import Mapping

from tilescout.errors import ModelError, suggest
from tilescout.graph.algebra import reshape
from tilescout.graph.onnx.reader import OnnxFile
from tilescout.graph.tensor import Graph, State, Tensor
from tilescout.ir.sizes import Size, evaluate, symbol

# Each output's input, "auto" to pair them by their names, or the values of `--state`.
StateNames = Mapping[str, str] | str | list[str] | None
# What exporters put in the name of a state's output, and of its input. Two names that differ only in these are a pair.
_AFTER = r"present[_.]key[_.]values?|presents?|^new|^next|^out(put)?|out(put)?$|new$|next$|(?<=^[hc])_?n$"
_BEFORE = r"past[_.]key[_.]values?|past|^prev|^in(put)?(?![a-z])|(?<![a-z])in(put)?$|prev$|(?<=^[hc])_?0$"


def state_names(file: OnnxFile, state: StateNames) -> dict[str, str]:
    inputs, outputs = [each.name for each in file.inputs], [each.name for each in file.proto.graph.output]
    state = _parsed(state) if isinstance(state, list) else state
    if state is None:
        return {}
    if state == "auto":
        return _by_usual_names(file.name, inputs, outputs)
    if not isinstance(state, Mapping):
        raise ModelError(f'state is "auto", or a dict from outputs to inputs, and not {str(state)[:80]!r}.')
    for kind, names, known in (("output", list(state), outputs), ("input", list(state.values()), inputs)):
        for name in names:
            if name not in known:
                raise ModelError(f"{file.name} has no {kind} {name} to keep as state. {suggest(str(name), known)}")
            if names.count(name) > 1:
                raise ModelError(f"The input {name} is given as the state of two outputs.")
    return dict(state)


def _parsed(options: list[str]) -> StateNames:
    if not options or options == ["auto"]:
        return "auto" if options else None
    pairs = [str(option).partition("=") for option in options]
    if not all(map(all, pairs)):
        raise ModelError(
            f"--state takes auto, or OUTPUT=INPUT for each pair, not {' '.join(map(str, options))[:80]!r}."
        )
    return {output.strip(): name.strip() for output, _, name in pairs}


def keep_state(graph: Graph, names: Mapping[str, str]) -> None:
    """Move each pair from the graph's inputs and outputs to its state."""
    for output, name in names.items():
        before, after = graph.inputs.pop(name), graph.outputs.pop(output)
        _require_alike(graph, before, after, output)
        if after.storage.op == "input":
            # The state is updated one tensor at a time, so no new value may lie in another's old one.
            flat = reshape(after, (after.size,))
            after = reshape(Tensor("concat", (flat,), flat.shape, flat.dtype, {"axis": 0}, source=output), after.shape)
        graph.state[name] = State(output, before, after, after.shape)
    given = {
        size.symbol.name for x in graph.inputs.values() for size in x.shape if isinstance(size, Size) and size.symbol
    }
    if unknown := graph.ranges.keys() - given - graph.growth.keys():
        raise ModelError(f"Only the state has the dimension {min(unknown)}, so no call could set it. Give it one size.")
    after_a_call = {name: evaluate(each.before.shape, graph.growth) for name, each in graph.state.items()}
    if stale := next((name for name, shape in after_a_call.items() if shape != graph.state[name].shape), None):
        raise ModelError(f"The state {stale} shares a dimension with other state, and does not grow as that does.")


def starting_empty(graph: Graph) -> dict[str, Size]:
    """Each dimension that grows and whose range does not start at 0, with one that does."""
    ranges = graph.ranges
    return {name: symbol(name, 0, ranges[name][1]) for name in graph.growth if ranges[name][0]}


def _require_alike(graph: Graph, before: Tensor, after: Tensor, output: str) -> None:
    """They may differ only along an axis whose size is a dimension with a range."""
    problem = f"The output {output} is {after.dtype}{list(after.shape)}, which cannot be kept as the input "
    problem += f"{before.source}, {before.dtype}{list(before.shape)}."
    if (before.dtype, before.rank) != (after.dtype, after.rank):
        raise ModelError(problem)
    for old, new in zip(before.shape, after.shape, strict=True):
        if old != new:
            if not (isinstance(old, Size) and old.symbol):
                raise ModelError(f"{problem} If it grows, give that dimension a range, such as 0..1024.")
            graph.growth.setdefault(old.symbol.name, new)


def _by_usual_names(model: str, inputs: list[str], outputs: list[str]) -> dict[str, str]:
    def stem(name: str, marks: str) -> str:
        return re.sub(r"[\W_]+", ".", re.sub(marks, ".", name.lower())).strip(".")

    stems = [stem(name, _BEFORE) for name in inputs]
    marked = {name: stem(name, _AFTER) for name in outputs if re.search(_AFTER, name.lower())}
    # "output" and "input" have nothing else in common.
    found = {
        name: inputs[stems.index(each)]
        for name, each in marked.items()
        if stems.count(each) == 1 == list(marked.values()).count(each)
        and (each.strip("0123456789.") or "present" in name)
    }
    if not found:
        raise ModelError(
            f"{model} has no output that is named like an input, as present.0.key is like past_key_values.0.key. "
            'Name the pairs: state={"OUTPUT": "INPUT"}, or --state OUTPUT=INPUT.'
        )
    return found
