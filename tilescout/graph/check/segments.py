"""Run an ONNX graph with the reference, in segments that end at chosen tensors (cuts). Dead tensors are freed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescout.graph.check.reference import Arrays, NoReference, Reference
from tilescout.graph.onnx.reader import reads

Run = Callable[[Any, Mapping[str, np.ndarray]], Arrays]


@dataclass(frozen=True)
class Segment:
    """The nodes that compute the tensor `name` from the cuts before it, the inputs and the weights."""

    name: str
    nodes: list[Any]
    # What they read from outside.
    boundary: list[str]
    # Shared by all segments: replacing `values[name]` changes what the later ones read.
    values: Arrays
    # Why `values` lacks `name`, if it does.
    failure: str | None

    def rerun(self, run: Run) -> np.ndarray:
        values = {name: self.values[name] for name in self.boundary}
        _evaluate(self.nodes, values, run)
        return values[self.name]


def segments(reference: Reference, feeds: Mapping[str, np.ndarray], cuts: Collection[str]) -> Iterator[Segment]:
    """One for each of the cuts that a node computes, in the file's order."""
    body = reference.file.proto.graph
    nodes, weights = list(body.node), {each.name: each for each in body.initializer}
    inputs = list(map(reads, nodes))
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    parts = {name: _upstream(producers[name], inputs, producers, cuts) for name in producers if name in cuts}
    touched = {
        name: {each for number in part for each in (*inputs[number], *nodes[number].output)}
        for name, part in parts.items()
    }
    last_use = {each: name for name in parts for each in touched[name]}
    values = dict(feeds)
    for name, part in parts.items():
        read = dict.fromkeys(each for number in part for each in inputs[number])
        boundary = [each for each in read if each in cuts or each not in producers]
        values |= {each: reference.file.array(weights[each]) for each in boundary if each not in values}
        own, failure = [nodes[number] for number in part], None
        try:
            _evaluate(own, values, reference.run)
        except NoReference as error:
            failure = str(error)
        yield Segment(name, own, boundary, values, failure)
        for each in touched[name]:
            if last_use[each] == name:
                values.pop(each, None)


def _upstream(last: int, inputs: list[list[str]], producers: dict[str, int], cuts: Collection[str]) -> list[int]:
    found, stack = {last}, [last]
    while stack:
        new = {producers[name] for name in inputs[stack.pop()] if name in producers and name not in cuts} - found
        found |= new
        stack += new
    return sorted(found)


def _evaluate(nodes: list[Any], values: Arrays, run: Run) -> None:
    for node in nodes:
        if not all(name in values for name in node.output if name):
            for name, result in run(node, {name: values[name] for name in reads(node)}).items():
                values.setdefault(name, result)
