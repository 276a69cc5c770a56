"""A TensorIR function as a tree of loops and branches, with each statement's accesses and operations."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tilescout.errors import ScheduleError
from tilescout.ir.vectors import lanes_of

_KINDS = {tirx.ForKind.PARALLEL: "parallel", tirx.ForKind.VECTORIZED: "vectorised", tirx.ForKind.UNROLLED: "unrolled"}
_INDEX_OPERATORS: dict[type, Any] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.BitwiseAnd: operator.and_,
    **dict.fromkeys((tirx.FloorDiv, tirx.Div), lambda top, bottom: top // np.maximum(bottom, 1)),
    **dict.fromkeys((tirx.FloorMod, tirx.Mod), lambda top, bottom: top % np.maximum(bottom, 1)),
}


class BufferAccess:
    """A load or a store of `lanes` scalars. Those may be fewer `elements`, as TVM can make each a whole vector."""

    def __init__(self, statement: "Statement", buffer: Any, indices: Any, lanes: int, store: bool = False) -> None:
        self._statement, self.buffer, self.indices, self.store = statement, buffer, indices, store
        dtype = buffer.ty.dtype.dtype
        self.name: str = buffer.name.removesuffix("_flat")
        self.elements, self.element_bytes = max(1, lanes // dtype.lanes), max(1, dtype.bits * dtype.lanes // 8)
        self.lanes, self.bytes = self.elements * dtype.lanes, self.elements * self.element_bytes

    @cached_property
    def loops(self) -> frozenset["Loop"]:
        """Those that its indices depend on."""
        return _loops_of(self.indices, self._statement.variables)

    @property
    def in_register(self) -> bool:
        return all(isinstance(size, tirx.IntImm) and size.value == 1 for size in self.buffer.ty.shape)


@dataclass(frozen=True, eq=False)
class Statement:
    """A store, a binding, a call or a declaration."""

    node: Any
    parent: "Loop"
    # The SBlockRealize nodes around it, outermost first.
    blocks: tuple[Any, ...]

    @cached_property
    def accesses(self) -> list[BufferAccess]:
        """Its loads and then its store."""
        found = []
        for node in self.operations():
            if isinstance(node, tvm.ir.TensorLoad) and hasattr(node.source.ty, "shape"):
                found.append(BufferAccess(self, node.source, node.indices, lanes_of(node)))
            elif (name := callee(node)).endswith("masked_load"):
                found.append(BufferAccess(self, node.args[0], [node.args[1]], lanes_of(node)))
            elif name.endswith("masked_store"):
                found.append(BufferAccess(self, node.args[0], [node.args[2]], lanes_of(node.args[1]), store=True))
        if isinstance(node := self.node, tirx.BufferStore):
            found.append(BufferAccess(self, node.buffer, node.indices, lanes_of(node.value), store=True))
        return found

    def operations(self, *types: type, conditions: bool = True) -> list[Any]:
        """The loads, calls, selects and nodes of these types that its value computes. Addresses are left out."""
        found: list[Any] = []

        def visit(node: Any) -> Any:
            found.append(node)
            if not conditions and (arms := arms_of(node)):
                tvm_ffi.structural_walk(arms, callback, order="pre")
            elif not isinstance(node, tvm.ir.TensorLoad) and not callee(node).endswith(("address_of", "prefetch")):
                return None
            return tvm_ffi.WalkResult.SKIP

        callback = (tvm.ir.TensorLoad, tvm.ir.Call, tirx.Select, *types), visit
        if isinstance(self.node, tirx.BufferStore | tirx.Bind | tirx.Evaluate):
            tvm_ffi.structural_walk(self.node.value, callback, order="pre")
        return found

    @cached_property
    def variables(self) -> dict[Any, frozenset["Loop"]]:
        """For each loop variable and block axis in scope, the loops that it depends on."""
        variables = {loop.variable: frozenset([loop]) for loop in self.parent.loops}
        for realize in self.blocks:
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                variables[axis.var] = _loops_of([value], variables)
        return variables


class Loop:
    """A loop, an arm of a branch, or the function's body. A while loop's `variable` is the counter that it tests."""

    def __init__(self, kind: str, node: Any, parent: "Loop | None" = None, variable: Any = None) -> None:
        # "function", "for", "parallel", "vectorised", "unrolled", "while", "if", "else", or a GPU's thread index.
        self.kind, self.node, self.parent, self.variable = kind, node, parent, variable
        self.repeats = kind not in ("function", "if", "else")
        self.name: str = variable.name if isinstance(node, tirx.For) else "task"
        self.extent: int | None = node.extent.value if isinstance(getattr(node, "extent", None), tirx.IntImm) else None
        # The loops around its statements, outermost first.
        self.loops: list[Loop] = [*(parent.loops if parent else ()), *([self] if self.repeats else ())]
        self.children: list[Loop] = []
        self.statements: list[Statement] = []
        # From a profile: how often each thread ran the body. The first count is of runs outside any parallel loop.
        self.runs_by_thread: tuple[int, ...] = ()
        if parent:
            parent.children.append(self)

    @cached_property
    def max_extent(self) -> int:
        return upper_bound(self.node.extent)

    @cached_property
    def accesses(self) -> list[BufferAccess]:
        """What its own statements load and store in memory. Repeats count once, as a compiler merges them."""
        distinct: dict[tuple[int, int, bool], BufferAccess] = {}
        for each in (each for statement in self.statements for each in statement.accesses if not each.in_register):
            distinct.setdefault((identity(each.buffer), tvm_ffi.structural_hash(each.indices[-1]), each.store), each)
        return list(distinct.values())

    @property
    def runs(self) -> int:
        return sum(self.runs_by_thread)

    @property
    def trips(self) -> float:
        """The mean number of iterations."""
        return self.runs / self.parent.runs if self.parent and self.parent.runs else self.extent or 1

    def walk(self) -> Iterator["Loop"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def outwards(self) -> Iterator["Loop"]:
        yield self
        if self.parent:
            yield from self.parent.outwards()


class LoopNest:
    """Reads a function, scheduled or lowered. A loop with the annotation `parallel` counts as a parallel one."""

    def __init__(self, function: Any, parallel: str = "") -> None:
        self.function, self._parallel = function, parallel
        self.root = Loop("function", function)
        # In program order.
        self.statements: list[Statement] = []
        self._bindings: dict[int, Any] = {}
        self._read(function.body, self.root, ())

    def evaluate(self, index: Any, values: dict[int, Any]) -> Any:
        """An index, given numbers or arrays for variables by their `identity`. Other variables and loads are zero."""
        if isinstance(index, tirx.IntImm):
            return index.value
        if operation := _INDEX_OPERATORS.get(type(index)):
            return operation(self.evaluate(index.a, values), self.evaluate(index.b, values))
        if isinstance(index, tirx.Ramp):
            return self.evaluate(index.base, values)
        if isinstance(index, tirx.Cast | tirx.Broadcast):
            return self.evaluate(index.value, values)
        key = identity(index.source if isinstance(index, tvm.ir.TensorLoad) else index)
        if key not in values and key in self._bindings:
            values[key] = self.evaluate(self._bindings[key], values)
        return values.get(key, 0)

    def _read(self, node: Any, loop: Loop, blocks: tuple[Any, ...]) -> None:
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                self._read(each, loop, blocks)
        elif isinstance(node, tirx.For):
            kind = "parallel" if self._parallel in node.annotations else _KINDS.get(node.kind, "for")
            kind = kind if node.thread_binding is None else str(node.thread_binding.thread_tag)
            self._read(node.body, Loop(kind, node, loop, node.loop_var), blocks)
        elif isinstance(node, tirx.While):
            tested: list[Any] = []
            tvm_ffi.structural_walk(node.condition, (tvm.ir.TensorLoad, lambda load: tested.append(load.source)))
            self._read(node.body, Loop("while", node, loop, tested[0] if tested else None), blocks)
        elif isinstance(node, tirx.IfThenElse):
            self._read(node.then_case, Loop("if", node, loop), blocks)
            if node.else_case is not None:
                self._read(node.else_case, Loop("else", node, loop), blocks)
        elif isinstance(node, s_tir.SBlockRealize):
            self._read(node.block.body, loop, (*blocks, node))
        elif hasattr(node, "body"):
            self._read(node.body, loop, blocks)
        else:
            if isinstance(node, tirx.Bind):
                self._bindings[identity(node.var)] = node.value
            self.statements.append(Statement(node, loop, blocks))
            loop.statements.append(self.statements[-1])


def identity(node: Any) -> int:
    """A key for a node, since == on expressions builds another expression."""
    return node.__chandle__()


def callee(node: Any) -> str:
    """The name of the LLVM intrinsic, external function or operator that a node calls. Empty if it is no call."""
    if not isinstance(node, tvm.ir.Call):
        return ""
    name, first = str(getattr(node.op, "name", "")), next(iter(node.args), None)
    if "call_llvm" in name:
        return tvm.target.codegen.llvm_get_intrinsic_name(node.args[0].value)
    return str(first.value) if isinstance(first, tvm.ir.StringImm) else name


def arms_of(node: Any) -> list[Any]:
    """The two values that a select or an `if_then_else` chooses between. Empty for any other node."""
    if isinstance(node, tirx.Select):
        return [node.true_value, node.false_value]
    return list(node.args)[1:] if callee(node).endswith("if_then_else") else []


def upper_bound(extent: Any) -> int:
    """A ragged extent, such as `min(32, 100 - i)`, counts at its longest."""
    sides = (extent.a, extent.b) if isinstance(extent, tirx.Min) else (extent,)
    if bounds := [side.value for side in sides if isinstance(side, tirx.IntImm)]:
        return min(bounds)
    raise ScheduleError(f"The model needs loops of constant length, and one has the length {extent}.")


def _loops_of(expressions: Iterable[Any], variables: dict[Any, frozenset[Loop]]) -> frozenset[Loop]:
    used = ([each] if isinstance(each, tvm.ir.Var) else tirx.analysis.undefined_vars(each) for each in expressions)
    return frozenset().union(*(variables.get(variable, ()) for each in used for variable in each))
