"""What a scheduled function's statements mean on an NPU: copies, vector work and calls of the matmul unit."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import tvm
from tvm import tirx

from tilescout.backends.npu.model.uneven import Shares, even_out
from tilescout.errors import ScheduleError
from tilescout.intrinsics import npu
from tilescout.ir.loops import BufferAccess, Loop, LoopNest, Statement, arms_of, callee, upper_bound

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max, tirx.Select)

_MOST_KEPT = 128
_read: dict[Any, list["NpuStatement"]] = {}


class NpuStatement:
    """A store of one element, or a call of the unit on three tiles."""

    def __init__(self, statement: Statement, shares: Mapping[Loop, Shares]) -> None:
        blocks = [realize.block for realize in statement.blocks]
        self.name = next((block.name_hint for block in blocks if block.name_hint != "root"), "loops")
        self.annotations = {key: value for block in blocks for key, value in block.annotations.items()}
        self.instruction = _instruction(statement)
        self.loops = statement.parent.loops
        self.shares = next((shares[loop] for loop in reversed(self.loops) if loop in shares), Shares())
        self.core_loops = [loop for loop in self.loops if loop.kind == "parallel"]
        self.serial_loops = [loop for loop in self.loops if loop.kind != "parallel"]
        # The outer loops hold other statements too. The inner ones hold nothing else.
        forks = (each for each in statement.parent.outwards() if len(each.children) + len(each.statements) > 1)
        self.outer_loops: list[Loop] = next((fork.loops for fork in forks), [])
        self.inner_loops = [loop for loop in self.serial_loops if loop not in self.outer_loops]
        *reads, self.write = _tiles(statement) if self.instruction else statement.accesses
        self.reads = reads if self.instruction else list({each.buffer: each for each in reads}.values())
        # Arithmetic on indices and conditions belongs to the address generators, and is free.
        nodes = [] if self.instruction else statement.operations(*_ARITHMETIC, conditions=False)
        self.operations = sum(isinstance(node, _ARITHMETIC) for node in nodes)
        self.functions = sum(isinstance(node, tvm.ir.Call) and not arms_of(node) for node in nodes)
        self._bounds = _bounds(statement)

    def iterations(self, loops: Iterable[Loop], among: Iterable[Loop] | None = None) -> float:
        """The iterations of `loops` that are in bounds, averaged over those of `among` that enclose them."""
        loops = set(loops)
        among = loops if among is None else set(among)
        count = float(extent(loops))
        for group, inside in self._bounds.items():
            count *= min(1.0, inside / extent(group & among)) if group & among else 1.0
        return count


def extent(loops: Iterable[Loop]) -> int:
    return math.prod(loop.max_extent for loop in loops)


def statements(function: Any) -> list[NpuStatement]:
    """A plan reads one body many times, with its operands in different memories."""
    if function.body not in _read:
        if len(_read) >= _MOST_KEPT:
            del _read[next(iter(_read))]
        _read[function.body] = _statements(function)
    return list(_read[function.body])


def _statements(function: Any) -> list[NpuStatement]:
    found, nest = [], LoopNest(function, parallel=npu.CORES)
    shares = even_out(nest)
    for statement in nest.statements:
        node = statement.node
        if branch := next((each for each in statement.parent.outwards() if each.kind in ("while", "else")), None):
            raise _untimed(branch.node)
        if not extent(statement.parent.loops) or isinstance(node, tirx.AllocBuffer | tirx.DeclBuffer):
            continue
        if isinstance(node, tirx.BufferStore) or _instruction(statement):
            found.append(NpuStatement(statement, shares))
        elif not isinstance(getattr(node, "value", None), tirx.IntImm):
            raise _untimed(node)
    return found


def unit_source(*functions: Any) -> str:
    """C that defines each instruction that the functions call."""
    # Not by `statements`, which refuses much of what a part on the host may hold.
    found = (each for function in functions for each in LoopNest(function, parallel=npu.CORES).statements)
    return npu.host_model(dict.fromkeys(filter(None, map(_instruction, found))))


def _untimed(node: Any) -> ScheduleError:
    return ScheduleError(
        f"The NPU model cannot time `{str(node).strip().splitlines()[-1][:120]}`. It reads loops, blocks that "
        "store an element, and calls of the unit from tilescout.intrinsics.npu.intrinsic."
    )


def _instruction(statement: Statement) -> npu.NpuInstruction | None:
    called = isinstance(statement.node, tirx.Evaluate) and statement.blocks and statement.blocks[-1].block.match_buffers
    return npu.NpuInstruction.named(callee(statement.node.value)) if called else None


def _tiles(call: Statement) -> list[BufferAccess]:
    """The regions of a, b and the accumulator that `tensorize` matched."""
    regions = [(match.source.source, match.source.region) for match in call.blocks[-1].block.match_buffers]
    return [
        BufferAccess(call, buffer, [each.min for each in axes], math.prod(upper_bound(each.extent) for each in axes))
        for buffer, axes in regions
    ]


def _bounds(statement: Statement) -> dict[frozenset[Loop], int]:
    """Each set of loops that a predicate or a mask cuts short, and how many of its iterations are in bounds."""
    bounds: dict[frozenset[Loop], int] = {}
    loop_variables = {loop.variable for loop in statement.parent.loops}
    for realize in statement.blocks:
        masks, predicated = _masks(realize.block.body), not isinstance(realize.predicate, tirx.IntImm)
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
            variables = tirx.analysis.undefined_vars(value) if predicated or (masks and axis.var in masks) else ()
            if variables and loop_variables.issuperset(variables):
                loops, inside = statement.variables[axis.var], masks.get(axis.var, upper_bound(axis.dom.extent))
                # Axes that share a fused loop count as one.
                for group in [group for group in bounds if group & loops]:
                    loops, inside = loops | group, inside * bounds.pop(group)
                bounds[loops] = inside
    return bounds


def _masks(body: Any) -> dict[Any, int]:
    """The bound on each axis in `if_then_else(i < 100 and j < 70, a[i, j], 0)`."""
    masked = isinstance(body, tirx.BufferStore) and callee(body.value).endswith("if_then_else")
    pending, ends = [body.value.args[0]] if masked else [], {}
    while pending:
        term = pending.pop()
        if isinstance(term, tirx.And):
            pending += [term.a, term.b]
        elif isinstance(term, tirx.LT) and isinstance(term.a, tvm.ir.Var) and isinstance(term.b, tirx.IntImm):
            ends[term.a] = int(term.b)
    return ends
