"""Count how often each loop of a CPU kernel runs, by running a copy of it with counters."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tilescout.backends.cpu import toolchain
from tilescout.backends.cpu.target import Cpu
from tilescout.deploy.artifact import Artifact
from tilescout.deploy.kernel import Kernel
from tilescout.ir.builder import ceil_div, round_up
from tilescout.ir.loops import Loop, LoopNest
from tilescout.ir.operand import Operand
from tilescout.schedules.cpu.writer import FLAT, index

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


def count_runs(lowered: Any, artifact: Artifact, target: Cpu, inputs: dict[str, np.ndarray]) -> LoopNest:
    """The loops of `main`, with `runs_by_thread` filled in."""
    nest = LoopNest(lowered["main"])
    loops = list(nest.root.walk())
    # Each thread has its own cache lines.
    operand = Operand(_COUNTS, (target.threads + 1, round_up(len(loops), 16)), "int64")
    functions = {name.name_hint: function for name, function in lowered.functions.items()}
    functions["main"] = _with_counters(nest, operand, target.threads)
    module = tvm.IRModule({name: function.with_attr(FLAT, True) for name, function in functions.items()})
    library = toolchain.link(toolchain.build_for_cpu(module, target.tvm_target()), artifact.architecture)

    counts = np.zeros(operand.shape, np.int64)
    kernel = Kernel.create(dataclasses.replace(artifact, library=library, inputs=(operand, *artifact.inputs)), {})
    kernel(counts, **inputs)
    for number, loop in enumerate(loops):
        loop.runs_by_thread = tuple(counts[:, number].tolist())
    return nest


def _with_counters(nest: LoopNest, operand: Operand, threads: int) -> Any:
    """The function with a first parameter of counts: a row for each thread, and a column for each loop."""
    parameter = tirx.decl_buffer([index(size) for size in operand.shape], "int64", _COUNTS, **_PLAIN)
    flat = tirx.decl_buffer([index(operand.size)], "int64", f"{_COUNTS}_flat", **_PLAIN)
    columns = {loop: column for column, loop in enumerate(nest.root.walk())}
    visits = _in_post_order(nest.root)

    def counted(loop: Loop, statement: Any, amount: Any = 1) -> Any:
        offset = index(columns[loop]) + _row(loop, threads) * operand.shape[1]
        return tirx.SeqStmt([tirx.BufferStore(flat, tirx.BufferLoad(flat, [offset]) + amount, [offset]), statement])

    def rewrite(node: Any) -> Any:
        loop, *otherwise = next(visits)
        if loop.kind == "while":
            return tirx.While(node.condition, counted(loop, node.body))
        if loop.kind == "if":
            else_case = counted(otherwise[0], node.else_case) if otherwise else None
            return tirx.IfThenElse(node.condition, counted(loop, node.then_case), else_case)
        if loop.kind == "parallel":
            body = counted(loop, node.body)
            return tirx.For(node.loop_var, node.min, node.extent, node.kind, body, None, node.annotations, node.step)
        # Counting ahead of the loop leaves the innermost ones as fast as they were.
        return counted(loop, node, tirx.max(node.extent.astype("int64"), index(0)))

    function = nest.function
    body = tvm_ffi.structural_map(function.body, ((tirx.For, tirx.While, tirx.IfThenElse), rewrite), order="post")
    body = tirx.SeqStmt([tirx.DeclBuffer(flat, data=parameter.data), counted(nest.root, body)])
    return tirx.PrimFunc([parameter, *function.params], body, function.ret_type, attrs=function.attrs)


def _in_post_order(loop: Loop) -> Iterator[list[Loop]]:
    """What each node became: one loop, or the arms of a branch."""
    for before, child, after in zip([None, *loop.children], loop.children, [*loop.children[1:], None], strict=False):
        yield from _in_post_order(child)
        if not (after and after.kind == "else"):
            yield [before, child] if before and child.kind == "else" else [child]


def _row(loop: Loop, threads: int) -> Any:
    """0 outside any parallel loop. Inside, TVM gives each thread one run of iterations."""
    launch = next((each.node for each in loop.loops if each.kind == "parallel"), None)
    if launch is None:
        return 0
    return 1 + (launch.loop_var - launch.min).astype("int64") // ceil_div(launch.extent.astype("int64"), threads)
