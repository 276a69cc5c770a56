"""The reader of loops, on a schedule whose loops and accesses can be listed by hand."""

import numpy as np
import pytest
from tvm.s_tir import Schedule

import tilescout as ts
from tilescout.backends.npu.model.statements import statements
from tilescout.ir.loops import LoopNest, identity
from tilescout.schedules.cpu.writer import Writer


def test_accesses_follow_their_loops_through_blocks():
    schedule = Schedule(ts.workload("matmul:m=12,n=8,k=5").definition())
    m, _, _ = schedule.get_loops(schedule.get_sblock("matmul"))
    schedule.annotate(schedule.split(m, [None, 4])[0], "cores", 1)
    [statement] = LoopNest(schedule.mod["main"], parallel="cores").statements
    loops = outer, inner, n, k = statement.parent.loops
    assert [(loop.kind, loop.extent) for loop in loops] == [("parallel", 3), ("for", 4), ("for", 8), ("for", 5)]
    assert [(each.name, each.store, each.loops) for each in statement.accesses] == [
        ("matmul", False, {outer, inner, n}),
        ("a", False, {outer, inner, k}),
        ("b", False, {k, n}),
        ("matmul", True, {outer, inner, n}),
    ]


def branching():
    writer = Writer()
    out = writer.parameter(ts.workload("matmul:m=4,n=16,k=1").output)
    for row in writer.loop("row", 4):
        start = writer.let("start", row * 16)
        with writer.when(row < 1):
            out.store(start, out.load(start + 8, 8, valid=3))
        with writer.otherwise():
            out.store(start, out.zeros(8))
    return writer.function("main")


def test_masked_loads_and_bound_indices_are_read():
    nest = LoopNest(branching())
    _, rows, then, otherwise = nest.root.walk()
    assert [(each.store, each.bytes) for each in then.accesses + otherwise.accesses] == [(False, 32), *[(True, 32)] * 2]
    offsets = nest.evaluate(then.accesses[0].indices[0], {identity(rows.variable): np.arange(4)})
    assert offsets.tolist() == [8, 24, 40, 56]


def test_the_npu_refuses_what_it_cannot_time():
    with pytest.raises(ts.Error, match="cannot time"):
        statements(branching())
