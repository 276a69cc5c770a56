"""Run an unscheduled function on boxes of its outputs, computing only the box of each stage that they need.

This is the check's own reading of a definition. It shares no code with recognition, whose mistakes it has to find.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tilescout.ir.builder import sequence
from tilescout.ops.functions.limits import is_opaque, nodes_of, stops, with_range_checks

# A range along each axis.
Box = tuple[range, ...]
# What one run computes, by the buffer.
Regions = dict[Any, Box]
# The budget is shared among this many boxes of each output, if each can be that small.
_BOXES = 16


@dataclass(frozen=True)
class Stage:
    """A block that fills whole buffers, each element in one iteration of its spatial axes."""

    block: Any
    stores: list[Any]
    # For each of the buffers' axes, the block's variable that walks it. An axis of one element may have none.
    spatial: list[Any]
    reduced: list[Any]
    loads: list[Any]

    @property
    def buffers(self) -> list[Any]:
        return [each.buffer for each in self.stores]

    def cost(self, box: Box) -> float:
        terms = math.prod(int(axis.dom.extent) for axis in self.reduced)
        return math.prod(map(len, box)) * terms * (1 + len(self.loads) / 4)


def stages_of(function: Any) -> list[Stage] | None:
    """None unless it is a plain sequence of stages, as a definition in TE is."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.block.iter_vars or is_opaque(function):
        return None
    nests = root.block.body.seq if isinstance(root.block.body, tirx.SeqStmt) else [root.block.body]
    stages = [stage for nest in nests if (stage := _stage(nest))]
    unwritten = [each for stage in stages for each in stage.buffers]
    known = {*function.params, *root.block.alloc_buffers}
    if len(stages) < len(nests) or len({*unwritten}) < len(unwritten) or not known >= {*unwritten}:
        return None
    ready = {*function.params} - {*unwritten}
    for stage in stages:
        if any(each.source not in ready for each in stage.loads):
            return None
        ready |= {*stage.buffers}
    return stages


class Sampler:
    """Chooses the boxes for a function whose `stages_of` are known."""

    def __init__(self, function: Any, stages: Sequence[Stage], output_count: int) -> None:
        self.stages, self.outputs = stages, list(function.params)[-output_count:]
        self.whole_cost = self._cost({each: whole(each) for stage in stages for each in stage.buffers})
        # Every index that comes from data must be seen, or a kernel could be given one that is out of range.
        checked = with_range_checks(function, 1, portable=False).body.block.body
        nests = checked.seq if isinstance(checked, tirx.SeqStmt) else [checked]
        self._indexing = [stage.buffers[0] for stage, nest in zip(stages, nests, strict=True) if stops(nest)]

    def runs(self, budget: float) -> list[tuple[int | None, Box, Regions]] | None:
        """Each output's number, a box of it, and what that needs. None if the whole would cost little more."""
        if self.whole_cost <= 3 * budget:
            return None
        runs: list[tuple[int | None, Box, Regions]] = [
            (number, box, self._regions({output: box}))
            for number, output in enumerate(self.outputs)
            for box in self._boxes(output, budget / len(self.outputs))
        ]
        if self._indexing:
            runs.append((None, (), self._regions({each: whole(each) for each in self._indexing})))
        return runs if sum(self._cost(regions) for *_, regions in runs) < self.whole_cost else None

    def _boxes(self, output: Any, budget: float) -> list[Box]:
        """The first and the last corner, then boxes that lie along each axis at either end or anywhere."""
        shape, generator = list(map(len, whole(output))), np.random.default_rng(0)
        sides, cost = self._sides(output, budget / _BOXES)
        slack = np.subtract(shape, sides)
        starts = [0 * slack, slack]
        for _ in range(min(4 * _BOXES, max(1, int(budget / cost) - 2))):
            ends = generator.integers(0, 4, len(shape))
            starts.append(np.where(ends < 2, ends * slack, generator.integers(0, slack + 1)))
        unique = dict.fromkeys(tuple(map(int, each)) for each in starts)
        return [tuple(range(start, start + side) for start, side in zip(each, sides, strict=True)) for each in unique]

    def _sides(self, output: Any, budget: float) -> tuple[list[int], float]:
        """Axes double in turn, the last one first, while the box is within the budget or grows at little cost."""
        shape = list(map(len, whole(output)))

        def cost_of(sides: list[int]) -> float:
            return self._cost(
                self._regions({output: tuple(range(n - side, n) for n, side in zip(shape, sides, strict=True))})
            )

        sides = [1] * len(shape)
        growing, cost = list(reversed(range(len(shape)))), cost_of(sides)
        most = max(budget, 1.5 * cost)
        while growing:
            axis, *growing = growing
            larger = [
                min(size, side * (2 if each == axis else 1))
                for each, (size, side) in enumerate(zip(shape, sides, strict=True))
            ]
            if larger != sides and (more := cost_of(larger)) <= most:
                sides, cost = larger, more
                growing.insert(0 if axis == len(shape) - 1 and sides[axis] < 32 else len(growing), axis)
        return sides, cost

    def _regions(self, wanted: Regions) -> Regions:
        regions = dict(wanted)
        written = {each for stage in self.stages for each in stage.buffers}
        for stage in reversed(self.stages):
            if boxes := [regions[each] for each in stage.buffers if each in regions]:
                regions |= dict.fromkeys(stage.buffers, box := _hull(boxes))
                for buffer, needed in _reads(stage, box, written):
                    regions[buffer] = _hull([needed, regions.get(buffer, needed)])
        return regions

    def _cost(self, regions: Regions) -> float:
        return sum(each.cost(regions[each.buffers[0]]) for each in self.stages if each.buffers[0] in regions)


def whole(buffer: Any) -> Box:
    return tuple(range(int(size)) for size in buffer.ty.shape)


def bounds_of(stages: Sequence[Stage], regions: Regions) -> np.ndarray:
    """The argument of a `restricted` function: each stage's count of runs, then the start and length of each axis."""
    bounds = []
    for buffer in (stage.buffers[0] for stage in stages):
        box = regions.get(buffer, whole(buffer))
        bounds += [buffer in regions, *(number for side in box for number in (side.start, len(side)))]
    return np.array(bounds, np.int64)


def restricted(function: Any, input_count: int) -> Any:
    """The function over its inputs, `bounds_of` some regions, and a flat array for the box of each stage's buffers."""
    nests = function.body.block.body
    stages = [_stage(nest) for nest in (nests.seq if isinstance(nests, tirx.SeqStmt) else [nests])]
    table = tirx.decl_buffer(
        (sum(1 + 2 * len(each.spatial) for each in stages if each),), "int64", "bounds", layout=None
    )
    numbers = [tirx.Var("bound", "int64") for _ in range(int(table.ty.shape[0]))]
    body, unused = (
        [tirx.Bind(each, tirx.BufferLoad(table, [place])) for place, each in enumerate(numbers)],
        iter(numbers),
    )
    boxes: dict[Any, tuple[Any, list[tuple[Any, Any]]]] = {}
    for stage in filter(None, stages):
        runs, sides = next(unused), [(next(unused), next(unused)) for _ in stage.spatial]
        for each in stage.buffers:
            flat = tirx.decl_buffer((tirx.Var("size", "int64"),), str(each.ty.dtype.dtype), each.name, layout=None)
            boxes[each] = flat, sides
        body.append(tirx.IfThenElse(runs > 0, _loops(stage, sides, boxes), None))
    parameters = [*list(function.params)[:input_count], table, *(flat for flat, _ in boxes.values())]
    return tirx.PrimFunc(parameters, sequence(body)).with_attr({"global_symbol": "main", "tirx.noalias": True})


def _loops(stage: Stage, sides: list[tuple[Any, Any]], boxes: Mapping[Any, Any]) -> Any:
    def located(buffer: Any, indices: Any) -> tuple[Any, list[Any]]:
        if buffer not in boxes:
            return buffer, indices
        offset = tirx.const(0, "int64")
        for index, (start, length) in zip(indices, boxes[buffer][1], strict=True):
            offset = offset * length + (tirx.Cast("int64", index) - start)
        return boxes[buffer][0], [offset]

    def moved(statement: Any) -> Any:
        def store(node: Any) -> Any:
            buffer, indices = located(node.buffer, node.indices)
            return tirx.BufferStore(buffer, node.value, indices)

        load = tvm.ir.TensorLoad, lambda node: tirx.BufferLoad(*located(node.source, node.indices))
        return tvm_ffi.structural_map(statement, [load, (tirx.BufferStore, store)])

    def loop(variable: Any, side: Sequence[Any], body: Any) -> Any:
        start, length = side
        step = tirx.Var("step", "int64")
        bound = tirx.Bind(variable, tirx.Cast(str(variable.ty.dtype), start + step))
        return tirx.For(step, tirx.const(0, "int64"), length, tirx.ForKind.SERIAL, sequence([bound, body]))

    body = moved(stage.block.body)
    for axis in reversed(stage.reduced):
        body = loop(axis.var, [tirx.const(int(each), "int64") for each in (axis.dom.min, axis.dom.extent)], body)
    body = body if stage.block.init is None else tirx.SeqStmt([moved(stage.block.init), body])
    for variable, side in reversed(list(zip(stage.spatial, sides, strict=True))):
        body = body if variable is None else loop(variable, side, body)
    return body


def _stage(nest: Any) -> Stage | None:
    loops = {}
    while isinstance(nest, tirx.For) and all(isinstance(each, tirx.IntImm) for each in (nest.min, nest.extent)):
        loops[nest.loop_var], nest = (int(nest.min), int(nest.extent), nest.step), nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not tvm_ffi.structural_equal(nest.predicate, tirx.const(True)):
        return None
    block = nest.block
    # TE gives a stage without axes one that nothing uses.
    axes = [(axis, value) for axis, value in zip(block.iter_vars, nest.iter_values, strict=True) if value in loops]
    inside = [block.body, *([] if block.init is None else [block.init])]
    free = ({axis.var for axis in block.iter_vars} | {*loops}) - {axis.var for axis, _ in axes}
    walked = {value: (int(axis.dom.min), int(axis.dom.extent), None) for axis, value in axes}
    nested = nodes_of(inside, tirx.For) or nodes_of(inside, s_tir.SBlock) or nodes_of(inside, tirx.IfThenElse)
    if nested or block.match_buffers or block.alloc_buffers or walked != loops or len(axes) != len(loops):
        return None
    stores = nodes_of(block.body, tirx.BufferStore)
    reduced = [axis for axis, _ in axes if axis.iter_type == tirx.IterVar.CommReduce]
    if not stores or free & {*nodes_of(inside, tirx.Var)} or bool(reduced) != (block.init is not None):
        return None
    spatial = {
        axis.var: range(int(axis.dom.min), int(axis.dom.min + axis.dom.extent))
        for axis, _ in axes
        if axis not in reduced
    }
    indices, own = list(stores[0].indices), {each.buffer for each in stores}
    box = tuple(spatial.pop(each, range(int(each), 1) if isinstance(each, tirx.IntImm) else None) for each in indices)
    loads = nodes_of(block.body, tvm.ir.TensorLoad)
    accesses = [*nodes_of(inside, tirx.BufferStore), *(each for each in loads if each.source in own and reduced)]
    if spatial or any(whole(each) != box for each in own):
        return None
    if not all(tvm_ffi.structural_equal(list(each.indices), indices) for each in accesses):
        return None
    loads = [each for each in loads if not (each.source in own and reduced)]
    loads += [] if block.init is None else nodes_of(block.init, tvm.ir.TensorLoad)
    return Stage(block, stores, [None if isinstance(each, tirx.IntImm) else each for each in indices], reduced, loads)


def _reads(stage: Stage, box: Box, written: set[Any]) -> Iterator[tuple[Any, Box]]:
    """The box of each load from another stage. An index that cannot be bounded needs its whole axis."""
    loads = [each for each in stage.loads if each.source in written]
    analyzer = tvm.sym.Analyzer()
    sides = [
        (variable, side.start, len(side))
        for variable, side in zip(stage.spatial, box, strict=True)
        if variable is not None
    ]
    for variable, start, length in [*sides, *((x.var, int(x.dom.min), int(x.dom.extent)) for x in stage.reduced)]:
        analyzer.update(variable, tvm.sym.ConstIntBound(start, start + length - 1))
    for load in loads:
        bounds = zip(map(analyzer.const_int_bound, load.indices), whole(load.source), strict=True)
        yield (
            load.source,
            tuple(
                range(min(max(bound.min_value, 0), len(axis) - 1), max(min(bound.max_value, len(axis) - 1), 0) + 1)
                for bound, axis in bounds
            ),
        )


def _hull(boxes: Sequence[Box]) -> Box:
    return tuple(range(min(x.start for x in sides), max(x.stop for x in sides)) for sides in zip(*boxes, strict=True))
