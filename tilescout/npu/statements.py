"""The innermost statements of a TensorIR function, with the loops around them and those that each access follows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tilescout.errors import ScheduleError
from tilescout.intrinsics import npu

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
_DECLARATIONS = (tirx.AllocBuffer, tirx.DeclBuffer)


@dataclass(frozen=True, eq=False)
class For:
    extent: int
    on_cores: bool


@dataclass(frozen=True)
class Access:
    buffer: Any
    loops: frozenset[For]
    # Those that one execution touches.
    elements: int = 1


@dataclass(frozen=True)
class Statement:
    name: str = "loops"
    loops: tuple[For, ...] = ()
    # The loops from this one on hold nothing but the statement.
    own_from: int = 0
    annotations: dict[str, Any] = field(default_factory=dict)
    # Sets of loops that together pass an edge, and the number of their points that are inside it.
    limits: dict[frozenset[For], int] = field(default_factory=dict)
    reads: tuple[Access, ...] = ()
    write: Access = Access(None, frozenset())
    instruction: npu.Instruction | None = None
    operations: int = 0
    functions: int = 0

    def points(self, loops: Iterable[For], among: Iterable[For] | None = None) -> float:
        """The iterations of `loops` that are inside the edges, averaged over those of `among` that enclose them."""
        loops = set(loops)
        among = loops if among is None else set(among)
        count = float(extent(loops))
        for group, inside in self.limits.items():
            count *= min(1.0, inside / extent(group & among)) if group & among else 1.0
        return count


def extent(loops: Iterable[For]) -> int:
    return math.prod(loop.extent for loop in loops)


def statements(function: Any) -> list[Statement]:
    return list(_visit(function.body, Statement(), {}, {}, None))


def unit_source(function: Any) -> str:
    """C that defines each instruction that the function calls."""
    return npu.host_model(dict.fromkeys(each.instruction for each in statements(function) if each.instruction))


def _visit(
    node: Any, around: Statement, follows: dict[Any, frozenset[For]], direct: dict[Any, For], block: Any
) -> Iterator[Statement]:
    """`follows` gives the loops that each variable changes with, and `direct` the loop of each loop variable."""
    if isinstance(node, tirx.For):
        loop = For(_constant(node.extent), npu.CORES in node.annotations or node.kind == tirx.ForKind.PARALLEL)
        direct[node.loop_var], follows[node.loop_var] = loop, frozenset([loop])
        if loop.extent > 0:
            yield from _visit(node.body, replace(around, loops=(*around.loops, loop)), follows, direct, block)
    elif isinstance(node, tirx.SeqStmt):
        around = replace(around, own_from=len(around.loops))
        for each in node.seq:
            yield from _visit(each, around, follows, direct, block)
    elif isinstance(node, s_tir.SBlockRealize):
        block = node.block
        predicated = not isinstance(node.predicate, tirx.IntImm)
        masks, limits = _masks(block.body), dict(around.limits)
        for axis, value in zip(block.iter_vars, node.iter_values, strict=True):
            variables = tirx.analysis.undefined_vars(value)
            follows[axis.var] = frozenset().union(*(follows.get(each, ()) for each in variables))
            if (predicated or axis.var in masks) and variables and all(each in direct for each in variables):
                _limit(limits, follows[axis.var], masks.get(axis.var, _constant(axis.dom.extent)))
        name = block.name_hint if around.name in ("loops", "root") else around.name
        around = replace(around, name=name, limits=limits, annotations=around.annotations | dict(block.annotations))
        yield from _visit(block.body, around, follows, direct, block)
    elif isinstance(node, tirx.IfThenElse) and node.else_case is None:
        yield from _visit(node.then_case, around, follows, direct, block)
    elif isinstance(node, tirx.AttrStmt):
        yield from _visit(node.body, around, follows, direct, block)
    elif isinstance(node, tirx.BufferStore):
        yield _store(node, around, follows)
    elif isinstance(node, tirx.Evaluate) and (instruction := _instruction(node.value)) and block.match_buffers:
        a, b, c = (_region(match.source, follows) for match in block.match_buffers)
        yield replace(around, reads=(a, b), write=c, instruction=instruction)
    elif not isinstance(node, _DECLARATIONS) and not isinstance(getattr(node, "value", None), tirx.IntImm):
        raise ScheduleError(
            f"The NPU model cannot time `{str(node).strip().splitlines()[-1][:120]}`. It reads loops, blocks that "
            "store an element, and calls of the unit from tilescout.intrinsics.npu.intrinsic."
        )


def _store(node: Any, around: Statement, follows: dict[Any, frozenset[For]]) -> Statement:
    reads: dict[Any, Access] = {}
    counts = {"operations": 0, "functions": 0}

    def count(value: Any) -> None:
        """Arithmetic on indices and conditions belongs to the address generators, and is free."""
        if isinstance(value, tvm.ir.TensorLoad):
            reads[value.source] = Access(value.source, _followed(value.indices, follows))
        elif isinstance(value, tirx.Cast):
            count(value.value)
        elif isinstance(value, _ARITHMETIC):
            counts["operations"] += 1
            count(value.a)
            count(value.b)
        elif isinstance(value, tirx.Select):
            counts["operations"] += 1
            tvm_ffi.structural_walk(value.condition, (tvm.ir.TensorLoad, count))
            count(value.true_value)
            count(value.false_value)
        elif isinstance(value, tvm.ir.Call):
            counts["functions"] += not _is_mask(value)
            for argument in list(value.args)[_is_mask(value) :]:
                count(argument)

    count(node.value)
    write = Access(node.buffer, _followed(node.indices, follows))
    return replace(
        around, reads=tuple(reads.values()), write=write, operations=counts["operations"], functions=counts["functions"]
    )


def _region(region: Any, follows: dict[Any, frozenset[For]]) -> Access:
    ranges = list(region.region)
    elements = math.prod(_constant(each.extent) for each in ranges)
    return Access(region.source, _followed([each.min for each in ranges], follows), elements)


def _followed(indices: Iterable[Any], follows: dict[Any, frozenset[For]]) -> frozenset[For]:
    return frozenset().union(
        *(follows.get(each, ()) for index in indices for each in tirx.analysis.undefined_vars(index))
    )


def _limit(limits: dict[frozenset[For], int], loops: frozenset[For], inside: int) -> None:
    """Axes that share a fused loop count as one."""
    for group in [group for group in limits if group & loops]:
        loops, inside = loops | group, inside * limits.pop(group)
    limits[loops] = inside


def _masks(body: Any) -> dict[Any, int]:
    """From `if_then_else(i < 100 and j < 70, a[i, j], 0)`, where each axis's real elements end."""
    pending = [body.value.args[0]] if isinstance(body, tirx.BufferStore) and _is_mask(body.value) else []
    ends = {}
    while pending:
        term = pending.pop()
        if isinstance(term, tirx.And):
            pending += [term.a, term.b]
        elif isinstance(term, tirx.LT) and isinstance(term.a, tvm.ir.Var) and isinstance(term.b, tirx.IntImm):
            ends[term.a] = int(term.b)
    return ends


def _is_mask(value: Any) -> bool:
    return isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "").endswith("if_then_else")


def _instruction(value: Any) -> npu.Instruction | None:
    called = value.args[0] if isinstance(value, tvm.ir.Call) and value.args else None
    return npu.Instruction.named(str(called.value)) if isinstance(called, tvm.ir.StringImm) else None


def _constant(expression: Any) -> int:
    """A ragged loop, such as `min(32, 100 - i)`, counts at its longest."""
    sides = (expression.a, expression.b) if isinstance(expression, tirx.Min) else (expression,)
    if bounds := [int(side) for side in sides if isinstance(side, tirx.IntImm)]:
        return min(bounds)
    raise ScheduleError(f"The NPU model needs loops of constant length, and one has the length {expression}.")
