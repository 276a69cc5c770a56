"""Count how often each loop of a CPU kernel runs, by running a copy of it with counters."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tilescout.deploy.artifact import Artifact, Operand
from tilescout.deploy.kernel import Kernel
from tilescout.measure import toolchain
from tilescout.report.loops import Nest
from tilescout.schedules.writer import FLAT, ceil_div, index, round_up
from tilescout.targets.cpu import Cpu

_COUNTS = "loop_counts"
_PLAIN = {"data_alignment": 8, "layout": None}


def lower(module: Any, target: Cpu) -> tuple[Any, str]:
    """The module as flat loops with explicit vectors, and its assembly."""
    lowered = []

    @tvm.ir.instrument.pass_instrument
    class Capture:
        def run_before_pass(self, current: Any, about: Any) -> None:
            if about.name == "tirx.MakePackedAPI":
                lowered.append(current.clone())

    with tvm.transform.PassContext(instruments=[Capture()]):
        built = toolchain.build_for_cpu(module, target.tvm_target())
    return lowered[0], built.inspect_source("asm")


def count_runs(lowered: Any, artifact: Artifact, target: Cpu, inputs: dict[str, np.ndarray]) -> Nest:
    """The loops of `main`, with `runs_by_thread` filled in."""
    nest = Nest(lowered["main"])
    loops = list(nest.root.walk())
    # Each thread has its own cache lines.
    operand = Operand(_COUNTS, (target.threads + 1, round_up(len(loops), 16)), "int64")
    functions = {name.name_hint: function for name, function in lowered.functions.items()}
    functions["main"] = _Counters(operand, target.threads).add_to(nest.function)
    module = tvm.IRModule({name: function.with_attr(FLAT, True) for name, function in functions.items()})
    library = toolchain.link(toolchain.build_for_cpu(module, target.tvm_target()), artifact.architecture)

    counts = np.zeros(operand.shape, np.int64)
    kernel = Kernel.create(dataclasses.replace(artifact, library=library, inputs=(operand, *artifact.inputs)), {})
    kernel(counts, **inputs)
    for number, loop in enumerate(loops):
        loop.runs_by_thread = tuple(counts[:, number].tolist())
    return nest


class _Counters:
    """Numbers the loops in the order in which `Loop.walk` gives them."""

    def __init__(self, operand: Operand, threads: int) -> None:
        self._threads, self._width = threads, operand.shape[1]
        self._parameter = tirx.decl_buffer([index(size) for size in operand.shape], "int64", _COUNTS, **_PLAIN)
        self._flat = tirx.decl_buffer([index(operand.size)], "int64", f"{_COUNTS}_flat", **_PLAIN)
        self._numbers: Iterator[int] = iter(range(self._width))

    def add_to(self, function: Any) -> Any:
        body = tirx.SeqStmt([tirx.DeclBuffer(self._flat, data=self._parameter.data), self._body(function.body, None)])
        return tirx.PrimFunc([self._parameter, *function.params], body, function.ret_type, attrs=function.attrs)

    def _increase(self, thread: Any, amount: Any) -> Any:
        place = index(next(self._numbers)) + (0 if thread is None else (thread + 1) * self._width)
        return tirx.BufferStore(self._flat, tirx.BufferLoad(self._flat, [place]) + amount, [place])

    def _body(self, body: Any, thread: Any) -> Any:
        return tirx.SeqStmt([self._increase(thread, 1), self._rewrite(body, thread)])

    def _rewrite(self, statement: Any, thread: Any) -> Any:
        if isinstance(statement, tirx.SeqStmt):
            return tirx.SeqStmt([self._rewrite(each, thread) for each in statement.seq])
        if isinstance(statement, tirx.For):
            return self._loop(statement, thread)
        if isinstance(statement, tirx.While):
            return tirx.While(statement.condition, self._body(statement.body, thread))
        if isinstance(statement, tirx.IfThenElse):
            then, otherwise = self._body(statement.then_case, thread), statement.else_case
            return tirx.IfThenElse(
                statement.condition, then, None if otherwise is None else self._body(otherwise, thread)
            )
        if isinstance(statement, tirx.AttrStmt):
            body = self._rewrite(statement.body, thread)
            return tirx.AttrStmt(statement.node, statement.attr_key, statement.value, body)
        return statement

    def _loop(self, loop: Any, thread: Any) -> Any:
        def with_body(body: Any) -> Any:
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations, loop.step)

        extent = loop.extent.astype("int64")
        if loop.kind == tirx.ForKind.PARALLEL and thread is None:
            # TVM gives each thread one run of iterations.
            owner = (loop.loop_var - loop.min).astype("int64") // ceil_div(extent, self._threads)
            return with_body(self._body(loop.body, owner))
        # Counting ahead of the loop leaves the innermost ones as fast as they were.
        count = self._increase(thread, tirx.max(extent, index(0)))
        return tirx.SeqStmt([count, with_body(self._rewrite(loop.body, thread))])
