"""A TensorIR function as a tree of loops and branches, with what each one's own statements do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

_MULTIPLY_ADDS = re.compile(r"fmuladd|\.fma$|vpdp|[su]dot|pmadd")
_FREE_CALLS = re.compile(
    r"address_of|reinterpret|prefetch|masked_|likely|buffer_data|access_ptr|type_annotation|if_then_else|cvta"
)
_LIBRARY_CALLS = re.compile(r"tirx\.(exp|erf|tanh|log|pow|sigmoid)")
# A call to the C library's exp, for one element, takes about as long as this many instructions.
_LIBRARY_CALL_COST = 20
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Div, tirx.Max, tirx.Min)
_KINDS = {tirx.ForKind.PARALLEL: "parallel", tirx.ForKind.VECTORIZED: "vectorised", tirx.ForKind.UNROLLED: "unrolled"}


def identity(node: Any) -> int:
    """A key for a node, since == on expressions builds another expression."""
    return node.__chandle__()


@dataclass(frozen=True, eq=False)
class Access:
    buffer: Any
    index: Any
    lanes: int
    store: bool

    @property
    def name(self) -> str:
        return self.buffer.name.removesuffix("_flat")

    @property
    def width(self) -> int:
        """In numbers: TVM may make a buffer's elements whole vectors."""
        return self.lanes * self.buffer.ty.dtype.dtype.lanes

    @property
    def element_bytes(self) -> int:
        dtype = self.buffer.ty.dtype.dtype
        return max(1, dtype.bits * dtype.lanes // 8)


@dataclass(eq=False)
class Loop:
    # "function", "for", "parallel", "vectorised", "unrolled", "while", "if", "else", or a GPU's thread index.
    kind: str
    name: str = ""
    extent: int | None = None
    # The loop's variable, or the counter that a while loop tests.
    variable: Any = None
    parent: "Loop | None" = field(default=None, repr=False)
    children: list["Loop"] = field(default_factory=list, repr=False)
    # What one pass over its own statements does. Arithmetic is listed by the lanes of each operation.
    accesses: list[Access] = field(default_factory=list, repr=False)
    multiplies: list[int] = field(default_factory=list, repr=False)
    other_arithmetic: list[int] = field(default_factory=list, repr=False)
    seen: set[tuple[int, int, bool]] = field(default_factory=set, repr=False)
    shuffles: int = 0
    registers_set: set[int] = field(default_factory=set, repr=False)
    calls: list[str] = field(default_factory=list, repr=False)
    # How often each thread ran the body. The first count is of runs outside any parallel loop.
    runs_by_thread: tuple[int, ...] = ()

    @property
    def runs(self) -> int:
        return sum(self.runs_by_thread)

    @property
    def repeats(self) -> bool:
        return self.kind not in ("function", "if", "else")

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

    def add(self, kind: str, name: str = "", extent: Any = None, variable: Any = None) -> "Loop":
        self.children.append(
            Loop(kind, name, getattr(extent, "value", None) if _known(extent) else None, variable, self)
        )
        return self.children[-1]


class Nest:
    def __init__(self, function: Any) -> None:
        self.function = function
        self.root = Loop("function")
        # The value of each variable that is bound once.
        self.bindings: dict[int, Any] = {}
        self._read(function.body, self.root)

    def _read(self, statement: Any, loop: Loop) -> None:
        if isinstance(statement, tirx.SeqStmt):
            for each in statement.seq:
                self._read(each, loop)
        elif isinstance(statement, tirx.For):
            bound = statement.thread_binding
            kind = str(bound.thread_tag) if bound is not None else _KINDS.get(statement.kind, "for")
            self._read(statement.body, loop.add(kind, statement.loop_var.name, statement.extent, statement.loop_var))
        elif isinstance(statement, tirx.While):
            tested: list[Any] = []
            tvm_ffi.structural_walk(statement.condition, (tvm.ir.TensorLoad, lambda load: tested.append(load.source)))
            self._read(statement.body, loop.add("while", "task", None, tested[0] if tested else None))
        elif isinstance(statement, tirx.IfThenElse):
            self._read(statement.then_case, loop.add("if"))
            if statement.else_case is not None:
                self._read(statement.else_case, loop.add("else"))
        elif isinstance(statement, tirx.BufferStore):
            self._note_expression(statement.value, loop)
            _note_access(loop, statement.buffer, statement.indices[-1], _lanes(statement.value), store=True)
        elif isinstance(statement, tirx.Bind | tirx.Evaluate):
            if isinstance(statement, tirx.Bind):
                self.bindings[identity(statement.var)] = statement.value
            self._note_expression(statement.value, loop)
        elif (inner := getattr(statement, "block", getattr(statement, "body", None))) is not None:
            self._read(inner, loop)

    def _note_expression(self, expression: Any, loop: Loop) -> None:
        def visit(node: Any) -> Any:
            if isinstance(node, tvm.ir.TensorLoad):
                _note_access(loop, node.source, node.indices[-1], _lanes(node), store=False)
                return tvm_ffi.WalkResult.SKIP
            if isinstance(node, tvm.ir.Call):
                return _note_call(loop, node)
            if isinstance(node, tirx.Shuffle):
                loop.shuffles += 1
            elif isinstance(node, tirx.Mul) and _is_data(node):
                loop.multiplies.append(_lanes(node))
            elif isinstance(node, _ARITHMETIC) and _is_data(node):
                fused = isinstance(node, tirx.Add) and tirx.Mul in (type(node.a), type(node.b))
                loop.other_arithmetic += [] if fused else [_lanes(node)]
            return None

        tvm_ffi.structural_walk(expression, (tvm.ir.Expr, visit), order="pre")


def _note_call(loop: Loop, call: Any) -> Any:
    name = str(getattr(call.op, "name", ""))
    if "call_llvm" in name:
        name = tvm.target.codegen.llvm_get_intrinsic_name(call.args[0].value)
    elif len(call.args) and isinstance(call.args[0], tvm.ir.StringImm):
        name = str(call.args[0].value)
    if _MULTIPLY_ADDS.search(name):
        loop.multiplies.append(_lanes(call))
    elif name.endswith("masked_load"):
        _note_access(loop, call.args[0], call.args[1], _lanes(call), store=False)
    elif name.endswith("masked_store"):
        _note_access(loop, call.args[0], call.args[2], _lanes(call.args[1]), store=True)
    elif _LIBRARY_CALLS.match(name):
        loop.other_arithmetic += [1] * (_LIBRARY_CALL_COST * _lanes(call))
    elif name.startswith("llvm.") and _is_data(call):
        loop.other_arithmetic.append(_lanes(call))
    elif not _FREE_CALLS.search(name):
        loop.calls.append(re.sub(r"^(tirx\.|ptx_)|_+[0-9a-f]{8}$", "", name))
    return tvm_ffi.WalkResult.SKIP if name.endswith(("address_of", "prefetch")) else None


def _note_access(loop: Loop, buffer: Any, index: Any, lanes: int, store: bool) -> None:
    if not hasattr(buffer.ty, "shape"):
        return
    if all(_known(size) and size.value == 1 for size in buffer.ty.shape):
        if store and not str(buffer.ty.dtype.dtype).startswith("int64"):
            loop.registers_set.add(identity(buffer))
    else:
        # LLVM merges repeated loads.
        access = Access(buffer, index, max(1, lanes // buffer.ty.dtype.dtype.lanes), store)
        if (key := (identity(buffer), tvm_ffi.structural_hash(index), store)) not in loop.seen:
            loop.seen.add(key)
            loop.accesses.append(access)


def _known(value: Any) -> bool:
    return isinstance(value, tirx.IntImm)


def _lanes(expression: Any) -> int:
    dtype = getattr(expression.ty, "dtype", None)
    return max(1, dtype.lanes) if dtype is not None else 1


def _is_data(expression: Any) -> bool:
    """As against an index. Scalar integers are data when they were widened from narrower ones."""
    if "float" in str(getattr(expression.ty, "dtype", "")) or _lanes(expression) > 1:
        return True
    left = getattr(expression, "a", None)
    return isinstance(left, tirx.Cast) and isinstance(left.value, tvm.ir.TensorLoad) and left.value.ty.dtype.bits == 8
